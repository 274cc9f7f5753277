"""Whole audits of models and data in the forms that people have."""

import argparse
import copy
import csv
import json
import pickle
import sys
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import robaudit
from robaudit import InputError
from robaudit.data import dataset
from robaudit.pipeline.checkpoint import load_weights
from tests.conftest import ROOT
from tests.live import random_mlp


def spec(pipeline=None, data=None, **claim):
    claim = {"name": "c", "kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.05}} | claim
    return {"pipeline": {"input": {"range": [0, 1]}} | (pipeline or {}), "data": data or {}, "claims": [claim]}


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def codes(report):
    return {note.code for note in report.claims[0].diagnostics}


def test_a_live_module_is_left_as_it_was_and_every_form_of_data_gives_one_ledger(tmp_path):
    model = nn.Sequential(random_mlp(4, 3, 0), nn.BatchNorm1d(3), nn.Dropout()).requires_grad_(True)
    x = torch.rand(40, 4)
    y = copy.deepcopy(model).eval()(x).argmax(1)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    np.savez(tmp_path / "d.npz", x=x, y=y)
    forms = {"file": None, "tensors": (x, y), "dataset": torch.utils.data.TensorDataset(x, y)}
    for name, data in forms.items():
        keys = {"path": tmp_path / "d.npz", "sample": 12, "stratify": True}
        report = robaudit.run(spec(data=keys), model=model, data=data, out=tmp_path / name)
        assert report.claims[0].metrics["clean_accuracy"].count == 12
        assert rows(tmp_path / name / "c/points.csv") == rows(tmp_path / "file/c/points.csv")
    assert not list(tmp_path.rglob("in-memory.npz")) and torch.equal(generator, torch.get_rng_state())
    assert model.training and all(p.requires_grad and p.grad is None for p in model.parameters())
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())


def test_a_live_module_s_work_is_reused_only_on_request_and_never_for_other_weights(tmp_path):
    model, data = random_mlp(4, 3, 0), (torch.rand(10, 4), torch.zeros(10))

    def reused(**options):
        return robaudit.run(spec(), model=model, data=data, out=tmp_path, **options).claims[0].reused is not None

    assert [reused(), reused(), reused(resume=True)] == [False, False, True]
    model[1].weight += 1
    assert not reused(resume=True)


class IgnoresNan(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 2)
        self.layer.weight.data, self.layer.bias.data = torch.tensor([[-1.0] * 16, [1.0] * 16]), torch.tensor([8.0, -8])

    def forward(self, x):
        return self.layer(x.nan_to_num(0.0).flatten(1))


@pytest.fixture
def folder(tmp_path):
    for name, levels in (("dark", (10, 120, 20)), ("light", (240, 200))):
        (tmp_path / "images" / name).mkdir(parents=True)
        for number, level in enumerate(levels):
            Image.new("L", (4 + number, 4), level).save(tmp_path / "images" / name / f"{number}.png")
    (tmp_path / "images/dark/0.png").write_text("no image")
    return {"path": tmp_path / "images", "prepare": [{"resize": [4, 4]}]}


@pytest.mark.parametrize("held", [dataset.HELD_VALUES, 1])
@pytest.mark.parametrize(
    ("pipeline", "claim"),
    [
        ({}, {}),
        ({}, {"access": {"level": "labels", "queries": 300}}),
        ({}, {"perturbation": {"norm": "l2", "eps": 0.2, "quantize": "8bit"}}),
        ({"smoothing": {"sigma": 0.1}}, {"perturbation": {"norm": "l2", "eps": 0.01}}),
    ],
)
def test_an_unreadable_image_is_an_error_point_in_the_denominator(tmp_path, monkeypatch, folder, held, pipeline, claim):
    monkeypatch.setattr(dataset, "HELD_VALUES", held)
    out, asked = tmp_path / "out", spec({"classes": ["dark", "light"]} | pipeline, folder, **claim)
    report = robaudit.run(asked, model=IgnoresNan(), out=out)
    first, second = rows(out / "c/points.csv")[:2]
    assert (first["status"], first["by"]) == ("error", "unreadable") and "unreadable" in codes(report)
    assert (report.claims[0].metrics["clean_accuracy"].count, report.claims[0].n) == (4, 5)
    assert pipeline or second["status"] == "broken"
    assert rows(out / "c/files.csv")[0]["file"] == "dark/0.png" and "attack_crashed" not in codes(report)


