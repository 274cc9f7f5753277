"""What an attack with limited access is given. Nothing here comes from the pipeline, but through the meter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch
from torch import Generator, Tensor

from robaudit.attack.queries.examples import Examples
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.device import copy_where
from robaudit.result.findings import Diagnostic
from robaudit.threat.balls import Ball
from robaudit.threat.goal import Goal
from robaudit.threat.meter import Meter
from robaudit.threat.region import Region

_LONGEST_STRIDE = 16
_ROUND_ELEMENTS = 1 << 20


@dataclass
class QuerySearch:
    """Along a curve each point aims at its largest unbroken radius, and moves down whenever it succeeds.

    Under a meter that runs ahead, the host looks at the results only after a `stride` of steps. Until then a point
    that has succeeded stays in the batch, closed, and so is charged nothing more.
    """

    meter: Meter
    goal: Goal
    region: Region
    """The set that each point aims at."""
    place: Callable[[Tensor, Tensor], Region]
    """(points, their rungs) -> the set around them."""
    radii: Tensor
    lowest: Tensor
    """Each point's lowest rung that is worth attacking."""
    broken: Tensor
    """Each point's lowest rung that needs no attack any more."""
    open: Tensor
    examples: Examples
    generator: Generator
    batch: int
    effort: str

    def __post_init__(self) -> None:
        self.witnesses, self.states = torch.empty_like(self.region.x), self.region.origin().clone()
        self.found_by = np.full(len(self.open), "", dtype=object)
        self.doubted = torch.zeros_like(self.open)
        self.notes: list[Diagnostic] = []
        self.left_early = torch.zeros_like(self.open)
        self.host_generator = self.generator
        """For the draws that decide what the host does next."""
        if not self.open.is_cpu:
            self.host_generator = Generator().manual_seed(derive_seed(self.generator.initial_seed(), "host"))
        self._held: tuple[Callable[..., None], Tensor, list[Tensor]] | None = None
        self._stride = 1

    @property
    def points(self) -> Tensor:
        """The open points that have queries left."""
        self.collect()
        return (self.open & (self.meter.left > 0)).nonzero()[:, 0]

    def going_on(self, points: Tensor) -> Tensor:
        return (self.open & (self.meter.left > 0))[points]

    def mask(self, points: Tensor) -> Tensor | None:
        """For the meter: which of these points, listed at the last look, go on. None if all are known to."""
        return self.going_on(points) if self.meter.runs_ahead else None

    def widest(self, points: Tensor) -> int:
        """So many tries for each of these points fit in one round's memory."""
        return max(1, _ROUND_ELEMENTS // (len(points) * self.region.x[0].numel()))

    def stride(self) -> int:
        """So many steps pass before the next look. They are few at first, and while points move down a curve."""
        steps = self._stride
        if self.meter.runs_ahead:
            self._stride = min(2 * steps, _LONGEST_STRIDE)
        return steps

    def turns(self, count: int, waiting: Tensor | None = None) -> Iterator[Tensor]:
        """The points of at most `count` steps, as listed at the last look; with a mask, only those still `waiting`."""
        self._stride = 1
        while count > 0 and len(points := self._listed(waiting)):
            steps = min(count, self.stride())
            yield from repeat(points, steps)
            count -= steps
        self.collect()

    def _listed(self, waiting: Tensor | None) -> Tensor:
        return self.points if waiting is None else (waiting & (self.meter.left > 0)).nonzero()[:, 0]

    def hold(self, act: Callable[..., None], met: Tensor, won: Tensor, points: Tensor, *values: Tensor) -> None:
        """Close the points that have `won`, and leave `act(*values)` for the rows that have `met` to the next look."""
        if self._held is None:
            stores = [part.new_empty(len(self.open), *part.shape[1:]) for part in values]
            self._held = act, torch.zeros_like(self.open), stores
        _, held, stores = self._held
        copy_where(met, points, (held, met), (self.open, ~won), *zip(stores, values, strict=True))

    def collect(self) -> None:
        """Act on the successes that are held."""
        if self._held is not None:
            (act, held, stores), self._held = self._held, None
            if len(points := held.nonzero()[:, 0]):
                self.open |= held
                act(*(store[points] for store in stores))

    def keep(self, points: Tensor, x: Tensor, method: str, states: Tensor | None = None) -> None:
        """Store, for the judge, inputs of the aimed set that met the goal when the meter was asked."""
        if len(points):
            self.witnesses[points] = self.region[points].settle(x)
            self.found_by[points.cpu().numpy()] = method
            if states is not None:
                self.states[points] = states

    def win(self, points: Tensor, x: Tensor, method: str, states: Tensor | None = None) -> None:
        """Keep these inputs, and close their points or aim below them."""
        if not len(points):
            return
        self.keep(points, x, method, states)
        region = self.region[points]
        if isinstance(region, Ball):
            distance = region.distance(self.witnesses[points]).minimum(region.eps)
            self.broken[points] = torch.searchsorted(self.radii, distance)
        else:
            self.broken[points] = 0
        self.open[points] = self.broken[points] > self.lowest[points]
        lower = points[self.open[points]]
        self.aim(lower, self.broken[lower] - 1)
        self._stride = 1 if len(lower) else self._stride

    def win_where(self, won: Tensor, points: Tensor, x: Tensor, method: str, *states: Tensor) -> bool:
        """`win` for the rows of a mask, now or at the next look. Returns whether a point has changed now."""

        def act(points: Tensor, x: Tensor, *states: Tensor) -> None:
            self.win(points, x, method, *states)

        if self.meter.runs_ahead:
            self.hold(act, won, won, points, points, x, *states)
        elif won.any():
            act(*(values[won] for values in (points, x, *states)))
            return True
        return False

    def attempt(self, points: Tensor, states: Tensor, method: str) -> Tensor:
        """Spend one query on one state of the aimed set for each of these points. Returns which succeed."""
        x = self.region[points].render(states)
        won = self.meter.succeeds(points, x, self.mask(points))
        self.win_where(won, points, x, method, states)
        return won

    def aim(self, points: Tensor, rungs: Tensor) -> None:
        if len(self.radii) > 1 and len(points):
            placed = self.place(points, rungs)
            for name in self.region.per_point:
                getattr(self.region, name)[points] = getattr(placed, name)

    def doubt(self, points: Tensor, code: str, message: str) -> None:
        """Leave points about which the attack has learnt nothing: its failure there is no evidence."""
        if len(points):
            self.open[points] = False
            self.doubted[points] = True
            self.note(code, message)

    def leave(self, points: Tensor) -> None:
        """Close points that the rest of their queries could not break."""
        self.left_early[points] |= self.going_on(points)
        self.open[points] = False

    @contextmanager
    def without(self, points: Tensor) -> Iterator[None]:
        """Set some open points aside."""
        self.open[points] = False
        yield
        self.open[points] = True

    def note(self, code: str, message: str) -> None:
        self.notes.append(Diagnostic(code=code, message=message))
