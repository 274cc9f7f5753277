import pickle
import traceback
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import robaudit
from robaudit.data.dataset import Dataset
from robaudit.errors import AuditError, InputError
from robaudit.execution.hashing import hash_file
from robaudit.withholding import WITHHELD, of_record, withholding, withholding_alike
from tests import line

SECRET = "73519"
ROWS = "0.5,red,0\n0.2,blue,1\n" * 20
TABLE = "size,colour,label\n" + ROWS
COLOURS = {"categories": {"colour": ["red", "blue"]}}
LINEAR = {"architecture": {"type": "linear", "input_shape": 3, "classes": 2}}
PRIVATE = {"epochs": 1, "batch_size": 10, "privacy": {"method": "dp_sgd", "noise_multiplier": 1, "delta": 1e-3}}
TABLES = {
    "outside the range": (TABLE + f"{SECRET},red,0", COLOURS),
    "no number": (TABLE + f"x{SECRET},red,0", COLOURS),
    "percent": (TABLE + f"{SECRET}%,red,0", COLOURS),
    "unlisted category": (TABLE + f"0.5,{SECRET},0", COLOURS),
    "two spellings": (TABLE + f"0.5,a{SECRET},0\n0.5,A{SECRET},0", {}),
    "label too large": (TABLE + f"0.5,red,{SECRET}", COLOURS),
    "negative label": (TABLE + f"0.5,red,-{SECRET}", COLOURS),
    "label a name": (TABLE + f"0.5,red,a{SECRET}", COLOURS),
    "no header": (f"0.5,red,{SECRET}\n" + ROWS, {}),
    "no header, labels named": (f"{SECRET},red,0\n" + ROWS, {"label_column": "label"}),
    "no header, equal cells": (f"{SECRET},red,{SECRET}\n" + ROWS, {}),
}


def image_folder(folder, fault):
    (folder / "0").mkdir(parents=True)
    Image.new("RGB", (1, 1)).save(folder / "0" / "0.png")
    Image.new("RGB", (2, 2)).save(folder / "0" / f"{SECRET}.png")
    if fault == "damaged image":
        (folder / "0" / f"{SECRET}.png").write_bytes(b"no image")
    if fault != "listed twice":
        return {"path": folder}
    (folder / "labels.csv").write_text("file,label\n" + f"{SECRET}.png,0\n" * 2)
    return {"path": folder, "labels": folder / "labels.csv"}


@pytest.fixture(params=[*TABLES, "other size", "damaged image", "listed twice"])
def faulty(request, tmp_path):
    if request.param not in TABLES:
        return image_folder(tmp_path / "images", request.param)
    text, keys = TABLES[request.param]
    (tmp_path / "table.csv").write_text(text)
    return {"path": tmp_path / "table.csv", **keys}


def train(data, out, model=LINEAR):
    pipeline = {"model": model, "input": {"range": [0, 1]}}
    robaudit.train({"pipeline": pipeline, "data": data, "training": PRIVATE}, out=out)


def attack(data, out, model=LINEAR):
    claim = {"name": "mia", "kind": "membership", "members": data, "non_members": data}
    robaudit.run({"pipeline": {"model": model, "input": {"range": [0, 1]}}, "claims": [claim]}, out=out)


def all_that_is_said(use, data, out, *model):
    with pytest.raises((InputError, AuditError)) as caught:
        use(data, out, *model)
    written = [file.read_text(errors="replace") for file in out.rglob("*") if file.is_file()]
    return "".join(traceback.format_exception(caught.value) + written)


def test_the_refusal_of_private_records_quotes_none(faulty, tmp_path):
    assert SECRET in all_that_is_said(train, faulty | {"public": True}, tmp_path / "public")
    for use in (train, attack):
        said = all_that_is_said(use, faulty, tmp_path / use.__name__)
        assert WITHHELD in said
        assert SECRET not in said


TELLS = """
import torch

class Tells(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        if x.max() > 0.7:
            raise KeyError(float(x.max()))
        return super().forward(x)
"""


@pytest.mark.parametrize("use", [train, attack])
def test_nor_does_an_error_of_the_model(use, tmp_path):
    (tmp_path / "nets.py").write_text(TELLS)
    np.savez(tmp_path / "data.npz", x=np.full((40, 3), float(f"0.{SECRET}1")), y=np.arange(40) % 2)
    data, model = {"path": tmp_path / "data.npz"}, {"factory": f"{tmp_path / 'nets.py'}:Tells"}
    assert SECRET not in all_that_is_said(use, data, tmp_path / "out", model)


FAILS = """
import torch

class Fails(torch.nn.Sequential):
    def __init__(self, when):
        super().__init__(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
        self[2].bias.data[0], self.when = 9, when
        self.fail("built")

    def fail(self, moment):
        if moment == self.when:
            raise KeyError("no label in row 73519")

    def forward(self, x):
        self.fail("attacked" if x.requires_grad else "traced" if type(x) is not torch.Tensor else "tried")
        self.fail("scored" if len(x) == 70 else "")
        return super().forward(x)
"""
ROBUST = {
    "name": "c",
    "kind": "robustness",
    "perturbation": {"norm": "linf", "eps": 0.1},
    "attack": {"effort": "quick"},
}


def written_and_told(folder, caplog, model=LINEAR, claim=ROBUST, public=False):
    np.savez(folder / "data.npz", x=np.full((70, 3), 0.5), y=np.zeros(70, int))
    data = {"path": folder / "data.npz", "public": public}
    caplog.clear()
    try:
        robaudit.run(
            {"pipeline": {"model": model, "input": {"range": [0, 1]}}, "data": data, "claims": [claim]},
            out=folder / str(public),
        )
        told = caplog.text
    except InputError as error:
        told = str(error)
    files = (file for file in (folder / str(public)).rglob("*") if file.is_file())
    return b"".join(file.read_bytes().replace(b"\0", b"") for file in files).decode(errors="replace"), told