def test_other_kinds_of_claim_take_a_folder_but_refuse_an_unreadable_image(folder):
    asked = spec({"classes": ["dark", "light"]}, folder) | {"claims": [{"name": "c", "kind": "calibration"}]}
    with pytest.raises(InputError, match=r"dark/0\.png is missing, cut short"):
        robaudit.run(asked, model=IgnoresNan())
    (folder["path"] / "dark/0.png").unlink()
    assert robaudit.run(asked, model=IgnoresNan()).claims[0].n == 4


def test_accuracy_near_chance_names_the_likely_causes():
    model, x = random_mlp(4, 3, 0), torch.rand(60, 4)
    y, asked = model(x).argmax(1), spec(attack={"method": "none"}, certify={"method": "none"})
    assert "near_chance" not in codes(robaudit.run(asked, model=model, data=(x, y)))
    notes = robaudit.run(asked, model=model, data=(x, (y + 1) % 3)).claims[0].diagnostics
    message = next(note.message for note in notes if note.code == "near_chance")
    assert all(cause in message for cause in ("labels is the likely cause", "range", "normalisation", "channel order"))


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """A table, and a forest on its raw columns, as a pickle and as ONNX."""
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("people")
    x = pd.DataFrame({"age": rng.integers(18, 70, 200), "job": rng.choice(["cook", "=vet", "nurse"], 200)})
    x["sex"] = rng.choice(["F", "M"], 200)
    y = np.where(x.age + 8 * (x.job == "nurse") + 30 * (x.sex == "M") > 62, "high", "low")
    x.assign(income=y).to_csv(folder / "people.csv", index=False)
    encode = make_column_transformer((OneHotEncoder(), ["job", "sex"]), remainder="passthrough")
    forest = make_pipeline(encode, RandomForestClassifier(5, random_state=0)).fit(x, y)
    (folder / "forest.pkl").write_bytes(pickle.dumps(forest))
    (folder / "forest.onnx").write_bytes(to_onnx(forest, x[:1].astype({"age": np.float32})).SerializeToString())
    return folder, forest, x[:30], y[:30]


def tabular(folder, model, features=None, **claim):
    features = features or [
        {"columns": "Age", "eps": 3, "integer": True},
        {"columns": "job", "any_category": True},
        {"columns": "sex", "immutable": True},
    ]
    data = {"path": folder / "people.csv", "label_column": "income", "limit": 30}
    pipeline = {"model": {"path": folder / model}, "input": {"range": "unbounded"}}
    return spec(pipeline, data, perturbation={"type": "tabular", "features": features}, **claim)


@pytest.mark.parametrize("model", ["forest.onnx", "forest.pkl"])
def test_a_forest_is_audited_from_the_table_as_brute_force_finds_it(people, tmp_path, model):
    import pandas as pd

    folder, forest, x, y = people
    asked = tabular(folder, model, access={"level": "scores", "queries": 300})
    report = robaudit.run(asked, out=tmp_path, allow_code=True)
    moves = [x.assign(age=x.age + step, job=job) for step in range(-3, 4) for job in ("cook", "=vet", "nurse")]
    robust = np.all([forest.predict(moved) == y for moved in moves], axis=0)
    assert [row["status"] == "certified" for row in rows(tmp_path / "c/points.csv")] == robust.tolist()
    found = pd.read_csv(tmp_path / "c/witness_rows.csv").replace("'=vet", "=vet").set_index("index")
    assert len(found) > 2 and (forest.predict(found[list(x)]) != y[found.index]).all()
    assert (found.sex == x.sex[found.index]).all() and found.changes.str.contains("->").all()
    assert ("onnxruntime" in codes(report)) == model.endswith("onnx")
    checked = robaudit.verify(tmp_path, allow_code=True)
    assert not checked.problems and not checked.skipped


