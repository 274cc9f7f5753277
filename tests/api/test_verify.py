"""Each edit is caught, also where its author has brought the hashes in line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import robaudit
from robaudit.api.specs import plan_zoo
from robaudit.execution.hashing import hash_file, hash_values
from robaudit.spec.audit import Spec
from robaudit.spec.load import load
from tests import line
from tests.report.gallery import SPECS

FACTORY = """\
from pathlib import Path
from torch import nn

Path("ran").touch()

def build():
    return nn.Linear(4, 2)
"""


@pytest.fixture(autouse=True)
def audited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line.write_audit()
    assert line.run().exit_code == 0


def edit_report(change):
    report = line.report()
    change(report)
    Path("out/report.json").write_text(json.dumps(report))


def reseal():
    def hash_again(report):
        report["spec_hash"] = hash_values(report["spec"])
        report["hashes"] = {path: hash_file(Path(path)) for path in report["hashes"]}
        for claim in report["claims"]:
            claim["evidence_hashes"] = {path: hash_file(Path("out", path)) for path in claim["evidence"].values()}

    edit_report(hash_again)


def edit_witnesses(change):
    with np.load("out/linf/witnesses.npz") as stored:
        arrays = dict(stored)
    np.savez("out/linf/witnesses.npz", **change(arrays))


def replace_in(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def claim_of(report):
    return report["claims"][0]


def test_an_untouched_result_verifies_and_says_what_was_not_checked():
    result = line.command("verify", "out")
    assert result.exit_code == 0 and "all 10 witnesses are in the set" in result.stdout
    assert "not checked again: No attack or proof was run again" in result.stdout


EDITS = {
    "count": (
        lambda: edit_report(lambda report: claim_of(report)["metrics"]["attacked_accuracy"].update(count=28)),
        "metrics.attacked_accuracy.count is 28 in the report, but 27",
        "count is 28",
    ),
    "statement": (
        lambda: replace_in("out/report.json", "withstand any attack", "withstand any misuse"),
        "statement is not what the spec and the evidence give",
        "statement is not what the spec and the evidence give",
    ),
    "status": (
        lambda: replace_in("out/linf/points.csv", "broken", "certified"),
        "points.csv: has changed",
        "not one for each broken point",
    ),
    "wrong answer": (
        lambda: replace_in("out/linf/points.csv", "0,misclassified", "1,undecided"),
        "points.csv: has changed",
        "the clean answer differs at 1 point (0)",
    ),
    "far witness": (
        lambda: edit_witnesses(lambda arrays: arrays | {"x": arrays["x"] - np.float32(0.2)}),
        "witnesses.npz: has changed",
        "lies outside the set at 10 points",
    ),
    "harmless witness": (
        lambda: edit_witnesses(lambda arrays: arrays | {"x": np.load("points.npz")["x"][arrays["index"]]}),
        "witnesses.npz: has changed",
        "does not meet the goal at 10 points",
    ),
    "weights": (
        lambda: line.write_weights(cut=0.001),
        "weights.safetensors has changed",
        "pipeline is not the one that the evidence describes",
    ),
    "radius": (
        lambda: edit_report(lambda report: claim_of(report["spec"])["perturbation"].update(eps=[0.2])),
        "the resolved spec has changed",
        "statement is not what the spec and the evidence give",
    ),
    "bar": (
        lambda: edit_report(lambda report: claim_of(report["spec"]).update(require={"attacked_accuracy": ">= 0.9"})),
        "the resolved spec has changed",
        "verdict is 'pass' in the report, but 'refuted'",
    ),
    "selection": (
        lambda: edit_report(lambda report: report["spec"]["data"].update(limit=40)),
        "the resolved spec has changed",
        "not those that the spec selects",
    ),
    "dropped claim": (
        lambda: edit_report(lambda report: report.update(claims=[], verdict="measured")),
        "claims are not those of the spec",
        "claims are not those of the spec",
    ),
    "verdict": (
        lambda: edit_report(lambda report: report.update(verdict="measured")),
        "verdict is not the worst",
        "verdict is not the worst",
    ),
    "unlisted input": (
        lambda: edit_report(lambda report: report["hashes"].pop(str(Path("points.npz").resolve()))),
        "no matching hash of",
        "no matching hash of",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_caught(name):
    edit, plainly, resealed = EDITS[name]
    edit()
    result = line.command("verify", "out")
    assert result.exit_code == 1 and plainly in result.stdout
    reseal()
    assert resealed in "\n".join(robaudit.verify("out").problems)


@pytest.mark.parametrize("path", sorted(SPECS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_resolved_spec_is_a_spec_with_the_same_meaning(path):
    spec = plan_zoo([path], (), None)[0].spec
    assert load(Spec, spec.model_dump(mode="json", by_alias=True, exclude_none=True)).model_dump() == spec.model_dump()


def test_a_zoo_from_the_cache_is_verified_rendered_and_shared_model_by_model():
    shutil.copy("spec.yaml", "other.yaml")
    for _ in range(2):
        assert line.command("run", "spec.yaml", "other.yaml", "--out", "zoo").exit_code == 0
    assert line.command("verify", "zoo").stdout.count("VERIFIED") == 2
    assert line.command("report", "zoo", "--format", "html").stdout.count("Wrote") == 2
    shared = {file.as_posix() for file in robaudit.share("zoo", "shared")}
    assert {"leaderboard.html", "other/junit.xml"} <= shared and not any("npz" in name for name in shared)
    replace_in("zoo/other/linf/points.csv", "broken", "certified")
    assert line.command("verify", "zoo").exit_code == 1


def test_an_edited_spec_file_is_caught():
    replace_in("spec.yaml", "0.5", "0.9")
    assert robaudit.verify("out").problems == [f"{Path('spec.yaml').resolve()} has changed since the audit."]


def test_code_that_a_report_names_runs_only_with_leave():
    Path("net.py").write_text(FACTORY)
    assert line.run('--set=pipeline.model={factory: "net.py:build"}').exit_code in (0, 1)
    Path("ran").unlink()
    for arguments in (["report", "out"], ["diff", "out", "out"], ["share", "out", "shared"], ["verify", "out"]):
        result = line.command(*arguments)
    assert result.exit_code == 3 and "--allow-code" in result.stdout and not Path("ran").exists()

    replace_in("net.py", "def build", "# edited\ndef build")
    assert line.command("verify", "out", "--allow-code").exit_code == 1 and not Path("ran").exists()
    Path("net.py").write_text(FACTORY)
    assert line.command("verify", "out", "--allow-code").exit_code == 0 and Path("ran").exists()


def test_inputs_that_have_moved_leave_it_incomplete_until_their_folder_is_named():
    Path("elsewhere").mkdir()
    for name in ("spec.yaml", "points.npz", "weights.safetensors"):
        shutil.move(name, "elsewhere")
    result = line.command("verify", "out")
    assert result.exit_code == 3 and "--root" in result.stdout and "give the same" in result.stdout
    assert line.command("verify", "out", "--root", "elsewhere").exit_code == 0


def test_a_report_cannot_name_evidence_outside_its_folder():
    shutil.move("out/linf/points.csv", "points.csv")
    edit_report(lambda report: claim_of(report)["evidence"].update(points="../points.csv"))
    reseal()
    assert "is not in the report's folder" in robaudit.verify("out").problems[0]
    assert "points.csv" not in {file.name for file in robaudit.share("out", "shared")}


@pytest.mark.parametrize("content", [b"", b"[]", b"{", b'{"schema_version": 2}', "{}".encode("utf-16")])
def test_what_is_no_report_is_bad_input(content):
    Path("out/report.json").write_bytes(content)
    for arguments in (["verify", "out"], ["report", "out"], ["diff", "out", "out"], ["verify", "absent"]):
        result = line.command(*arguments)
        assert result.exit_code == 2 and arguments[1] in result.stderr
