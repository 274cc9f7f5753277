"""Scores that try to tell members from non-members without the audited model. If one can, the sides differ."""

import numpy as np

from robaudit.execution.seeds import derive_seed
from robaudit.result.evidence import Columns
from robaudit.runners.privacy.membership.observations import Observations

_BLOCKS, _RANDOM_FEATURES, _MOST_FITTED = 192, 128, 10_000
_CHUNK_VALUES = 1 << 18


def blind_scores(observed: Observations, seed: int) -> Columns:
    """By what they look at. Each is learnt from the fit records; higher means more like a member."""
    pool, labels = observed.pool, observed.labels
    rng = np.random.default_rng(derive_seed(seed, "shift"))
    rows = np.sort(rng.permutation(np.flatnonzero(pool.fit))[:_MOST_FITTED])
    member = pool.member[rows]
    # With these weights, a weighted sum is the members' mean less the non-members'.
    contrast = np.where(member, 1 / max(1, member.sum()), -1 / max(1, (~member).sum()))
    counts = np.bincount(labels[rows], minlength=labels.max() + 1)
    scores = {"their labels": (np.bincount(labels[rows], contrast, len(counts)) / (counts + 1))[labels]}
    if observed.x is not None:
        scores |= _from_inputs(observed.x, labels, rows, contrast, rng)
    if observed.references is not None and observed.seen is not None:
        out = np.where(observed.seen, np.nan, observed.references[..., 0])
        known = ~observed.seen.all(1)
        margins = np.zeros(len(labels))
        margins[known] = np.nanmean(out[known], 1)
        scores["reference models that saw neither"] = margins * np.sign(contrast @ margins[rows])
    return scores


def _from_inputs(
    x: np.ndarray, labels: np.ndarray, rows: np.ndarray, contrast: np.ndarray, rng: np.random.Generator
) -> Columns:
    flat = x.reshape(len(x), -1)
    blocks, overall = (np.concatenate(side) for side in zip(*map(_summaries, _chunks(flat)), strict=True))
    for summary in (blocks, overall):
        _standardise(summary, *_level_and_spread(summary[rows]))
    typical = _typicality(blocks, labels)
    plain = np.column_stack([blocks, overall, _standardise(typical, *_level_and_spread(typical[rows]))])
    del blocks
    mixing = rng.standard_normal((plain.shape[1], _RANDOM_FEATURES), np.float32)

    def bent(part: np.ndarray) -> np.ndarray:
        return np.column_stack([np.abs(part), np.maximum(part @ mixing, 0)])

    scales = _level_and_spread(bent(plain[rows]))

    def features(part: np.ndarray) -> np.ndarray:
        return np.column_stack([part, _standardise(bent(part), *scales)])

    weights, width = contrast.astype(np.float32), 2 * plain.shape[1] + _RANDOM_FEATURES
    difference, covariance = np.zeros(width), np.zeros((width, width))
    for part in _chunks(np.arange(len(rows)), plain.shape[1]):
        fitted = features(plain[rows[part]])
        difference += weights[part] @ fitted
        covariance += fitted.T @ fitted
    ridge = 0.1 + width / len(rows)
    readings = np.zeros((width, 2), np.float32)
    readings[:, 0] = np.linalg.solve(covariance / len(rows) + ridge * np.eye(width), difference)
    best = np.abs(difference).argmax()
    readings[best, 1] = np.sign(difference[best])
    classifier, statistic = np.concatenate([features(part) @ readings for part in _chunks(plain)]).T
    return {
        "a classifier on their inputs": classifier,
        "one statistic of their inputs": statistic,
        "the means of their inputs": _along_means(flat, rows, weights),
    }


def _chunks(values: np.ndarray, width: int | None = None) -> list[np.ndarray]:
    """Rows that fit the cache, each of which stands for `width` values."""
    size = max(1, _CHUNK_VALUES // (width or values.shape[1]))
    return [values[start : start + size] for start in range(0, len(values), size)]


def _along_means(flat: np.ndarray, rows: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    variance = flat[rows[:2000]].var(0)
    difference = sum(contrast[part] @ flat[rows[part]] for part in _chunks(np.arange(len(rows)), flat.shape[1]))
    direction = difference / (variance + 0.01 * np.median(variance) + 1e-30)
    return np.nan_to_num(flat @ (direction / (np.abs(direction).max() or 1)))


def _summaries(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means of blocks of features; and level, spread, range, roughness and share of extremes of each record."""
    width = flat.shape[1]
    starts = np.unique(np.linspace(0, width, _BLOCKS, endpoint=False).astype(int))
    level, least, most = flat.mean(1), flat.min(1), flat.max(1)
    centred, steps = flat - level[:, None], np.abs(np.diff(flat))
    overall = [level, np.sqrt(np.einsum("ij,ij->i", centred, centred) / width), least, most, steps.sum(1) / width]
    for marked in (steps == 0, flat == least[:, None], flat == most[:, None]):
        overall.append(np.bitwise_count(np.packbits(marked, 1)).sum(1) / width)
    return np.add.reduceat(flat, starts, 1), np.column_stack(overall).astype(np.float32)


def _typicality(blocks: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How much a record resembles the others of its class, which falls where labels are noisier."""
    alike = np.empty((len(labels), 1), np.float32)
    for rows in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        own = blocks[rows]
        alike[rows, 0] = np.einsum("ij,ij->i", own, own.sum(0) - own) / max(len(rows) - 1, 1)
    return alike


def _level_and_spread(fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Overwrites `fitted`. Only the sums are in float64: whole copies in it took a quarter of a large audit's time."""
    level = fitted.mean(0, dtype=float).astype(np.float32)
    fitted -= level
    spread = np.sqrt(np.einsum("ij,ij->j", fitted, fitted, dtype=float) / len(fitted)).astype(np.float32)
    return level, np.where(spread > 0, spread, 1)


def _standardise(features: np.ndarray, level: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """In place."""
    features -= level
    features /= spread
    return features.clip(-10, 10, out=features)