def test_another_process_rebuilds_a_table_s_model_and_gives_the_same_results(people):
    asked = tabular(people[0], "forest.pkl", access={"level": "scores", "queries": 50}, certify={"method": "none"})
    asked["claims"].append({"name": "cal", "kind": "calibration"})
    # A time limit sends the audit to another process, by the way that a cluster's tasks take.
    here, there = (robaudit.run(asked, allow_code=True, time_limit=limit) for limit in (None, 300))
    assert there.verdict == "measured" and [one.metrics for one in here.claims] == [one.metrics for one in there.claims]


def test_an_image_added_behind_a_link_is_not_hidden_by_the_cache(tmp_path, folder):
    (folder["path"] / "light").rename(tmp_path / "elsewhere")
    (folder["path"] / "light").symlink_to(tmp_path / "elsewhere")
    asked = spec({"classes": ["dark", "light"]}, folder)
    assert robaudit.run(asked, model=IgnoresNan(), out=tmp_path / "out").claims[0].n == 5
    Image.new("L", (4, 4)).save(tmp_path / "elsewhere/new.png")
    assert robaudit.run(asked, model=IgnoresNan(), out=tmp_path / "out", resume=True).claims[0].n == 6


def test_a_model_without_gradients_never_passes_a_white_box_claim(people):
    features = [{"columns": "age", "eps": 5}]
    report = robaudit.run(
        tabular(
            people[0], "forest.onnx", features, attack={"effort": "quick"}, require={"attacked_accuracy": ">= 0.01"}
        )
    )
    claim = report.claims[0]
    assert report.verdict == "inconclusive" and "no_gradient" in codes(report)
    assert claim.details["statuses"]["broken"] and claim.metrics["certified_accuracy"].count == 0


def test_the_example_of_a_table_runs(tmp_path):
    robaudit.run(ROOT / "specs/table.yaml", out=tmp_path)
    # 1.05 * income - 2 * debts + 5 passes 35.5 only for the applicant with 38 and 3.
    assert [row["index"] for row in rows(tmp_path / "edits/witness_rows.csv")] == ["4"]


