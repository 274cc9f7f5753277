"""A later release may reword any sentence. Stored reports still verify, and an edit is caught or listed."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import robaudit
from robaudit.result import verdict
from robaudit.result.findings import Diagnostic, Metric
from robaudit.runners import runner_for
from tests.formats.test_formats import FORMATS, each_spec, result_of, stored

SPEC = FORMATS.resolve() / "1/robustness.yaml"


def reworded(value):
    """Every sentence in other words, and in another order."""
    if isinstance(value, str) and value.count(" ") > 2:
        return " ".join(f"In short, {part}" for part in reversed(re.split(r"(?<=\.) ", value)))
    if isinstance(value, list):
        return list(map(reworded, value))
    if isinstance(value, dict):
        return {key: reworded(item) for key, item in value.items()}
    return value.model_copy(update=reworded(dict(value))) if isinstance(value, Metric | Diagnostic) else value


@pytest.fixture
def later_release(monkeypatch):
    def summarize(claim, evidence):
        findings = runner_for(claim.kind).summarize(claim, evidence)
        findings = replace(findings, **reworded(vars(findings)))
        findings.metrics["something_new"] = Metric(value=0.5)
        findings.exclusions.insert(0, "One more thing is not covered.")
        findings.diagnostics.append(Diagnostic(code="new", message="A new warning is given."))
        return findings

    def decide(claim, findings):
        worst, checks = verdict.decide(claim, findings)
        return worst, [check.model_copy(update={"reason": reworded(check.reason)}) for check in checks]

    monkeypatch.setattr("robaudit.api.recount.runner_for", lambda kind: SimpleNamespace(summarize=summarize))
    monkeypatch.setattr("robaudit.api.recount.decide", decide)


@each_spec
@pytest.mark.usefixtures("later_release")
def test_a_stored_result_verifies_after_a_rewording(spec):
    found = robaudit.verify(result_of(spec), root=spec.parent)
    assert (found.problems, found.skipped) == ([], [])
    for claim in stored(spec)["claims"]:
        assert any(
            note.startswith(f"{claim['name']}: the words of statement were not checked") for note in found.on_trust
        )
    assert not any("statement" in line for line in found.checked)


def verify_edited(tmp_path, edit):
    report = stored(SPEC)
    edit(report["claims"][0])
    shutil.copytree(result_of(SPEC), tmp_path / "result")
    (tmp_path / "result/report.json").write_text(json.dumps(report))
    return robaudit.verify(tmp_path / "result", root=SPEC.parent)


def in_statement(pattern, new):
    return lambda claim: claim.update(statement=re.sub(pattern, new, claim["statement"], count=1))


@pytest.mark.parametrize("pattern", [r"(?<=gets )\d+", r"(?<=sha256:)\w{4}"])
def test_an_edited_figure_in_known_words_is_caught(tmp_path, pattern):
    found = verify_edited(tmp_path, in_statement(pattern, "1234"))
    assert found.exit_code == 1 and re.search("statement says (sha256:)?1234", found.problems[0])


def test_edited_words_are_listed_as_not_checked_beside_the_true_ones(tmp_path):
    found = verify_edited(tmp_path, in_statement("gets", "always gets"))
    (note,) = (note for note in found.on_trust if "were not checked" in note)
    assert note.endswith(stored(SPEC)["claims"][0]["statement"])


@pytest.mark.usefixtures("later_release")
@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (in_statement(r"(?<=gets )\d+", "1234"), 3),
        (lambda claim: claim["metrics"]["attacked_accuracy"].update(value=0.99), 1),
        (lambda claim: claim["checks"][0].update(require="<= 0.01"), 1),
        (lambda claim: claim["checks"].clear(), 1),
        (lambda claim: claim["per_class"].pop(), 1),
    ],
)
def test_after_a_rewording_an_edited_figure_still_does_not_verify(tmp_path, edit, code):
    assert verify_edited(tmp_path, edit).exit_code == code
