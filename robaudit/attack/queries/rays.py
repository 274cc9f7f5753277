"""RayS, for an attacker who sees answers only: flip blocks of a sign vector while its ray meets the goal ever sooner.

Each point is at a place of its own in the search, so that every round is one batch with one query for each.
"""

import math
from itertools import repeat

import torch
from torch import Tensor

from robaudit.attack.queries.patience import Patience
from robaudit.attack.queries.search import QuerySearch
from robaudit.attack.queries.starts import find_starts
from robaudit.pipeline.device import copy_where
from robaudit.threat.balls import Linf
from robaudit.threat.box import LEVEL_SLACK, Box
from robaudit.threat.region import Region, per_row
from robaudit.threat.tabular import Tabular
from robaudit.threat.windows import uniform

_ROUNDS_BETWEEN_REVIEWS = 16
_TOLERANCE = 0.003
"""Of the line search, as a share of the radius."""
_TABLE_RADII = (2, 4, 16, 256)
_TABLE_TRIES = 16
"""Random corners at each of those radii."""
_TABLE_PASSES = 3
"""On a table, a point is left to sampling once so many passes through the blocks have not shrunk its radius."""


def rays(search: QuerySearch) -> Tensor:
    """For a Linf ball, or a tabular set in units of each column's budget. Returns the points that have no start."""
    directions, lost = _table_starts(search) if isinstance(search.region, Tabular) else _ball_starts(search)
    with search.without(lost):
        _Rays(search, directions).run()
    return lost


def _ball_starts(search: QuerySearch) -> tuple[Tensor, Tensor]:
    """The way to any input that meets the goal; if it meets the goal too, the ray on which all coordinates rise."""
    starts, lost = find_starts(search)
    region, directions = search.region, starts - search.region.x
    with search.without(lost):
        points = search.points
    if len(points):
        rising = per_row(directions[points].flatten(1).abs().amax(1), starts).expand(-1, *starts.shape[1:])
        met = search.meter.succeeds(points, _reached(region[points], rising))
        directions[points[met]] = rising[met]
    return directions, lost


