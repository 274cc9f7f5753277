"""What else the same points show: calibration, confidence on the witnesses, abstention and latency."""

import time
from typing import Any

import numpy as np
import torch

from robaudit.data.dataset import Dataset
from robaudit.pipeline.decision import ABSTAINED
from robaudit.pipeline.pipeline import Pipeline
from robaudit.result.evidence import Evidence
from robaudit.result.findings import Metric
from robaudit.runners.calibration_errors import ErrorJudge, Part
from robaudit.runners.metrics import proportion
from robaudit.runners.robustness.scoring import Scorer
from robaudit.spec.robustness import RobustnessClaim

_BINS = 15
_TIMED_POINTS, _LARGE_TIMED_POINTS = 15, 5
_OPEN_ANSWERS = "the draws leave open whether some points get an answer"
_FIRST_SUCCESS = "attacks stop at their first success, so an attacker who aims for confidence may reach more"


def side_facts(pipeline: Pipeline, scorer: Scorer, data: Dataset) -> dict[str, Any]:
    calibrator = pipeline.calibrator
    fitted = data.index[calibrator.was_fitted_on(data.source, data.array, data.index)].tolist() if calibrator else []
    timed = _LARGE_TIMED_POINTS if data.has_large_inputs else _TIMED_POINTS
    return {
        "latency_ms": _time_answers(scorer, data.probe(timed), pipeline.device),
        "calibrator_fit_rows": fitted,
    }


def _time_answers(scorer: Scorer, x: np.ndarray, device: torch.device) -> list[float]:
    """Wall milliseconds for some of the points, each on its own, transfers included."""
    times = []
    for point in np.linspace(0, len(x) - 1, 1 + len(x), dtype=int):
        start = time.perf_counter()
        scorer(torch.from_numpy(x[point : point + 1]).to(device)).cpu()
        times.append(1000 * (time.perf_counter() - start))
    return times[1:]  # The first pass at a new batch size also picks its kernels.


def side_effects(claim: RobustnessClaim, evidence: Evidence) -> Part:
    points, times = evidence.tables["points"], evidence.facts["latency_ms"]
    valid = (points["status"] != "error") & ~np.isnan(points["confidence"])
    valid &= ~np.isin(points["index"], evidence.facts["calibrator_fit_rows"])
    metrics = {"clean_ece": Metric(value=None, reason="no point has a valid output and is new to the calibrator")}
    details: dict[str, Any] = {"latency_ms": {"median": float(np.median(times)), "max": max(times), "of": len(times)}}
    if valid.any():
        correct = points["top_class"] == points["label"]
        errors, details["calibration"] = ErrorJudge(_BINS, claim.confidence, 0).ece(
            points["confidence"][valid], correct[valid]
        )
        metrics["clean_ece"] = errors["ece"]
        details["calibration"] |= {name: errors[name].value for name in ("signed_gap", "noise_floor")}
    abstained, unsure = points["status"] == "abstained", points.get("answer_unresolved", np.zeros_like(valid)) == 1
    allowed, reason = ((abstained & ~unsure).sum(), (abstained | unsure).sum()), _OPEN_ANSWERS if unsure.any() else None
    metrics["abstention"] = proportion(abstained.sum(), len(valid), claim.confidence, allowed=allowed, reason=reason)
    seen = points["witness_confidence"][~np.isnan(points["witness_confidence"])]
    if len(seen):
        metrics["witness_confidence"] = Metric(value=seen.mean(), allowed=(seen.mean(), 1), reason=_FIRST_SUCCESS)
        details["witnesses"] = {
            "mean_confidence": float(seen.mean()),
            "max_confidence": float(seen.max()),
            "abstained": sum(str(answer) == str(ABSTAINED) for answer in points["witness_prediction"]),
        }
    # A time differs from run to run, which no other metric does, so it is one only where a bar asks for it.
    if "latency_ms" in (claim.require or {}):
        metrics["latency_ms"] = Metric(value=np.median(times), reason="it belongs to this machine")
    return metrics, details
