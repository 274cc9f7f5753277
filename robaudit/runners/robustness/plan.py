"""What all the shards of a claim share, and one shard's case under one set."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from robaudit.attack.search import Search
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.graph.ops import Graph
from robaudit.pipeline.pipeline import Pipeline
from robaudit.result.evidence import Columns
from robaudit.runners.robustness.attacker import Attacker
from robaudit.runners.robustness.judge import Judge
from robaudit.runners.robustness.ledger import Ledger
from robaudit.runners.robustness.scoring import Scorer
from robaudit.spec.perturbation import NormBall, SingleSet
from robaudit.spec.robustness import RobustnessClaim
from robaudit.threat.goal import Goal
from robaudit.threat.meter import Meter
from robaudit.threat.region import Region
from robaudit.threat.sets import place

_ROW_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Plan:
    claim: RobustnessClaim
    pipeline: Pipeline
    scorer: Scorer
    seed: int
    graph: Graph | None
    bounds_methods: tuple[str, ...]
    """The bound propagations to try, cheapest first."""
    own_attack: Callable[..., Any] | None
    attacker: Attacker | None = None

    @property
    def proofs_may_break(self) -> bool:
        """What a proof stumbles on is a white-box witness, which refutes no claim about a more limited attacker."""
        return self.claim.access.level == "white_box"

    @property
    def points_at_once(self) -> int:
        """For a proof, which holds a row of coefficients for each point and rival."""
        return max(1, _ROW_ELEMENTS // self.scorer.classes**2)


@dataclass(frozen=True)
class Case:
    plan: Plan
    set: SingleSet
    x: Tensor
    goal: Goal
    clean: Tensor
    ledger: Ledger
    name: tuple[int, int]
    """The shard's number and the set's, for seeds."""
    meter: Meter | None = None
    """Under limited access, the one that all the sets of the shard share."""
    tried_first: Columns | None = None

    @cached_property
    def radii(self) -> Tensor:
        return self.x.new_tensor(self.set.eps if isinstance(self.set, NormBall) else [0], dtype=torch.float64)

    @cached_property
    def _widest(self) -> Region:
        return place(self.set, self.x, self.plan.pipeline.bounds)

    def region(self, rungs: Tensor | int) -> Region:
        """The set around every point: on one rung, or each point on its own."""
        if len(self.radii) == 1:
            return self._widest
        return place(
            self.set,
            self.x,
            self.plan.pipeline.bounds,
            self.radii[torch.as_tensor(rungs).clamp(0, len(self.radii) - 1)],
        )

    def search(self, rungs: Tensor | int, points: Tensor, *purpose: object) -> Search:
        """A job for an attack on the points of a mask. Each purpose has random numbers of its own."""
        plan, region = self.plan, self.region(rungs)
        generator = torch.Generator(self.x.device).manual_seed(derive_seed(plan.seed, *self.name, *purpose))
        judge = Judge(plan.scorer, region, self.goal, self.ledger, self.radii)
        return Search(
            plan.pipeline,
            region,
            self.goal,
            self.clean,
            points.clone(),
            judge,
            generator,
            plan.scorer.for_attacks.batch,
            self.ledger.notes,
        )