@pytest.mark.parametrize("when", ["built", "tried", "traced", "attacked", "scored"])
def test_a_model_is_quoted_on_the_terminal_only_unless_the_data_is_public(tmp_path, caplog, when):
    (tmp_path / "nets.py").write_text(FAILS)
    model = {"factory": f"{tmp_path / 'nets.py'}:Fails", "args": {"when": when}}
    claim = {"name": "c", "kind": "calibration"} if when == "scored" else ROBUST
    written, told = written_and_told(tmp_path, caplog, model, claim)
    assert f"row {SECRET}" in told and f"row {SECRET}" not in written and WITHHELD in written
    assert f"row {SECRET}" in written_and_told(tmp_path, caplog, model, claim, public=True)[0]


@pytest.mark.parametrize("cell", ["Ms Doe", SECRET, f"-0.{SECRET}", f"[{SECRET}, 2]", "ms.doe@example.org", "秘密"])
def test_a_message_that_forgets_to_mark_a_record_does_not_give_it_away(tmp_path, caplog, monkeypatch, cell):
    def check_labels(self, classes):
        raise InputError(f"{self.source}: row 7 has the label {cell}, but the model ")

    monkeypatch.setattr(Dataset, "check_labels", check_labels)
    written, told = written_and_told(tmp_path, caplog)
    assert cell in told and cell not in written and "data.npz: row 7 has the label " in written
    with monkeypatch.context() as patch:
        patch.setattr("robaudit.withholding._READERS", Path(__file__).parent)
        assert cell not in all_that_is_said(attack, {"path": tmp_path / "data.npz"}, tmp_path / "private")


def test_nor_does_an_exception_of_a_dataset_or_one_that_is_quoted_unmarked(tmp_path):
    class Records:
        def __len__(self):
            return 4

        def __getitem__(self, row):
            raise KeyError(f"Ms Doe, {SECRET}")

    with pytest.raises(KeyError):
        robaudit.run(
            {"pipeline": {"model": LINEAR, "input": {"range": [0, 1]}}, "claims": [ROBUST]},
            data=Records(),
            out=tmp_path,
        )
    assert "KeyError" in (page := (tmp_path / "report.md").read_text()) and "Doe" not in page
    with pytest.raises(InputError) as caught, withholding():
        try:
            Records()[0]
        except KeyError as error:
            raise InputError(f"it failed ({error})") from None
    assert str(caught.value) == f"it failed ({WITHHELD})"


@pytest.mark.parametrize(
    "model",
    [
        f"{{url: 'http://me:{SECRET}@localhost/v2/models/m'}}",
        f"{{url: 'http://localhost/v2/models/m?key={SECRET}'}}",
        f"{{url: 'http://localhost/v2/models/m', endpoint: {{token_env: hf_{SECRET}}}}}",
        f"{{url: 'http://localhost/v2/models/m', endpoint: {{token: hf_{SECRET}}}}}",
        f"{{path: 'https://me:{SECRET}@localhost/m.onnx'}}",
    ],
)
@pytest.mark.parametrize("in_the_file", [False, True])
def test_a_credential_that_is_refused_reaches_no_page(tmp_path, monkeypatch, model, in_the_file):
    monkeypatch.chdir(tmp_path)
    line.write_audit()
    if in_the_file:
        spec = yaml.safe_load(Path("spec.yaml").read_text())
        spec["pipeline"]["model"] = yaml.safe_load(model)
        Path("spec.yaml").write_text(yaml.safe_dump(spec))
    assert line.run(*[f"--set=pipeline.model={model}"] * (not in_the_file)).exit_code == 2
    pages = "".join(file.read_text() for file in Path("out").glob("[!.]*"))
    assert SECRET not in pages and str(tmp_path) not in pages


def test_a_shared_copy_names_no_folder_of_this_machine_and_still_verifies(tmp_path, monkeypatch):
    (folder := tmp_path / 'a "b" & é').mkdir()
    monkeypatch.chdir(folder)
    line.write_audit()
    line.run("--set=data.public=true")
    files = robaudit.share("out", "shared")
    assert not [file for file in files if tmp_path.name.encode() in Path("shared", file).read_bytes()]
    assert [robaudit.verify("shared", root=root).exit_code for root in (None, folder)] == [3, 0]


def test_a_worker_withholds_as_its_driver_does():
    with withholding():
        sent = pickle.dumps(withholding_alike(of_record))
    assert pickle.loads(sent)(SECRET) == WITHHELD
    assert withholding_alike(of_record)(SECRET) == SECRET


def test_a_report_lists_no_file_of_a_private_folder(tmp_path):
    for number, side in enumerate(["in", "out"] * 24):
        (tmp_path / side / "0").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), (number, 0, 0)).save(member := tmp_path / side / "0" / f"{SECRET}-{number}.png")
    model = {"architecture": {"type": "linear", "input_shape": [3, 1, 1], "classes": 2}}
    sides = {"members": {"path": tmp_path / "in"}, "non_members": {"path": tmp_path / "out"}}
    claim = {"name": "mia", "kind": "membership", "attacks": "threshold", **sides}
    robaudit.run({"pipeline": {"model": model, "input": {"range": [0, 1]}}, "claims": [claim]}, out=tmp_path / "result")
    report = (tmp_path / "result" / "report.json").read_text()
    assert f"{SECRET}-" not in report
    assert hash_file(member) not in report
    assert not robaudit.verify(tmp_path / "result").problems
    member.write_bytes(b"another")
    assert robaudit.verify(tmp_path / "result").problems == [f"{tmp_path / 'out'} has changed since the audit."]
