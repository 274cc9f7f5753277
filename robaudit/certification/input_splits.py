"""Branch and bound over halved input boxes, which suits networks with few inputs.

Each box gets a fresh CROWN sweep in float64. Its linear bounds then clip it to the part in which a clause can still
fail, and what is left is halved. The clauses of a point share their boxes, since the sweep is most of the cost.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.certification.backward import Pass, Tables
from robaudit.certification.clauses import Clauses, Offer
from robaudit.certification.frames import whole
from robaudit.certification.half_spaces import HalfSpaces
from robaudit.certification.network import prepared
from robaudit.certification.sweep import Sweep
from robaudit.execution.stopping import checkpoint
from robaudit.pipeline.graph.ops import Graph
from robaudit.pipeline.memory import room
from robaudit.threat.hull import Hull

_BUNDLE = 16
"""The most clauses that share a box."""
_BATCH_ELEMENTS = 1 << 19
_POOL_ELEMENTS = 1 << 23
"""The cap on the numbers that describe waiting boxes: 64 MB."""
_PASS_WORK = 2e7
"""What a pass costs however few boxes it has, in multiplications."""
_CLIP_WORK = 3000
"""And for each coefficient of the half-spaces that clip a box, in the same unit."""
_MEMORY = 0.8
_SURELY_OUTSIDE = 1 - 1e-9


@dataclass(frozen=True)
class _Boxes:
    bundle: Tensor
    open: Tensor
    """(boxes, clauses of a bundle): those that may still fail in the box."""
    lower: Tensor
    upper: Tensor
    """Both are (boxes, inputs)."""
    influence: Tensor
    """(boxes, inputs): a running mean, over the box's ancestors, of each input's share in the slopes of the bounds."""
    margin: Tensor
    """The least that was seen at an input of the parent."""

    def __len__(self) -> int:
        return len(self.bundle)

    def __getitem__(self, some: Tensor) -> "_Boxes":
        return _Boxes(*(part[some] for part in vars(self).values()))

    def joined(self, *others: "_Boxes") -> "_Boxes":
        return _Boxes(*map(torch.cat, zip(*(vars(one).values() for one in (self, *others)), strict=True)))

    def halves(self) -> "_Boxes":
        width = self.upper - self.lower
        across = F.one_hot((width * self.influence).argmax(1), width.shape[1]).bool()
        middle = self.lower + width / 2
        below = replace(self, upper=torch.where(across, middle, self.upper))
        return below.joined(replace(self, lower=torch.where(across, middle, self.lower)))


@torch.no_grad()
def split_inputs(graph: Graph, hull: Hull, clauses: Clauses, work: float, offer: Offer) -> Tensor:
    """Which clauses are proved within about `work` multiplications. A broken point has none that is."""
    if not len(clauses):
        return torch.zeros_like(clauses.point, dtype=torch.bool)
    search = _Search(graph, hull, clauses, offer)
    pool = search.roots()
    size = 1  # The first box shows what one costs.
    while len(pool) and search.spent < work:
        checkpoint()
        order, before = search.order(pool), search.spent
        batch = pool[order[:size]]
        pool = search.without_lost(pool[order[size:].sort().values].joined(search.bound(batch).halves()))
        affordable = (work - search.spent) * len(batch) / (search.spent - before - _PASS_WORK)
        size = max(1, int(min(search.batch, affordable)))
    search.lose(pool.bundle, pool.open)
    return ~search.lost


class _Search:
    def __init__(self, graph: Graph, hull: Hull, clauses: Clauses, offer: Offer) -> None:
        self._graph, self._hull, self._clauses, self._offer = graph, hull, clauses, offer
        self._network = network = prepared(graph).exact
        self._members = _bundles(clauses.point)
        self._point = clauses.point[self._members[:, 0]]
        self.lost = torch.zeros_like(clauses.point, dtype=torch.bool)
        """The clauses that will not be proved."""
        self.spent = 0.0
        rows, inputs = self._members.shape[1] * clauses.rows.shape[1], network.nodes[0].size
        elements = sum(node.size for node in network.nodes) + rows * network.route(network.output).widest
        self.batch = max(1, room(hull.center.device, _BATCH_ELEMENTS) // elements)
        self._capacity = max(2 * len(self._members), _POOL_ELEMENTS // (3 * inputs + 4))

    def roots(self) -> _Boxes:
        lower, upper = (end[self._point].flatten(1) for end in (self._hull.lower, self._hull.upper))
        bundle = torch.arange(len(lower), device=lower.device)
        first_time = self._members.diff(prepend=self._members[:, :1] - 1) != 0
        return _Boxes(bundle, first_time, lower, upper, torch.zeros_like(lower), lower.new_zeros(len(lower)))

    def order(self, pool: _Boxes) -> Tensor:
        """Points with few boxes left go first. Among their boxes the nearest misses do, where a counterexample is
        likeliest; or, once memory runs short, the newest, which keeps the pool from growing."""
        order = pool.margin.argsort(stable=True)
        if len(pool) > self._capacity // 2:
            order = torch.arange(len(pool) - 1, -1, -1, device=order.device)
        point = self._point[pool.bundle[order]]
        return order[point.bincount()[point].argsort(stable=True)]

    def lose(self, bundle: Tensor, which: Tensor) -> None:
        self.lost[self._members[bundle][which]] = True

    def without_lost(self, pool: _Boxes) -> _Boxes:
        if len(pool) > self._capacity:
            self.lost |= self._clauses.point == self._point[pool.bundle].bincount().argmax()
        pool = replace(pool, open=pool.open & ~self.lost[self._members[pool.bundle]])
        return pool[pool.open.any(1)]

    def bound(self, boxes: _Boxes) -> _Boxes:
        """The parts of the boxes in which some clause may still fail."""
        hull, clauses = self._hull[self._point[boxes.bundle]], self._clauses[self._members[boxes.bundle]]
        nearest = hull.center.flatten(1).clamp(boxes.lower, boxes.upper)
        center = nearest if hull.reach else boxes.lower.lerp(boxes.upper, 0.5).clamp(boxes.lower, boxes.upper)
        # A move from the nearest point is no longer than from the ball's own centre, so `reach` still bounds it.
        ends = {"center": center, "lower": boxes.lower, "upper": boxes.upper}
        part = Hull(**{name: end.reshape(hull.center.shape) for name, end in ends.items()}, reach=hull.reach)
        failing = self._linear_bounds(part, clauses)
        slopes = failing.slopes
        if hull.reach:
            failing = failing.joined(_tangents(hull, boxes.lower, boxes.upper, slopes))
        self.spent += _CLIP_WORK * failing.slopes.numel()
        lower, upper, descent = failing.clip(boxes.lower[:, None], boxes.upper[:, None])
        still = boxes.open & ~(lower > upper).any(2) & _reaches(hull, nearest)[:, None]

        weights = (slopes.abs() * still[:, :, None, None]).sum((1, 2)).nan_to_num(0, 0, 0) + 1e-30
        influence = _MEMORY * boxes.influence + weights / weights.sum(1, keepdim=True)
        corners = torch.where(descent > 0, upper, lower)
        lower = lower.masked_fill(~still[..., None], math.inf).amin(1)
        upper = upper.masked_fill(~still[..., None], -math.inf).amax(1)
        kept = still.any(1)
        left = _Boxes(boxes.bundle, still, lower, upper, influence, boxes.margin)[kept]
        candidates = torch.cat([center[:, None], corners], 1)[kept].clamp(left.lower[:, None], left.upper[:, None])
        return replace(left, margin=self._try(left, candidates)) if len(left) else left

    def _linear_bounds(self, boxes: Hull, clauses: Clauses) -> HalfSpaces:
        """Where each row of each clause can be at or below 0."""
        network, count = self._network, len(boxes.center)
        sweep, route = Sweep(network, boxes, crown=True), network.route(network.output)
        for position in network.nonlinear:
            sweep.advance(position)
            self.spent += 2 * sweep.cost_of(position)
        sweep.advance(len(network.nodes))
        forms = clauses.rows.flatten(1, 2)
        tables = Tables(replace(sweep.relaxation, reach=None), route)
        backward = Pass(tables, torch.arange(count, device=forms.device))
        backward.send(network.output, forms, whole(network.nodes[-1].shape))
        least = (forms @ sweep.scores[..., None])[..., 0] + backward.run() + clauses.offsets.flatten(1)
        passes = 4 + clauses.rows.shape[1]
        self.spent += _PASS_WORK + count * (
            forms.shape[1] * route.cost + passes * network.forward_cost(range(len(network.nodes)))
        )
        assert backward.at_input is not None, "every graph starts at its input"
        slopes = backward.at_input.flatten(2)
        corner = torch.where(slopes > 0, boxes.lower.flatten(1)[:, None], boxes.upper.flatten(1)[:, None])
        shape = clauses.offsets.shape
        return HalfSpaces(slopes.unflatten(1, shape[1:]), (least - (slopes * corner).sum(2)).reshape(shape))

    def _try(self, boxes: _Boxes, candidates: Tensor) -> Tensor:
        """The least margin among each box's candidates. Each point's best one goes to the judge."""
        point, clauses = self._point[boxes.bundle], self._clauses[self._members[boxes.bundle]]
        inputs = candidates.reshape(-1, *self._hull.center.shape[1:])
        scores = self._graph(inputs).unflatten(0, candidates.shape[:2])
        margins = (torch.einsum("bkrs,bcs->bckr", clauses.rows, scores) + clauses.offsets[:, None]).amax(3)
        allowed = _reaches(self._hull[point.repeat_interleave(candidates.shape[1])], inputs.flatten(1))
        counted = allowed.reshape(candidates.shape[:2])[..., None] & boxes.open[:, None]
        margins = margins.nan_to_num(-math.inf).masked_fill(~counted, math.inf)
        # No bound can pass a margin that an input attains, whatever the judge makes of that input.
        self.lose(boxes.bundle, (margins <= 0).any(1))

        margin, best = margins.amin(2).min(1)
        order = margin.argsort(stable=True)
        order = order[point[order].argsort(stable=True)]
        leaders = order[point[order].diff(prepend=point.new_tensor([-1])) != 0]
        offered = inputs.unflatten(0, candidates.shape[:2])[leaders, best[leaders]]
        broken = point[leaders][self._offer(point[leaders], offered.float())]
        self.lost |= torch.isin(self._clauses.point, broken)
        return margin


def _bundles(point: Tensor) -> Tensor:
    """(bundles, size): clauses of one point in each row, which is filled up with its last one."""
    order, counts = point.argsort(stable=True), point.unique(return_counts=True)[1]
    size = min(_BUNDLE, int(counts.max()))
    parts = [part for own in order.split(counts.tolist()) for part in own.split(size)]
    return torch.stack([torch.cat([part, part[-1:].expand(size - len(part))]) for part in parts])


def _reaches(hull: Hull, x: Tensor) -> Tensor:
    """Whether each flat input of the hull's box may lie within its reach as well."""
    if hull.reach is None:
        return torch.ones(len(x), dtype=torch.bool, device=x.device)
    move = (x.reshape(hull.center.shape) - hull.center).abs()
    return ~(hull.reach(move, move, True) < _SURELY_OUTSIDE * move.square().flatten(1).sum(1))


def _tangents(hull: Hull, lower: Tensor, upper: Tensor, slopes: Tensor) -> HalfSpaces:
    """Half-spaces that hold the set's part of each box: one that faces the box, and one against each linear bound."""
    assert hull.reach
    center, lower, upper = (end.flatten(1)[:, None, None] for end in (hull.center, lower, upper))
    normals = torch.cat([(center.clamp(lower, upper) - center).expand_as(slopes[:, :, :1]), -slopes], 2)
    room = torch.where(normals > 0, upper - center, center - lower)
    shape = -1, *hull.center.shape[1:]
    furthest = hull.reach(normals.abs().reshape(shape), room.clamp(min=0).reshape(shape), True)
    furthest = furthest.reshape(normals.shape[:3]) / _SURELY_OUTSIDE + (normals.abs() * room.clamp(max=0)).sum(3)
    return HalfSpaces(normals, -(normals * center).sum(3) - furthest)
