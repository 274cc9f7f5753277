"""HopSkipJump, for an attacker who sees answers only: estimate the boundary's normal, step along it, return to it.

It shortens an L2 distance. The way that it finds is also turned into a member of the set, so it serves other sets too.
"""

import math

import torch
from torch import Tensor

from robaudit.attack.queries.patience import Patience
from robaudit.attack.queries.search import QuerySearch
from robaudit.attack.queries.starts import find_starts
from robaudit.pipeline.device import copy_where
from robaudit.threat.balls import L2
from robaudit.threat.box import Box
from robaudit.threat.region import per_row
from robaudit.threat.windows import coarsest_side, tile_signs

_PROBES = 12
"""In the first turn; their number grows as the square root of the turn."""
_PROBE_LENGTH = 0.3
"""As a share of the distance. Long probes need no precise place on the boundary, and see past small bumps in it."""
_MOMENTUM = 0.4
_TURNS_A_SIDE = 20
_HALVINGS = 6


def hop_skip_jump(search: QuerySearch) -> Tensor:
    """Returns the points that have no start."""
    starts, lost = find_starts(search)
    with search.without(lost):
        _Hops(search, starts).run()
    return lost


class _Hops:
    def __init__(self, search: QuerySearch, starts: Tensor) -> None:
        assert isinstance(search.region, Box)
        self.search, self.region, self.domain = search, search.region, search.region.domain
        self.ends = starts
        """Inputs that meet the goal."""
        self.normals = torch.zeros_like(starts)
        self.nearest = _length(starts - self.region.x)
        self.size = starts[0].numel()
        self.turn = 0

    def run(self) -> None:
        search, meter = self.search, self.search.meter
        patience, before, points = Patience(search), meter.spent, search.points
        while len(points):
            self.turn += 1
            boundary = self._bisect(points)
            self._try_members(points, boundary)
            self.normals[points] = _MOMENTUM * self.normals[points] + self._estimate(points, boundary)
            self._step(points, boundary)
            points = search.points
            if isinstance(self.region, L2):
                distance = (self.nearest[points] / self.region.eps[points]).log()
                if patience.review(points, int((meter.spent - before).max()), distance):
                    points = search.points

    def _ask(self, points: Tensor, x: Tensor, among: Tensor | bool = True) -> Tensor:
        """False for points that are closed or have no query left."""
        asked, x = self.search.going_on(points) & among, self.domain.snap(self.domain.clip(x))
        return self.search.meter.succeeds(points, x, asked)

    def _bisect(self, points: Tensor) -> Tensor:
        """To a tenth or less of how far a probe moves across the boundary."""
        x, ends = self.region.x[points], self.ends[points]
        high = per_row(torch.ones_like(self.nearest[points]), x)
        for halving in range(1, max(7, 2 + self.size.bit_length() // 2) + 1):
            high = high - 0.5**halving * per_row(self._ask(points, x.lerp(ends, high - 0.5**halving)), x)
        boundary = x.lerp(ends, high)
        self.nearest[points] = self.nearest[points].minimum(_length(boundary - x))
        return boundary

    def _try_members(self, points: Tensor, boundary: Tensor) -> None:
        """The member of the set that lies furthest towards the boundary, and on a curve that of each lower rung."""
        search = self.search
        rows = slice(None) if search.meter.runs_ahead else search.going_on(points).nonzero()[:, 0]
        while len(points := points[rows]):
            boundary = boundary[rows]
            region = self.region[points]
            # Past the boundary a model may well be right again, so every other turn goes no further than needed.
            nearest = isinstance(region, L2) and self.turn % 2 == 0
            states = region.project(boundary) if nearest else region.steepest(boundary - region.x)
            won = search.attempt(points, states, "hop_skip_jump")
            if len(search.radii) == 1:
                return
            search.collect()
            rows = (won & search.going_on(points)).nonzero()[:, 0]

    def _estimate(self, points: Tensor, boundary: Tensor) -> Tensor:
        """From signs that all the points share. They come in tiles, coarse at first: neighbours matter alike."""
        side = max(1, coarsest_side(boundary) >> self.turn // _TURNS_A_SIDE) if boundary.ndim == 4 else 1
        noise = tile_signs(boundary, round(_PROBES * math.sqrt(self.turn)), side, self.search.generator)
        height = _PROBE_LENGTH * _length(boundary - self.region.x[points]) / math.sqrt(self.size)
        height = per_row(height.clamp(min=self.domain.level) if self.domain.quantized else height, boundary)
        answers = []
        for part in noise.split(max(1, self.search.batch // len(points))):
            affordable = torch.arange(len(part), device=points.device) < self.search.meter.left[points, None]
            probes = boundary[:, None].addcmul(height[:, None], part).flatten(0, 1)
            answers.append(self._ask(points.repeat_interleave(len(part)), probes, affordable.flatten()))
        met = torch.cat([answer.reshape(len(points), -1) for answer in answers], 1).float()
        return ((met - met.mean(1, keepdim=True)) @ noise.flatten(1)).reshape(boundary.shape)

    def _step(self, points: Tensor, boundary: Tensor) -> None:
        normals, distance = self.normals[points], _length(boundary - self.region.x[points])
        step = normals * per_row(distance / math.sqrt(self.turn) / _length(normals).clamp(min=1e-18), normals)
        self.ends[points], waiting = boundary, torch.ones_like(points, dtype=torch.bool)
        for halving in range(_HALVINGS):
            tried = self.domain.clip(boundary.add(step, alpha=0.5**halving))
            met = self._ask(points, tried, waiting)
            copy_where(met, points, (self.ends, tried))
            waiting &= ~met
            if not (halving and self.search.meter.runs_ahead):  # Most steps hold at once, which is worth one wait.
                if not len(rows := waiting.nonzero()[:, 0]):
                    break
                points, boundary, step, waiting = (
                    values.index_select(0, rows) for values in (points, boundary, step, waiting)
                )


def _length(move: Tensor) -> Tensor:
    return torch.linalg.vector_norm(move.flatten(1), dim=1)
