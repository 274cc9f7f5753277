"""The rows that a claim judges, and the others on which its calibrators are fitted."""

from dataclasses import dataclass

import numpy as np

from robaudit.data.predictions import Predictions, read_predictions
from robaudit.data.row_keys import row_keys
from robaudit.data.selection import matching
from robaudit.data.table import column_key
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_source
from robaudit.execution.seeds import derive_seed
from robaudit.runners.calibration.overlap import first_shared, is_distinctive, overlap_error
from robaudit.runners.context import Context
from robaudit.spec.calibration import CalibrationClaim, Fit, Where
from robaudit.stats.calibration.scores import Scores


@dataclass(frozen=True)
class Split:
    judged: Predictions
    fit: Predictions | None
    graph: Predictions | None
    """All the nodes, if the rows are those of a graph."""
    left_out: list[int]
    """Rows on which the pipeline's own calibrator was fitted."""


def load_split(claim: CalibrationClaim, context: Context) -> Split:
    whole, inputs = _load(claim, context, None)
    if claim.calibrators and not isinstance(whole.output, Scores):
        raise InputError(
            f"{whole.source}: has only the confidence in each answer, and a calibrator needs a score for every class; "
            "save the logits or the probabilities, or remove `calibrators`"
        )
    is_graph = whole.edges is not None
    if "cagcn" in claim.calibrators and not is_graph:
        raise InputError(f"{whole.source}: cagcn needs a graph; add an array edge_index, or `predictions.edges`")
    selected = _selected(claim, whole)
    used = _used_by_pipeline(claim, context, whole, selected)
    judged, fit = selected & ~used, None
    how = claim.fit or (Fit(where={"val_mask": [True]}) if "val_mask" in whole.columns else Fit(fraction=0.5))
    if claim.calibrators and how.path:
        fit = _other_file(claim, context, how, whole, inputs, judged)
    elif claim.calibrators:
        fitted = _fit_rows(how, whole, judged, context.spec.seed)
        if how.where and _has_own_selection(claim, whole) and (both := np.flatnonzero(fitted & judged)).size:
            raise overlap_error(whole.source, whole.index[both[0]], whole.source, whole.index[both[0]], len(both))
        judged, fit = judged & ~fitted, whole[fitted]
        _refuse_training_rows(fit, "a fit row")
        if how.where and not claim.where:
            _refuse_training_split(whole, how.where, judged)
    if not judged.any() or (fit is not None and not len(fit)):
        raise InputError(
            f"{whole.source}: `fit` leaves no row to {'fit' if judged.any() else 'evaluate'} on; change it"
        )
    rows = whole if judged.all() else whole[judged]
    _refuse_training_rows(rows, "an evaluation row")
    return Split(rows, fit, whole if is_graph else None, whole.index[selected & used].tolist())


def _load(claim: CalibrationClaim, context: Context, other: Fit | None) -> tuple[Predictions, np.ndarray | None]:
    """The spec's own rows or those of another file, and what tells one row from another: its input, or its scores."""
    if spec := context.spec.predictions:
        changes = {"path": other.path, "labels": other.labels, "edges": None} if other else {}
        saved = read_predictions(spec.model_copy(update=changes), claim.positive)
        return saved, saved.output.values if isinstance(saved.output, Scores) else None
    from robaudit.runners.calibration.predict import predict  # imports torch

    assert context.spec.data
    every_row = dict.fromkeys(["indices", "limit", "sample"])
    changes = {"path": other.path, "labels": other.labels, **every_row} if other else {}
    return predict(context, context.spec.data.model_copy(update=changes))


def _has_own_selection(claim: CalibrationClaim, whole: Predictions) -> bool:
    return bool(claim.where) or "test_mask" in whole.columns


def _selected(claim: CalibrationClaim, whole: Predictions) -> np.ndarray:
    if not _has_own_selection(claim, whole):
        return np.ones(len(whole), dtype=bool)
    default: Where = {"test_mask": [True]} if "test_mask" in whole.columns else {}
    names_mask = any(name.lower().endswith("_mask") for name in claim.where)
    return _matching(whole, claim.where if names_mask else {**default, **claim.where})


def _matching(whole: Predictions, where: Where) -> np.ndarray:
    return matching(whole.columns | {"label": np.array(whole.classes)[whole.labels]}, where, whole.source)


def _used_by_pipeline(
    claim: CalibrationClaim, context: Context, whole: Predictions, selected: np.ndarray
) -> np.ndarray:
    calibrator = context.pipeline.calibrator if claim.uses_pipeline(context.spec) else None
    used = calibrator.was_fitted_on(whole.source, whole.array, whole.index) if calibrator else np.zeros_like(selected)
    if used[selected].all():
        raise InputError(
            f"{whole.source}: pipeline.calibrator was fitted on row {whole.index[selected][0]} and on every other "
            "evaluation row, and that overlap would flatter it; audit it on other rows"
        )
    return used


def _fit_rows(how: Fit, whole: Predictions, judged: np.ndarray, seed: int) -> np.ndarray:
    if how.where:
        return _matching(whole, how.where)
    assert how.fraction
    rows = np.flatnonzero(judged)
    if how.shuffle:
        rows = np.random.default_rng(derive_seed(seed, "fit")).permutation(rows)
    return np.isin(np.arange(len(whole)), rows[: round(how.fraction * len(rows))])


def _other_file(
    claim: CalibrationClaim,
    context: Context,
    how: Fit,
    whole: Predictions,
    inputs: np.ndarray | None,
    judged: np.ndarray,
) -> Predictions:
    if whole.edges is not None:
        raise InputError(f"{whole.source}: is a graph, so fit on its own nodes: `fit: {{where: {{val_mask: true}}}}`")
    fit, fit_inputs = _load(claim, context, how)
    if not isinstance(fit.output, Scores) or fit.classes != whole.classes:
        raise InputError(f"{fit.source}: needs scores for the classes of {whole.source}, in the same order")
    index = whole.index[judged]
    if hash_source(fit.source) == hash_source(whole.source):
        raise overlap_error(fit.source, index[0], whole.source, index[0], len(index))
    assert inputs is not None and fit_inputs is not None
    keys = row_keys(fit_inputs, fit.labels), row_keys(inputs, whole.labels)[judged]
    if shared := first_shared(*keys, is_distinctive(inputs)):
        raise overlap_error(fit.source, fit.index[shared[0]], whole.source, index[shared[1]], shared[2])
    return fit


def _refuse_training_split(whole: Predictions, fit: Where, judged: np.ndarray) -> None:
    """What `fit: {where: {split: val}}` leaves may be the training rows as well as the test rows."""
    for name, column in whole.columns.items():
        if column_key(name) in map(column_key, fit):
            rows = whole.index[judged & np.strings.startswith(np.strings.lower(column.astype(str)), "train")]
            if rows.size:
                raise InputError(
                    f"{whole.source}: row {rows[0]} would be an evaluation row, but {name!r} marks it for training; "
                    "select held-out rows with `where`"
                )


def _refuse_training_rows(rows: Predictions, role: str) -> None:
    if "train_mask" in rows.columns and (trained := np.flatnonzero(rows.columns["train_mask"])).size:
        raise InputError(
            f"{rows.source}: row {rows.index[trained[0]]} is {role} and in train_mask ({trained.size:,} rows overlap), "
            "and a model is surer of what it was trained on; select held-out rows with `where`"
        )
