"""The numbers and phrases that every format shares."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from robaudit.result.changes import ClaimDiff, Shift
from robaudit.result.findings import Metric
from robaudit.result.report import Check, ClaimReport, Cost, Report
from robaudit.spec.claim import DROP

METRIC_HEADINGS = ("metric", "value", "count", "interval")
_POINTS_NAMED = 12
_VALUE_LENGTH = 300
Table = tuple[tuple[str, ...], list[tuple[str, ...]]]


def number(value: float | None, percent: bool = False) -> str:
    if value is None or math.isnan(value):
        return "undefined"
    return f"{value:.1%}" if percent else f"{value:.4g}"


def is_counted(metric: Metric) -> bool:
    return metric.count is not None and metric.of is not None


def metric_cells(metric: Metric) -> tuple[str, str, str]:
    counted = is_counted(metric)
    return (
        number(metric.value, counted),
        f"{metric.count}/{metric.of}" if counted else "",
        " to ".join(number(end, counted) for end in metric.interval or ()),
    )


def main_metrics(claim: ClaimReport) -> dict[str, Metric]:
    """Those that are checked, and those that no table of classes, calibrators, defences or changes holds."""
    checked = {check.metric for check in claim.checks}
    tabulated = "worst_class", *claim.details.get("calibrators", ()), *claim.details.get("defenses", ())
    return {
        name: metric
        for name, metric in claim.metrics.items()
        if name in checked or not (name.partition(".")[0] in tabulated or name.endswith(DROP))
    }


def span(ends: Iterable[float]) -> str:
    """With enough digits to tell a near miss from the bar."""
    return " to ".join(dict.fromkeys(f"{end:.6g}" for end in ends))


def check_finding(check: Check) -> str:
    return check.reason or f"the evidence shows {span(check.allowed or ())}"


def check_line(check: Check) -> str:
    return f"{check.metric} {check.require}: {check_finding(check)}"


def tally(report: Report) -> str:
    return count_verdicts("claim", [claim.verdict for claim in report.claims])


def count_verdicts(noun: str, verdicts: Sequence[str]) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())
    return f"{len(verdicts)} {noun}{'s' * (len(verdicts) != 1)}: {counts}"


def cost_line(claim: ClaimReport) -> str:
    reused = f"; from the cache, work of {_cost(claim.reused)}" if claim.reused else ""
    return _cost(claim.cost) + reused


def _cost(cost: Cost) -> str:
    passes = f"{cost.forward_passes:,} forward and {cost.backward_passes:,} backward passes, "
    return f"{passes if cost.forward_passes else ''}{cost.wall_seconds:.1f} s"


def diff_line(diff: ClaimDiff) -> str:
    if diff.review:
        return f"{diff.review[0].upper()}{diff.review[1:]}."
    if diff.moves is None:
        points = "its points cannot be paired"
    else:
        count = sum(move.count for move in diff.moves)
        points = f"{count:,} point{'s' * (count != 1)} changed status"
    drops = ", ".join(shift.metric for shift in diff.shifts if shift.beyond_chance)
    doubts = ", ".join(shift.metric for shift in diff.shifts if shift.in_doubt)
    return (
        f"The contract is unchanged, and {points}."
        + f" The drop in {drops} is more than chance." * bool(drops)
        + f" Points that no trusted attack has been at leave a drop in {doubts} open." * bool(doubts)
        + " The new attack is weaker than the old one, which may hide a drop." * diff.weaker_attack
    )


def diff_tables(diff: ClaimDiff) -> Iterator[Table]:
    if diff.changes:
        rows: list[tuple[str, ...]] = [(one.part, one.key, _value(one.old), _value(one.new)) for one in diff.changes]
        yield ("contract", "key", "old", "new"), rows
    shown = [shift for shift in diff.shifts if shift.lost is not None] or [
        shift for shift in diff.shifts if shift.old != shift.new
    ]
    if shown:
        headings = ("metric", "old", "new", "lost", "gained", "p of the drop")[: 3 if shown[0].lost is None else 6]
        yield headings, [_shift_cells(shift)[: len(headings)] for shift in shown]
    if diff.moves:
        rows = [(move.old, move.new, f"{move.count:,}", _some(move.points, move.count)) for move in diff.moves]
        yield ("was", "is", "points", "indices"), rows


def _shift_cells(shift: Shift) -> tuple[str, ...]:
    values = (number(value, percent=shift.lost is not None) for value in (shift.old, shift.new))
    return shift.metric, *values, str(shift.lost), str(shift.gained), f"{shift.p_value or 0:.2g}"


def _value(value: object) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _VALUE_LENGTH else text[:_VALUE_LENGTH] + "..."


def _some(points: list[int], count: int) -> str:
    return ", ".join([*map(str, points[:_POINTS_NAMED]), *["..."] * (count > _POINTS_NAMED)])


def latency(claim: ClaimReport) -> str:
    times, unit = claim.details["latency_ms"], "draw" if "monte_carlo" in claim.details else "input"
    return f"One {unit} takes {times['median']:.3g} ms (the median of {times['of']})."
