"""What the evidence shows, before any bar is applied."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

from robaudit.withholding import for_report

Range = tuple[float, float]


class Record(BaseModel):
    # JSON has no infinity: it is written as the string "Infinity", which reads back as a float.
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="strings")


class Metric(Record):
    """A measured value, and the values that the evidence leaves possible. Verdicts use only the latter."""

    value: float | None
    """None where the metric is undefined, which never passes."""
    count: int | None = None
    of: int | None = None
    interval: Range | None = None
    """The confidence interval of `value` over the population."""
    allowed: Range | None = None
    """What the true value may be on these points. Default: exactly `value`."""
    allowed_in_population: Range | None = None
    """The same for the population. Default: `allowed` widened to cover `interval`; unknown if there is none."""
    reason: str | None = None
    """Why the metric is undefined, or why `allowed` is more than one value."""


class Diagnostic(Record):
    code: str
    """A stable name for programs, such as `masked_gradients`."""
    level: Literal["info", "warning"] = "warning"
    message: Annotated[str, AfterValidator(for_report)]


@dataclass
class Findings:
    n: int
    statement: str
    """One paragraph: what holds, for which pipeline, set, attacker and population."""
    metrics: dict[str, Metric]
    per_class: list[dict[str, Any]] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    exclusions: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else the kind of claim reports (curves, bins, tables), as plain JSON values."""
