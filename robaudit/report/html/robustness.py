"""The ledger as one bar, and accuracy against radius."""

from collections.abc import Iterator
from typing import Any

from robaudit.report.html.calibration import reliability
from robaudit.report.html.charts import Axis, Series, chart, figures, split
from robaudit.report.html.parts import records, remark, tiles, titled
from robaudit.report.markup import Html, tag
from robaudit.report.wording import latency
from robaudit.result.report import ClaimReport
from robaudit.spec.claim import DROP
from robaudit.spec.perturbation import show_number

_STATUSES = ("certified", "undecided", "broken", "misclassified", "abstained", "error")
_SIDES = {"attacked_accuracy": "attacked: an upper bound", "certified_accuracy": "certified: a lower bound"}


def draw_robustness(claim: ClaimReport) -> Iterator[Html | None]:
    details = claim.details
    widest = [name for name in claim.metrics if name.startswith("attacked_accuracy") and not name.endswith(DROP)][-1]
    yield tiles(claim, ["clean_accuracy", widest, widest.replace("attacked", "certified"), "mean_queries"])
    methods = ", ".join(f"{method} {count:,}" for method, count in details["decided_by"].items())
    yield titled(
        f"{claim.n:,} points by status{widest.removeprefix('attacked_accuracy').replace('@', ', at eps ')}",
        split({status: details["statuses"].get(status, 0) for status in _STATUSES}),
        remark(f"Decided by: {methods or 'no method'}. Undecided points are neither broken nor proved."),
    )
    radii = {bound: found["curve"] for bound, found in details.get("l2_radii", {}).items() if found["curve"]}
    rungs = [rung | {"eps": show_number(rung["eps"])} for rung in details.get("curve", ())]
    curve = [_by_eps(details["curve"]), tag("figure", records(rungs))] if rungs else []
    yield figures(*curve, _by_radius(radii) if radii else None)


def draw_side_effects(claim: ClaimReport) -> Iterator[Html | None]:
    if "calibration" in claim.details:
        yield figures(reliability({"clean inputs": claim.details["calibration"]["bins"]}))
    if claim.details.get("latency_ms"):
        yield remark(latency(claim))


def _by_eps(curve: list[dict[str, Any]]) -> Html:
    radii = [rung["eps"] for rung in curve]
    series = [Series(name, radii, [rung[key] for rung in curve]) for key, name in _SIDES.items()]
    return chart("Accuracy against radius", Axis.covering("eps", radii), Axis("accuracy"), series, band=True)


def _by_radius(curves: dict[str, list[dict[str, Any]]]) -> Html:
    series = [
        Series(bound.replace("_", "-"), [row["radius"] for row in rows], [row["certified_accuracy"] for row in rows])
        for bound, rows in curves.items()
    ]
    radii = Axis.covering("L2 radius", (radius for one in series for radius in one.x))
    return chart("Certified accuracy by smoothing", radii, Axis("accuracy"), series)
