"""A claim's findings and verdict, worked out again from its stored evidence."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from robaudit.api.baseline import Baseline
from robaudit.api.diff import Side
from robaudit.api.rewording import changed_figures, is_prose, unknown_figures
from robaudit.execution.inputs import own_code
from robaudit.result.evidence import Evidence
from robaudit.result.report import ClaimReport, Report
from robaudit.result.verdict import decide
from robaudit.result.verification import Verification
from robaudit.runners import runner_for
from robaudit.spec.claim import DROP, Claim

_COMPARED = {"verdict", "n", "metrics", "checks", "statement", "per_class", "details", "exclusions", "baseline"}
_ROUNDING = 1e-9
_SHOWN_LENGTH = 80


def recount(
    claim: Claim, report: Report, stated: ClaimReport, evidence: Evidence, baseline: Baseline | None
) -> Verification:
    """Each place where the report says something else than its evidence. Without a baseline, drops stand as stated."""
    findings = runner_for(claim.kind).summarize(claim, evidence)
    if stated.baseline and not baseline:
        findings.metrics |= {name: metric for name, metric in stated.metrics.items() if name.endswith(DROP)}
    verdict, checks = decide(claim, findings)
    again = stated.model_copy(update=vars(findings) | {"verdict": verdict, "checks": checks})
    if stated.baseline and baseline:
        again = baseline.judge_claim(claim, Side(report, again, evidence.tables.get("points")))
    said, found = (from_json(one.model_dump_json(include=_COMPARED)) for one in (stated, again))
    comparison = _Comparison(report.source == own_code(), json.dumps([found, report.spec, evidence.facts]))
    comparison.compare("", said, found)
    for note in (note for note in again.diagnostics if note not in stated.diagnostics):
        alike = [one.message for one in stated.diagnostics if one.code == note.code and one not in again.diagnostics]
        if comparison.word_for_word:
            comparison.found.problems.append(f"the diagnostic {note.code} is left out")
        else:
            comparison.compare(f"the diagnostic {note.code}", " ".join(alike) or None, note.message)
    return comparison.found


@dataclass
class _Comparison:
    word_for_word: bool
    """The report names this very source. Any other may have worded it otherwise, and have had less to say."""
    supported: str
    """Holds every figure that the evidence gives."""
    found: Verification = field(default_factory=Verification)

    def compare(self, place: str, stated: Any, found: Any) -> None:
        if stated == found:
            return
        if not self.word_for_word and is_prose(found) and (stated is None or type(stated) is type(found)):
            self._compare_prose(place, *(_joined(text or "") for text in (stated, found)))
        elif isinstance(stated, list) and isinstance(found, list):
            self.compare(place, *({str(at): item for at, item in enumerate(side)} for side in (stated, found)))
        elif isinstance(stated, dict) and isinstance(found, dict):
            for key in stated | found:
                inner = f"{place}.{key}" if place else key
                if key in stated or key.isdecimal() or self.word_for_word:
                    self.compare(inner, stated.get(key), found.get(key))
                else:
                    self.found.on_trust.append(f"this robaudit also gives {inner}, which the report lacks.")
        elif isinstance(stated, float) and isinstance(found, float) and _are_close(stated, found):
            return
        elif max(len(repr(stated)), len(repr(found))) > _SHOWN_LENGTH:
            self.found.problems.append(f"{place} is not what the spec and the evidence give")
        else:
            self.found.problems.append(f"{place} is {stated!r} in the report, but {found!r} by the evidence")

    def _compare_prose(self, place: str, stated: str, found: str) -> None:
        if changed := changed_figures(stated, found):
            self.found.problems += [f"{place} says {old} where the evidence gives {new}" for old, new in changed]
            return
        if unknown := unknown_figures(stated, self.supported + found):
            self.found.skipped.append(f"{place} gives {', '.join(unknown)}, which is not found in the evidence")
        self.found.on_trust.append(
            f"the words of {place} were not checked, since another robaudit wrote them. This one says: {found}"
        )


def _joined(text: str | list[Any]) -> str:
    return text if isinstance(text, str) else " ".join(map(str, text))


def _are_close(stated: float, found: float) -> bool:
    return math.isclose(stated, found, rel_tol=_ROUNDING, abs_tol=_ROUNDING**2)
