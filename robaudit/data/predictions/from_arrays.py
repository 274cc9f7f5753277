"""Predictions in an .npz file, or in an .npy file beside one of labels."""

import numpy as np

from robaudit.data.arrays import read_arrays
from robaudit.data.graphs import EDGES, check_masks, checked_edges, without_unused_labels
from robaudit.data.labels import from_one_hot
from robaudit.data.predictions import names as usual
from robaudit.data.predictions.assemble import Source, assemble
from robaudit.data.predictions.record import Predictions
from robaudit.errors import InputError
from robaudit.spec.base import suggest
from robaudit.spec.predictions import PredictionsSpec


def from_arrays(spec: PredictionsSpec, positive: str | bool | None) -> Predictions:
    path, arrays = spec.path, read_arrays(spec.path)
    if spec.columns.classes:
        raise InputError(f"{path}: is no table, so name its array in predictions.columns.scores, not `classes`")

    def find(name: str) -> str:
        if name.lower() not in arrays:
            raise InputError(f"{path}: has no array {name!r}; {suggest(name, arrays)}")
        return name.lower()

    def cells(name: str) -> np.ndarray:
        array = arrays[name]
        if array.ndim not in (1, 2) or len(array) != len(labels) or not array.size:
            raise InputError(
                f"{path}: {name or 'the array'} has shape {array.shape}, but there are {len(labels)} labels; "
                "save one row for each label"
            )
        return array.ravel() if array.size == len(array) else array

    def numbers(name: str) -> np.ndarray:
        if arrays[name].dtype.kind not in "iuf":
            raise InputError(f"{path}: {name or 'the array'} has the type {arrays[name].dtype}; save it as float32")
        return cells(name)

    source = Source(spec, arrays, find, cells, numbers, lambda row: f"{path}: row {row}")
    label = None if spec.labels else source.named("label", usual.LABEL)
    if label is None and spec.labels is None:
        raise source.lacks("labels", "name their array in predictions.columns.label, or their file in `labels`")
    labels = read_labels(spec) if label is None else _one_for_each_row(arrays[label], spec)
    check_masks(arrays, len(labels), path)
    output, labels, classes = assemble(
        source, without_unused_labels(labels, arrays), positive, _scores_name(source, arrays)
    )
    columns = {name: array for name, array in arrays.items() if array.shape == labels.shape}
    edges = checked_edges(arrays[EDGES], len(labels), path) if EDGES in arrays else None
    return Predictions(path, output, labels, classes, np.arange(len(labels)), columns, edges)


def read_labels(spec: PredictionsSpec) -> np.ndarray:
    assert spec.labels
    arrays = list(read_arrays(spec.labels).values())
    if len(arrays) != 1:
        raise InputError(f"{spec.labels}: holds {len(arrays)} arrays; save the labels alone, with numpy.save")
    return _one_for_each_row(arrays[0], spec)


def _one_for_each_row(labels: np.ndarray, spec: PredictionsSpec) -> np.ndarray:
    labels = from_one_hot(labels)
    if labels.ndim == 0 or labels.size != len(labels) or not labels.size:
        raise InputError(f"{spec.labels or spec.path}: the labels have shape {labels.shape}; save one for each row")
    return labels.ravel()


def _scores_name(source: Source, arrays: dict[str, np.ndarray]) -> str | None:
    if "" in arrays:
        return ""
    if source.spec.columns.scores:
        return source.named("scores", ())
    # A file may hold both forms of the same scores, and the logits are the more exact.
    of_type = [name for name in arrays if usual.type_by_name(name) == (source.spec.type or "logits")]
    matrices = [name for name in arrays if arrays[name].ndim == 2]
    path = source.spec.path
    return (
        usual.find(of_type, usual.SCORES, "scores", path)
        or source.named("scores", usual.SCORES)
        or usual.find(matrices, usual.PREDICTION, "scores", path)
    )
