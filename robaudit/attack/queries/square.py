"""Square, for an attacker who sees scores: change a window of the state, and keep that if it is nearer to success."""

import math

import torch
from torch import Tensor

from robaudit.attack.coordinates import Sweep
from robaudit.attack.queries.patience import Patience
from robaudit.attack.queries.sampling import shuffled_grid
from robaudit.attack.queries.search import QuerySearch
from robaudit.attack.queries.tile_moves import Mover, bumps, flips
from robaudit.attack.queries.walk import Walk
from robaudit.attack.random_search import shrinking
from robaudit.threat.balls import L2, Linf
from robaudit.threat.patch import Patch
from robaudit.threat.tabular import Tabular
from robaudit.threat.transforms import Transform
from robaudit.threat.windows import coarsest_side, tile_signs

_FLAT_SHARE = 0.9
_FLAT_REVIEW = 16
"""Flat scores are told after so many queries, or after an eighth of them all if that is more."""
_RUN_LENGTH = 20
"""Queries for each free parameter, before a restart."""
_FEW_LINES = 32
"""With more features, a forest gives way sooner to moves of several at once than to sweeps."""


def square(search: QuerySearch) -> Tensor:
    """Returns the open points that it left because their scores hardly ever change, and so show no way."""
    if not len(search.points):
        return search.points
    budget = int(search.meter.left[search.points].max())
    walk, mover = _begin(search, budget)
    patience = Patience(search, erratic=isinstance(search.region, L2))
    flat = torch.zeros_like(search.open)
    flat_review: float = min(budget, max(_FLAT_REVIEW, budget // 8))
    while len(walk.points):
        next(mover)
        if walk.queries >= flat_review:
            search.collect()
            flat[walk.points] = search.open[walk.points] & (walk.ties > _FLAT_SHARE * (walk.queries - 1))
            search.open &= ~flat
            flat_review = math.inf
        # Where many scores tie, slow progress says little of the distance.
        patience.review(walk.points, walk.queries, walk.nearest, walk.ties < walk.queries / 2)
        walk.shed()
    search.open |= flat
    return flat.nonzero()[:, 0]


def _begin(search: QuerySearch, budget: int) -> tuple[Walk, Mover]:
    region, generator = search.region[search.points], search.generator
    if isinstance(region, Linf):
        side = coarsest_side(region.x, budget)
        walk = Walk(search, region.steepest(tile_signs(region.x, len(region), 2 * side, generator)))
        return walk, flips(walk, side)
    if isinstance(region, L2):
        walk = Walk(search, region.origin().clone())
        return walk, bumps(walk, coarsest_side(region.x, budget))
    if (sweep := Sweep.within(region, budget)) and len(sweep.lines) <= _FEW_LINES:
        walk = Walk(search, region.origin().clone())
        return walk, _sweeps(walk, sweep)
    walk = Walk(search, region.mutate(region.origin(), 1.0, generator))
    return walk, _mutations(walk, budget)


def _sweeps(walk: Walk, sweep: Sweep) -> Mover:
    generator = walk.search.generator
    while True:
        for line in sweep.run(generator):
            walk.step(line.tries(walk.region, walk.states, generator)[:, : walk.left])
            yield
        yield from _restart(walk)


def _restart(walk: Walk) -> Mover:
    walk.forget(torch.ones_like(walk.points, dtype=torch.bool))
    walk.step(walk.region.sample(walk.search.generator)[:, None])
    yield


def _mutations(walk: Walk, budget: int) -> Mover:
    """The set's own moves, ever smaller. With few dimensions a search soon settles, so it is run again and again."""
    generator, length, scouts = walk.search.generator, budget, 0
    if isinstance(walk.region, Transform):
        for cell in shuffled_grid(walk.region, budget // 2, generator):
            walk.step(cell.expand(len(walk.points), 1, -1))
            yield
    if isinstance(walk.region, Transform | Tabular):
        length = min(budget, _RUN_LENGTH * (2 + walk.states.shape[1]))
    elif isinstance(walk.region, Patch):
        # Content that suits one place seldom wins at another, so places are first compared with plain colours.
        length = min(2 * budget // 3, _RUN_LENGTH * (2 + walk.states.shape[1] * math.prod(walk.region.size)))
        scouts = length // 2
    share = shrinking(length)
    while True:
        for spent in range(-scouts, length):
            start, part = (walk.region.origin(), 1.0) if spent < 0 else (walk.states, share(spent))
            walk.step(walk.region.mutate(start, part, generator)[:, None])
            yield
        yield from _restart(walk)