def test_named_columns_are_checked(people):
    for feature, message in (
        ({"columns": "agee", "eps": 1}, "mean 'age'"),
        ({"columns": "job", "eps": 1}, "no budget"),
    ):
        with pytest.raises(InputError, match=message):
            robaudit.run(tabular(people[0], "forest.onnx", [feature]))


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["m.pkl", "m.pt", "m.joblib", "m.pt2"])
def test_a_file_that_can_run_code_is_not_even_opened_without_leave(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(Marks(tmp_path / "ran")))
    with pytest.raises(InputError, match="--allow-code"):
        robaudit.run(spec({"model": {"path": tmp_path / name}}), data=(torch.rand(3, 4), torch.zeros(3)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_with_leave_a_whole_module_and_torchscript_are_audited(tmp_path):
    model, x = random_mlp(4, 3, 0), torch.rand(20, 4)
    torch.save(model, tmp_path / "whole.pt"), torch.jit.trace(model, x).save(tmp_path / "script.pt")
    found = [
        robaudit.run(spec({"model": {"path": tmp_path / name}}), data=(x, model(x).argmax(1)), allow_code=True)
        for name in ("whole.pt", "script.pt")
    ]
    counts = [report.claims[0].metrics["attacked_accuracy"].count for report in found]
    assert 0 < counts[0] == counts[1] < 20


def test_a_training_script_s_checkpoint_loads_without_leave(tmp_path):
    saved, model = nn.Linear(3, 2).half(), nn.Linear(3, 2)
    state = {f"model.module.{name}": value for name, value in saved.state_dict().items()}
    extras = {"args": argparse.Namespace(lr=0.1, out=tmp_path), "best": np.float64(0.9), "losses": np.ones(3, "f4")}
    torch.save({"state_dict": state, "epoch": 3, **extras}, tmp_path / "last.ckpt")
    load_weights(model, tmp_path / "last.ckpt")
    assert torch.equal(model.weight, saved.weight.float())


@pytest.fixture(scope="module")
def hub_folder(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("hub")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", id2label={0: "tabby, cat", 1: "dog"}
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder / "model")
    own = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}, "crop_pct": 0.8}
    (folder / "model/preprocessor_config.json").write_text(json.dumps(own | {"image_std": [0.2, 0.3, 0.4]}))
    for number, size in enumerate([(40, 30), (23, 35), (27, 20), (50, 50)]):
        (place := folder / "images" / ("cat", "dog")[number // 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)).save(
            place / f"{number}.png"
        )
    return folder


@pytest.mark.parametrize("bounds", [[0, 1], [-1, 255]])
def test_a_hugging_face_folder_scores_as_its_own_library_does(hub_folder, bounds):
    import transformers

    from robaudit.runners.context import Context
    from robaudit.spec.audit import Spec
    from robaudit.spec.load import load

    pipeline = {"model": {"path": hub_folder / "model"}, "input": {"range": bounds}}
    context = Context(load(Spec, spec(pipeline, {"path": hub_folder / "images"})))
    processor = transformers.AutoImageProcessor.from_pretrained(hub_folder / "model", backend="pil")
    net = transformers.AutoModelForImageClassification.from_pretrained(hub_folder / "model")
    pictures = [Image.open(file) for file in sorted(hub_folder.glob("images/*/*.png"))]
    expected = net(**processor(pictures, return_tensors="pt")).logits
    torch.testing.assert_close(context.pipeline(torch.from_numpy(context.data.x)), expected)
    assert context.data.y.tolist() == [0, 0, 1, 1] and context.pipeline.describe()["prepare"]


def test_a_hub_model_s_own_code_is_never_run_and_a_missing_extra_is_named(hub_folder, tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes((hub_folder / "model/model.safetensors").read_bytes())
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Net"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    asked = spec({"model": {"path": tmp_path}}, {"path": hub_folder / "images"})
    with pytest.raises(InputError, match="own code is never run"):
        robaudit.run(asked, allow_code=True)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install '\.\[timm\]'"):
        robaudit.run(asked)


def accuracies(report):
    claim = report.claims[0]
    return [claim.metrics[f"{kind}_accuracy"].count for kind in ("clean", "attacked", "certified")], codes(report)


@pytest.fixture(scope="module")
def plain_audit():
    model, x = random_mlp(4, 3, 0), torch.rand(12, 4, generator=torch.Generator().manual_seed(0))
    data = x, model(x).argmax(1)
    found = accuracies(robaudit.run(spec(), model=model, data=data))
    assert found[0][0] > found[0][1] == found[0][2] > 0
    return model, data, found


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.jit.script, partial(torch.compile, backend="eager")])
def test_a_wrapped_module_is_audited_and_proved_as_the_plain_one(plain_audit, wrap):
    model, data, found = plain_audit
    wrapped = wrap(copy.deepcopy(model).requires_grad_(True))
    assert accuracies(robaudit.run(spec(), model=wrapped, data=data)) == found


def test_a_wrapper_with_a_hook_of_its_own_stays(plain_audit):
    model, data, _ = plain_audit
    wrapped = nn.DataParallel(model)
    wrapped.register_forward_hook(lambda module, x, scores: -scores)
    assert accuracies(robaudit.run(spec(), model=wrapped, data=data))[0] == [0, 0, 0]


