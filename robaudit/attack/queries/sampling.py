"""Random members of the set. Where a set has few dimensions, an attacker who sees answers only can do little better."""

import torch
from torch import Generator, Tensor

from robaudit.attack.queries.search import QuerySearch
from robaudit.threat.region import Region
from robaudit.threat.transforms import Transform

_METHOD = "sampling"
_REDRAWN = 0.2


def sample_members(search: QuerySearch, queries: int) -> None:
    region, generator = search.region, search.generator
    cells = shuffled_grid(region, queries, generator) if isinstance(region, Transform) else ()
    states = region.origin().clone()
    for turn, points in enumerate(search.turns(queries)):
        if turn < len(cells):
            tried = cells[turn].expand(len(points), -1)
        else:
            tried = _member(region[points], states[points], turn, generator)
        states[points] = tried
        search.attempt(points, tried, _METHOD)


def _member(region: Region, previous: Tensor, turn: int, generator: Generator) -> Tensor:
    """In turn an extreme member, a variation of it, and one from anywhere."""
    if turn % 3 == 2:
        return region.sample(generator)
    return region.mutate(previous, _REDRAWN, generator) if turn % 3 else region.mutate(region.origin(), 1.0, generator)


def shuffled_grid(region: Transform, size: int, generator: Generator) -> Tensor:
    """At most `size` parameter rows: the coarsest grid, which has the corners, and then a fine one."""
    grids = [region.grid(cells) for cells in (1, max(1, size // 2))]
    shuffled = [grid[torch.randperm(len(grid), generator=generator, device=grid.device)] for grid in grids]
    return torch.cat(shuffled)[:size]
