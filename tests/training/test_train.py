"""`robaudit train` and `robaudit.train`, from the recipe to the model that a spec names."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

import robaudit
from robaudit.api.demo import PACKAGED
from robaudit.cli import app
from robaudit.data.dataset import read_dataset
from robaudit.errors import InputError
from robaudit.execution.progress import listening
from robaudit.pipeline.load import load_pipeline
from robaudit.spec.data import DataSpec
from robaudit.spec.load import load
from robaudit.spec.pipeline import PipelineSpec
from robaudit.training.rule import Rule

FACTORY = """
import os, signal
from torch import nn

class Net(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        if str(self.calls) == os.environ.get("KILL_AT_STEP"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)

def build(width):
    tied = nn.Linear(8, 8)
    body = nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return Net(*body, nn.Linear(36 * width, 8), tied, nn.ReLU(), tied, nn.Linear(8, 3))
"""


@pytest.fixture
def factory_recipe(recipe, tmp_path):
    (tmp_path / "nets.py").write_text(FACTORY)
    recipe["pipeline"]["model"] = {"factory": f"{tmp_path}/nets.py:build", "args": {"width": 4}}
    return recipe


def pipeline_of(path, model=(), **keys):
    return load_pipeline(load(PipelineSpec, {"model": {"path": str(path), **dict(model)}, **keys}))


def interrupt(recipe, out):
    def stop(label, done, total):
        if done == 10:
            raise KeyboardInterrupt

    with listening(stop), pytest.raises(KeyboardInterrupt):
        robaudit.train(recipe, out=out)


def test_the_manifest_alone_is_the_trained_pipeline(recipe, images, tmp_path):
    trained = robaudit.train(recipe, out=tmp_path / "run")
    assert {file.name for file in trained.path.parent.glob("[!.]*")} == {"manifest.json", "weights.safetensors"}
    assert trained.manifest.validation.accuracy > 0.95
    pipeline, data = pipeline_of(trained.path), read_dataset(DataSpec(path=images), (0, 1), 0)
    assert (pipeline(torch.from_numpy(data.x)).argmax(1).numpy() == data.y).sum() == trained.manifest.validation.count
    spelt_out = recipe["pipeline"]
    spelt_out["model"]["weights"] = str(tmp_path / "run" / "weights.safetensors")
    assert pipeline.fingerprint == load_pipeline(load(PipelineSpec, spelt_out)).fingerprint


def test_normalisation_is_neither_lost_nor_doubled(recipe, tmp_path):
    path, steps = robaudit.train(recipe, out=tmp_path / "run").path, recipe["pipeline"]["steps"]
    assert pipeline_of(path, steps=steps, input={"range": [0, 1]}).fingerprint == pipeline_of(path).fingerprint
    assert [step.name for step in pipeline_of(path, steps=[{"bit_depth": 3}]).steps] == ["bit_depth", "normalize"]
    for wrong in ([{"normalize": {"mean": 0, "std": 2}}], steps * 2):
        with pytest.raises(InputError, match=r"trained with the steps .*0\.25.*remove normalize"):
            pipeline_of(path, steps=wrong)
    with pytest.raises(InputError, match=r"trained on the range \[0.0, 1.0\]"):
        pipeline_of(path, input={"range": [0, 255]})
    with pytest.raises(InputError, match=r"steps\.0\.jpeg"):
        pipeline_of(path, steps=[{"jpeg": 500}])


def test_a_manifest_is_tied_to_its_weights(recipe, tmp_path):
    path = robaudit.train(recipe, out=tmp_path / "a").path
    robaudit.train(recipe, out=tmp_path / "b", overrides=["seed=1"])
    (tmp_path / "b" / "weights.safetensors").replace(tmp_path / "a" / "weights.safetensors")
    with pytest.raises(InputError, match="hashes differ"):
        pipeline_of(path)
    with pytest.raises(InputError, match="not beside it"):
        pipeline_of(tmp_path / "b" / "manifest.json")
    text = path.read_text()
    for wrong in (text[:-20], "{}", text.replace("weights.safetensors", "../b/weights.safetensors")):
        path.write_text(wrong)
        with pytest.raises(InputError, match="not a training manifest"):
            pipeline_of(path)


def test_a_manifest_never_runs_code_that_the_spec_does_not_name(factory_recipe, tmp_path):
    path, model = robaudit.train(factory_recipe, out=tmp_path / "run").path, factory_recipe["pipeline"]["model"]
    for given in ({}, {"factory": model["factory"]}):
        with pytest.raises(InputError, match=r'give `factory: nets.py:build` and `args: {"width": 4}`'):
            pipeline_of(path, given)
    assert pipeline_of(path, model)(torch.zeros(1, 1, 8, 8)).shape == (1, 3)


def test_fine_tuning_starts_from_a_manifest(recipe, tmp_path):
    first = robaudit.train(recipe, out=tmp_path / "a")
    recipe["pipeline"] = {"model": {"path": str(first.path)}}
    second = robaudit.train(recipe, out=tmp_path / "b", overrides=["training.freeze=[0]"])
    assert (second.manifest.start, second.manifest.pipeline) == (first.manifest.weights.hash, first.manifest.pipeline)
    before, after = (load_file(tmp_path / name / "weights.safetensors") for name in "ab")
    assert {name for name in before if torch.equal(before[name], after[name])} == {"0.weight", "0.bias"}
    with pytest.raises(InputError, match="starts from; choose another --out"):
        robaudit.train(recipe, out=tmp_path / "a")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(factory_recipe, tmp_path, monkeypatch):
    factory_recipe["training"] |= {
        "schedule": "one_cycle",
        "augment": {"flip": True, "crop": 1},
        "noise": {"sigma": 0.1},
        "adversarial": {"perturbation": {"norm": "linf", "eps": 0.05}, "steps": 2, "warmup_epochs": 2},
    }
    file = tmp_path / "recipe.yaml"
    file.write_text(yaml.safe_dump(factory_recipe))
    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT_STEP", "11")
        at_once = "import robaudit.training.loop as loop, runpy; loop._PATIENCE = 0"
        start = f"{at_once}; runpy.run_module('robaudit', run_name='__main__')"
        command = [sys.executable, "-c", start, "train", file, "--out", tmp_path / "killed"]
        assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    steps = []
    with listening(lambda label, done, total: steps.append(done)):
        resumed = robaudit.train(file, out=tmp_path / "killed").manifest
    whole = robaudit.train(file, out=tmp_path / "whole").manifest
    assert steps == list(range(8, 22))
    assert (resumed.weights, resumed.losses) == (whole.weights, whole.losses)
    assert (resumed.steps_charged, whole.steps_charged) == (28, 21)


@pytest.mark.parametrize(
    "change",
    ["seed=1", "training.lr=0.02", "pipeline.steps=[]", "pipeline.model.architecture.activation=tanh", "x", "y"],
)
def test_only_the_same_run_is_resumed(recipe, images, tmp_path, change):
    interrupt(recipe, tmp_path / "run")
    if change in ("x", "y"):
        arrays = dict(np.load(images))
        arrays[change][0] = 2 - arrays[change][0] if change == "y" else 0
        np.savez(images, **arrays)
    manifest = robaudit.train(recipe, out=tmp_path / "run", overrides=[change] if "=" in change else []).manifest
    assert manifest.steps_charged == manifest.steps
    assert len(list((tmp_path / "run").glob("checkpoint-*.pt"))) == 1


def test_moving_the_data_does_not_lose_the_run(recipe, images, tmp_path):
    interrupt(recipe, tmp_path / "run")
    recipe["data"] = recipe["validation"] = {"path": str(images.rename(tmp_path / "moved.npz"))}
    assert robaudit.train(recipe, out=tmp_path / "run").manifest.steps_charged == 28


def test_a_private_rule_leaves_no_statistic_in_the_manifest(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Rule, "private", True)
    written = json.loads(robaudit.train(recipe, out=tmp_path / "run").path.read_text())
    assert [written[key] for key in ("seed", "data", "losses", "validation")] == [None, None, [], None]


@pytest.mark.parametrize("name", ["manifest.json", "weights.safetensors"])
def test_only_robaudits_own_files_are_replaced(recipe, tmp_path, name):
    for _ in range(2):
        robaudit.train(recipe, out=tmp_path / "run")
    (tmp_path / "run" / name).write_text("mine")
    with pytest.raises(InputError, match="not written by robaudit"):
        robaudit.train(recipe, out=tmp_path / "run")
    assert (tmp_path / "run" / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.epoch=2", "did you mean 'epochs'"),
        ("training.batch_size=0", "batch_size"),
        ("training.adversarial={perturbation: {norm: linf, eps: [0.1, 0.2]}}", "one eps above 0"),
        ("training.augment={crop: 8}", "out of sight"),
        ("pipeline.model={path: net.onnx}", "cannot be trained"),
        ("pipeline.reject={below_confidence: 0.5}", "no part in training"),
        ("pipeline.model.architecture.classes=2", "has the label 2"),
        ("pipeline.model.architecture.input_shape=[3, 8, 8]", "do not fit the model"),
        ("data.prepare=[normalize: {mean: 0, std: 2}]", "move `normalize`"),
        ("validation.prepare=[resize: 4]", "prepare both alike"),
        ("data.path=absent.npz", "cannot be read"),
        ("training={epochs: 2, optimizer: sgd, lr: 1e30}", "lower `lr`"),
    ],
)
def test_bad_input_exits_2_with_the_cause(recipe, tmp_path, override, message):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = CliRunner().invoke(
        app, ["train", f"{tmp_path}/recipe.yaml", "--out", f"{tmp_path}/run", "--set", override]
    )
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "run" / "manifest.json").exists()


def test_the_command_shows_progress_and_names_the_manifest(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bands.yaml").write_text(yaml.safe_dump(recipe))
    result = CliRunner().invoke(app, ["train", "bands.yaml"])
    assert result.exit_code == 0
    assert "bands, epoch 1/3, loss" in result.stderr
    assert "Trained bands: 3 epochs, 21 steps" in result.stdout
    assert (tmp_path / result.stdout.split()[-1]).is_file()


def test_the_example_recipe_gives_a_net_that_withstands_an_audit(tmp_path):
    example = Path(__file__).parents[2] / "specs" / "recipes" / "adversarial.yaml"
    claim = {"name": "linf", "kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.1}}
    claim |= {"attack": {"effort": "quick"}, "certify": {"method": "none"}}
    data = {"path": PACKAGED / "fashion_mnist.npz", "limit": 200}
    accuracies = []
    for overrides in ([], ["training.adversarial=null"]):
        model = {"path": robaudit.train(example, out=tmp_path, overrides=overrides).path}
        (result,) = robaudit.run({"pipeline": {"model": model}, "data": data, "claims": [claim]}).claims
        accuracies.append(result.metrics["attacked_accuracy"].value)
    assert accuracies[0] > max(0.5, accuracies[1] + 0.1)


def test_a_batch_norm_refuses_batches_of_one(factory_recipe, tmp_path):
    with pytest.raises(InputError, match="at least 2 points a batch"):
        robaudit.train(factory_recipe, out=tmp_path / "run", overrides=["training.batch_size=1"])
