"""Prove lower bounds on linear forms of a graph's scores over a set of inputs.

Every proof is computed wholly in float64. Where most points fail, a float32 run first finds those worth that.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from robaudit.certification.network import Network, prepared
from robaudit.certification.rows import form_changes, input_coefficients
from robaudit.certification.sweep import Sweep
from robaudit.execution.stopping import checkpoint
from robaudit.pipeline.graph.ops import Graph, Nonlinear, Unsupported
from robaudit.pipeline.graph.rounding import rounding_error
from robaudit.pipeline.memory import room
from robaudit.threat.hull import Hull

Method = Literal["linear", "ibp", "crown"]
Holds = Callable[[Tensor, Tensor], Tensor]
"""`holds(lower, points)`: whether these lower bounds, of shape (n, rows), prove the claim at each of the n points."""

_BATCH_ELEMENTS = 1 << 20
_LOOK_ROWS = 2
_LOOK_SHARE = 0.5
"""A look at whether to give up may cost this share of the work that it could save."""
_DEAR = 5_000_000
"""Multiplications for a point below which it is better to finish than to guess."""
_LOOK_DISCOUNT = 0.75
"""The share of the hopeful loss of margin that is believed, since a tangent is not always the best case."""
_SCREEN_BELOW = 0.6
"""The share of proofs above which the float32 run costs more than it saves."""
_FIRST_POINTS = 8
"""They go ahead of the others, to show what that share is."""
_SCREEN_SLACKS = 4
"""How many slacks short of a proof the float32 run may end, and still be replayed."""
SATURATED = -80.0


@dataclass(frozen=True)
class Proofs:
    certified: Tensor
    lower: Tensor
    """(points, rows): bounds with the slack already subtracted, or -inf. Far from a proof they may be from float32."""
    slack: Tensor
    """(points,): the allowance for float32 inference; 0 where intervals fail even without it."""
    candidates: Tensor
    """(points, *input shape): the coefficients of the weakest row's linear bound, or zeros. The input that moves
    against them is the worst case of a linear model."""


def is_linear(graph: Graph) -> bool:
    return not any(isinstance(node.op, Nonlinear) for node in graph.nodes)


def work(graph: Graph, method: Method) -> float:
    """Roughly the time for one point, if no point is given up, in forward passes of the model."""
    return multiplications(graph, method) / pass_cost(graph)


def multiplications(graph: Graph, method: Method) -> float:
    """The same as an amount of arithmetic, which compares across models."""
    return prepared(graph).exact.bounds_cost(crown=method == "crown")


def pass_cost(graph: Graph) -> int:
    """The multiplications of one forward pass."""
    network = prepared(graph).exact
    return network.forward_cost(range(len(network.nodes)))


def allowances(graph: Graph, hull: Hull, rows: Tensor) -> Tensor:
    """For each point, how far float32 inference may move any of its rows."""
    slack = hull.center.new_empty(len(rows))
    for points in filter(len, torch.arange(len(rows), device=slack.device).split(_points_at_once(graph, hull))):
        checkpoint()
        part = hull[points]
        errors = rounding_error(graph, part.center, part.lower, part.upper)
        slack[points] = (rows[points].double().abs() @ errors[:, :, None]).amax((1, 2))
    return slack


def _points_at_once(graph: Graph, hull: Hull) -> int:
    return max(1, room(hull.center.device, _BATCH_ELEMENTS) // sum(node.size for node in prepared(graph).exact.nodes))


@torch.no_grad()
def prove(graph: Graph, hull: Hull, rows: Tensor, holds: Holds, method: Method, give_up: bool = False) -> Proofs:
    """Bound `rows` (points, rows, classes) times the scores from below, and ask `holds` what that proves.

    `holds` must be monotone in the bounds. With `give_up`, CROWN stops early on points that show no sign of closing.
    """
    if method == "linear" and not is_linear(graph):
        name = next(type(node.op).__name__ for node in graph.nodes if isinstance(node.op, Nonlinear))
        raise Unsupported(f"the model is not linear (it has a {name}); use the method crown")
    job = _Job(graph, hull, rows, holds)
    size = _points_at_once(graph, hull)
    order = torch.arange(len(rows), device=hull.center.device)
    for points in filter(len, (*order[:_FIRST_POINTS].split(size), *order[_FIRST_POINTS:].split(size))):
        checkpoint()
        if is_linear(graph):
            job.certify(points, crown=False)
            continue
        if method == "ibp" or give_up:  # on a net trained for intervals, they prove points that tangents give up
            job.screen(points, crown=False)
        if method == "crown":
            job.screen(points[~job.proofs.certified[points]], crown=True, give_up=give_up)
    return job.proofs


class _Job:
    """One call of `prove`. Each method works on some of the points, and writes into `proofs`."""

    def __init__(self, graph: Graph, hull: Hull, rows: Tensor, holds: Holds) -> None:
        self._graph, self._hull, self._rows, self._holds = graph, hull, rows.to(hull.center.device), holds
        lower = hull.center.new_full(rows.shape[:2], -math.inf)
        certified, slack = lower.new_zeros(len(rows), dtype=torch.bool), lower.new_zeros(len(rows))
        self.proofs = Proofs(certified, lower, slack, torch.zeros_like(hull.center))
        self._finished, self._closed = Counter[bool](), Counter[bool]()  # with and without CROWN

    def screen(self, points: Tensor, crown: bool, give_up: bool = False) -> None:
        """Certify the points, unless most have failed so far: then only those that float32 shows to be near."""
        proofs = self.proofs
        if crown:  # Beside intervals it would be most of the work; beside CROWN it is cheap, and widens "near".
            self._allow(points)
        if self._closed[crown] > _SCREEN_BELOW * self._finished[crown]:
            finished = self.certify(points, crown, give_up)
        elif len(finished := self._bound(prepared(self._graph).quick, points, crown, give_up)):
            near = self._holds(proofs.lower[finished] + _SCREEN_SLACKS * proofs.slack[finished, None], finished)
            self.certify(finished[near], crown)
        self._finished[crown] += len(finished)
        self._closed[crown] += int(proofs.certified[finished].sum())

    def certify(self, points: Tensor, crown: bool, give_up: bool = False) -> Tensor:
        """The only way to a certificate: bounds computed afresh in float64."""
        self._allow(points)
        finished = self._bound(prepared(self._graph).exact, points, crown, give_up)
        if len(finished):
            self.proofs.certified[finished] = self._holds(self.proofs.lower[finished], finished)
        return finished

    def _allow(self, points: Tensor) -> None:
        points = points[self.proofs.slack[points] == 0]
        self.proofs.slack[points] = allowances(self._graph, self._hull[points], self._rows[points])

    def _bound(self, network: Network, points: Tensor, crown: bool, give_up: bool) -> Tensor:
        """Fill in bounds and candidates. Returns the points that got them, which is all but those given up."""
        if not len(points):
            return points
        sweep, forms = Sweep(network, self._hull[points], crown), self._rows[points].to(network.dtype)
        if give_up:
            _drop_hopeless(network, sweep, forms, lambda bounds, some: self._holds(bounds.double(), points[some]))
        kept = points[sweep.alive]
        if len(kept):
            bounds, candidates = _finish(network, sweep, forms)
            lower = (bounds - self.proofs.slack[kept, None]).nan_to_num(-math.inf, -math.inf, -math.inf)
            self.proofs.lower[kept] = through_head(lower, self._rows[kept].double()) if self._graph.head else lower
            self.proofs.candidates[kept] = candidates.double().nan_to_num(0, 0, 0)
        return kept


def _finish(network: Network, sweep: Sweep, forms: Tensor) -> tuple[Tensor, Tensor]:
    """The bounds and candidates of the points that are alive."""
    sweep.advance(len(network.nodes))
    points, route = sweep.alive.nonzero()[:, 0], network.route(network.output)
    forms = forms[points]
    change = form_changes(sweep.relaxation, route, points, forms)
    if network.tail & sweep.relaxation.lines.keys():
        change = torch.maximum(change, form_changes(sweep.intervals, route, points, forms))
    bounds = (forms @ sweep.scores[points, :, None])[..., 0] + change
    weakest = forms[torch.arange(len(points), device=points.device), bounds.argmin(1)]
    return bounds, input_coefficients(sweep.relaxation, route, points, weakest)


def _drop_hopeless(network: Network, sweep: Sweep, forms: Tensor, holds: Holds) -> None:
    """Before each dear layer, drop the points that fail even if no later nonlinearity costs them anything."""
    route, spent = network.route(network.output), 0
    for position in network.nonlinear:
        sweep.advance(position)
        points = sweep.alive.nonzero()[:, 0]
        spent += sweep.cost_of(position)
        if spent < len(points) * max(_DEAR, (_LOOK_ROWS + 1) * route.cost / _LOOK_SHARE):
            continue
        spent = 0
        relaxation, scores = sweep.hopeful()
        bounds = (forms[points] @ scores[points, :, None])[..., 0]
        nearest = bounds.topk(min(_LOOK_ROWS, bounds.shape[1]), largest=False).indices
        change = form_changes(relaxation, route, points, forms[points[:, None], nearest])
        sweep.alive[points] = holds(bounds.scatter_add(1, nearest, _LOOK_DISCOUNT * change), points)
        if not sweep.alive.any():
            return


def through_head(lower: Tensor, forms: Tensor) -> Tensor:
    """Keep the bounds that survive a softmax: it shifts all scores alike, and makes ties of those that underflow."""
    shift_free = forms.sum(2).abs() <= 1e-12
    may_underflow = (lower < SATURATED).any(1, keepdim=True)
    return torch.where(shift_free, torch.where(may_underflow, lower.clamp(max=0), lower), -math.inf)
