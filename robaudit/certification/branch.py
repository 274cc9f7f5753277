"""Prove clauses that CROWN leaves open, spending one budget on the points that are nearest to a proof.

Work is counted in multiplications, of which a core does about 2e10 a second, so that every run ends alike.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from robaudit.certification.attempt import Attempt, Stage
from robaudit.certification.clauses import Clauses, Offer
from robaudit.certification.input_splits import split_inputs
from robaudit.certification.network import prepared
from robaudit.certification.relax import Range
from robaudit.certification.rows import form_changes
from robaudit.certification.sweep import Sweep
from robaudit.execution.stopping import checkpoint
from robaudit.pipeline.graph.ops import Graph, Relu
from robaudit.pipeline.memory import room
from robaudit.spec.robustness import Effort
from robaudit.threat.hull import Hull

Round = tuple[Stage, ...]

_NARROW = 128
_SLOPES, _NARROW_LAYERS, _ALL_LAYERS = Stage(0, 0, 8, 0), Stage(_NARROW, 5, 12, 0), Stage(math.inf, 8, 30, 0)
_WITHOUT_SPLITS: dict[Effort, Round] = {
    "quick": (_SLOPES,),
    "standard": (_SLOPES, _NARROW_LAYERS),
    "thorough": (_SLOPES, _NARROW_LAYERS, _ALL_LAYERS),
}
_ROUNDS: tuple[Round, ...] = (
    (_SLOPES, _NARROW_LAYERS._replace(tree_steps=50)),
    (_ALL_LAYERS._replace(tree_steps=500),),
    (Stage(math.inf, 30, 60, 5_000),),
    (Stage(math.inf, 60, 100, 1_000_000),),
)
_DRY_SPELL = 1 / 8
"""A round ends when this share of the budget has gone since its last proof."""
_DROUGHT = 1 / 3
"""And all work ends at this share, unless there are so few points that each has more."""
_TRIAL_POINTS = 8
_SWEEP_SHARE = 1 / 3
_FEW_INPUTS, _FEW_INPUTS_OF_CURVES = 8, 32
_KEPT_VALUES = 1 << 23
_SWEEP_VALUES = 1 << 19


class Listener(NamedTuple):
    on_proof: Callable[[Tensor], object] = lambda _: None
    """Is shown which clauses are proved, as they grow, so that work which is cut short is not lost."""
    too_large: Callable[[], object] = lambda: None
    """Is called if the cap on memory leaves a point with CROWN alone."""


_NOBODY = Listener()


def optimise(
    graph: Graph, hull: Hull, clauses: Clauses, effort: Effort, offer: Offer, listener: Listener = _NOBODY
) -> Tensor:
    """Which clauses α-CROWN proves. It splits nothing, and has no budget."""
    job = _Job(graph, hull, clauses, offer, listener)
    for group in job.groups(clauses.point.unique()):
        job.spend(job.after_crown(group), [_WITHOUT_SPLITS[effort]], math.inf)
    return job.proved


def branch(
    graph: Graph, hull: Hull, clauses: Clauses, work: float, offer: Offer, listener: Listener = _NOBODY
) -> Tensor:
    """Which clauses are proved within about `work`."""
    job = _Job(graph, hull, clauses, offer, listener)
    if not (len(clauses) and suits_input_splits(graph, hull)):
        _split_relus(job, work)
    elif not has_kinks(graph):
        job.split_inputs(graph, work)
    elif hull.reach:  # Boxes follow a ball's surface badly, so they come second.
        _split_relus(job, work / 2)
        job.split_inputs(graph, work / 2)
    else:
        job.split_inputs(graph, 3 * work / 4)
        _split_relus(job, work / 4)
    return job.proved


def _split_relus(job: "_Job", work: float) -> None:
    if job.proved.all():
        return
    points = job.widest_first()[: max(1, int(_SWEEP_SHARE * work / job.sweep_cost))]
    left = work - job.sweep_cost * len(points)
    if left < 0:
        return
    attempts: list[Attempt] = []
    trial = max(1, min(_TRIAL_POINTS, int(_DRY_SPELL * _SWEEP_SHARE * work / job.sweep_cost)))
    if len(points) > 2 * trial:  # If the widest margins are out of reach, the others are not worth a look.
        attempts, points = job.after_crown(points[:trial]), points[trial:]
        left -= job.spend(attempts, _ROUNDS, _DRY_SPELL * work, until_first=True)
        if not any(attempt.proved.all() for attempt in attempts):
            return
    for group in job.groups(points):
        job.spend(attempts + job.after_crown(group), _ROUNDS, left * len(group) / len(points))
        attempts = []


def has_kinks(graph: Graph) -> bool:
    """Whether there is anything to optimise or split, the inputs aside."""
    return any(isinstance(node.op, Relu) for node in prepared(graph).piecewise.exact.nodes)


def suits_input_splits(graph: Graph, hull: Hull) -> bool:
    network = prepared(graph).piecewise.exact
    only_kinks = all(isinstance(network.nodes[position].op, Relu) for position in network.nonlinear)
    moving = int((hull.lower < hull.upper).flatten(1).sum(1).max())
    return moving <= (_FEW_INPUTS if only_kinks or hull.reach else _FEW_INPUTS_OF_CURVES)


class _Job:
    def __init__(self, graph: Graph, hull: Hull, clauses: Clauses, offer: Offer, listener: Listener) -> None:
        self._hull, self._clauses, self._offer, self._listener = hull, clauses, offer, listener
        self._networks, self._has_kinks = prepared(graph).piecewise, has_kinks(graph)
        self._values = sum(node.size for node in self._networks.exact.nodes)
        self._batch = max(1, room(hull.center.device, _SWEEP_VALUES) // self._values)
        self._votes: list[bool] = []
        self.sweep_cost = self._networks.exact.bounds_cost(crown=True)
        self.proved = torch.zeros(len(clauses), dtype=torch.bool, device=clauses.point.device)

    def split_inputs(self, graph: Graph, work: float) -> None:
        left = (~self.proved).nonzero()[:, 0]
        self.proved[left] = split_inputs(graph, self._hull, self._clauses[left], work, self._offer)
        self._listener.on_proof(self.proved)

    def groups(self, points: Tensor) -> Sequence[Tensor]:
        """As many points as can have their bounds held at once, dealt out so that the groups are alike."""
        count = math.ceil(len(points) * self._values / _KEPT_VALUES)
        return [points[first::count] for first in range(min(count, len(points)))]

    def widest_first(self) -> Tensor:
        clauses = self._clauses[~self.proved]
        points, place = clauses.point.unique(return_inverse=True)
        centers = self._hull.center[points].float().split(self._batch)
        values = clauses.values(torch.cat([self._networks.scores(part) for part in centers]).double()[place])
        margins = values.new_full(points.shape, math.inf).scatter_reduce_(0, place, values, "amin")
        return points[margins.argsort(descending=True, stable=True)]

    def after_crown(self, points: Tensor) -> list[Attempt]:
        """CROWN in float64 gives each point's first bounds, and proves its easy clauses."""
        network, attempts = self._networks.exact, []
        for some in points.split(self._batch):
            checkpoint()
            sweep = Sweep(network, self._hull[some], crown=True)
            sweep.advance(len(network.nodes))
            for at in torch.arange(len(some), device=some.device)[:, None]:
                numbers = ((self._clauses.point == some[at]) & ~self.proved).nonzero()[:, 0]
                own, scores = self._clauses[numbers], sweep.scores[at]
                change = form_changes(sweep.relaxation, network.route(network.output), at, own.rows.flatten(0, 1)[None])
                lower = replace(own, offsets=own.offsets + change.view_as(own.offsets)).values(scores)
                lower = lower.nan_to_num(-math.inf, -math.inf, -math.inf)
                entering = {position: Range(*(part[at] for part in z)) for position, z in sweep.entering.items()}
                known = lower.masked_fill(lower > 0, math.inf), own.values(scores)
                attempts.append(
                    Attempt(self._networks, self._hull[some[at]], entering, own, numbers, *known, self._offer)
                )
                self._record(attempts[-1])
        return attempts

    def spend(self, attempts: list[Attempt], rounds: Sequence[Round], work: float, until_first: bool = False) -> float:
        """Each round takes the nearest points first. Returns the work done."""
        patience = work if until_first else work * max(_DROUGHT, 1 / len(attempts))
        spent = last_proof = 0.0
        for stages in rounds if self._has_kinks else ():
            first = spent
            for attempt in sorted(attempts, key=lambda attempt: attempt.distance):
                if spent - max(first, last_proof) > _DRY_SPELL * work or (until_first and attempt.proved.all()):
                    break
                for stage in stages:
                    left = min(work, last_proof + patience) - spent
                    if left > 0 and not (attempt.futile or attempt.proved.all() or stage in attempt.stages):
                        spent += attempt.run(stage, left, self._votes)
                        last_proof = spent if attempt.proved.all() else last_proof
                self._record(attempt)
        return spent

    def _record(self, attempt: Attempt) -> None:
        if attempt.too_large:
            self._listener.too_large()
        if not torch.equal(self.proved[attempt.numbers], attempt.proved):
            self.proved[attempt.numbers] = attempt.proved
            self._listener.on_proof(self.proved)
