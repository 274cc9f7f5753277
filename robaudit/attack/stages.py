"""The default attack's schedules, as data.

A *pair* is a point and one way to succeed, usually a rival class. Its *share* is the lowest gap reached so far over
its clean gap. Passes go to the pairs whose share is small, the near misses.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from robaudit.attack.pgd import FGSM, cosine

ALL = math.inf


@dataclass(frozen=True)
class Stage:
    below: float
    """Only pairs with a smaller share take part."""
    rivals: int
    """At most so many pairs of a point, the nearest first; 0 stands for one run against all the rivals at once."""
    runs: int
    steps: int
    start: Literal["clean", "best", "random"]
    softness: tuple[float, float]
    """Of the backward pass, falling geometrically within a run; 0 is the exact gradient."""
    size: tuple[float, float]
    """The first and the last step, in units of the radius, with a cosine between."""
    leaders_below: float = 0.0
    """A point's three nearest rivals take part up to this share: a single step can miss where a few more lead."""
    scouts: int = 4
    """So many of the nearest points take part whatever their share, in case shares mislead on this model."""
    noise: float = 0.0
    """Average the gradient over random inputs this far (in radii) from the iterate."""
    inertia: float = 0.0
    """The share of a step's direction that carries over to the next."""

    @property
    def is_long(self) -> bool:
        return self.steps >= 10

    def sizes(self) -> list[float]:
        return [FGSM] if self.size[0] == FGSM else cosine(*self.size, self.steps)

    def softness_at(self, step: int) -> float:
        first, last = self.softness
        return first and first * (last / first) ** (step / max(1, self.steps - 1))


@dataclass(frozen=True)
class Schedule:
    opening: Stage
    stages: tuple[Stage, ...]
    search_below: float
    """Points with a smaller share get the gradient-free search."""
    queries: int
    patience: int
    """The search leaves a point once so many queries have closed under a twentieth of its gap."""
    scatter: int
    """On a rugged set, so many short runs from random starts look for the right basin, such as a patch's place."""

    def for_rugged_set(self) -> "Schedule":
        """There a large share does not show that a pair is out of reach, and random search is a strong attack."""
        first, *later = (replace(stage, below=2 * stage.below) for stage in self.stages)
        scattered = (
            Stage(ALL, 0, self.scatter, 2, "random", (0.5, 0.2), (1, 0.5)),
            Stage(ALL, 3, self.scatter // 3, 3, "random", (0.5, 0.2), (1, 0.5)),
        )
        return replace(self, stages=(first, *scattered, *later), search_below=ALL, patience=4 * self.patience)


_OPENING = Stage(ALL, 0, 1, 5, "random", (1, 0.1), (1, 0.25))
_EACH_RIVAL = Stage(ALL, 20, 1, 1, "clean", (0.5, 0.5), (FGSM, FGSM))
_EXACT = Stage(0.05, 3, 1, 20, "best", (0, 0), (0.25, 0.01), scouts=1)

QUICK = Schedule(
    _OPENING,
    (
        replace(_EACH_RIVAL, rivals=9),
        Stage(0.5, 3, 1, 8, "best", (0.5, 0.02), (1, 0.1)),
        replace(_EXACT, steps=8),
    ),
    search_below=0.02,
    queries=256,
    patience=64,
    scatter=30,
)
STANDARD = Schedule(
    _OPENING,
    (
        _EACH_RIVAL,
        Stage(0.6, 9, 1, 3, "best", (0.5, 0.1), (1, 0.4), leaders_below=0.85),
        Stage(0.4, 9, 1, 10, "best", (0.5, 0.02), (1, 0.1)),
        Stage(0.25, 9, 1, 20, "clean", (1, 0.02), (1, 0.02)),
        Stage(0.15, 9, 2, 20, "random", (0.5, 0.02), (1, 0.02)),
        Stage(0.05, 9, 3, 40, "random", (0.25, 0.01), (2, 0.02), scouts=1),
        _EXACT,
        # On a deep net, softened gradients can lead every run to the same basin, a hair short of a break.
        Stage(0.015, 3, 2, 60, "random", (0, 0), (2, 0.005), scouts=0),
        Stage(0.004, 3, 1, 50, "best", (0, 0), (0.12, 0.004), scouts=0),
    ),
    search_below=0.1,
    queries=5000,
    patience=256,
    scatter=120,
)
_FURTHER = (
    Stage(ALL, 0, 1, 30, "random", (0, 0), (1, 0.02)),
    Stage(ALL, 9, 1, 15, "random", (0.5, 0.02), (1, 0.05)),
    Stage(0.5, 3, 2, 40, "random", (0.3, 0.01), (2, 0.02)),
    Stage(0.25, 3, 1, 100, "random", (0, 0), (2, 0.005)),
    Stage(0.2, 3, 6, 60, "random", (0.15, 0.01), (2, 0.02)),
    replace(_EXACT, below=0.2, steps=40),
)
THOROUGH = Schedule(_OPENING, STANDARD.stages + _FURTHER, search_below=0.4, queries=10_000, patience=1500, scatter=600)

SCHEDULES = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}
TRIAL = Stage(0, 1, 1, 40, "random", (0.2, 0.03), (2, 0.05), scouts=8, inertia=0.6)
"""Shows whether the nearest survivors still give way."""
PERSISTENT = (
    Stage(0.85, 9, 1, 20, "random", (0.5, 0.02), (1, 0.05), inertia=0.6),
    replace(TRIAL, below=0.5, rivals=3),
    Stage(0.35, 2, 1, 80, "random", (0, 0), (2, 0.02), inertia=0.6),
    _EXACT,
)
"""For where they do."""
AVERAGED = Stage(ALL, 0, 1, 30, "best", (0.3, 0.05), (0.5, 0.05), noise=0.5)
"""For a rough loss."""
