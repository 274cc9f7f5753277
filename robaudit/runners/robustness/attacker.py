"""What an attacker with limited access has for a whole claim: a way to the pipeline, examples and surrogates."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from robaudit.attack.queries.examples import Examples
from robaudit.attack.surrogate import Surrogate
from robaudit.errors import InputError
from robaudit.pipeline.pipeline import Pipeline
from robaudit.runners.context import Context
from robaudit.runners.robustness.scoring import Scorer
from robaudit.spec.pipeline import PipelineSpec
from robaudit.spec.robustness import QUERY_METHODS, RobustnessClaim
from robaudit.threat.goal import Goal
from robaudit.threat.meter import Meter

_WHITE_BOX_CAPS = {"quick": 1000, "standard": 5000, "thorough": 20_000}
_SMALL_BATCH = 64
"""A model that gets no larger batches has activations so large that channels-last convolutions repay their overhead."""


@dataclass(frozen=True)
class Attacker:
    scorer: Scorer
    examples: Examples
    """From all the data, whatever `where` selects."""
    surrogates: tuple[Pipeline, ...]
    cap: int
    sees_scores: bool
    on_gpu: bool
    """The model itself runs there, as one outside torch does not."""

    def meter(self, goal: Goal) -> Meter:
        return Meter(self.scorer.for_attacks, goal, self.cap, shows_scores=self.sees_scores, runs_ahead=self.on_gpu)

    def facts(self) -> dict[str, Any]:
        return {"cap": self.cap, "surrogates": [surrogate.describe() for surrogate in self.surrogates]}


def equip_attacker(claim: RobustnessClaim, context: Context, scorer: Scorer, probe: Tensor) -> Attacker | None:
    """None for a claim on which no attack goes through a meter."""
    access = claim.access
    by_queries = context.pipeline.opaque or set(claim.attack.method) & set(QUERY_METHODS)
    if access.level == "white_box" and not by_queries:
        return None
    surrogates = tuple(
        _surrogate(spec, f"claim {claim.name!r}, access.surrogates[{position}]", context, probe, scorer.classes)
        for position, spec in enumerate(access.surrogates)
    )
    cap = claim.query_cap or _WHITE_BOX_CAPS[claim.attack.effort]
    sees_scores = access.level in ("white_box", "scores")
    on_gpu = not (probe.is_cpu or context.pipeline.opaque)
    return Attacker(_fastest(scorer, probe[:1]), Examples(context.data), surrogates, cap, sees_scores, on_gpu)


def _surrogate(spec: PipelineSpec, place: str, context: Context, probe: Tensor, classes: int) -> Pipeline:
    try:
        surrogate = context.load_beside(spec)
        own_classes = surrogate.check_fits(probe)
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    if own_classes != classes:
        raise InputError(f"{place}: has {own_classes} classes, the pipeline {classes}; use one with the same classes")
    return surrogate


def _fastest(scorer: Scorer, x: Tensor) -> Scorer:
    if scorer.batch > _SMALL_BATCH:
        return scorer
    quick = replace(scorer, model=Surrogate(scorer.model))
    return quick if torch.allclose(quick(x), scorer(x), rtol=1e-4, atol=1e-5) else scorer