def _table_starts(search: QuerySearch) -> tuple[Tensor, Tensor]:
    """Corners of ever larger sets. Another row of the data would not do, since it differs in immutable columns."""
    directions, waiting = torch.zeros_like(search.region.x), search.open.clone()
    for turn, points in enumerate(search.turns(len(_TABLE_RADII) * _TABLE_TRIES, waiting)):
        tried = (uniform(directions[points], search.generator) - 0.5).sign() * _TABLE_RADII[turn // _TABLE_TRIES]
        met = search.meter.succeeds(points, _reached(search.region[points], tried), waiting[points])
        copy_where(met, points, (directions, tried), (waiting, ~met))
    return directions, waiting.nonzero()[:, 0]


def _reached(region: Region, move: Tensor) -> Tensor:
    """The input at this move from each point, which may lie outside the set but not outside the domain."""
    assert isinstance(region, Box)
    if isinstance(region, Tabular):
        move = move * region.room(move)
    return region.render(region.domain.clip(region.x + move))


class _Rays:
    """The move at radius r is clamp(direction, -r, r), so a direction may also be the way to another point."""

    def __init__(self, search: QuerySearch, directions: Tensor) -> None:
        assert isinstance(search.region, Box)
        self.search, self.region, self.directions = search, search.region, directions
        self.radii = directions.flatten(1).abs().amax(1)
        """At which each direction is known to meet the goal."""
        self.cuts = torch.full_like(self.radii, 0.5)
        """The share by which each radius tries to shrink next; below the tolerance, a flip is tried instead."""
        self.growth = torch.full_like(self.radii, 2)
        self.blocks = torch.zeros_like(search.broken)
        self.ranks = _ranks(self.region)
        self.middles, self.halves = _blocks(int(self.ranks.max()) + 1, self.ranks.device)
        self.rounds = 0

    def run(self) -> None:
        search, meter, patience = self.search, self.search.meter, Patience(self.search)
        points, moving = search.points, torch.ones_like(search.open)
        reviewed_at, reviewed = 0, self.radii.clone()
        while len(points):
            if meter.runs_ahead:
                self._walk(points, search.stride())
            else:
                self._walk(points, min(_ROUNDS_BETWEEN_REVIEWS, int(meter.left[points].min())))
            points = search.points
            distance = (self.radii[points] / self._radius(search.broken[points] - 1)).log()
            if patience.review(points, self.rounds, distance):
                points = search.points
            if isinstance(self.region, Tabular):
                if self.rounds - reviewed_at >= _TABLE_PASSES * len(self.middles) + _ROUNDS_BETWEEN_REVIEWS:
                    moving &= self.radii < reviewed
                    reviewed_at, reviewed = self.rounds, self.radii.clone()
                points = points[moving[points]]

    def _radius(self, rungs: Tensor) -> Tensor:
        if not isinstance(self.region, Linf):
            return torch.ones_like(rungs, dtype=torch.float32)
        eps, domain = self.search.radii[rungs], self.region.domain
        return ((eps / domain.level * LEVEL_SLACK).floor() * domain.level if domain.quantized else eps).float()

    def _walk(self, points: Tensor, rounds: int) -> None:
        """Some rounds of one query a point. It ends at a success that is seen, which changes the points or sets."""
        search, region, rungs = self.search, self.region[points], self.search.broken[points]
        rows = torch.arange(len(points), device=points.device)
        aimed, least = self._radius(rungs - 1), self._radius(search.lowest[points])
        wholes = self.directions, self.radii, self.cuts, self.growth, self.blocks
        directions, radii, cuts, growth, blocks = (whole[points] for whole in wholes)
        for _ in range(rounds):
            self.rounds += 1
            flipping = cuts < _TOLERANCE
            tried_radii = (radii * (1 - cuts * ~flipping)).maximum(least.minimum(radii))
            tried = self._flipped(directions, per_row(tried_radii, directions), blocks, flipping)
            inputs, asked, before = _reached(region, tried), search.mask(points), (cuts, growth, blocks)
            met = search.meter.succeeds(points, inputs, asked)

            copy_where(met & flipping, rows, (directions, tried))
            radii, blocks = tried_radii.where(met, radii), (blocks + flipping) % len(self.middles)
            # After a flip the cut doubles until it first fails, and is halved from then on, which is a bisection.
            growth = growth.where(met, 0.5).masked_fill_(flipping, 2)
            cuts = (cuts * growth).clamp_(max=0.5).where(~flipping, met * _TOLERANCE)
            if asked is not None:
                cuts, growth, blocks = map(torch.where, repeat(asked), (cuts, growth, blocks), before)
            if search.win_where(met & (tried_radii <= aimed), points, inputs, "rays"):
                break
        search.collect()
        cuts = cuts.where(search.broken[points] == rungs, cuts.clamp(min=_TOLERANCE))
        for whole, part in zip(wholes, (directions, radii, cuts, growth, blocks), strict=True):
            whole[points] = part

    def _flipped(self, directions: Tensor, reach: Tensor, blocks: Tensor, flipping: Tensor) -> Tensor:
        # 1 inside the block and 0 outside, by arithmetic, which is several times as fast as a mask.
        from_middle = (self.ranks - per_row(self.middles[blocks], reach)).abs_()
        block = from_middle.sub_(per_row(self.halves[blocks] * flipping, reach)).clamp_(-1, 0)
        moves = directions.minimum(reach).clamp_(min=-reach)
        return moves.addcmul_(block, reach.copysign(moves), value=2).clamp_(-reach, reach)


def _ranks(region: Box) -> Tensor:
    """Each coordinate's place in the order from which blocks are cut. On images it is a Z curve: blocks are compact."""
    x = region.x
    if isinstance(region, Tabular):
        movable = (region.lower < region.upper).any(0)
        return (movable.cumsum(0) * movable - 1).float()
    keys = torch.arange(x[0].numel(), device=x.device)
    if x.ndim == 4:
        height, width = x.shape[2:]
        row, column, bits = keys // width % height, keys % width, max(height, width).bit_length()
        keys = keys // (height * width) << 2 * bits
        for bit in range(bits):
            keys |= (row >> bit & 1) << 2 * bit | (column >> bit & 1) << 2 * bit + 1
    return keys.argsort().argsort().reshape(x.shape[1:]).float()


def _blocks(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each block's middle, and the distance from there to the first rank outside: the whole, its halves, and so on."""
    size = max(1, size)
    lengths = [math.ceil(size / 2**level) for level in range((size - 1).bit_length() + 1)]
    firsts = [torch.arange(0, size, length, device=device) for length in lengths]
    length = torch.cat([torch.full_like(first, length) for first, length in zip(firsts, lengths, strict=True)])
    return torch.cat(firsts) + (length - 1) / 2, (length + 1) / 2
