"""Whole models in files that can run code when they are loaded: pickles, TorchScript and exported programs."""

import importlib
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robaudit.errors import InputError, first_line
from robaudit.execution.hashing import hash_file
from robaudit.execution.trust import HOW, code_allowed
from robaudit.pipeline.card import Card, with_card
from robaudit.pipeline.opaque import Opaque
from robaudit.pipeline.wrappers import unwrapped

ESTIMATORS, MODULES = (".pkl", ".pickle", ".joblib", ".sav"), (".pt", ".pth", ".ts", ".jit", ".pt2")


def load_pickled(path: Path) -> nn.Module:
    digest, ending = hash_file(path), path.suffix.lower()
    weights = f"for a checkpoint write `model: {{factory: nets.py:build, weights: {path.name}}}`"
    if not code_allowed():
        other_way = "convert it with skl2onnx" if ending in ESTIMATORS else weights
        raise InputError(f"{path}: loading it as a whole model can run code, so it is refused; {HOW}, or {other_way}")
    try:
        with warnings.catch_warnings(action="ignore"):
            model = _read(path, ending)
    except Exception as error:  # It can raise anything.
        raise InputError(
            f"{path}: cannot be loaded ({first_line(error)}); use the libraries and classes that saved it"
        ) from None
    if isinstance(model, nn.Module):
        model = unwrapped(model)
        vars(model)["structure_hash"] = digest
        return model
    if not hasattr(model, "classes_"):
        fix = "save a classifier after its `fit`" if hasattr(model, "fit") else weights
        raise InputError(f"{path}: holds a {type(model).__name__}, not a module or a fitted classifier; {fix}")
    return with_card(Estimator(model, digest), Card(tuple(map(str, model.classes_.tolist()))))


class _Exported(nn.Module):
    """An exported program keeps the mode that it was exported in, and refuses to be told another."""

    def __init__(self, program: nn.Module) -> None:
        super().__init__()
        self.program = program

    def train(self, mode: bool = True) -> "_Exported":
        return self

    def forward(self, x: Tensor) -> Any:
        return self.program(x)


def _read(path: Path, ending: str) -> Any:
    if ending == ".pt2":
        return _Exported(torch.export.load(path).module())
    if not zipfile.is_zipfile(path):
        return importlib.import_module("joblib").load(path) if ending in ESTIMATORS else _unpickled(path)
    with zipfile.ZipFile(path) as archive:
        scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
    return torch.jit.load(path, map_location="cpu") if scripted else _unpickled(path)


def _unpickled(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)


class Estimator(Opaque):
    """A classifier with scikit-learn's interface. One that was fitted on a data frame is given one."""

    def __init__(self, estimator: Any, digest: str) -> None:
        method = next((name for name in ("predict_proba", "decision_function") if hasattr(estimator, name)), None)
        if method is None:
            raise InputError(f"pipeline.model: a {type(estimator).__name__} gives no scores; use one that does")
        super().__init__("in scikit-learn", digest, "probabilities" if method == "predict_proba" else "logits")
        self._predict = getattr(estimator, method)
        self.column_names = [str(name) for name in getattr(estimator, "feature_names_in_", ())]

    def scores(self, x: Tensor) -> np.ndarray:
        if not self.column_names or (self.layout is None and x.shape[1:] == (len(self.column_names),)):
            with warnings.catch_warnings(action="ignore"):
                return self._predict(x.flatten(1).numpy())
        columns = {
            name: np.where(values == "", np.array(np.nan, object), values) if values.dtype.kind == "U" else values
            for name, values in self.columns(x, self.column_names).items()
        }
        numbers = {name: values.astype(np.float64) for name, values in columns.items() if values.dtype.kind in "iuf"}
        return self._predict(importlib.import_module("pandas").DataFrame(columns | numbers))
