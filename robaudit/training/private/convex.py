"""Logistic regression with the noise in one of three places: the output, the objective or the gradients.

The model's last linear layer is trained from zero, on its inputs with a 1 for the intercept, clipped to `row_norm`.
Scaling a row changes no decision, so the trained model takes its inputs unclipped.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robaudit.errors import InputError
from robaudit.spec.mechanism import DpSgd, Minimiser
from robaudit.spec.private_training import GradientTraining, MinimiserTraining
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner
from robaudit.training.private.logistic import TOLERANCE, Objective, curvature, lipschitz, probabilities
from robaudit.training.private.rule import Given, PrivateRule

_PATH_POINTS = 10
_NOT_CONVEX = (
    "training.privacy.method: {method} is proved only for a convex loss, but {cause}; use `architecture: {{type: "
    "linear}}`, freeze all but the last linear layer, or use dp_sgd"
)


class _ConvexRule(PrivateRule):
    privacy: MinimiserTraining | GradientTraining

    def __init__(self, learner: Learner, x: Tensor, y: Tensor, training: Training, given: Given) -> None:
        super().__init__(learner, x, y, training, given)
        self._layer = self._only_layer()
        self.rows = self._rows(x)
        if not np.allclose(self._rows(x[-1:]), self.rows[-1:], atol=1e-4 * self.privacy.row_norm):
            raise self._not_convex("this model's features for one record depend on the others")
        self._public_rows = None if given.public_x is None else self._rows(given.public_x)
        targets = y.cpu().numpy() == np.arange(1 if learner.classes == 2 else 0, learner.classes)[:, None]
        self.targets = targets.astype(np.float64).T  # Laid out as `probabilities` are.
        self.shape = (self.targets.shape[1], self.rows.shape[1])
        self.lipschitz = lipschitz(self.shape[0], self.privacy.row_norm)
        self._path: list[dict[str, float]] = []
        self.set_weights(np.zeros(self.shape))

    def _not_convex(self, cause: str) -> InputError:
        return InputError(_NOT_CONVEX.format(method=self.privacy.method, cause=cause))

    def _only_layer(self) -> nn.Linear:
        trainable = set(map(id, self.learner.parameters))
        for module in self.learner.model.modules():
            if type(module) is nn.Linear and set(map(id, module.parameters())) == trainable:
                if self.learner.mixes_records:
                    raise self._not_convex("a batch norm that is not frozen mixes the records")
                return module
        raise self._not_convex("this model is not convex: it trains more than one linear layer")

    def _rows(self, x: Tensor) -> np.ndarray:
        width = self._layer.in_features
        rows, calls = np.empty((len(x), width + (self._layer.bias is not None))), list[Tensor]()

        def note(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            start = sum(map(len, calls))
            place = torch.from_numpy(rows)[start : start + len(output), :width]
            if place.shape == inputs[0].shape:  # Any other call is refused below.
                place.copy_(inputs[0])
            calls.append(output.clone())

        with self._layer.register_forward_hook(note):
            logits = self.learner.predict(x)
        outputs = torch.cat(calls) if calls else x[:0]
        if outputs.ndim != 2 or len(outputs) != len(x) or not _same_scores(outputs, logits):
            raise self._not_convex("this model is not convex: its scores are not those of its linear layer")
        rows[:, width:] = 1
        return _clip_rows(rows, self.privacy.row_norm)

    def as_parameters(self, weights: np.ndarray) -> list[Tensor]:
        """Two outputs share a binary model's weights, one half each way."""
        full = np.concatenate([-weights, weights]) / 2 if len(weights) < self._layer.out_features else weights
        matrix, width = torch.from_numpy(full).to(self._layer.weight), self._layer.in_features
        return [matrix] if self._layer.bias is None else [matrix[:, :width].contiguous(), matrix[:, width].clone()]

    def set_weights(self, weights: np.ndarray) -> None:
        with torch.no_grad():
            for parameter, value in zip(self._layer.parameters(), self.as_parameters(weights), strict=True):
                parameter.copy_(value)

    def weights(self) -> np.ndarray:
        full = torch.column_stack(list(self._layer.parameters())).detach().cpu().double().numpy()
        return full if len(full) == self.shape[0] else full[1:] - full[:1]

    def note_curvature(self) -> None:
        if self._public_rows is not None:
            least, expected = curvature(self.weights(), self._public_rows, self.privacy.regularization)
            self._path.append({"minimum": least, "expected": expected})

    def statistics(self) -> dict[str, Any]:
        self.note_curvature()
        if not self._path:
            return {}
        least = min(point["minimum"] for point in self._path)
        expected = float(np.mean([point["expected"] for point in self._path]))
        return {"curvature": {"minimum": least, "expected": expected, "path": self._path}}


def _clip_rows(rows: np.ndarray, row_norm: float) -> np.ndarray:
    """In place. What is not finite counts as 0."""
    squares = np.vecdot(rows, rows)
    if not np.isfinite(squares).all():
        squares = np.vecdot(np.nan_to_num(rows, copy=False, posinf=0, neginf=0), rows)
    if squares.max() > row_norm**2:
        rows *= row_norm / np.maximum(row_norm, np.sqrt(squares))[:, None]
    return rows


