"""Square, for an attacker who sees scores: change a window of the state, and keep that if it is nearer to success."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from robaudit.attack.coordinates import Sweep, keep_best
from robaudit.attack.queries.patience import Patience
from robaudit.attack.queries.sampling import shuffled_grid
from robaudit.attack.queries.search import QuerySearch
from robaudit.attack.queries.tile_moves import Mover, bumps, flips
from robaudit.attack.queries.walk import Walk
from robaudit.attack.random_search import shrinking
from robaudit.threat.balls import L2, Linf
from robaudit.threat.patch import Patch
from robaudit.threat.region import Region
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
_WAVE_GROWTH = 8

Round = Callable[[Region, Tensor, Generator], Tensor]
"""(region, states, generator) -> tries, of shape (points, width, features)."""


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
        return walk, _runs(walk, lambda: (line.tries for line in sweep.run(generator)), sweep.queries, sweep.widest)
    walk = Walk(search, region.mutate(region.origin(), 1.0, generator))
    if isinstance(region, Tabular):
        length = min(budget, _RUN_LENGTH * (2 + walk.states.shape[1]))
        shares = list(map(shrinking(length), range(length)))
        return walk, _runs(walk, lambda: (partial(_mutated, share) for share in shares), length, 1)
    return walk, _mutations(walk, budget)


def _mutated(share: float, region: Region, states: Tensor, generator: Generator) -> Tensor:
    return region.mutate(states, share, generator)[:, None]


def _runs(walk: Walk, run: Callable[[], Iterable[Round]], queries: int, widest: int) -> Mover:
    """On a table: one run, which breaks most of what can be broken, then ever larger waves of restarts.

    A run takes so many `queries`, and at most `widest` in one round.
    """
    search, runs = walk.search, 1
    for tries_from in run():
        walk.step(tries_from(walk.region, walk.states, search.generator)[:, : walk.left])
        yield
    while True:
        runs = max(1, min(_WAVE_GROWTH * runs, math.ceil(walk.left / queries), search.widest(walk.points) // widest))
        yield from _wave(walk, run(), runs)


def _wave(walk: Walk, rounds: Iterable[Round], runs: int) -> Mover:
    """Runs from random members, side by side. The notes hold each one's state, with its gap as a last column."""
    generator = walk.search.generator
    walk.notes = F.pad(walk.wide(runs).sample(generator), (0, 1), value=math.inf).unflatten(0, (-1, runs))
    for tries_from in rounds:
        notes = walk.notes.flatten(0, 1)
        tries = tries_from(walk.wide(runs), notes[:, :-1], generator)
        together = tries.reshape(len(walk.points), -1, tries.shape[2])
        walk.step(together[:, : walk.left])
        gaps = F.pad(walk.tried, (0, together.shape[1] - walk.tried.shape[1]), value=math.inf)
        keep_best(notes[:, :-1], notes[:, -1], tries, gaps.view(tries.shape[:2]))
        yield


def _mutations(walk: Walk, budget: int) -> Mover:
    """The set's own moves, ever smaller. With few dimensions a search soon settles, so it is run again and again."""
    generator, length, scouts = walk.search.generator, budget, 0
    if isinstance(walk.region, Transform):
        for cell in shuffled_grid(walk.region, budget // 2, generator):
            walk.step(cell.expand(len(walk.points), 1, -1))
            yield
        length = min(budget, _RUN_LENGTH * (2 + walk.states.shape[1]))
    elif isinstance(walk.region, Patch):
        # Content that suits one place seldom wins at another, so places are first compared with plain colours.
        length = min(2 * budget // 3, _RUN_LENGTH * (2 + walk.states.shape[1] * math.prod(walk.region.size)))
        scouts = length // 2
    share = shrinking(length)
    while True:
        for spent in range(-scouts, length):
            start, part = (walk.region.origin(), 1.0) if spent < 0 else (walk.states, share(spent))
            walk.step(_mutated(part, walk.region, start, generator))
            yield
        walk.forget(torch.ones_like(walk.points, dtype=torch.bool))
        walk.step(walk.region.sample(generator)[:, None])
        yield
