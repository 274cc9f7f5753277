"""Points from arrays: x and y in one .npz file, or an .npy or IDX file with its labels in another."""

from pathlib import Path

import numpy as np

from robaudit.data.arrays import map_array, read_arrays
from robaudit.data.graphs import EDGES, check_masks, checked_edges, without_unused_labels
from robaudit.data.idx import is_idx, labels_beside, read_idx
from robaudit.data.labels import from_one_hot, label_column
from robaudit.data.source import Source, check_keys
from robaudit.data.table import is_table, read_table
from robaudit.errors import InputError
from robaudit.spec.base import suggest
from robaudit.spec.data import DataSpec

SELECTED = "robaudit_selected_rows"
"""The array by which a file says that the spec's selection has been made, and of which rows."""


def array_source(spec: DataSpec, needs_labels: bool) -> Source:
    check_keys(spec, "a file of arrays", "arrays", "labels", "channels_last", *["label_column"] * bool(spec.labels))
    path, arrays = spec.path, _arrays(spec)
    if "x" not in arrays or (needs_labels and "y" not in arrays):
        if list(arrays) == ["x"]:
            raise InputError(f"{path}: holds no labels; name their file with `labels`")
        found = ", ".join(map(repr, arrays)) or "no named array"
        fix = "name two of them, like `arrays: {x: images, y: labels}`" if arrays else "use numpy.savez(file, x=, y=)"
        raise InputError(f"{path}: needs the arrays x and y, but has {found}; {fix}")
    x, y, index = _inputs(arrays.pop("x"), spec), arrays.pop("y", None), arrays.pop(SELECTED, None)
    y = None if y is None else from_one_hot(y)
    if y is not None and (y.shape not in {(len(x),), (len(x), 1)} or y.dtype.kind not in "biufUS"):
        raise InputError(
            f"{spec.labels or path}: y has shape {y.shape} and type {y.dtype}, but x has {len(x)} points; "
            "give one class number or name each"
        )
    if index is not None and (index.shape != (len(x),) or index.dtype.kind != "i" or (np.diff(index) <= 0).any()):
        raise InputError(f"{path}: the name {SELECTED} is robaudit's own; remove that array")
    labels = None if y is None else y.ravel()
    columns = {name: array for name, array in arrays.items() if array.shape == (len(x),)}
    edges = None
    if EDGES in arrays:
        check_masks(arrays, len(x), path)
        edges = checked_edges(arrays[EDGES], len(x), path)
        labels = None if labels is None else without_unused_labels(labels, columns)

    def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        in_a_run = len(rows) and (rows[1:] - rows[:-1] == 1).all()
        return np.asarray(x)[slice(rows[0], rows[-1] + 1) if in_a_run else rows], np.zeros(len(rows), bool)

    return Source(len(x), read, labels, spec.prepare, columns, edges=edges, index=index)


def _arrays(spec: DataSpec) -> dict[str, np.ndarray]:
    labels = spec.labels
    if is_idx(spec.path):
        x, labels = read_idx(spec.path), labels or labels_beside(spec.path)
        arrays = {"x": x[:, None] if x.ndim == 3 else x}
    elif spec.path.suffix.lower() == ".npy":
        arrays = {"x": map_array(spec.path)}
    else:
        arrays = {name or "x": array for name, array in read_arrays(spec.path).items()}
    for key, name in dict(spec.arrays or {}).items():
        if name.lower() not in (key, *arrays):
            raise InputError(f"{spec.path}: has no array {name!r}; {suggest(name, arrays)}")
    arrays |= {key: arrays[name.lower()] for key, name in dict(spec.arrays or {}).items() if name.lower() != key}
    return arrays | (_label_arrays(labels, spec.label_column) if labels else {})


def _label_arrays(path: Path, column: str | None) -> dict[str, np.ndarray]:
    if is_idx(path):
        return {"y": read_idx(path)}
    if not is_table(path):
        return {"y": np.asarray(map_array(path))}
    table = read_table(path, [column or "label"])
    name = table.names[0] if len(table.names) == 1 and not column else label_column(table, column)
    others = {other.lower(): table.column(other) for other in table.names if other.lower() not in ("x", "y")}
    return others | {"y": table.column(name or "")}


def _inputs(x: np.ndarray, spec: DataSpec) -> np.ndarray:
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{spec.path}: x holds no points; save at least one")
    if x.dtype.kind not in "biuf":
        raise InputError(f"{spec.path}: x has the type {x.dtype}; save it as uint8 or float32")
    if not spec.channels_last:
        return x if x.ndim > 1 else x[:, None]
    if x.ndim not in (3, 4):
        raise InputError(f"{spec.path}: x has shape {x.shape}, which is not that of images; remove `channels_last`")
    return x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2)
