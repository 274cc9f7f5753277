"""The order of a table's columns never changes in silence what a model is given."""

from pathlib import Path

import joblib
import numpy as np
import onnx
import onnx.parser
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import robaudit
from robaudit.errors import InputError

RANGE = {"input": {"range": "unbounded"}}
NET = {"architecture": {"type": "linear", "input_shape": 2, "classes": 2}}


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    """The label is whether b passes a, so a model that gets the two swapped is always wrong."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    a, label = rng.random(80), np.arange(80) % 2
    frame = pd.DataFrame({"a": a, "b": a + 2 * label - 1, "label": label})
    frame[:40].to_csv("ab.csv", index=False)
    frame[40:][["label", "b", "a"]].to_csv("ba.csv", index=False)
    return frame


def identity(**metadata):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 19]> g (float[n, 2] x) => (float[n, 2] y) { y = Identity(x) }'
    )
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "m.onnx")
    return {"path": "m.onnx"}


def trained(table):
    recipe = {"pipeline": {"model": NET, **RANGE}, "data": {"path": f"{table}.csv"}}
    robaudit.train(recipe | {"training": {"epochs": 20, "lr": 0.5}}, out=table)
    return {"path": f"{table}/manifest.json"}


def run(model, claim, **data):
    spec = {"pipeline": {"model": model, **RANGE}, "claims": [{"name": "c", **claim}]}
    return robaudit.run(spec | ({"data": data} if data else {}), allow_code=True).claims[0]


def accuracy(model, **data):
    return run(model, {"kind": "calibration"}, **data).metrics["accuracy"].value


def membership(non_members="ba.csv", **keys):
    sides = {"members": {"path": "ab.csv"}, "non_members": {"path": non_members}}
    return {"kind": "membership", "attacks": ["threshold"], **sides, **keys}


@pytest.mark.parametrize("names", ['["a", "b"]', "A, B", "['a', 'b']"])
def test_names_in_onnx_metadata_order_the_columns(names):
    assert accuracy(identity(feature_names=names), path="ba.csv") == 1


def test_features_may_rename_the_model_s_columns_but_not_move_them():
    with pytest.raises(InputError, match="'b' in another place"):
        accuracy(identity(feature_names="a,b"), path="ba.csv", features=["b", "a"])
    with pytest.raises(InputError, match=r"no column 'x0'.*metadata"):
        accuracy(identity(feature_names="x0,x1"), path="ba.csv")
    assert accuracy({"path": "m.onnx"}, path="ba.csv", features=["a", "b"]) == 1


@pytest.mark.parametrize(
    "claim", [membership(), {"kind": "calibration", "calibrators": ["temperature"], "fit": {"path": "ba.csv"}}]
)
def test_two_orders_are_refused_for_a_model_without_names(claim):
    with pytest.raises(InputError, match="give both the same `features`"):
        run(identity(), claim, path="ab.csv")


def test_two_orders_are_one_to_a_model_with_names(frame):
    joblib.dump(LogisticRegression().fit(frame[["b", "a"]], frame.label), "m.joblib")
    frame[40:].to_csv("same.csv", index=False)
    mixed, same = (run({"path": "m.joblib"}, membership(other)) for other in ("ba.csv", "same.csv"))
    assert mixed.metrics == same.metrics
    assert accuracy({"path": "m.joblib"}, path="ab.csv") == 1


def test_a_second_model_must_take_the_same_order_and_init_writes_the_model_s():
    own, other = trained("ab"), trained("ba")
    with pytest.raises(InputError, match=r"references\[0\]: takes the column 'a' in another place"):
        run(own, membership(attacks=["rmia"], references=[{"model": other}]))
    access = {"level": "transfer", "surrogates": [{"model": other}]}
    with pytest.raises(InputError, match=r"surrogates\[0\]: takes the column 'a' in another place"):
        run(own, {"kind": "robustness", "perturbation": {"norm": "linf", "eps": 0.1}, "access": access}, path="ab.csv")
    for name, model in (("trained.yaml", own), ("onnx.yaml", identity(feature_names="a,b"))):
        assert not robaudit.init(model["path"], "ba.csv", to=name).problem
        assert "features: [a, b]" in Path(name).read_text()
