"""Small networks that learn membership from the records that fit."""

import numpy as np
from scipy.special import ndtri

from robaudit.execution.seeds import derive_seed
from robaudit.runners.privacy.membership.records import Pool
from robaudit.runners.privacy.membership.small_net import SmallNet


def learn_scores(features: np.ndarray, pool: Pool, seed: int) -> np.ndarray:
    """Features are (records, values) for a plain network, or (records, copies, 1) for a set.

    Two networks each learn from half of the fit records and score the other half, so that a network that only
    memorises is not chosen as the strongest attack.
    """
    x = _normal_scores(features.T)
    order = np.random.default_rng(derive_seed(seed, "folds")).permutation(len(features))
    fold = np.empty(len(features), int)
    fold[order[np.lexsort((pool.member[order], pool.fit[order]))]] = np.arange(len(features)) % 2
    scores = np.empty(len(features))
    for number in (0, 1):
        rows, rng = pool.fit & (fold == number), np.random.default_rng(derive_seed(seed, "network", number))
        net = SmallNet(len(x), x.ndim == 3, rng)
        net.fit(x.compress(rows, -1), pool.member[rows], rng)
        scores[fold != number] = net.logits(x.compress(fold != number, -1))
    return scores


def _normal_scores(features: np.ndarray) -> np.ndarray:
    """Each feature, along the first axis, by its rank as a standard normal: neither scale nor outliers matter."""
    scaled = np.empty(features.shape, np.float32)
    for values, result in zip(features, scaled, strict=True):
        _, level, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
        result[:] = ndtri((np.cumsum(counts) - counts / 2) / values.size)[level].reshape(values.shape)
    return scaled
