import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import robaudit
from robaudit.api.saved import Saved
from robaudit.certification.clauses import Clauses
from robaudit.execution.stopping import CutShort
from robaudit.pipeline.load import load_model
from robaudit.result.evidence import Evidence
from robaudit.runners.context import Context
from robaudit.runners.robustness.vnnlib import measure, rounds
from robaudit.runners.robustness.vnnlib.replay import replay_counterexamples
from robaudit.spec.audit import Spec
from robaudit.spec.load import load
from robaudit.spec.pipeline import ModelSpec
from tests.exact import least_of_largest, relu_net
from tests.line import command

SPECS = Path(__file__).parents[3] / "specs"
QUICK = {"name": "p", "kind": "vnnlib", "properties": "*.vnnlib*", "attack": {"effort": "quick"}}
SQUARE = "(and (<= -1 X_0 1) (<= -1 X_1 1))"


@pytest.fixture(autouse=True)
def small_budgets_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rounds, "_ATTACK_WORK", dict.fromkeys(rounds.ROUNDS, 0))
    monkeypatch.setattr(rounds, "_LEAST_RUNS", dict.fromkeys(rounds.ROUNDS, 1))


def write(name, unsafe, box=SQUARE, inputs=2, outputs=2):
    names = [f"{letter}_{i}" for letter, count in (("X", inputs), ("Y", outputs)) for i in range(count)]
    declared = "".join(f"(declare-const {name} Real)\n" for name in names)
    Path(f"{name}.vnnlib").write_text(f"{declared}(assert {box})\n(assert {unsafe})\n")


def spec(pipeline=None, **claim):
    return {"pipeline": pipeline or {}, "claims": [QUICK | {"certify": {"effort": "quick"}} | claim]}


def audit(model, **claim):
    (found,) = robaudit.run(spec(**claim), model=model, out="out").claims
    return found


def statuses(found):
    return {row["property"]: row["status"] for row in found.details["properties"]}


def linear(weight):
    layer = nn.Linear(len(weight[0]), len(weight), bias=False)
    layer.weight.data = torch.tensor(weight)
    return layer


@pytest.mark.parametrize("seed", [0, 1])
def test_the_answer_is_that_of_an_exact_program_on_either_side_of_the_boundary(seed):
    net, boxes = relu_net(seed, 2, 7, 6, 3), [([-1, -1], [0, 1]), ([0.25, -0.5], [1, 0.5])]
    ways = [[[1, -1, 0], [0.5, 0, -1]], [[0, 1, 0]]]
    least = min(least_of_largest(net, *box, rows, [0] * len(rows)) for box in boxes for rows in ways)
    union = "(or (and (<= -1 X_0 0) (<= -1 X_1 1)) (and (<= 0.25 X_0 1) (<= -0.5 X_1 0.5)))"
    for name, bar in (("below", least - 1e-3), ("above", least + 1e-3)):
        unsafe = f"(or (and (<= Y_0 (+ Y_1 {bar})) (>= {bar} (- (/ Y_0 2) Y_2))) (<= Y_1 {bar}))"
        write(name, unsafe, union, outputs=3)
    found = audit(net)
    assert statuses(found) == {"above": "violated", "below": "holds"} and found.verdict == "refuted"

    stored = np.load("out/p/witnesses.npz")
    (x,), y = stored["x"], net(torch.from_numpy(stored["x"]))[0].numpy(force=True)
    assert any((lower <= x).all() and (x <= upper).all() for lower, upper in boxes)
    assert min((np.array(rows) @ y).max() for rows in ways) <= least + 1e-3


def test_a_bare_claim_passes_is_refuted_or_is_inconclusive():
    model = linear([[1.0, 1], [1, -1]])
    for unsafe, verdict in (("(> Y_0 2.001)", "pass"), ("(>= Y_0 2)", "refuted"), ("(> Y_0 2)", "inconclusive")):
        write("p", unsafe)
        assert audit(model).verdict == verdict
    assert audit(model, require={"violated": "<= 0"}).checks[0].allowed == (0, 1)
    write("p", "(> Y_0 2.001)")
    assert "certify.method to none" in audit(model, certify={"method": "none"}).checks[0].reason


def test_a_witness_lies_within_the_decimal_bounds():
    """The float32 value nearest to 0.1 is above it: it is unsafe, but no input of the box."""
    write("p", "(>= Y_0 0.100000001)", "(<= 0 X_0 0.1)", inputs=1, outputs=1)
    assert audit(linear([[1.0]])).verdict == "inconclusive"


