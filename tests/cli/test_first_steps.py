import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from PIL import Image
from typer.testing import CliRunner

import robaudit
from robaudit.cli import app
from robaudit.data.dataset import read_dataset
from robaudit.spec.data import DataSpec
from robaudit.spec.load import load
from tests.conftest import ROOT

NETS = """
from torch import nn
def flat(): return nn.Linear(4, 2)
def grey(classes): return nn.Sequential(nn.Conv2d(1, classes, 6), nn.Flatten())
def images(): return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 2))
"""


def command(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), prog_name="robaudit", **options)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    (tmp_path / "my nets.py").write_text(NETS)
    np.savez("d.npz", x=rng.normal(size=(150, 4)), y=rng.integers(0, 2, 150))
    lines = [f"{n},{n / 7},{'ab'[n % 2]},{('true', 'x: #y')[n % 3 > 0]}\n" for n in range(12)]
    (tmp_path / "t.csv").write_text("1.10,net: weight,null,outcome\n" + "".join(lines))
    for number in range(4):
        (folder := tmp_path / "pictures" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 6), (60 * number, 0, 0)).save(folder / f"{number}.jpg")
    return tmp_path


@pytest.mark.parametrize(
    ("net", "data", "points"), [("flat", "d.npz", 100), ("flat", "t.csv", 12), ("images", "pictures", 4)]
)
def test_init_writes_a_spec_that_runs_and_overwrites_nothing(files, net, data, points):
    arguments = "init", f"my nets.py:{net}", data, "--to", "sub/a.yaml"
    written = command(*arguments)
    assert written.exit_code == 0 and "robaudit run sub/a.yaml" in written.stdout, written.output
    text = (files / "sub/a.yaml").read_text()
    assert str(files) not in text and "# require" in text
    assert command("run", "sub/a.yaml", "--out", "out").exit_code == 0
    assert json.loads((files / "out/report.json").read_text())["claims"][0]["n"] == points
    assert command(*arguments).exit_code == 2 and (files / "sub/a.yaml").read_text() == text


def test_validate_s_estimate_holds_the_real_cost_and_bad_input_exits_2(files):
    command("init", "my nets.py:flat", "d.npz")
    checked = command("validate", "audit.yaml", "--set", "claims.0.certify.method=none")
    assert checked.exit_code == 0 and not (files / "robaudit-out").exists()
    least, most = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) passes", checked.stdout))
    command("run", "audit.yaml", "--set", "claims.0.certify.method=none", "--out", "out")
    cost = json.loads((files / "out/report.json").read_text())["claims"][0]["cost"]
    assert least <= cost["forward_passes"] + 1.5 * cost["backward_passes"] <= most
    for override, message in (("data.path=gone.npz", "does not exist"), ("pipeline.input.range=[0,1]", "outside")):
        refused = command("validate", "audit.yaml", "--set", override)
        assert refused.exit_code == 2 and message in refused.stderr
    assert command("init", "gone.onnx", "d.npz", "--to", "b.yaml").exit_code == 2


def test_the_schema_takes_every_example_and_refuses_slips():
    schema = json.loads(command("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    assert "at random" in schema["$defs"]["DataSpec"]["properties"]["sample"]["description"]
    validator = jsonschema.Draft202012Validator(schema)
    texts = [file.read_text() for file in sorted((ROOT / "specs").rglob("*.yaml"))]
    specs = [spec for spec in map(yaml.safe_load, texts) if "claims" in spec]
    assert len(specs) > 8
    for spec in specs:
        validator.validate(spec)
    claim = {"name": "c", "kind": "robustness", "perturbation": {"norm": "linf", "eps": "8/255"}}
    assert validator.is_valid({"claims": [claim], "data": {"path": "x", "prepare": [{"resize": 256}]}})
    slips = [{"perturbation": {"norm": "linf", "eps": eps}} for eps in ("big", -0.1)]
    for slip in (*slips, {"kind": "robust"}, {"atack": {}}, {"success": {"top_k": 0}}):
        assert not validator.is_valid({"claims": [claim | slip]})


def test_the_shell_completes_commands_without_loading_numpy():
    code = (
        "import sys, atexit, robaudit.cli; atexit.register(lambda: print('numpy' in sys.modules)); robaudit.cli.main()"
    )
    env = {"_ROBAUDIT_COMPLETE": "complete_bash", "COMP_WORDS": "robaudit va", "COMP_CWORD": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["validate", "False"]


def drafted(*arguments):
    written = command("init", *arguments)
    assert written.exit_code == 0, written.output
    return yaml.safe_load(Path("audit.yaml").read_text())


def test_init_takes_the_held_out_split_of_grey_images_with_one_hot_labels(files):
    x, y = np.zeros((9, 6, 6), np.uint8), np.eye(2)[np.arange(9) % 2]
    np.savez("k.npz", x_train=x, y_train=y, test_weights=np.ones(4), x_test=x[:4], y_test=y[1:5])
    keys = drafted("my nets.py:grey", "k.npz", "--arg", "classes=2")["data"]
    assert keys["arrays"] == {"x": "x_test", "y": "y_test"} and keys["channels_last"]
    data = read_dataset(load(DataSpec, keys), (0, 1), 0)
    assert data.x.shape == (4, 1, 6, 6) and data.y.tolist() == [1, 0, 1, 0]
    refused = command("validate", "audit.yaml", "--set", "data.arrays.x=x_tset")
    assert refused.exit_code == 2 and "did you mean 'x_test'" in refused.stderr


def test_init_leaves_out_what_identifies_a_row_and_keeps_whole_numbers_in_their_range(files):
    lines = [f"{n},Ann {n}x,{n / 7},{n % 2},{n % 5 + 3},{n},{n % 2}\n" for n in range(1200)]
    Path("p.csv").write_text("PersonId,name,weight,flag,count,paid,outcome\n" + "".join(lines))
    spec = drafted("my nets.py:flat", "p.csv")
    assert spec["data"]["features"] == ["weight", "flag", "count", "paid"]
    ranges = [feature.get("range") for feature in spec["claims"][0]["perturbation"]["features"]]
    assert ranges == [None, [0, 1], [3, 7], [0, 1199]]


def test_init_takes_a_trained_factory_s_folder(files):
    model = {"factory": "my nets.py:flat"}
    recipe = {"pipeline": {"model": model, "input": {"range": "unbounded"}}, "data": {"path": "d.npz"}}
    robaudit.train(recipe | {"training": {"epochs": 1}}, out="run")
    refused = command("init", "run", "d.npz")
    assert refused.exit_code == 2 and "my nets.py:flat" in refused.stderr
    written = drafted("my nets.py:flat", "d.npz", "--weights", "run")
    assert written["pipeline"] == {"model": model | {"path": "run/manifest.json"}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("my nets.py", "d.npz"), "is Python code"),
        (("d.npz", "t.csv"), "is a file of data"),
        (("my nets.py:flat", "pictures/cat/0.jpg"), "is one image"),
        (("my nets.py:grey", "d.npz"), "--arg"),
        (("my nets.py:grey", "d.npz", "--arg", "2"), "KEY=VALUE"),
        (("d.npz", "d.npz", "--weights", "d.npz"), "--weights and --arg go with"),
    ],
)
def test_init_names_a_slip_in_its_arguments(files, arguments, message):
    refused = command("init", *arguments)
    assert refused.exit_code == 2 and message in refused.stderr
