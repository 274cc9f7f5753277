"""A copy of the model for gradient steps on a CPU, made from its graph.

Scalings are folded away, weights laid out once and values overwritten in place. Where the backward pass is softened,
and so inexact anyway, it runs in bfloat16. A replica only proposes: the judge asks the real model.
"""

from collections import Counter
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from robaudit.attack.replica_layers import Pass, Pull, Rows, layer_for
from robaudit.attack.search import clear_margin
from robaudit.execution.cost import count_passes
from robaudit.pipeline.device import has_bfloat16
from robaudit.pipeline.graph.fold import folded
from robaudit.pipeline.graph.ops import Affine, Clamp, Dense, Gather, Graph, Node, Relu, Reshape, Unsupported
from robaudit.pipeline.pipeline import Pipeline
from robaudit.pipeline.precision import full_precision
from robaudit.threat.box import Box
from robaudit.threat.region import Region

_MOST_WEIGHTS = 1 << 26
"""A replica holds up to four copies of them."""
_replicas: WeakKeyDictionary[Graph, "Replica | None"] = WeakKeyDictionary()


def faithful_replica(pipeline: Pipeline, region: Region) -> "Replica | None":
    """None if it would not be faster, or if its scores differ from the model's by enough to mistake a success.

    The two are compared at corners of the set around its first two points.
    """
    if not (region.x.is_cpu and isinstance(region, Box)):
        return None
    try:
        graph = pipeline.graph(region.x.shape[1:], checked=False)
    except Unsupported:
        return None
    if graph not in _replicas:
        _replicas[graph] = Replica(graph) if _pays(graph) else None
    if not (replica := _replicas[graph]):
        return None
    with torch.no_grad():
        probes = torch.cat([region.lower[:1], region.upper[1:2]])
        scores = pipeline(probes)
    return replica if ((replica(probes) - scores).abs().amax(1) <= clear_margin(scores)).all() else None


def _pays(graph: Graph) -> bool:
    """A graph moves values one by one where the model takes a slice or concatenates."""
    moved = sum(node.size for node in graph.nodes if isinstance(node.op, Gather))
    weights = sum(weight.numel() for node in graph.nodes if (weight := getattr(node.op, "weight", None)) is not None)
    return weights <= _MOST_WEIGHTS and 8 * moved <= sum(node.size for node in graph.nodes)


class Replica:
    def __init__(self, graph: Graph) -> None:
        self._head, nodes = graph.head, _flattened_as_stored(folded(graph.nodes))
        self._sources = [node.inputs for node in nodes[1:]]
        last_use = {source: position for position, sources in enumerate(self._sources) for source in sources}
        self._spent = [{s for s in sources if last_use[s] == at} for at, sources in enumerate(self._sources)]
        self._layers = [
            layer_for(node, [nodes[source].shape for source in node.inputs], overwrite)
            for node, overwrite in zip(nodes[1:], _may_overwrite(nodes), strict=True)
        ]
        softens = any(isinstance(node.op, Relu | Clamp) for node in nodes)
        self._rough = torch.bfloat16 if softens and has_bfloat16(torch.device("cpu")) else torch.float32

    def __call__(self, x: Tensor, softness: float = 0.0) -> Tensor:
        count_passes(forward=len(x))
        if x.requires_grad and torch.is_grad_enabled():
            how = Pass(softness, self._rough if softness else torch.float32)
            scores: Tensor = _Differentiated.apply(x, self, how)  # type: ignore[no-untyped-call]
        else:
            scores = self.forward(x.detach(), None)[0]
        return scores.log_softmax(1) if self._head else scores

    def forward(self, x: Tensor, how: Pass | None) -> tuple[Tensor, list[Pull]]:
        values, pulls = {0: x}, []
        with full_precision(x.device):
            for position, layer in enumerate(self._layers):
                values[position + 1], pull = layer(how, *[values[source] for source in self._sources[position]])
                if how and pull:
                    pulls.append(pull)
                for source in self._spent[position]:
                    del values[source]
        return values[len(self._layers)], pulls

    def backward(self, gradient: Tensor, pulls: list[Pull]) -> Tensor:
        count_passes(backward=len(gradient))
        gradients = {len(pulls): gradient}
        for position in reversed(range(len(pulls))):
            for source, part in zip(self._sources[position], pulls[position](gradients.pop(position + 1)), strict=True):
                gradients[source] = gradients[source] + part if source in gradients else part
        return gradients[0].to(torch.float32, memory_format=torch.contiguous_format)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, replica: Replica, how: Pass) -> Tensor:
        scores, ctx.pulls = replica.forward(x, how)
        ctx.replica, ctx.dtype = replica, how.dtype
        return scores.clone()  # A pull may hold the scores, which would make a cycle of references.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.replica.backward(gradient.to(ctx.dtype), ctx.pulls), None, None


def _flattened_as_stored(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Where a dense layer reads a whole image, reorder its weights once in place of the image in each pass."""
    uses, result = Counter(source for node in nodes for source in node.inputs), list(nodes)
    for position, node in enumerate(nodes):
        if not isinstance(node.op, Dense) or uses[node.inputs[0]] > 1:
            continue
        flat = nodes[node.inputs[0]]
        flattens = isinstance(flat.op, Reshape) and len(flat.shape) == 1 and flat.inputs != (0,)
        if flattens and len(image := nodes[flat.inputs[0]].shape) == 3:
            weight = node.op.weight.reshape(-1, *image).permute(0, 2, 3, 1).flatten(1)
            result[node.inputs[0]] = replace(flat, op=Rows(shape=flat.shape))
            result[position] = replace(node, op=replace(node.op, weight=weight))
    return tuple(result)


def _may_overwrite(nodes: tuple[Node, ...]) -> list[bool]:
    """For each node, whether its first input is read by nothing else: no other node, no view and no pull."""
    uses = Counter(source for node in nodes for source in node.inputs)
    fresh = [isinstance(node.op, Affine) and not isinstance(node.op, Reshape) for node in nodes]
    return [fresh[node.inputs[0]] and uses[node.inputs[0]] == 1 for node in nodes[1:]]
