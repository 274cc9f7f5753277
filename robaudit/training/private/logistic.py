"""Regularised logistic regression in float64: its gradients, its exact minimiser and its curvature.

Weights are a matrix with one row for two classes, and a row for each class otherwise.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg.lapack import dpotrf, dpotrs
from scipy.special import softmax

from robaudit.errors import AuditError
from robaudit.pipeline.kernels import product

TOLERANCE = 1e-11
"""`minimise` stops at a gradient of this norm, in units of the rows' norm."""
_MOST_NEWTON_STEPS = 200
_FLOAT32_CONDITION = 1e6
"""Up to this ratio of the squared row norm to the regularization, float32 is enough for the Hessian."""
_LEAST_SAMPLE = 1000


def lipschitz(weight_rows: int, row_norm: float) -> float:
    """The largest norm of one record's gradient."""
    return row_norm * (1 if weight_rows == 1 else math.sqrt(2))


def probabilities(weights: np.ndarray, rows: np.ndarray, apart: bool = False) -> np.ndarray:
    """With `apart`, each row of the weights is a model of two classes."""
    scores = weights @ rows.T  # With the records last, a sum over the classes is fast.
    return (0.5 + 0.5 * np.tanh(0.5 * scores) if apart or len(weights) == 1 else softmax(scores, axis=0)).T


@dataclass(frozen=True)
class Objective:
    """mean loss + regularization/2 |w|² + <tilt, w>."""

    rows: np.ndarray
    targets: np.ndarray
    """0 or 1, with a column for each row of the weights."""
    regularization: float
    tilt: np.ndarray | float = 0.0
    apart: bool = False
    """If set, each class against the rest is a problem of its own. They share only the passes over the rows."""

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        return self._gradient(weights, probabilities(weights, self.rows, self.apart))

    def _gradient(self, weights: np.ndarray, chances: np.ndarray) -> np.ndarray:
        return (chances - self.targets).T @ self.rows / len(self.rows) + self.regularization * weights + self.tilt

    def minimise(self, row_norm: float) -> np.ndarray:
        """By Newton's method. Steps are judged by the gradient's norm, which still shows what the value rounds away.

        Only the gradients decide where it ends, so the Hessian may be rough.
        """
        shape, tolerance = (self.targets.shape[1], self.rows.shape[1]), TOLERANCE * row_norm
        rough = row_norm**2 <= _FLOAT32_CONDITION * self.regularization
        hessian = _Hessian(self.rows.astype(np.float32) if rough else self.rows, self.regularization, self.apart)
        weights = np.zeros(shape if self.apart else (1, math.prod(shape)))  # A row for each problem.

        def look(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            chances = probabilities(weights.reshape(shape), self.rows, self.apart)
            gradient = self._gradient(weights.reshape(shape), chances).reshape(weights.shape)
            return chances, gradient, np.linalg.norm(gradient, axis=1)

        chances, gradient, norms = look(weights)
        for _ in range(_MOST_NEWTON_STEPS):
            if (norms <= tolerance).all():
                return weights.reshape(shape)
            residuals = np.maximum(norms * np.minimum(0.1, 10 * norms / row_norm), tolerance / 2)
            step, before = hessian.solve(chances, -gradient, residuals), norms
            lengths = np.ones(len(weights))
            for _ in range(40):
                chances, gradient, norms = look(moved := weights + lengths[:, None] * step)
                if (falls := norms <= np.maximum((1 - 1e-4 * lengths) * before, tolerance)).all():
                    break
                lengths[~falls] /= 2
            weights = moved
        raise AuditError("the exact minimiser, on which the guarantee rests, was not found; raise `regularization`")


class _Hessian:
    """Solves by conjugate gradients, preconditioned by a sample where that costs less than two solves without."""

    def __init__(self, rows: np.ndarray, regularization: float, apart: bool) -> None:
        self._rows, self._regularization, self._apart = rows, regularization, apart
        self._factor: np.ndarray | None = None
        self._sample, self._last_cost = min(len(rows), _LEAST_SAMPLE + 2 * rows.shape[1]), 0.0

    def solve(self, chances: np.ndarray, right: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """The Hessian's inverse times each problem's row of `right`, to within its residual."""
        chances = chances.T.astype(self._rows.dtype)
        records, width = self._rows.shape
        # Measured costs, in products with one vector: of the preconditioner, and of a product for all the classes.
        price, price_of_product = (width + 200) * (self._sample + width) / (32 * records), (7 + len(chances)) / 8
        if width <= records and 2 * self._last_cost >= price:
            self._precondition(chances)
        self._last_cost = 0
        solution, left = np.zeros_like(right), right.copy()
        direction, last = np.zeros_like(right), np.ones(len(right))
        for _ in range(10 * right.shape[1]):
            if not (unsolved := np.vecdot(left, left) > residuals**2).any():
                break
            guess = left if self._factor is None else self._guess(left)
            size = np.where(unsolved, np.vecdot(left, guess), 1)
            direction, last = (guess + (size / last)[:, None] * direction) * unsolved[:, None], size
            bent = self._times(chances, direction.reshape(-1, width)).reshape(right.shape)
            length = (size / np.where(unsolved, np.vecdot(direction, bent), np.inf))[:, None]
            solution += length * direction
            left -= length * bent
            self._last_cost += price_of_product
        return solution

    def _times(self, chances: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        moves = _product(vectors.astype(chances.dtype), self._rows.T)
        moves *= chances
        moves -= chances * (moves if self._apart else moves.sum(0))
        return _product(moves, self._rows) / len(self._rows) + self._regularization * vectors

    def _precondition(self, chances: np.ndarray) -> None:
        """One matrix serves every class: the mean of their Hessians. Each time, the sample is larger."""
        every = len(self._rows) // self._sample
        rows, chances = self._rows[::every], chances[:, ::every]
        weighted = rows * np.sqrt((chances * (1 - chances)).mean(0) / len(rows))[:, None]
        matrix = (weighted.T @ weighted).astype(np.float64)
        # The second term outweighs the rounding, so that a factor all but always exists.
        matrix.flat[:: len(matrix) + 1] += self._regularization + 4 * np.finfo(rows.dtype).eps * matrix.trace()
        factor, failed = dpotrf(matrix.T, overwrite_a=True)
        self._factor = None if failed else factor
        self._sample = min(len(self._rows), 8 * self._sample)

    def _guess(self, vectors: np.ndarray) -> np.ndarray:
        return dpotrs(self._factor, vectors.reshape(-1, self._rows.shape[1]).T)[0].T.reshape(vectors.shape)


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if len(left) == 1 or left.dtype == np.float64:  # Here numpy is the faster.
        return left @ right
    return product(torch.from_numpy(left), torch.from_numpy(right)).numpy()


def curvature(weights: np.ndarray, rows: np.ndarray, regularization: float) -> tuple[float, float]:
    """The Hessian's least eigenvalue, and its mean one: the curvature to expect along a random direction."""
    chances = probabilities(weights, rows)
    spreads = (chances * (1 - chances)).sum(1) / len(rows)
    expected = regularization + float(spreads @ np.square(rows).sum(1)) / weights.size
    # A softmax is flat along a shift of all classes, and so is any loss along what no row spans.
    if len(weights) > 1 or len(rows) < rows.shape[1]:
        return regularization, expected
    return regularization + max(0.0, float(np.linalg.eigvalsh((rows.T * spreads) @ rows)[0])), expected