def test_the_caller_s_torch_settings_change_nothing_and_are_kept(plain_audit):
    model, data, found = plain_audit
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            report = robaudit.run(spec(), model=model, data=list(data), device=torch.device("cpu"))
            assert torch.is_inference_mode_enabled() and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert accuracies(report) == found


def test_a_mapping_may_hold_arrays(plain_audit):
    model, data, found = plain_audit
    asked = spec({"input": {"range": torch.tensor([0, 1])}}, perturbation={"norm": "linf", "eps": np.array([0, 0.05])})
    assert robaudit.run(asked, model=model, data=data).claims[0].metrics["attacked_accuracy@0.05"].count == found[0][1]


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({"model": "model.onnx"}, r"^robaudit.run\(model.* pipeline.model.path"),
        ({"model": nn.Linear}, "call the class"),
        ({"model": nn.LazyLinear(3)}, "lazy layers"),
        ({"data": "test.npz"}, "data.path"),
        ({"data": torch.utils.data.DataLoader([(0, 0)])}, "give its `dataset`"),
        ({"data": ([[0.0], [0.0, 1.0]], [0, 1])}, "differ in shape"),
        ({"overrides": "seed=1"}, "a list of KEY=VALUE"),
    ],
)
def test_a_wrong_argument_is_named_with_its_fix(plain_audit, slip, message):
    with pytest.raises(InputError, match=message):
        robaudit.run(spec(), **{"model": plain_audit[0], "data": plain_audit[1]} | slip)


def test_a_checkpoint_gives_lazy_layers_their_shapes(tmp_path):
    saved, lazy = nn.Linear(4, 3), nn.LazyLinear(3)
    torch.save(saved.state_dict(), tmp_path / "w.pt")
    load_weights(lazy, tmp_path / "w.pt")
    assert torch.equal(lazy.weight, saved.weight)


def test_the_names_of_classes_go_from_a_recipe_to_the_claims_on_its_model(tmp_path):
    lines = [
        f"{sign * (1 + n / 9)},{name}\n" for name, sign, count in (("well", 1, 9), ("ill", -1, 5)) for n in range(count)
    ]
    (tmp_path / "t.csv").write_text("a,label\n" + "".join(lines))
    data, net = {"path": tmp_path / "t.csv"}, {"architecture": {"type": "linear", "input_shape": 1, "classes": 2}}
    pipeline = {"model": net, "input": {"range": "unbounded"}, "classes": ["well", "ill"]}
    trained = robaudit.train({"pipeline": pipeline, "data": data, "training": {"epochs": 20, "lr": 0.5}}, out=tmp_path)
    claims = [spec(where={"label": "ill"})["claims"][0], {"name": "d", "kind": "calibration", "where": {"label": 0}}]
    asked = {"pipeline": {"model": {"path": trained.path.parent}}, "data": data, "claims": claims}
    ill, well = robaudit.run(asked).claims
    assert (ill.n, ill.metrics["clean_accuracy"].count, well.n, well.metrics["accuracy"].count) == (5, 5, 9, 9)
    with pytest.raises(InputError, match="was trained with the classes"):
        robaudit.run(asked, overrides=["pipeline.classes=[ill, well]"])


def test_classes_in_another_order_than_the_model_s_own_are_refused(people):
    asked = tabular(people[0], "forest.pkl")
    with pytest.raises(InputError, match="own order is high, low"):
        robaudit.run(asked, overrides=["pipeline.classes=[low, high]"], allow_code=True)


def test_an_eps_that_spans_the_whole_range_is_pointed_out(plain_audit):
    model, data, found = plain_audit
    report = robaudit.run(spec(perturbation={"norm": "linf", "eps": 8}), model=model, data=data)
    assert "eps_spans_range" in codes(report) - found[1]