def test_float32_rounding_is_allowed_for():
    """Exactly, the output is x. In float32 it is a multiple of 1/8."""
    model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), linear([[1.0, -1]]))
    model[0].weight.data, model[0].bias.data = torch.tensor([[1.0], [0]]), torch.full((2,), 2.0**20)
    write("p", "(>= Y_0 0.12)", "(<= 0 X_0 0.1)", inputs=1, outputs=1)
    assert audit(model).verdict == "refuted"


@pytest.mark.parametrize(
    ("head", "scale", "unsafe", "status"),
    [
        (nn.Softmax(1), 1, "(<= Y_0 Y_1)", "holds"),
        (nn.LogSoftmax(1), 1, "(<= Y_0 Y_1)", "holds"),
        (nn.Softmax(1), 1, "(<= Y_0 0.5)", "violated"),  # Though the logit is above 0.5.
        (nn.Softmax(1), 1, "(<= Y_0 (+ Y_1 0.5))", "violated"),
        (nn.Softmax(1), 1, "(<= Y_0 0.001)", "undecided"),
        (nn.Softmax(1), 200, "(<= Y_0 Y_1)", "violated"),  # Both underflow.
        (nn.Softmax(1), 90, "(<= Y_0 Y_1)", "undecided"),
        (nn.Sigmoid(), 1, "(<= Y_0 0.7)", "holds"),
    ],
)
def test_outputs_are_what_the_model_returns_after_its_head(head, scale, unsafe, status):
    write("p", unsafe, "(<= 0.99 X_0 1)", inputs=1, outputs=3)
    assert statuses(audit(nn.Sequential(linear([[1.0], [0], [1.0 + scale]]), head))) == {"p": status}


def test_a_single_probability_is_not_taken_for_its_logit():
    for name, unsafe in (("low", "(<= Y_0 0.87)"), ("lower", "(<= Y_0 0.89)"), ("high", "(>= Y_0 0.96)")):
        write(name, unsafe, "(<= 2 X_0 3)", inputs=1, outputs=1)
    found = audit(nn.Sequential(linear([[1.0]]), nn.Sigmoid()))
    assert statuses(found) == {"high": "holds", "low": "holds", "lower": "violated"}


def test_a_model_without_a_bound_rule_can_be_violated_but_not_proved():
    class Sorts(nn.Module):
        def forward(self, x):
            return x.sort(1).values

    write("false", "(>= Y_0 0.9)")
    write("true", "(> Y_0 Y_1)")
    found = audit(Sorts())
    assert statuses(found) == {"false": "violated", "true": "undecided"} and "sort" in found.metrics["holds"].reason


def test_a_counterexample_in_a_proved_box_stops_the_audit(monkeypatch):
    def too_generous(*arguments):
        owed = obligations(*arguments)
        return type(owed)(owed.graph, Clauses(owed.clauses.point, owed.clauses.rows, owed.clauses.offsets + 1), 0.0)

    obligations = rounds.obligations
    monkeypatch.setattr(rounds, "obligations", too_generous)
    monkeypatch.setattr(rounds.OutputAttack, "run", lambda *_: None)
    write("p", "(>= Y_0 1.9)")
    found = audit(linear([[1.0, 1], [1, -1]]))
    assert found.verdict == "error" and "proved safe" in found.statement


def test_out_of_budget_or_of_time_is_undecided_and_keeps_what_is_done(monkeypatch):
    net = relu_net(0, 2, 7, 6, 2)
    write("easy", "(<= Y_0 -1000)")
    write("hard", f"(<= Y_0 {least_of_largest(net, [-1, -1], [1, 1], [[1, 0]], [0]) - 1e-3})")
    assert audit(net, certify={"method": "crown"}).checks[0].allowed == (0.5, 1)

    def out_of_time(*_):
        raise CutShort

    monkeypatch.setattr(rounds, "branch", out_of_time)
    found = audit(net)
    assert statuses(found) == {"easy": "holds", "hard": "undecided"} and found.verdict == "inconclusive"
    assert [note.code for note in found.diagnostics] == ["cut_short"]


