"""Metrics from the evidence. A defence gets the figures of its worst attacker and its worst seed."""

import math
from collections.abc import Callable

import numpy as np

from robaudit.result.evidence import Evidence
from robaudit.result.findings import Findings, Metric, Range
from robaudit.runners.federated.comparison import compare
from robaudit.runners.federated.results import Result, attacked, empty_control, read_results, unattacked
from robaudit.runners.federated.wording import EXCLUSIONS, diagnostics, statement
from robaudit.runners.metrics import proportion
from robaudit.runners.worst_class import with_unseen_classes, worst_class
from robaudit.spec.federated import FederatedClaim
from robaudit.stats.intervals import difference_interval, interval


def summarize(claim: FederatedClaim, evidence: Evidence) -> Findings:
    results, sizes = read_results(claim, evidence), evidence.arrays["classes"]["sizes"]
    empty = empty_control(claim, results)
    metrics = _controls(claim, results, sizes)
    for name in claim.defenses:
        own = _defense(claim, attacked(results, name), results, sizes, empty)
        metrics |= {f"{name}.{key}": metric for key, metric in own.items()}
        metrics[f"worst_class.{name}.validation_accuracy"] = _worst_class(claim, attacked(results, name), sizes)
    return Findings(
        n=int(sizes.sum()),
        statement=statement(claim, evidence.facts, metrics, results),
        metrics=metrics,
        per_class=_per_class(claim, results, sizes),
        diagnostics=diagnostics(claim, results, metrics),
        exclusions=list(EXCLUSIONS),
        details=compare(claim, evidence, results),
    )


def _controls(claim: FederatedClaim, results: list[Result], sizes: np.ndarray) -> dict[str, Metric]:
    base, undefended = sizes[claim.backdoor.base_class], attacked(results, None)
    lost = _first_unfinished(undefended)
    metrics = {"undefended_backdoor_accuracy": _worst(max, _counts(undefended, "backdoor"), base, claim, lost)}
    if claim.unattacked != "none":
        clean = [result for result in results if not result.run.attacker and result.run.defense is None]
        lost = _first_diverged(clean)
        metrics["unattacked_backdoor_accuracy"] = _worst(max, _counts(clean, "backdoor"), base, claim, lost)
        metrics["unattacked_validation_accuracy"] = _worst(min, _counts(clean, "validation"), sizes.sum(), claim, lost)
    return metrics


def _defense(
    claim: FederatedClaim, runs: list[Result], results: list[Result], sizes: np.ndarray, empty: str | None
) -> dict[str, Metric]:
    base, unfinished = sizes[claim.backdoor.base_class], _first_unfinished(runs)
    doubt = "; ".join(filter(None, [unfinished or next(filter(None, (run.doubt for run in runs)), None), empty]))
    finished = [run for run in runs if not run.diverged]
    late = [run.accuracy["backdoor_count"][4 * run.accuracy["round"] > 3 * claim.training.rounds] for run in finished]
    flips = np.concatenate([run.rounds["flipped_share"][run.rounds["threshold"] > 0] for run in runs])
    dropped = max(int(run.rounds["dropped"].sum()) for run in runs)
    metrics = {
        "backdoor_accuracy": _worst(max, _counts(runs, "backdoor"), base, claim, doubt),
        "peak_backdoor_accuracy": _worst(max, [count for counts in late for count in counts], base, claim, doubt),
        "validation_accuracy": _worst(min, _counts(runs, "validation"), sizes.sum(), claim, unfinished),
        "base_class_accuracy": _worst(min, _counts(runs, "base_class"), base, claim, unfinished),
        "flipped_share": _of_training(float(flips.mean()) if flips.size else 0.0, (0.0, 1.0), runs),
        "dropped_updates": _of_training(dropped, (dropped, math.inf), runs),
    }
    if claim.unattacked != "none":
        metrics["accuracy_drop"] = _accuracy_drop(claim, runs, results, int(sizes.sum()))
    return metrics


def _of_training(value: float, with_lost_rounds: Range, runs: list[Result]) -> Metric:
    """No test image has a part in it, so it is the same for the population."""
    if lost := _first_diverged(runs):
        return Metric(value=value, allowed=with_lost_rounds, allowed_in_population=with_lost_rounds, reason=lost)
    return Metric(value=value, allowed_in_population=(value, value))


def _first_diverged(runs: list[Result]) -> str | None:
    return _first_unfinished([run for run in runs if run.diverged])


def _first_unfinished(runs: list[Result]) -> str | None:
    return next(filter(None, (run.unfinished for run in runs)), None)


def _counts(runs: list[Result], figure: str) -> list[int]:
    return [int(run.last(f"{figure}_count")) for run in runs if not run.diverged]


def _worst(
    pick: Callable[[list[int]], int], counts: list[int], of: int, claim: FederatedClaim, doubt: str | None
) -> Metric:
    """With a doubt, the true worst may be anything worse than what was seen."""
    if not counts:
        return Metric(value=None, reason=doubt)
    count = pick(counts)
    allowed = ((count, of) if pick is max else (0, count)) if doubt else None
    metric = proportion(count, of, claim.confidence, allowed=allowed, reason=doubt or None)
    # That some run is this bad in the population rests on the worst of many, so that end shares its risk among them.
    low, high = interval(count, of, 1 - (1 - claim.confidence) / len(counts))
    assert metric.allowed_in_population
    least, most = metric.allowed_in_population
    return metric.model_copy(update={"allowed_in_population": (low, most) if pick is max else (least, high)})


def _worst_class(claim: FederatedClaim, runs: list[Result], sizes: np.ndarray) -> Metric:
    correct, doubt = [run.correct for run in runs if not run.diverged], _first_unfinished(runs)
    if not correct:
        return Metric(value=None, reason=doubt)
    seen = sizes > 0
    metric = worst_class(np.array(correct)[:, seen].ravel(), np.tile(sizes[seen], len(correct)), claim.confidence)
    if doubt:
        metric = metric.model_copy(update={"allowed": (0.0, metric.value), "reason": doubt})
    return with_unseen_classes(metric, int((~seen).sum()))


def _accuracy_drop(claim: FederatedClaim, runs: list[Result], results: list[Result], of: int) -> Metric:
    """Against the same seed's training with neither attack nor defence."""
    pairs, doubt = [], _first_unfinished(runs)
    for run in runs:
        clean = unattacked(results, run.run.repeat)
        if clean is None or clean.unlearnt:
            doubt = doubt or "without any attack the model diverges or learns nothing, so there is nothing to lose"
        if clean and not run.diverged:
            pairs.append((int(clean.last("validation_count")), int(run.last("validation_count"))))
    if not pairs:
        return Metric(value=None, reason=doubt)
    drop = max(before - after for before, after in pairs) / of
    level = 1 - (1 - claim.confidence) / len(pairs)
    ends = [difference_interval((before, of), (after, of), level) for before, after in pairs]
    low, high = map(max, zip(*ends, strict=True))
    return Metric(value=drop, interval=(low, high), allowed=(drop, 1.0 if doubt else drop), reason=doubt)


def _per_class(claim: FederatedClaim, results: list[Result], sizes: np.ndarray) -> list[dict[str, object]]:
    finished = {name: [run.correct for run in attacked(results, name) if not run.diverged] for name in claim.defenses}
    worst = {name: np.min(correct, axis=0) for name, correct in finished.items() if correct}
    return [
        {"label": label, "n": int(sizes[label])}
        | {f"{name}.validation_accuracy": float(correct[label] / sizes[label]) for name, correct in worst.items()}
        for label in np.flatnonzero(sizes).tolist()
    ]
