"""The report: one versioned record of what was asked, what was found and what that means."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from robaudit.result.changes import ClaimDiff
from robaudit.result.findings import Diagnostic, Metric, Record

Verdict = Literal["pass", "refuted", "inconclusive", "measured", "error"]
_FIRST_THAT_APPLIES = (130, 1, 2, 4, 3, 0)


class Cost(Record):
    """All the work on a claim, without start-up. Passes count samples, not batches."""

    forward_passes: int = 0
    backward_passes: int = 0
    cpu_seconds: float = 0.0
    wall_seconds: float = 0.0


class Check(Record):
    metric: str
    require: str
    verdict: Literal["pass", "refuted", "inconclusive"]
    allowed: tuple[float, float] | None = None
    """The range of values that the evidence allows, which is what the bar was compared with."""
    reason: str | None = None


class ClaimReport(Record):
    name: str
    kind: str
    verdict: Verdict
    n: int = 0
    statement: str
    metrics: dict[str, Metric] = Field(default_factory=dict)
    checks: list[Check] = Field(default_factory=list)
    cost: Cost = Field(default_factory=Cost)
    reused: Cost | None = None
    """What the work that was taken from the cache had cost. It is not part of `cost`."""
    labels: str | None = None
    """A hash of the audited points' rows and labels."""
    per_class: list[dict[str, Any]] = Field(default_factory=list)
    diagnostics: list[Diagnostic] = Field(default_factory=list)
    exclusions: list[str] = Field(default_factory=list)
    details: dict[str, Any] = Field(default_factory=dict)
    evidence: dict[str, str] = Field(default_factory=dict)
    """Paths relative to the report's folder."""
    evidence_hashes: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each of those files, by path."""
    baseline: ClaimDiff | None = None
    bad_input: bool = False
    """With the verdict `error`: the cause lies in the spec or its files, not in robaudit."""


class Report(Record):
    schema_version: Literal[1] = 1
    name: str
    verdict: Verdict
    pipeline: dict[str, Any] | None = None
    claims: list[ClaimReport]
    spec: dict[str, Any]
    """The spec with overrides applied, defaults filled in and paths made absolute."""
    spec_hash: str = ""
    seed: int
    hashes: dict[str, str]
    """The SHA-256 of each input file that was read, by path."""
    versions: dict[str, str]
    source: str | None = None
    """A hash of the source of the robaudit that wrote the report, and so chose its words."""
    device: str

    def asked(self, claim: ClaimReport) -> dict[str, Any]:
        """The claim as the resolved spec has it."""
        return next((entry for entry in self.spec.get("claims", ()) if entry.get("name") == claim.name), {})

    @property
    def is_public(self) -> bool:
        """Whether pages may show inputs and witnesses."""
        return self.spec.get("data", {}).get("public") is True

    @property
    def root(self) -> str:
        """The deepest folder that held all the inputs and the spec. Empty if no file was read."""
        folders = [Path(path).parent for path in self.hashes if Path(path).is_absolute()]
        return os.path.commonpath(folders) if folders else ""

    @property
    def exit_code(self) -> int:
        if self.verdict != "refuted" and any(claim.bad_input for claim in self.claims):
            return 2
        return {"refuted": 1, "error": 4, "inconclusive": 3, "pass": 0, "measured": 0}[self.verdict]


def combined(exit_codes: Iterable[int]) -> int:
    return min(exit_codes, key=_FIRST_THAT_APPLIES.index)
