"""The keys of `data` without which a first spec could not read its points, from a look at the files."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from robaudit.data.arrays import read_arrays
from robaudit.data.labels import LABEL_COLUMNS, from_one_hot
from robaudit.data.table import Table, by_key, column_key, is_table, read_table
from robaudit.data.tabular import MAX_CATEGORIES, default_features
from robaudit.errors import InputError
from robaudit.pipeline.card import card_of
from robaudit.pipeline.opaque import Opaque
from robaudit.spec.manifest import TableRecord

_HELD_OUT = ("test", "val")
_ROWS_TO_TELL = 30
"""In a shorter table, a column may well have no value twice and yet be an input."""


def data_keys(path: Path, labels: str | None, model: nn.Module, trained: TableRecord | None) -> dict[str, Any]:
    if path.is_dir():
        return _folder_keys(path, labels)
    if is_table(path):
        return _table_keys(read_table(path), labels, model, trained)
    if labels:
        return {"labels": Path(labels).resolve()}
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path}: holds no labels; name their file with --labels")
    return _array_keys(read_arrays(path)) if path.suffix.lower() == ".npz" else {}


def _folder_keys(path: Path, labels: str | None) -> dict[str, Any]:
    tables = [file for file in sorted(path.iterdir()) if is_table(file)]
    beside = [file for file in tables if "label" in file.name.lower() or file.suffix.lower() == ".csv"]
    by_class = any(item.is_dir() and item.name[0] != "." for item in path.iterdir())
    if labels or (len(beside) == 1 and not by_class):
        return {"labels": Path(labels).resolve() if labels else beside[0]}
    return {}


def _table_keys(table: Table, label: str | None, model: nn.Module, trained: TableRecord | None) -> dict[str, Any]:
    own = model.column_names if isinstance(model, Opaque) else []
    inputs = trained.features if trained else own or list(card_of(model).features)
    if not own and not trained and not set(map(column_key, inputs)) <= by_key(table.names).keys():
        inputs = []  # The metadata may name each category's place in the encoded row.
    taken = set(map(column_key, inputs))
    names = [name for name in default_features(table, None) if not _identifies(table, name)] or table.names
    usual = [name for name in names if column_key(name) in LABEL_COLUMNS]
    label = table.find(label or (usual or [name for name in names if column_key(name) not in taken] or names)[-1])
    return {"label_column": label, "features": inputs or [name for name in names if name != label]}


def _identifies(table: Table, name: str) -> bool:
    """Whether a column tells the rows apart, like a name or a serial number, and so is no input of a model."""
    is_text = bool(np.isnan(table.values[name]).mean() > 0.5)
    if not (is_text or column_key(name).rpartition("_")[2] == "id" or name.endswith(("Id", "ID"))):
        return False
    distinct = len(np.unique(table.column(name)))
    return distinct == len(table) >= _ROWS_TO_TELL or (is_text and distinct > MAX_CATEGORIES)


def _array_keys(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Of several splits, the held-out one."""
    if {"x", "y"} <= arrays.keys():
        return {}
    shapes = {name: from_one_hot(array).shape for name, array in arrays.items() if array.ndim}
    labels = [name for name, shape in shapes.items() if shape[1:] in ((), (1,))]
    pairs = [(x, y) for x in shapes if x not in labels for y in labels if shapes[x][0] == shapes[y][0]]

    def likelihood(pair: tuple[str, str]) -> list[bool]:
        words = set(pair[1].split("_"))
        return [*(all(split in name for name in pair) for split in _HELD_OUT), bool(words & set(LABEL_COLUMNS))]

    return {"arrays": dict(zip("xy", max(pairs, key=likelihood), strict=True))} if pairs else {}