def test_the_estimate_follows_the_budgets():
    def passes(**claim):
        spec = {"pipeline": {"model": {"factory": f"{SPECS}/vnnlib/controller.py:build"}}}
        spec["claims"] = [{"name": "c", "kind": "vnnlib", "properties": f"{SPECS}/vnnlib/*.vnnlib"} | claim]
        counts = re.findall(r"([\d,]+) passes", robaudit.validate(spec)[0].findings[-1])
        return [int(count.replace(",", "")) for count in counts]

    (least, most), quick = passes(), passes(certify={"effort": "quick"})
    assert least == quick[0] < quick[1] < most
    # Two properties, with one run of 30 steps in each round, at 2.5 passes a step.
    assert passes(certify={"method": "none"}) == [2 * 75, 2 * 3 * 75]


def test_the_example_runs_verifies_and_serves_as_a_baseline():
    example = str(SPECS / "vnnlib.yaml")
    assert "2 property file(s)" in command("validate", example).stdout
    result = command("run", example, "--out", "out")
    assert result.exit_code == 1 and "brakes_when_fast   violated" in result.stdout
    assert [claim.verdict for claim in Saved.read("out").report.claims] == ["pass", "refuted"]
    assert robaudit.verify("out", allow_code=True).exit_code == 0
    assert "Properties by status" in Path("out/report.html").read_text()
    again = robaudit.run(example, baseline="out", gate=True).claims[1]
    assert [row["by"] for row in again.details["properties"]] == ["baseline", ""] and again.verdict == "refuted"


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [("x", [[1.5, 0.5]], "outside its boxes"), ("x", [[0.3, 0.2]], "other outputs"), ("index", [1], "one for each")],
)
def test_a_forged_counterexample_does_not_replay(key, value, problem):
    net = {"type": "linear", "input_shape": [2], "classes": 2}
    write("p", "(>= Y_0 -100)")
    checked = load(Spec, spec({"model": {"architecture": net, "weights": weights_of(net)}}))
    claim, context = checked.claims[0], Context(checked)
    evidence = Evidence.from_files(measure(claim, context).as_files())
    assert replay_counterexamples(claim, context, evidence).problems == []
    stored, table = evidence.arrays["witnesses"], evidence.tables["counterexamples"]
    stored[key] = np.array(value, stored[key].dtype)
    assert replay_counterexamples(claim, context, evidence).problems
    table["X_0"], table["X_1"] = stored["x"].T
    assert problem in replay_counterexamples(claim, context, evidence).problems[0]


def weights_of(net):

    save_file(load_model(ModelSpec(architecture=net)).state_dict(), "weights.safetensors")
    return "weights.safetensors"


def test_a_changed_file_is_not_answered_from_the_cache():
    net = {"type": "linear", "input_shape": [2], "classes": 2}
    asked = spec({"model": {"architecture": net, "weights": weights_of(net)}})
    for unsafe, verdict in (("(>= Y_0 100)", "pass"), ("(<= Y_0 100)", "refuted")):
        write("p", unsafe)
        assert robaudit.run(asked, out="out").verdict == verdict


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (spec(properties="absent/*.vnnlib"), "matches no file"),
        (spec(properties=[]), "at least 1"),
        (spec(properties="wide.txt"), r"shape \(3,\) do not fit the model"),
        (spec(properties="narrow.txt"), "declares 1 outputs, but the model has 2"),
        (spec(input_shape=[3]), r"2 inputs do not fill the shape \(3\)"),
        (spec(require=None), "remove the key to require that every property holds"),
        (spec(scope="population"), "no sample"),
        (spec({"reject": {"below_confidence": 0.9}}), "would go unaudited"),
        (spec({"smoothing": {"sigma": 1}}), "without pipeline.smoothing"),
    ],
)
def test_a_claim_that_does_not_fit_is_refused(asked, cause):
    write("wide", "(>= Y_0 9)", f"(and {SQUARE} (= X_2 0))", inputs=3)
    write("narrow", "(>= Y_0 9)", outputs=1)
    for name in ("wide", "narrow"):
        shutil.move(f"{name}.vnnlib", f"{name}.txt")
    write("p", "(>= Y_0 9)")
    with pytest.raises(robaudit.InputError, match=cause):
        robaudit.run(asked, model=linear([[1.0, 1], [1, -1]]))


@pytest.mark.parametrize(("net", "number", "status"), [("1_9", 1, "holds"), ("2_9", 2, "violated")])
def test_acas_xu_has_its_published_answers(shared, net, number, status):
    folder = shared / "vnn" / "acasxu"
    pipeline = {"model": {"path": folder / f"ACASXU_run2a_{net}_batch_2000.onnx"}}
    (found,) = robaudit.run(spec(pipeline, properties=folder / f"prop_{number}.vnnlib.gz")).claims
    assert statuses(found) == {f"prop_{number}": status}
