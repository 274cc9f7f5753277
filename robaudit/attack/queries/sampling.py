"""Random members of the set. Where a set has few dimensions, an attacker who sees answers only can do little better."""

import torch
from torch import Generator, Tensor

from robaudit.attack.queries.search import QuerySearch
from robaudit.threat.region import Region
from robaudit.threat.tabular import Tabular
from robaudit.threat.transforms import Transform

_METHOD = "sampling"
_REDRAWN = 0.2


def sample_members(search: QuerySearch, queries: int) -> None:
    region, generator = search.region, search.generator
    if isinstance(region, Tabular):
        _sample_rows(search, queries)
        return
    cells = shuffled_grid(region, queries, generator) if isinstance(region, Transform) else ()
    states = region.origin().clone()
    for turn, points in enumerate(search.turns(queries)):
        if turn < len(cells):
            tried = cells[turn].expand(len(points), -1)
        else:
            tried = _member(region[points], states[points], turn, generator)
        states[points] = tried
        search.attempt(points, tried, _METHOD)


def _sample_rows(search: QuerySearch, queries: int) -> None:
    """No draw depends on an answer, so rounds can grow. A success is charged at most a quarter more for that."""
    spent = 0
    while spent < queries and len(points := search.points):
        width = min(1 + spent // 4, queries - spent, int(search.meter.left[points].min()), search.widest(points))
        region, states, kinds = search.region[points.repeat_interleave(width)], search.region.x, []
        for turn in range(3):
            states = _member(region, states, turn, search.generator)
            kinds.append(states)
        rows = torch.arange(len(region), device=points.device)
        states = torch.stack(kinds)[(spent + rows % width) % 3, rows]
        x = region.render(states)
        won, first = search.meter.succeeds(points.repeat_interleave(width), x).view(-1, width).max(1)
        search.win_where(won, points, x[rows[::width] + first], _METHOD, states[rows[::width] + first])
        spent += width
    search.collect()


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
