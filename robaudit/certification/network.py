"""What is worked out once for a graph, before any point is bounded."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robaudit.certification.frames import Route, route
from robaudit.certification.piecewise import with_plain_relus
from robaudit.certification.slide import slides_of
from robaudit.pipeline.graph.fold import folded
from robaudit.pipeline.graph.ops import Add, Affine, Graph, MaxPool, Node, Nonlinear, Relu

_SWEEP_PASSES = 20
_SLOWDOWN = 3.0
"""Of a multiplication in a backward pass, against one in the model's float32 forward pass."""
_ROWS_FOR_A_RELU = 0.5


class Network:
    """A graph with its scalings folded and its constants in one precision."""

    def __init__(self, nodes: tuple[Node, ...], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.nodes = nodes = tuple(replace(n, op=n.op.to(dtype)) if isinstance(n.op, Affine) else n for n in nodes)
        self.output = len(nodes) - 1
        self.slides = slides_of(nodes, dtype)
        self.nonlinear = [i for i, node in enumerate(nodes) if isinstance(node.op, Nonlinear)]
        self.last_use = {source: i for i, node in enumerate(nodes) for source in node.inputs}
        self.pooled = {node.inputs[0] for node in nodes if isinstance(node.op, MaxPool)}
        # How many times values were mixed on the way to each node. Up to once, intervals over a box are exact.
        self.depth = [0]
        # Whether a node is a linear function of the input, or of an elementwise map of it.
        self.first_layer = [True]
        for node in nodes[1:]:
            self.depth.append(max(self.depth[source] for source in node.inputs) + _mixes(node))
            linear = isinstance(node.op, Affine) or self.depth[-1] == 0
            self.first_layer.append(linear and all(self.first_layer[source] for source in node.inputs))
        self.tail = _tail(nodes)
        self._routes: dict[int, Route] = {}

    @cached_property
    def absolute(self) -> dict[int, Affine]:
        return {i: node.op.reweighted(abs) for i, node in enumerate(self.nodes) if isinstance(node.op, Affine)}

    def route(self, start: int) -> Route:
        """The backward pass for rows that each pick one neuron of a node, or for any rows on the output."""
        if start not in self._routes:
            self._routes[start] = route(self.nodes, self.slides, start)
        return self._routes[start]

    def bounds_cost(self, crown: bool) -> float:
        """Roughly the time to bound all margins of one point, in multiplications of a float32 forward pass."""
        row = self.route(self.output).cost if crown else self.forward_cost(self.tail)
        cost = float((self.nodes[-1].size - 1) * row)
        for node in (self.nodes[position] for position in self.nonlinear if crown):
            source = node.inputs[0]
            if self.depth[source] > 1 and not isinstance(self.nodes[source].op, Nonlinear):
                share = _ROWS_FOR_A_RELU if isinstance(node.op, Relu) else 2
                cost += share * self.nodes[source].size * self.route(source).cost
        return _SWEEP_PASSES * self.forward_cost(range(len(self.nodes))) + _SLOWDOWN * cost

    def forward_cost(self, positions: Iterable[int]) -> int:
        return sum(self.nodes[i].size * (1 + getattr(self.nodes[i].op, "terms", 1)) for i in positions)


def _mixes(node: Node) -> bool:
    if isinstance(node.op, MaxPool):
        return math.prod(node.op.kernel) > 1
    return isinstance(node.op, Affine) and (node.op.terms > 1 or isinstance(node.op, Add))


def _tail(nodes: tuple[Node, ...]) -> set[int]:
    """The nodes from which only linear ones lead to the output."""
    reached = {len(nodes) - 1}
    for position in range(len(nodes) - 1, 0, -1):
        if position in reached and isinstance(nodes[position].op, Affine):
            reached.update(nodes[position].inputs)
    return reached


class Prepared:
    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.exact = Network(folded(nodes), torch.float64)

    @cached_property
    def quick(self) -> Network:
        return Network(self.exact.nodes, torch.float32)

    @cached_property
    def piecewise(self) -> "Prepared":
        """With plain ReLUs for all that is piecewise linear."""
        nodes = with_plain_relus(self.exact.nodes)
        return self if nodes is self.exact.nodes else Prepared(nodes)

    def scores(self, x: Tensor) -> Tensor:
        """In float32."""
        return Graph(self.quick.nodes)(x)


_prepared: WeakKeyDictionary[Graph, Prepared] = WeakKeyDictionary()


def prepared(graph: Graph) -> Prepared:
    if graph not in _prepared:
        _prepared[graph] = Prepared(graph.nodes)
    return _prepared[graph]
