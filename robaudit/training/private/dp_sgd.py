"""DP-SGD (Abadi et al., 2016): Poisson batches, each record's gradient clipped, and noise on their sum."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from robaudit.errors import InputError
from robaudit.pipeline.device import send
from robaudit.spec.mechanism import DpSgd, Gep
from robaudit.spec.private_training import DpSgdTraining, GepTraining
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner
from robaudit.training.private.per_record import PerRecord
from robaudit.training.private.rule import Given, PrivateRule

_RANKED_NUMBERS = 1 << 26
_RANKED_RECORDS = 500
"""The stable rank is that of so many public points' gradients, or of fewer if they would not fit in memory."""


class DpSgdRule(PrivateRule):
    privacy: DpSgdTraining | GepTraining

    def __init__(self, learner: Learner, x: Tensor, y: Tensor, training: Training, given: Given) -> None:
        super().__init__(learner, x, y, training, given)
        if self.privacy.sample_rate is None and training.batch_size != "all" and training.batch_size > len(y):
            raise InputError(
                f"training.batch_size: {training.batch_size} of {len(y)} records is a sample rate outside (0, 1]; "
                "lower it, or write `all`"
            )
        self.sample_rate = self.privacy.sample_rate or self.batch_size / len(y)
        self.per_record = PerRecord(learner, x, y)
        if training.adversarial and not self.per_record.keeps_records_apart:
            raise InputError("training.adversarial: attacks whole batches, whose records this model mixes; remove it")
        self.sizes = [parameter.numel() for parameter in learner.parameters]
        self.noise = self.plan(self._mechanism)

    def _mechanism(self, noise: float, steps: int) -> DpSgd | Gep:
        return DpSgd(
            type="dp_sgd", sampling="poisson", noise_multiplier=noise, sample_rate=self.sample_rate, steps=steps
        )

    def mechanism(self, steps: int) -> DpSgd | Gep | None:
        return self._mechanism(self.noise, steps) if steps else None

    @property
    def steps_per_epoch(self) -> int:
        return round(1 / self.sample_rate)

    def batches(self) -> Iterator[Tensor]:
        self.randomness.seed_torch()
        return (self.randomness.poisson_sample(len(self.y), self.sample_rate) for _ in range(self.steps_per_epoch))

    def gradient(self, x: Tensor, y: Tensor) -> None:
        # By the expected size, since the real one is secret. An empty batch still takes a noisy step.
        mean = self.noisy_sum(x, y).div_(self.sample_rate * len(self.y))
        for parameter, part in zip(self.learner.parameters, mean.split(self.sizes), strict=True):
            parameter.grad = part.view(parameter.shape).to(parameter.dtype)
        if self.training.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.learner.parameters, self.training.max_grad_norm)

    def noisy_sum(self, x: Tensor, y: Tensor) -> Tensor:
        """The step's release, as one flat vector."""
        total = self.draw_noise(sum(self.sizes), self.privacy.clip_norm)
        for chunk in self.per_record.chunks(x, y):
            chunk.add_to(total, clip_factors(chunk.norms, self.privacy.clip_norm))
            del chunk  # Before the next one is made.
        return total

    def draw_noise(self, count: int, clip_norm: float) -> Tensor:
        return send(self.randomness.normal(count, self.noise * clip_norm), self.learner.device)

    def random_labels(self, count: int) -> Tensor:
        return send(torch.randint(self.learner.classes, (count,)), self.learner.device)

    def statistics(self) -> dict[str, Any]:
        x, y = self.given.public_x, self.given.public_y
        if x is None:
            return {}
        count = min(len(x), _RANKED_RECORDS, max(2, _RANKED_NUMBERS // sum(self.sizes)))
        labels = self.random_labels(count) if y is None else y[:count]

        def gradients() -> list[Tensor]:
            return [chunk.matrix(range(len(self.sizes))) for chunk in self.per_record.chunks(x[:count], labels)]

        rows = self.learner.within_memory(gradients, count)
        return {
            "gradients": {
                "stable_rank": stable_rank(torch.cat(rows)) if rows else None,
                "parameters": sum(self.sizes),
                "public_points": count,
                "labels": "random" if y is None else "true",
            }
        }


def clip_factors(norms: Tensor, clip_norm: float) -> Tensor:
    """A hair short of the bound, so that rounding in the norms cannot exceed it."""
    return (clip_norm * (1 - 1e-5) / norms).clamp(max=1)


def stable_rank(rows: Tensor) -> float | None:
    """The squared Frobenius norm over the squared spectral norm, from the Gram matrix."""
    eigenvalues = torch.linalg.eigvalsh((rows @ rows.T).cpu().double())
    return float(eigenvalues.sum() / eigenvalues[-1]) if eigenvalues[-1] > 0 else None