def _same_scores(outputs: Tensor, logits: Tensor) -> bool:
    if outputs.shape[1] == 1:
        outputs = torch.cat([torch.zeros_like(outputs), outputs], 1)
    if torch.equal(outputs, logits):
        return True
    return outputs.shape == logits.shape and torch.allclose(
        outputs.float().softmax(1), logits.float().softmax(1), atol=1e-5, equal_nan=True
    )


class GradientRule(_ConvexRule):
    """Noisy gradient descent on all the records: DP-SGD at a sample rate of 1."""

    privacy: GradientTraining

    def __init__(self, learner: Learner, x: Tensor, y: Tensor, training: Training, given: Given) -> None:
        super().__init__(learner, x, y, training, given)
        self.noise = self.plan(self._mechanism)
        self._row_norms = np.linalg.norm(self.rows, axis=1)
        self._steps = 0

    def _mechanism(self, noise: float, steps: int) -> DpSgd:
        return DpSgd(type="dp_sgd", sampling="poisson", noise_multiplier=noise, sample_rate=1, steps=steps)

    def mechanism(self, steps: int) -> DpSgd | None:
        return self._mechanism(self.noise, steps) if steps else None

    @property
    def steps_per_epoch(self) -> int:
        return 1

    def batches(self) -> Iterator[Tensor]:
        yield torch.arange(0)  # `gradient` has the rows already.

    def gradient(self, x: Tensor, y: Tensor) -> None:
        if self._steps % math.ceil((self.step_budget or self.training.epochs) / _PATH_POINTS) == 0:
            self.note_curvature()
        self._steps += 1
        weights, clip_norm = self.weights(), self.privacy.clip_norm or self.lipschitz
        errors = probabilities(weights, self.rows) - self.targets
        errors /= np.maximum(1, np.linalg.norm(errors, axis=1) * self._row_norms / clip_norm)[:, None]
        noise = self.randomness.normal(weights.size, self.noise * clip_norm).numpy().reshape(self.shape)
        gradient = (errors.T @ self.rows + noise) / len(self.rows) + self.privacy.regularization * weights
        for parameter, part in zip(self._layer.parameters(), self.as_parameters(gradient), strict=True):
            parameter.grad = part
        if self.training.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.learner.parameters, self.training.max_grad_norm)


class MinimiserRule(_ConvexRule):
    """Output and objective perturbation (Chaudhuri, Monteleoni and Sarwate, 2011). One solve, and no step."""

    privacy: MinimiserTraining
    step_budget = 0

    def __init__(self, learner: Learner, x: Tensor, y: Tensor, training: Training, given: Given) -> None:
        super().__init__(learner, x, y, training, given)
        privacy = self.privacy
        if privacy.method == "output_perturbation" and privacy.delta > 0:
            self._mechanism = self._gaussian(self.noise_for(self._gaussian))
        else:
            assert privacy.epsilon
            epsilon = privacy.epsilon / privacy.records_per_unit
            self._mechanism = Minimiser(type=privacy.method, epsilon=epsilon, adjacency=privacy.adjacency)

    def _gaussian(self, noise: float) -> Minimiser:
        return Minimiser(type="output_perturbation", noise_multiplier=noise, adjacency=self.privacy.adjacency)

    def mechanism(self, steps: int) -> Minimiser:
        return self._mechanism

    def finish(self, steps_charged: int) -> dict[str, Any]:
        noisy_output = self.privacy.method == "output_perturbation"
        self.set_weights(self._noisy_minimiser() if noisy_output else self._tilted_minimiser())
        return super().finish(steps_charged)

    def _noisy_minimiser(self) -> np.ndarray:
        privacy, mechanism = self.privacy, self._mechanism
        weights = Objective(self.rows, self.targets, privacy.regularization).minimise(privacy.row_norm)
        # How far one record can move the minimiser, and the solver's two errors.
        reach = (self.lipschitz / len(self.rows) + 2 * TOLERANCE * privacy.row_norm) / privacy.regularization
        if mechanism.epsilon is None:
            assert mechanism.noise_multiplier is not None
            noise = self.randomness.normal(weights.size, mechanism.noise_multiplier * reach).numpy()
        else:
            sensitivity = reach * (2 if privacy.adjacency == "replace_one" else 1)
            noise = self.randomness.gamma_norm(weights.size, sensitivity / mechanism.epsilon)
        return weights + noise.reshape(self.shape)

    def _tilted_minimiser(self) -> np.ndarray:
        """The proof is for two classes, so more are fitted one against the rest, and share the budget."""
        assert self._mechanism.epsilon
        (records, width), row_norm = self.rows.shape, self.privacy.row_norm
        regularization, noise_epsilon = objective_budget(
            self._mechanism.epsilon / self.shape[0], records, self.privacy.regularization, row_norm
        )
        tilt = np.stack([self.randomness.gamma_norm(width, 2 * row_norm / noise_epsilon) for _ in self.targets.T])
        return Objective(self.rows, self.targets, regularization, tilt / records, apart=True).minimise(row_norm)


def objective_budget(epsilon: float, records: int, regularization: float, row_norm: float) -> tuple[float, float]:
    """The regularization to use, and the ε that is left for the noise after the change in the Hessian is paid for.

    Where that change would take more than half of ε, the regularization is raised until it takes half.
    """
    bend = row_norm**2 / 4 / records
    regularization = max(regularization, bend / math.expm1(min(epsilon / 4, 100)))
    return regularization, epsilon - 2 * math.log1p(bend / regularization)
