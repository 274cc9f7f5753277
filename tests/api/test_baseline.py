"""`diff` and `run --baseline`. Raising the cut by 0.04 costs one point of fifty."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import beta

import robaudit
from tests import line
from tests.report.gallery import DEMO

DROP = {"attacked_accuracy.drop": "<= 0.02"}
NO_PROOFS = "--set=claims.0.certify.method=none"


@pytest.fixture(autouse=True)
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line.write_audit()
    assert line.run(out="old").exit_code == 0


def against_old(*arguments, cut=0.0, **claim):
    line.write_audit(**{"require": DROP} | claim)
    line.write_weights(cut)
    return line.run("--baseline", "old", *arguments).exit_code, line.report()["claims"][0]


def test_new_weights_change_no_contract_and_a_drop_is_tested_in_pairs():
    code, claim = against_old(cut=0.24)
    assert code == 1 and claim["metrics"]["attacked_accuracy.drop"]["value"] == 0.12
    result = line.command("diff", "old", "out", "--json")
    (found,) = json.loads(result.stdout)["claims"]
    shift = next(shift for shift in found["shifts"] if shift["metric"] == "attacked_accuracy")
    assert (result.exit_code, found["changes"]) == (1, [])
    assert (shift["lost"], shift["gained"], shift["p_value"]) == (6, 0, pytest.approx(0.5**6))
    moves = {(move["old"], move["new"]): move["points"] for move in found["moves"]}
    assert moves == {("broken", "misclassified"): [*range(13, 19)], ("certified", "broken"): [*range(23, 29)]}
    assert found == claim["baseline"]
    for page in ("report.md", "report.html"):
        assert "is more than chance" in Path("out", page).read_text()
    assert line.command("diff", "out", "old").exit_code == 0


@pytest.mark.parametrize(("cut", "code"), [(-0.2, 0), (0.0, 0), (0.04, 0), (0.08, 1)])
def test_a_drop_right_at_the_bar_passes(cut, code):
    assert against_old(cut=cut)[0] == code
    assert line.command("diff", "old", "out").exit_code == 0  # Two lost points may be chance.


def test_a_drop_in_the_population_has_the_paired_interval():
    code, claim = against_old(scope="population")
    reach = beta.ppf(1 - 0.05 / 4, 1, 50)
    assert code == 3 and claim["checks"][0]["allowed"] == pytest.approx([-reach, reach])


@pytest.mark.parametrize(
    ("override", "part", "key"),
    [
        ("pipeline.steps=[normalize: {mean: 0, std: 2}]", "preprocessing", "steps"),
        ("pipeline.input.range=[-2, 2]", "preparation", "input.range"),
        ("claims.0.perturbation.eps=0.01", "set", "perturbation.eps"),
        ("claims.0.access={level: scores, queries: 20}", "access", "access.level"),
        ("claims.0.success={goal: targeted, target: 0}", "success", "success.goal"),
        ("data.limit=40", "data", "data.limit"),
    ],
)
def test_a_changed_contract_calls_for_review(override, part, key):
    code, claim = against_old(f"--set={override}")
    assert code == 3 and "the contract changed" in claim["checks"][0]["reason"]
    assert (part, key) in [(change.part, change.key) for change in robaudit.diff("old", "out").claims[0].changes]
    result = line.command("diff", "old", "out")
    assert result.exit_code == 3 and "REVIEW" in result.stdout and part in result.stdout


@pytest.mark.parametrize(("key", "part"), [("data.prepare", "preparation"), ("pipeline.steps", "preprocessing")])
def test_a_changed_resize_is_flagged(key, part):
    claim = {"name": "c", "kind": "calibration"}
    spec = {
        "pipeline": {"model": {"path": DEMO / "nets/plain/manifest.json"}},
        "data": {"path": DEMO / "fashion_mnist.npz", "limit": 5},
        "claims": [claim],
    }
    for size in (30, 32):
        robaudit.run(spec, out=str(size), overrides=[f"{key}=[resize: {size}, center_crop: 28]"])
    (change,) = robaudit.diff("30", "32").claims[0].changes
    assert change.part == part and "30" in str(change.old) and "32" in str(change.new)


def test_other_labels_are_flagged():
    line.write_audit(require=DROP)
    np.savez("points.npz", x=np.load("points.npz")["x"], y=[0] * 13 + [1] * 37)
    assert line.run("--baseline", "old").exit_code == 3
    assert "labels" in {change.part for change in robaudit.diff("old", "out").claims[0].changes}


def test_a_drop_never_passes_without_its_yardstick():
    code, claim = against_old(name="renamed")
    assert code == 3 and "no such claim" in claim["checks"][0]["reason"]
    assert line.run().exit_code == 3 and "needs --baseline" in line.report()["claims"][0]["checks"][0]["reason"]
    assert line.run("--baseline", "absent").exit_code == 2 and not Path("out/report.json").exists()


def test_a_weaker_attack_cannot_hide_a_drop():
    code, claim = against_old(NO_PROOFS, attack={"effort": "quick"})
    assert code == 3 and "weaker than the baseline's" in claim["checks"][0]["reason"]
    assert next(one for one in claim["baseline"]["shifts"] if one["metric"] == "attacked_accuracy")["in_doubt"]
    assert against_old(NO_PROOFS, attack={"effort": "thorough"})[0] == 0
    assert against_old(attack={"effort": "quick"})[0] == 0  # Proofs leave nothing to hide.


def test_points_that_were_never_attacked_leave_a_diff_open():
    line.run("--set=claims.0.attack.method=none", NO_PROOFS)
    for pair in (("old", "out"), ("out", "old")):
        shift = next(one for one in robaudit.diff(*pair).claims[0].shifts if one.metric == "attacked_accuracy")
        assert shift.in_doubt and not shift.beyond_chance
    assert line.command("diff", "out", "old").exit_code == 3


@pytest.mark.parametrize(("bar", "cause"), [(">= 0", "cut short"), (">= 0.65", "skipped the proofs")])
def test_what_the_gate_left_out_is_no_yardstick(bar, cause):
    def audit(require, **options):
        overrides = ["data.limit=16", "claims.0.attack.effort=quick", f"claims.0.require={json.dumps(require)}"]
        return robaudit.run(DEMO / "adversarial.yaml", overrides=overrides, **options).claims[0]

    audit({"attacked_accuracy": bar}, out="gated", gate=True)
    assert robaudit.verify("gated").exit_code == 0
    (check,) = audit({"certified_accuracy.drop": "<= 0.5"}, baseline="gated").checks
    assert check.verdict == "inconclusive" and cause in check.reason


def test_a_drop_in_certified_accuracy_starts_from_what_the_baseline_proved():
    require = {"certified_accuracy.drop": "<= 0"}
    assert against_old(NO_PROOFS, require=require)[0] == 3
    line.run(NO_PROOFS, out="old")
    assert against_old(NO_PROOFS, require=require)[0] == 0


@pytest.mark.parametrize(
    ("claim", "tried"),
    [
        ({}, 10),
        ({"perturbation": {"norm": "l2", "eps": [0.1, 0.2]}}, 10),
        ({"access": {"level": "labels", "queries": 50}}, 0),
    ],
)
def test_the_old_witnesses_are_tried_first_under_white_box_access_only(claim, tried):
    line.write_audit(require=None, **claim)
    line.run(out="old")
    _, result = against_old(require=None, **claim)
    assert result["details"]["decided_by"].get("baseline", 0) == tried
    assert robaudit.verify("out", baseline="old").exit_code == 0


def test_an_old_witness_counts_only_if_it_still_succeeds():
    _, claim = against_old(cut=-0.6)
    assert claim["details"]["statuses"].get("broken") == 8 and "baseline" not in claim["details"]["decided_by"]


def test_a_curve_has_a_drop_at_each_radius():
    curve = {"perturbation": {"norm": "linf", "eps": ["1/20", 0.1]}}
    line.write_audit(require=None, **curve)
    line.run(out="old")
    code, claim = against_old(cut=0.08, require={"attacked_accuracy@1/20.drop": "<= 4%"}, **curve)
    assert code == 0 and [shift["lost"] for shift in claim["baseline"]["shifts"][:5]] == [2] * 5


def test_the_baseline_may_be_the_output_folder_or_a_shared_copy():
    robaudit.share("old", "shared")
    line.write_audit(require=DROP)
    line.write_weights(0.08)
    assert line.run("--baseline", "shared").exit_code == line.run("--baseline", "old", out="old").exit_code == 1


def test_verify_counts_a_drop_again_only_with_the_baseline():
    against_old(cut=0.08)
    assert [robaudit.verify("out", baseline=baseline).exit_code for baseline in (None, "old", "out")] == [3, 0, 1]
