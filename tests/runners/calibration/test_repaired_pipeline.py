import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import robaudit
from robaudit import InputError
from robaudit.pipeline.graph.ops import Unsupported
from robaudit.pipeline.load import load_pipeline
from robaudit.spec.pipeline import PipelineSpec

METHODS = ["temperature", "ets", "isotonic", "irm", "mix_n_match"]
KEEP_ORDER = [method for method in METHODS if method != "isotonic"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A linear model that is three times too sure of itself, its data, and the calibrators fitted on half of it."""
    folder, rng = tmp_path_factory.mktemp("repair"), np.random.default_rng(0)
    x, weight = rng.standard_normal((1200, 6), dtype=np.float32), rng.standard_normal((4, 6), dtype=np.float32)
    np.savez(folder / "data.npz", x=x, y=(x @ weight.T + rng.gumbel(size=(1200, 4))).argmax(1))
    save_file({"1.weight": torch.from_numpy(3 * weight), "1.bias": torch.zeros(4)}, folder / "w.safetensors")
    audit(folder, {}, out=folder / "out", calibrators=METHODS)
    return folder


def pipeline_spec(folder, method=None, **keys):
    model = {"architecture": {"type": "linear", "input_shape": 6, "classes": 4}, "weights": folder / "w.safetensors"}
    last = {"calibrator": folder / "out" / "c" / f"{method}.json"} if method else {}
    return {"model": model, "input": {"range": "unbounded"}, **last, **keys}


def pipeline(folder, method=None, **keys):
    return load_pipeline(PipelineSpec.model_validate(pipeline_spec(folder, method, **keys)))


def audit(folder, keys, out=None, data=(), **claim):
    spec = {"pipeline": pipeline_spec(folder, **keys), "data": {"path": folder / "data.npz", **dict(data)}}
    return robaudit.run(spec | {"claims": [{"name": "c", "kind": "calibration", **claim}]}, out=out).claims[0]


@pytest.mark.parametrize("method", METHODS)
def test_the_repaired_pipeline_scores_as_its_calibrator_did_on_the_held_out_rows(folder, method):
    first = json.loads((folder / "out" / "report.json").read_text())["claims"][0]["metrics"]
    again = audit(folder, {"method": method})
    assert again.n == 600
    assert [note.code for note in again.diagnostics] == ["fit_rows_left_out"]
    for name in ("ece", "brier", "accuracy"):
        assert again.metrics[name].value == pytest.approx(first[f"{method}.{name}"]["value"], abs=1e-6)
    assert again.metrics["ece"].value < first["ece"]["value"] / 2


def test_fit_rows_are_left_out_of_their_own_split_of_a_file_only(folder, tmp_path):
    x, y = (np.load(folder / "data.npz")[key] for key in "xy")
    np.savez(tmp_path / "d.npz", val=x[:200], val_y=y[:200], test=x[200:400], test_y=y[200:400])
    val, test = ({"path": tmp_path / "d.npz", "arrays": {"x": name, "y": f"{name}_y"}} for name in ("val", "test"))
    audit(folder, {}, out=tmp_path / "out", data=val, calibrators=["temperature"])
    repaired = {"calibrator": tmp_path / "out/c/temperature.json"}
    assert [audit(folder, repaired, data=data).n for data in (val, test)] == [100, 200]


def test_a_file_to_fit_on_has_its_own_labels_and_rows(folder, tmp_path):
    whole = np.load(folder / "data.npz")
    for name, rows in (("test", slice(600)), ("fit", slice(600, None))):
        np.savez(tmp_path / f"{name}.npz", **{key: whole[key][rows] for key in "xy"})
        for key in "xy":
            np.save(tmp_path / f"{name}-{key}.npy", whole[key][rows])
    np.save(tmp_path / "rows.npy", np.arange(100))

    def temperature(data, fit):
        return audit(folder, {}, data=data, calibrators=["temperature"], fit=fit).details["calibrators"]["temperature"]

    expected = temperature({"path": tmp_path / "test.npz"}, {"path": tmp_path / "fit.npz"})["temperature"]
    test, fit = ({"path": tmp_path / f"{name}-x.npy", "labels": tmp_path / f"{name}-y.npy"} for name in ("test", "fit"))
    assert temperature(test | {"indices": tmp_path / "rows.npy"}, fit)["temperature"] == expected


def test_the_calibrator_is_in_the_fingerprint(folder):
    assert len({pipeline(folder, method).fingerprint for method in [None, *METHODS]}) == 6


@pytest.mark.parametrize("method", KEEP_ORDER)
def test_a_proof_is_given_where_the_whole_order_is_kept(folder, method):
    scales = torch.logspace(-9, 3, 4000)[:, None]
    x = torch.randn(4000, 6, generator=torch.Generator().manual_seed(0)) * scales
    raw, repaired = pipeline(folder), pipeline(folder, method)
    assert torch.equal(*(own(x).argsort(dim=1, descending=True, stable=True) for own in (raw, repaired)))
    assert torch.equal(repaired.graph([6])(x.double()), raw.graph([6])(x.double()))


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("isotonic", {}),
        ("temperature", {"reject": {"below_confidence": 0.9}}),
        ("irm", {"decision": {"positive": 1, "threshold": 0.2}}),
    ],
)
def test_no_proof_passes_a_calibrator_that_can_move_the_decision(folder, method, keys):
    with pytest.raises(Unsupported, match="calibrator"):
        pipeline(folder, method, **keys).graph([6])


@pytest.mark.parametrize("method", METHODS)
def test_gradients_pass_and_invalid_output_stays_invalid(folder, method):
    repaired, x = pipeline(folder, method), torch.ones(2, 6)
    x[1] = torch.nan
    scores = repaired(x.requires_grad_())
    assert scores[1].isnan().all()
    direction = torch.autograd.grad(scores[0, 0] - scores[0, 1], x)[0][0]
    weight = repaired.model[1].weight
    assert torch.cosine_similarity(direction, weight[0] - weight[1], dim=0) == pytest.approx(1)
    assert bool(repaired.substitutions) == (method != "temperature")


def test_the_pipelines_own_decision_and_rejection_are_judged(folder):
    keys = {"decision": {"positive": 1, "threshold": 0.05}, "reject": {"below_confidence": 0.8}}
    metrics = audit(folder, keys, require={"risk": "<= 1"}).metrics
    with np.load(folder / "data.npz") as data:
        probabilities, y = pipeline(folder)(torch.from_numpy(data["x"])).double().softmax(1).numpy(), data["y"]
    answers, accepted = np.where(probabilities[:, 1] >= 0.05, 1, probabilities.argmax(1)), probabilities.max(1) >= 0.8
    assert metrics["accuracy"].count == (answers == y).sum()
    assert (metrics["risk"].count, metrics["risk"].of) == ((answers != y)[accepted].sum(), accepted.sum())


def test_a_fit_file_that_holds_evaluation_inputs_is_refused(folder, tmp_path):
    with np.load(folder / "data.npz") as data:
        np.savez(tmp_path / "fit.npz", x=data["x"][99:], y=data["y"][99:])
    keys = {"calibrators": ["temperature"], "fit": {"path": tmp_path / "fit.npz"}}
    assert audit(folder, {}, data={"limit": 99}, **keys).n == 99
    with pytest.raises(InputError, match="row 0 is a fit row and is also row 99"):
        audit(folder, {}, data={"limit": 100}, **keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"method": "temperature", "classes": 4, "temperature": -1}, "greater than 0"),
        ({"method": "temperature", "classes": 4}, "not those of the method"),
        ({"method": "temperature", "classes": 3, "temperature": 2}, "is for 3 classes"),
        ({"method": "irm", "classes": 4, "curves": [{"x": [0, 1], "y": [1, 0]}]}, "never falling"),
        ({"method": "cagcn", "classes": 4, "network": {"w": [1]}}, "not CaGCN's"),
    ],
)
def test_a_bad_calibrator_file_is_refused(folder, tmp_path, content, message):
    (tmp_path / "c.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        audit(folder, {"calibrator": tmp_path / "c.json"})


def attack(folder, method=None, require=None, out=None, **keys):
    claim = {"name": "r", "kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.2}}
    claims = [claim | ({"require": require} if require else {}), {"name": "c", "kind": "calibration"}]
    np.savez(folder / "few.npz", **{name: array[:150] for name, array in np.load(folder / "data.npz").items()})
    spec = {"pipeline": pipeline_spec(folder, method, **keys), "data": {"path": folder / "few.npz"}, "claims": claims}
    return robaudit.run(spec, out=out).claims


def test_one_robustness_report_shows_calibration_abstention_witness_confidence_and_latency(folder, tmp_path):
    keys, require = {"reject": {"below_confidence": 0.6}}, {"witness_confidence": "<= 0.99", "latency_ms": "<= 1e6"}
    robustness, calibration = attack(folder, require=require, out=tmp_path, **keys)
    metrics = robustness.metrics
    assert metrics["clean_ece"].value == pytest.approx(calibration.metrics["ece"].value)
    assert metrics["abstention"].count == 150 - calibration.metrics["coverage"].count > 0
    with np.load(tmp_path / robustness.evidence["witnesses"]) as witnesses:
        confidence = pipeline(folder)(torch.from_numpy(witnesses["x"])).softmax(1).amax(1)
    assert metrics["witness_confidence"].value == pytest.approx(confidence.mean().item(), abs=1e-5)
    assert robustness.details["witnesses"]["abstained"] == (confidence < 0.6).sum()
    assert [check.verdict for check in robustness.checks] == ["inconclusive", "pass"]
    assert metrics["latency_ms"].value == robustness.details["latency_ms"]["median"] > 0


@pytest.mark.parametrize("method", METHODS)
def test_a_repaired_pipeline_is_attacked_and_proved(folder, method):
    raw, repaired = attack(folder)[0].metrics, attack(folder, method)[0].metrics
    if method in KEEP_ORDER:
        assert repaired["attacked_accuracy"].count == repaired["certified_accuracy"].count
        assert repaired["certified_accuracy"].count == raw["certified_accuracy"].count > 0
    else:
        assert repaired["certified_accuracy"].count == 0
        assert repaired["attacked_accuracy"].count == pytest.approx(raw["attacked_accuracy"].count, abs=10)


def test_a_robustness_claim_does_not_judge_calibration_on_the_calibrators_fit_rows(folder):
    claims = [
        {"name": "r", "kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.01}},
        {"name": "c", "kind": "calibration"},
    ]
    spec = {"pipeline": pipeline_spec(folder, "irm"), "data": {"path": folder / "data.npz", "limit": 200}}
    robustness, calibration = robaudit.run(spec | {"claims": claims}).claims
    assert robustness.n == 200 > calibration.n
    assert robustness.metrics["clean_ece"].value == pytest.approx(calibration.metrics["ece"].value)
