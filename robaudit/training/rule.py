"""What a step of training does. This is the plain rule; others, such as DP-SGD, override parts of it."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.errors import InputError
from robaudit.execution.cost import count_passes
from robaudit.pipeline.device import send
from robaudit.spec.recipe import Training
from robaudit.training.adversarial import worst_case
from robaudit.training.augment import augment
from robaudit.training.learner import Learner


class Rule:
    """Shuffled batches and the gradient of their mean loss. It draws from torch's global generator, which `fit` seeds.

    A rule keeps nothing from one epoch to the next, so that a checkpoint need not hold it.
    """

    private = False
    """If set, `fit` seeds from the operating system and looks at no loss, and no seed or data hash is written down."""
    step_budget: int | None = None
    """`fit` takes no step beyond so many, those that an interruption may have lost included."""

    def __init__(self, learner: Learner, x: Tensor, y: Tensor, training: Training) -> None:
        if training.privacy and not self.private:
            raise InputError("training.privacy: covers only one model on records that stand alone; remove it here")
        self.learner, self.x, self.y, self.training = learner, x, y, training
        self.batch_size = len(y) if training.batch_size == "all" else min(training.batch_size, len(y))

    @property
    def steps_per_epoch(self) -> int:
        # A batch norm cannot take a batch of one, so a last single point joins the batch before it.
        spare = self.learner.mixes_records and len(self.y) % self.batch_size == 1
        return math.ceil((len(self.y) - spare) / self.batch_size)

    def batches(self) -> Iterable[Tensor]:
        """The rows of each of one epoch's `steps_per_epoch` batches."""
        return torch.randperm(len(self.y)).tensor_split([self.batch_size * k for k in range(1, self.steps_per_epoch)])

    def widest_pass(self, rows: int) -> int:
        """The most inputs that a step on so many rows would send through the model at once."""
        return rows

    def examples(self, rows: Tensor, epochs_done: float) -> tuple[Tensor, Tensor]:
        """The inputs and labels to learn from: augmented, with noise, and attacked, as the recipe asks."""
        rows, training = send(rows, self.x.device), self.training
        x, y = (send(whole.index_select(0, rows), self.learner.device) for whole in (self.x, self.y))
        if training.augment:
            x = augment(x, training.augment, self.learner.bounds)
        noise = torch.randn_like(x).mul_(training.noise.sigma) if training.noise else None
        if (attack := training.adversarial) and len(y):
            warmth = min(1.0, epochs_done / attack.warmup_epochs) if attack.warmup_epochs else 1.0
            x = worst_case(self.learner, attack, x, y, noise, warmth * attack.perturbation.eps[0])
        return x if noise is None else x + noise, y

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """The sum of the losses of these examples."""
        return F.cross_entropy(self.learner(x), y, reduction="sum")

    def gradient(self, x: Tensor, y: Tensor) -> Tensor | None:
        """Set `grad`, which is None on entry, on `learner.parameters`. Returns the mean loss, if it may be known."""
        losses = []
        for part in [slice(None)] if self.learner.mixes_records else self.learner.chunks(x):
            loss = self.loss(x[part], y[part]) / len(y)
            loss.backward()
            losses.append(loss.detach())
        count_passes(backward=len(y))
        if self.training.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.learner.parameters, self.training.max_grad_norm)
        return sum(losses[1:], losses[0])

    def finish(self, steps_charged: int) -> dict[str, Any]:
        """Called after the last step. It may still change the weights. Returns its own entries for the manifest."""
        return {}
