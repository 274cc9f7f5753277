"""The work of a calibration claim: get the scores, fit the calibrators, and assess each on the same rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from robaudit.data.calibrator_file import FittedOn, SavedCalibrator
from robaudit.data.graphs import undirected
from robaudit.data.predictions import Predictions
from robaudit.data.predictions.values import class_key
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_source
from robaudit.execution.progress import report_progress
from robaudit.execution.seeds import derive_seed
from robaudit.result.evidence import Columns, Evidence
from robaudit.runners.calibration.assess import Assessor
from robaudit.runners.calibration.rows import Split, load_split
from robaudit.runners.context import Context
from robaudit.spec.base import suggest
from robaudit.spec.calibration import CalibrationClaim
from robaudit.stats.calibration.bins import equal_width
from robaudit.stats.calibration.calibrator import Calibrator, fit_calibrator
from robaudit.stats.calibration.scores import Scores

RAW = "raw"


@dataclass(frozen=True)
class _Variant:
    """The model as it is, or repaired."""

    name: str
    split: Split
    calibrator: Calibrator | None = None
    saved: SavedCalibrator | None = None


def measure(claim: CalibrationClaim, context: Context) -> Evidence:
    split = load_split(claim, context)
    judged = split.judged
    pipeline = context.spec.pipeline if claim.uses_pipeline(context.spec) else None
    decide = None
    if pipeline and pipeline.decision:
        from robaudit.runners.calibration.predict import answers  # imports torch

        decide = partial(answers, pipeline.decision)
    assess = Assessor(equal_width(claim.bins), _positive(claim, judged), decide)
    reject = pipeline.reject.below_confidence if pipeline and pipeline.reject else None
    facts: dict[str, Any] = {
        "subject": f"pipeline {context.pipeline.fingerprint[:19]}" if pipeline else "the saved predictions",
        "file": judged.source.name,
        "classes": judged.classes,
        "positive": assess.positive,
        "threshold": reject if claim.threshold is None else claim.threshold,
        "fit": {"rows": len(split.fit), "file": split.fit.source.name} if split.fit else None,
        "left_out": {"rows": len(split.left_out), "first": split.left_out[0]} if split.left_out else None,
        "noise_seed": derive_seed(context.spec.seed, "noise floor"),
        "calibrators": {},
        "total_variation": {},
    }
    rows: Columns = {"index": judged.index, "label": judged.labels}
    evidence = Evidence(arrays={"rows": rows}, facts=facts)
    for variant in _variants(claim, split, context):
        assessed = assess(variant.split.judged, variant.calibrator)
        rows |= {f"{variant.name}.{key}": column for key, column in assessed.items()}
        if graph := variant.split.graph:
            facts["total_variation"][variant.name] = _total_variation(graph, assess(graph, variant.calibrator))
        if variant.saved and split.fit:
            fitted_on = FittedOn(
                file=hash_source(split.fit.source), array=split.fit.array, rows=split.fit.index.tolist()
            )
            saved = variant.saved.model_copy(update={"fitted_on": fitted_on})
            evidence.files[f"{variant.name}.json"] = saved.model_dump_json(exclude_none=True).encode() + b"\n"
            facts["calibrators"][variant.name] = saved.model_dump(
                mode="json", include={"temperature", "mixture"}, exclude_none=True
            )
    evidence.tables["points"] = _points(rows, judged.classes, reject, "pipeline" if pipeline else "saved")
    return evidence


def _variants(claim: CalibrationClaim, split: Split, context: Context) -> Iterator[_Variant]:
    yield _Variant(RAW, split)
    for done, method in enumerate(claim.calibrators):
        report_progress("calibrators", done, len(claim.calibrators))
        assert split.fit and isinstance(split.fit.output, Scores)
        if method == "cagcn":
            yield _cagcn(split, context)
        else:
            calibrator = fit_calibrator(method, split.fit.output, split.fit.labels)
            yield _Variant(method, split, calibrator, SavedCalibrator.of(calibrator, method, len(split.fit.classes)))
        report_progress("calibrators", done + 1, len(claim.calibrators))


def _cagcn(split: Split, context: Context) -> _Variant:
    from robaudit.training.cagcn import fit_cagcn  # imports torch

    graph, fit = split.graph, split.fit
    assert graph and fit and graph.edges is not None and isinstance(graph.output, Scores)
    seed = derive_seed(context.spec.seed, "cagcn")
    logits, weights = fit_cagcn(graph.output.logits(), graph.edges, fit.index, fit.labels, seed, context.device)
    scaled = replace(graph, output=Scores(logits, True))
    saved = SavedCalibrator(method="cagcn", classes=len(graph.classes), network=weights)
    return _Variant("cagcn", replace(split, judged=scaled[split.judged.index], graph=scaled), None, saved)


def _positive(claim: CalibrationClaim, rows: Predictions) -> int | None:
    if claim.positive is None:
        return None
    if not isinstance(rows.output, Scores):
        raise InputError(
            f"{rows.source}: has only the confidence in each answer, which gives one class's probability only where "
            f"there are two classes, not {len(rows.classes)}; save that probability, or remove `positive`"
        )
    classes, wanted = [class_key(name) for name in rows.classes], class_key(claim.positive)
    if wanted not in classes:
        raise InputError(f"{rows.source}: `positive` names no class {wanted!r}; {suggest(wanted, classes[:50])}")
    return classes.index(wanted)


def _total_variation(graph: Predictions, assessed: Columns) -> float:
    """The sum over the edges of the squared difference in confidence."""
    assert graph.edges is not None
    first, second = assessed["confidence"][undirected(graph.edges)]
    return float(((first - second) ** 2).sum())


def _points(rows: Columns, classes: list[str], reject: float | None, by: str) -> Columns:
    names, prediction, confidence = np.array(classes), rows[f"{RAW}.prediction"], rows[f"{RAW}.confidence"]
    status = np.where(prediction == rows["label"], "correct", "misclassified")
    points = {
        "index": rows["index"],
        "label": names[rows["label"]],
        "prediction": names[prediction],
        "status": np.where(rows.get(f"{RAW}.top_probability", confidence) < (reject or 0), "abstained", status),
        "by": np.full(len(status), by),
        "confidence": confidence,
    }
    return points | ({"probability": rows[f"{RAW}.probability"]} if f"{RAW}.probability" in rows else {})
