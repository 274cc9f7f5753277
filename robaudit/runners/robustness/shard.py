"""One shard of points, from the clean pass to its rows of evidence."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from robaudit.data.dataset import Dataset, unreadable
from robaudit.execution.cost import do_not_keep
from robaudit.execution.stopping import CutShort, checking
from robaudit.pipeline.decision import ABSTAINED, INVALID, Decision, confidence
from robaudit.result.evidence import Columns
from robaudit.result.findings import Diagnostic
from robaudit.runners.robustness.ledger import Ledger
from robaudit.runners.robustness.order import decide_points
from robaudit.runners.robustness.plan import Case, Plan
from robaudit.spec.perturbation import GeometricSet, PhotometricSet
from robaudit.threat.goal import Goal


@dataclass(frozen=True)
class Shard:
    number: int
    data: Dataset
    targets: np.ndarray | None
    tried_first: Columns | None = None

    def read(self) -> "Shard":
        return replace(self, data=self.data.in_memory())


@dataclass(frozen=True)
class ShardResult:
    points: Columns
    witnesses: Columns
    notes: list[Diagnostic]
    finished: bool = True


def place_shard(plan: Plan, shard: Shard) -> tuple[Tensor, Goal]:
    claim, pipeline = plan.claim, plan.pipeline
    x, labels = (torch.from_numpy(array).to(pipeline.device) for array in (shard.data.x, shard.data.y))
    goal = Goal(
        labels,
        None if shard.targets is None else torch.from_numpy(shard.targets).to(labels),
        claim.success.top_k,
        Decision(pipeline.decision, pipeline.reject),
        claim.success.abstention == "success",
    )
    return x, goal


def audit_shard(plan: Plan, shard: Shard, is_enough: Callable[[ShardResult], bool] | None = None) -> ShardResult:
    """`is_enough` is shown the result so far now and then, and may end the work."""
    claim = plan.claim
    x, goal = place_shard(plan, shard)
    clean = plan.scorer(x)
    alive = goal.correct(clean)
    plan.scorer.check_own(x, clean, goal, torch.ones_like(alive))

    meter = plan.attacker.meter(goal) if plan.attacker and claim.access.level != "white_box" else None
    ledgers: list[Ledger] = []
    finished = True

    def result_of(ledgers: list[Ledger], finished: bool) -> ShardResult:
        if not finished:
            ledgers = [copy.copy(ledger) for ledger in ledgers]
            for ledger in ledgers:
                ledger.unresolved = ledger.alive
        result = shard_result(plan, shard, goal.decision(clean), clean, ledgers)
        if meter:
            result.points["queries"] = _numpy(meter.spent)
        return replace(result, finished=finished)

    def look() -> bool:
        return bool(is_enough and len(claim.sets) == 1 and is_enough(result_of(ledgers, False)))

    for number, member in enumerate(claim.sets):
        ledgers.append(Ledger(x, shard.data.index, len(claim.suffixes), alive))
        case = Case(plan, member, x, goal, clean, ledgers[-1], (shard.number, number), meter, shard.tried_first)
        try:
            with checking(_now_and_then(look)):
                if finished:
                    decide_points(case)
        except CutShort:
            finished = False
            do_not_keep()
        alive = alive & (ledgers[-1].broken == ledgers[-1].rungs)
    return result_of(ledgers, finished)


def _now_and_then(should_stop: Callable[[], bool]) -> Callable[[], None]:
    """A check that asks at growing gaps, which are counted in checkpoints so that every run stops at the same one."""
    seen, due = 0, 4.0

    def check() -> None:
        nonlocal seen, due
        seen += 1
        if seen >= due:
            due = 4 + 1.25 * seen
            if should_stop():
                raise CutShort

    return check


def shard_result(plan: Plan, shard: Shard, answers: Tensor, clean: Tensor, ledgers: list[Ledger]) -> ShardResult:
    for other in ledgers[1:]:
        ledgers[0].absorb(other)
    return ShardResult(_points(plan, shard, answers, clean, ledgers[0]), _witnesses(plan, ledgers[0]), ledgers[0].notes)


def _points(plan: Plan, shard: Shard, answers: Tensor, clean: Tensor, ledger: Ledger) -> Columns:
    """The status is that on the highest rung; on a curve, two more columns give it on the others."""
    prediction, right, proved, broken = map(_numpy, (answers, ledger.alive, ledger.proved, ledger.broken))
    is_broken, is_certified = broken < ledger.rungs, proved == ledger.rungs
    status = np.select(
        [prediction == INVALID, prediction == ABSTAINED, ~right, is_broken, is_certified],
        ["error", "abstained", "misclassified", "broken", "certified"],
        "undecided",
    )
    lost = unreadable(shard.data.x)
    by = np.select(
        [lost, ~right, is_broken, is_certified], ["unreadable", "clean", ledger.broken_by, ledger.proved_by], ""
    )
    columns = {
        "index": shard.data.index,
        "label": shard.data.y,
        "prediction": prediction,
        "status": status,
        "by": by.astype(str),
        "top_class": _numpy(clean.argmax(1)),
        "confidence": _numpy(confidence(clean)),
        "witness_prediction": np.where(is_broken, _numpy(ledger.witness_prediction).astype(object), ""),
        "witness_confidence": _numpy(ledger.witness_confidence),
        "proof_slack": _numpy(ledger.slack),
        "unresolved": _numpy(ledger.unresolved & ledger.undecided).astype(np.int64),
    }
    if shard.targets is not None:
        columns["target"] = shard.targets
    if radii := plan.claim.curve:
        columns["certified_eps"] = np.array([np.nan, *radii])[proved]
        columns["broken_eps"] = np.array([*radii, np.nan])[broken]
    return columns


def _witnesses(plan: Plan, ledger: Ledger) -> Columns:
    broken = ledger.broken < ledger.rungs
    arrays = {"index": ledger.index[_numpy(broken)], "x": _numpy(ledger.witnesses[broken])}
    if any(isinstance(member, GeometricSet | PhotometricSet) for member in plan.claim.sets):
        arrays["parameters"] = _numpy(ledger.parameters[broken])
    return arrays


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
