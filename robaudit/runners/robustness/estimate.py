"""One batch through a claim's pipeline, and what the whole claim would then cost."""

import time
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from robaudit.attack.stages import SCHEDULES
from robaudit.certification.prove import Method, pass_cost
from robaudit.certification.prove import work as proof_passes
from robaudit.pipeline.decision import Decision
from robaudit.result.findings import Diagnostic
from robaudit.runners.near_chance import near_chance
from robaudit.runners.robustness.plan import Plan
from robaudit.runners.robustness.proofs import MEMBERS_ALLOWED
from robaudit.runners.robustness.refinement import REFINEMENTS, allowance
from robaudit.runners.robustness.shards import ShardWork

_BATCH = 64
GRADIENT_PASSES = 2.5
"""A forward and a backward pass, in forward passes."""
_FEWEST_QUERIES = 20


@dataclass(frozen=True)
class Estimate:
    points: int
    tried: int
    right: int
    seconds_a_pass: float
    passes: tuple[float, float] | None
    """If each right point falls at once, and if each takes every budget in full. None where draws decide it."""
    notes: list[Diagnostic]


def estimate(work: ShardWork) -> Estimate:
    plan, data = work.plan, work.data
    size = min(len(data), _BATCH, len(work.shards[0].data))
    spread = data[np.linspace(0, len(data) - 1, size, dtype=int)].in_memory()
    start = time.perf_counter()
    with work.generators.seeded(plan.seed):
        scores = plan.scorer(torch.from_numpy(spread.x).to(plan.pipeline.device)).cpu()
    seconds = (time.perf_counter() - start) / size
    answers = Decision(plan.pipeline.decision, plan.pipeline.reject)(scores).numpy()
    right = int((answers == spread.y).sum())
    least, most = (len(data) * (1 + max(1, right) / size * passes) for passes in _passes_a_point(plan))
    notes = work.notes + near_chance(spread.y, answers, plan.scorer.classes)
    return Estimate(len(data), size, right, seconds, None if work.sampling else (least, most), notes)


def _passes_a_point(plan: Plan) -> tuple[float, float]:
    claim = plan.claim
    proofs = 0.0
    for method in plan.bounds_methods:
        assert plan.graph
        refining = allowance(plan.graph, claim.certify.effort) / pass_cost(plan.graph)
        proofs += refining if method in REFINEMENTS else proof_passes(plan.graph, cast(Method, method))
    if claim.certify.method == "auto" and any(getattr(one, "norm", "l0") == "l0" for one in claim.sets):
        proofs += MEMBERS_ALLOWED[claim.certify.effort]  # The set may be small enough to try all its members.
    if plan.attacker and (claim.access.level != "white_box" or plan.pipeline.opaque):
        return min(_FEWEST_QUERIES, plan.attacker.cap), plan.attacker.cap + proofs
    schedule, rivals = SCHEDULES[claim.attack.effort], plan.scorer.classes - 1
    steps = sum(one.runs * one.steps * max(1, min(one.rivals, rivals)) for one in (schedule.opening, *schedule.stages))
    costs = {
        "auto": GRADIENT_PASSES * steps + schedule.queries,
        "pgd": GRADIENT_PASSES * claim.attack.steps * claim.attack.restarts,
        "fgsm": GRADIENT_PASSES,
        "none": 0,
    }
    attacks = sum(costs.get(method, plan.attacker.cap if plan.attacker else 0) for method in claim.attack.method)
    return min(attacks, 1 + GRADIENT_PASSES), (attacks + proofs) * len(claim.sets) * len(claim.suffixes).bit_length()
