"""The only verdict logic. A check passes if every value that the evidence allows meets its bar, is refuted if none
does, and is otherwise inconclusive."""

import math
from collections.abc import Iterable

from robaudit.result.findings import Findings, Metric, Range
from robaudit.result.report import Check, Verdict
from robaudit.spec.bars import parse_bar
from robaudit.spec.claim import DROP, Claim

_WORST_FIRST: tuple[Verdict, ...] = ("refuted", "error", "inconclusive", "pass", "measured")


def decide(claim: Claim, findings: Findings) -> tuple[Verdict, list[Check]]:
    checks = [
        _check(written, bar, findings.metrics.get(claim.key_of(written)), claim.scope == "population")
        for written, bar in (claim.require or {}).items()
    ]
    return worst(check.verdict for check in checks), checks


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index, default="measured")


def _check(name: str, require: str, metric: Metric | None, of_population: bool) -> Check:
    if metric is None or metric.value is None or math.isnan(metric.value):
        missing = "a drop needs --baseline" if name.endswith(DROP) else "the metric is undefined on this evidence"
        reason = (metric and metric.reason) or missing
        return Check(metric=name, require=require, verdict="inconclusive", reason=reason)
    on_sample = metric.allowed or (metric.value, metric.value)
    allowed = in_population(metric, on_sample) if of_population else on_sample
    if allowed is None or not allowed[0] <= allowed[1]:
        reason = metric.reason or "the evidence gives this metric no interval"
        return Check(metric=name, require=require, verdict="inconclusive", reason=reason)

    bar, (low, high) = parse_bar(require), allowed
    if bar.met_by(low) and bar.met_by(high):
        return Check(metric=name, require=require, verdict="pass", allowed=allowed)
    if not any(map(bar.met_by, (low, high, min(max(bar.threshold, low), high)))):
        return Check(metric=name, require=require, verdict="refuted", allowed=allowed)
    causes = [
        metric.reason,
        "the sample is too small to settle it for the population" if allowed != on_sample else None,
    ]
    reason = "; ".join([f"the evidence allows any value from {low:.4g} to {high:.4g}", *filter(None, causes)])
    return Check(metric=name, require=require, verdict="inconclusive", allowed=allowed, reason=reason)


def in_population(metric: Metric, on_sample: Range) -> Range | None:
    if metric.allowed_in_population or not metric.interval:
        return metric.allowed_in_population
    if any(map(math.isnan, metric.interval)):  # min and max would pass over it.
        return None
    return min(on_sample[0], metric.interval[0]), max(on_sample[1], metric.interval[1])
