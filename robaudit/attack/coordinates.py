"""Search on a table without gradients: try a spread of one feature's values at once, keep the best, go to the next.

It finds the narrow ranges of a tree ensemble, which random moves pass over, and asks the model in few, wide batches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from robaudit.attack.search import Search
from robaudit.pipeline.device import copy_where
from robaudit.threat.region import Region
from robaudit.threat.tabular import Tabular
from robaudit.threat.windows import uniform

_LEAST_LEVELS, _MOST_LEVELS, _MOST_CATEGORIES = 3, 8, 16
"""In one round."""
_SWEEPS = 3
"""Through all the features, before a restart."""


@dataclass(frozen=True)
class Line:
    """One round: the tries differ from their state in one feature."""

    columns: Tensor
    width: int
    places: Tensor | None = None
    """(width, columns), from 0 at the lower end of the budget to 1 at the upper. Else both ends, and draws between."""

    def tries(self, region: Region, states: Tensor, generator: Generator) -> Tensor:
        """(points, width, features)."""
        assert isinstance(region, Tabular)
        places = self.places
        if places is None:
            strata = torch.arange(-1, self.width - 1, device=states.device)[:, None]
            places = (strata + uniform(states, generator, len(states), self.width, 1)) / (self.width - 2)
        # The first of equal tries is kept, so their order is drawn, to wander over plateaus.
        places = places[..., torch.randperm(self.width, generator=generator, device=states.device), :]
        lower, upper = (end.index_select(1, self.columns)[:, None] for end in (region.lower, region.upper))
        values = lower.lerp(upper, places.clamp(0, 1)).clamp(lower, upper)
        return states[:, None].repeat(1, self.width, 1).index_copy_(2, self.columns, values)


@dataclass(frozen=True)
class Sweep:
    lines: list[Line]

    @classmethod
    def within(cls, region: Region, queries: int) -> "Sweep | None":
        """None if the queries do not pay for one run: random moves of many features at once then get further."""
        if not isinstance(region, Tabular):
            return None
        spans = (region.upper - region.lower).amax(0)
        for group in region.groups:
            spans[group] = 0
        numbers = spans.nonzero()
        left = queries // _SWEEPS - sum(map(len, region.groups))
        levels = min(_MOST_LEVELS, left // len(numbers)) if len(numbers) else _MOST_LEVELS
        if left < 0 or levels < _LEAST_LEVELS or not (len(numbers) or region.groups):
            return None
        counts = torch.where(region.whole, spans + 1, math.inf)[numbers[:, 0]].tolist()
        lines = [
            Line(column, int(count), torch.linspace(0, 1, int(count), device=column.device)[:, None])
            if count <= levels
            else Line(column, levels)
            for column, count in zip(numbers, counts, strict=True)
        ]
        for group in region.groups:
            for some in torch.arange(len(group), device=group.device).split(_MOST_CATEGORIES):
                lines.append(Line(group, len(some), F.one_hot(some, len(group)).to(spans.dtype)))
        return cls(lines)

    @property
    def queries(self) -> int:
        """Of one run."""
        return _SWEEPS * sum(line.width for line in self.lines)

    @property
    def widest(self) -> int:
        return max(line.width for line in self.lines)

    def run(self, generator: Generator) -> Iterator[Line]:
        order = torch.randperm(len(self.lines), generator=generator, device=generator.device).tolist()
        return (self.lines[place] for place in _SWEEPS * order)


def keep_best(states: Tensor, gaps: Tensor, tries: Tensor, tried: Tensor) -> None:
    """Each run takes its best try, in place, unless that is worse. `tried` has the gaps of the tries."""
    (lowest, which), rows = tried.min(1), torch.arange(len(states), device=states.device)
    copy_where(lowest <= gaps, rows, (states, tries[rows, which]), (gaps, lowest))


@torch.no_grad()
def coordinate_search(search: Search, sweep: Sweep, queries: int) -> None:
    """A point's runs go side by side, each from a random member of the set."""
    for runs in search.points.repeat(queries // sweep.queries).split(max(1, search.batch // sweep.widest)):
        if not len(points := runs[search.open[runs]]):
            continue
        region, rows = search.region[points], torch.arange(len(points), device=points.device)
        states, gaps = region.sample(search.generator), torch.full_like(search.clean[points, 0], torch.inf)
        for line in sweep.run(search.generator):
            tries = line.tries(region, states, search.generator)
            scores = search.model(region.render(tries.flatten(0, 1)))
            tried = search.nearest_gap(scores, points.repeat_interleave(line.width))
            keep_best(states, gaps, tries, tried.view(-1, line.width))
        order = gaps.argsort(descending=True, stable=True)
        won = order[gaps[order] <= 0]
        # The judge takes one candidate a point: the last in this order, which is the clearest.
        best = rows[list(dict(zip(points[won].tolist(), won.tolist(), strict=True)).values())]
        search.propose(points[best], states[best], "square")
