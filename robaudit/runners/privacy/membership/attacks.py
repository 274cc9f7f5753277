"""Each attack's score for each record. No score depends on which scoring records are members."""

import numpy as np

from robaudit.result.evidence import Columns
from robaudit.runners.privacy.membership.networks import learn_scores
from robaudit.runners.privacy.membership.observations import Observations
from robaudit.spec.membership import MembershipClaim
from robaudit.stats.membership import lira, log_loss, log_moments, on_scale_of, rmia

_THRESHOLDS = ("loss", "confidence", "entropy", "modified_entropy")
_MOMENTS = 20
_MOST_CLASSES_TOLD_APART = 100


def score_records(claim: MembershipClaim, observed: Observations, seed: int) -> Columns:
    outputs, margins = observed.outputs, observed.margins
    scores: Columns = {}
    features: Columns = {}
    if claim.allows("threshold"):
        scores |= {name: outputs[name] for name in _THRESHOLDS}
        scores["loss_by_class"] = _rank_in_class(outputs["loss"], observed.labels)
    if claim.allows("label_only"):
        scores |= observed.correct
    if claim.allows("augmentation") and margins.shape[1] > 1:
        features["augmentation_moments"] = log_moments(margins, _MOMENTS)
        features["augmentation_network"] = log_loss(margins)[..., None]
        scores["augmentation_mean"] = -features["augmentation_moments"][:, 0]
    compared = _against_references(claim, observed)
    scores |= compared
    if claim.allows("learned"):
        features["learned"] = _output_features(observed)
        if compared:
            features["combined"] = np.column_stack([features["learned"], *scores.values()])
    return scores | {name: learn_scores(values, observed.pool, seed) for name, values in features.items()}


def _against_references(claim: MembershipClaim, observed: Observations) -> Columns:
    references, seen, population = observed.references, observed.seen, observed.pool.fit & ~observed.pool.member
    if references is None or seen is None:
        return {}
    margins = on_scale_of(references[~seen], observed.margins, population)
    scores = lira(margins, references, seen) if claim.allows("lira") else {}
    return scores | (rmia(margins, references, seen, population) if claim.allows("rmia") else {})


def _rank_in_class(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A threshold for each class, since a loss that is low for a hard class is high for an easy one."""
    ranks = np.empty(len(scores))
    for rows in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        ordered = np.sort(scores[rows])
        ranks[rows] = (ordered.searchsorted(scores[rows]) + ordered.searchsorted(scores[rows], "right")) / (
            2 * len(rows) or 1
        )
    return ranks


def _output_features(observed: Observations) -> np.ndarray:
    columns = [observed.outputs[name] for name in (*_THRESHOLDS, "shape")]
    columns.append(_rank_in_class(observed.outputs["loss"], observed.labels))
    classes = observed.labels.max() + 1
    if classes <= _MOST_CLASSES_TOLD_APART:
        columns.append(np.eye(classes)[observed.labels])
    return np.column_stack(columns)
