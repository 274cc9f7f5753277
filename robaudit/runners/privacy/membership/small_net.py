"""The attack's own network. It is so small that torch would spend most of each step on calls, and seconds on import."""

import math

import numpy as np
from scipy.special import expit

_WIDTH = 20
_STEPS, _BATCH, _MOST_EPOCHS = 300, 256, 60
_RATE, _DECAY, _BETAS = 0.01, 1.0, (0.9, 0.999)
_POOLED = 2
"""The layer that takes the mean over a record's copies, whose order then cannot matter."""


class SmallNet:
    """Layers of tanh, and one logit. Inputs are (values, records), or (values, copies, records) for a set."""

    def __init__(self, values: int, of_sets: bool, rng: np.random.Generator) -> None:
        inputs = [values, *[_WIDTH] * (3 if of_sets else 2)]
        sizes = list(zip([*inputs[1:], 1], inputs, strict=True))
        starts = [rng.uniform(-1, 1, rows * (columns + 1)) / math.sqrt(columns) for rows, columns in sizes]
        self.weights = np.concatenate(starts, dtype=np.float32)
        parts = np.split(self.weights, np.cumsum([len(start) for start in starts[:-1]]))
        self.layers = [
            (part[rows:].reshape(rows, -1), part[:rows, None]) for part, (rows, _) in zip(parts, sizes, strict=True)
        ]
        """Each matrix and bias, as views of `weights`."""

    def logits(self, x: np.ndarray) -> np.ndarray:
        parts = [x[..., start : start + _BATCH] for start in range(0, x.shape[-1], _BATCH)]
        return np.concatenate([self._forward(part)[1] for part in parts])

    def fit(self, x: np.ndarray, member: np.ndarray, rng: np.random.Generator) -> None:
        """AdamW on the mean logistic loss, with a rate that falls as a cosine."""
        epochs = int(np.clip(_STEPS * _BATCH // len(member), 2, _MOST_EPOCHS))
        cuts = np.arange(_BATCH, len(member), _BATCH)
        batches = [rows for _ in range(epochs) for rows in np.split(rng.permutation(len(member)), cuts)]
        mean, square = np.zeros((2, len(self.weights)), np.float32)
        for step, rows in enumerate(batches, 1):
            gradient = self.gradient(x.take(rows, -1), member[rows])
            mean += (1 - _BETAS[0]) * (gradient - mean)
            square += (1 - _BETAS[1]) * (gradient * gradient - square)
            rate = _RATE * (1 + math.cos(math.pi * (step - 0.5) / len(batches))) / 2
            self.weights *= 1 - rate * _DECAY
            self.weights -= rate / (1 - _BETAS[0] ** step) * mean / (np.sqrt(square / (1 - _BETAS[1] ** step)) + 1e-8)

    def gradient(self, x: np.ndarray, member: np.ndarray) -> np.ndarray:
        """Of the mean logistic loss, in the order of `weights`."""
        values, logits = self._forward(x)
        pull, parts = (expit(logits) - member)[None] / len(member), []
        for number in reversed(range(len(self.layers))):
            given, before = values[number]
            parts += [pull.dot(given.T).ravel(), pull.sum(1)]
            if number:
                copies = before.shape[1] // given.shape[1]
                slope = (1 - before * before).reshape(len(before), copies, -1)
                slope *= (self.layers[number][0].T / copies).dot(pull)[:, None]
                pull = slope.reshape(before.shape)
        return np.concatenate(parts[::-1])

    def _forward(self, x: np.ndarray) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
        """What each layer is given and what that is before any mean, and the logits."""
        values, before = [], x.reshape(len(x), -1)
        for number, (matrix, bias) in enumerate(self.layers):
            pools = number == _POOLED and x.ndim == 3
            given = before.reshape(-1, *x.shape[1:]).mean(1) if pools else before
            values.append((given, before))
            before = matrix.dot(given)
            before += bias
            if number < len(self.layers) - 1:
                np.tanh(before, out=before)
        return values, before[0]
