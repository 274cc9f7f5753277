"""The reliability diagram, the repaired models beside the raw one, and the latency."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from robaudit.report.tables import number_table
from robaudit.report.wording import latency
from robaudit.result.report import ClaimReport

_WIDTH = 30
_COMPARED = {
    "ece": "ece",
    "smooth_ece": "smooth",
    "signed_gap": "gap",
    "nll": "nll",
    "brier": "brier",
    "accuracy": "accuracy",
    "total_variation": "TV",
}


def draw_calibration(claim: ClaimReport) -> RenderableType:
    return Group(_diagram(claim), *([_repairs(claim)] if claim.details["calibrators"] else []))


def draw_latency(claim: ClaimReport) -> RenderableType:
    return Text(latency(claim))


def _diagram(claim: ClaimReport) -> Table:
    table = number_table("bin", "rows", "predicted", "observed")
    table.add_column("# observed, | predicted", no_wrap=True)
    for row in claim.details["bins"]:
        if row["count"]:
            numbers = f"{row['count']:,}", f"{row['predicted']:.3f}", f"{row['observed']:.3f}"
            table.add_row(f"{row['from']:.3f}-{row['to']:.3f}", *numbers, _bar(row))
    return table


def _bar(row: dict[str, Any]) -> Text:
    """Red where the prediction lies outside the interval of the observed rate."""
    cells = list(("#" * round(row["observed"] * _WIDTH)).ljust(_WIDTH, "."))
    cells[max(0, round(row["predicted"] * _WIDTH) - 1)] = "|"
    low, high = row["interval"]
    return Text("".join(cells), "" if low <= row["predicted"] <= high else "red")


def _repairs(claim: ClaimReport) -> Table:
    shown = {name: heading for name, heading in _COMPARED.items() if name in claim.metrics}
    table = number_table("", *shown.values(), "changed", "T")
    for name, details in {"raw": {}, **claim.details["calibrators"]}.items():
        prefix = "" if name == "raw" else f"{name}."
        values = [claim.metrics[prefix + metric].value or 0.0 for metric in shown]
        changed = claim.metrics.get(f"{prefix}changed_predictions")
        table.add_row(
            name,
            *(f"{value:.4f}" if abs(value) < 10 else f"{value:.1f}" for value in values),
            f"{changed.value:.0f}" if changed else "",
            f"{details['temperature']:.4g}" if "temperature" in details else "",
        )
    return table
