"""The one training loop. Models, shadow models, private training and federated clients all go through `fit`."""

import math
import secrets
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from robaudit.errors import InputError
from robaudit.execution.progress import report_progress
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.device import may_look
from robaudit.pipeline.precision import full_precision
from robaudit.pipeline.seeding import seeded
from robaudit.training.checkpoint import Checkpoints, Progress, restore_checkpoint
from robaudit.training.optimizer import Optimizer
from robaudit.training.rule import Rule

_PATIENCE = 1.0
"""Seconds between checkpoints, at least."""


class Diverged(InputError):
    """The loss or the weights are no longer finite."""


def fit(rule: Rule, seed: int, *, checkpoint: Path | None = None, label: str | None = None) -> Progress:
    """Train the rule's model in place, with a new optimizer, and leave it in eval mode.

    With `checkpoint`, the run is saved there as of its last whole epoch, and goes on from that file if it exists; so
    the path must belong to this model, data, recipe and seed alone. Progress is reported only under a `label`.
    """
    model = rule.learner.model
    optimizer = Optimizer(rule.learner.parameters, rule.training)
    progress = Progress()
    if checkpoint and checkpoint.exists():
        progress = restore_checkpoint(checkpoint, model, optimizer)
        # How far the interrupted epoch came is unknown, so all of it is charged.
        progress.steps_lost += _steps_of_next_epoch(rule, progress)
    # Private steps are charged from the file, so none may be taken before it is written.
    saved = Checkpoints(checkpoint, model, optimizer, 0 if rule.private else _PATIENCE) if checkpoint else None
    if saved:
        saved.keep(progress)
    try:
        while _steps_of_next_epoch(rule, progress):
            draws = secrets.randbits(63) if rule.private else epoch_seed(seed, progress.epochs)
            layout = nullcontext() if rule.private else rule.learner.one_layout()  # vmap takes no hooks.
            with seeded(draws, rule.learner.device), full_precision(rule.learner.device), layout:
                _run_epoch(rule, optimizer, progress, label)
            if saved:
                saved.keep(progress)
    except Diverged as error:
        kept = f" The last good checkpoint, after epoch {progress.epochs}, is {checkpoint}" if checkpoint else ""
        raise Diverged(
            f"training: {error} in epoch {progress.epochs + 1}; lower `lr`, set `max_grad_norm`, or normalize the "
            f"inputs.{kept}"
        ) from None
    finally:
        optimizer.zero_grad()
        model.eval()
        if saved:
            saved.flush()
    return progress


def epoch_seed(seed: int, epoch: int) -> int:
    return derive_seed(seed, "epoch", epoch)


def _steps_of_next_epoch(rule: Rule, progress: Progress) -> int:
    steps = rule.steps_per_epoch if progress.epochs < rule.training.epochs else 0
    return steps if rule.step_budget is None else max(0, min(steps, rule.step_budget - progress.steps_charged))


def _run_epoch(rule: Rule, optimizer: Optimizer, progress: Progress, label: str | None) -> None:
    training, learner = rule.training, rule.learner
    total = training.epochs * rule.steps_per_epoch
    total = total if rule.step_budget is None else min(total, rule.step_budget - progress.steps_lost)
    losses = _Losses()

    def gradient(rows: Tensor) -> Tensor | None:
        optimizer.zero_grad()
        return rule.gradient(*rule.examples(rows, (progress.steps + 1) / rule.steps_per_epoch))

    learner.train()
    for rows in islice(rule.batches(), _steps_of_next_epoch(rule, progress)):
        loss = learner.within_memory(partial(gradient, rows), rule.widest_pass(len(rows)))
        if loss is not None and not rule.private:
            losses.add(loss, len(rows))
        optimizer.step(training.peak_lr * lr_factor(training.schedule, (progress.steps + 0.5) / total))
        progress.steps += 1
        if label:
            shown = f", loss {losses.total / losses.points:.4g}" if losses.points else ""
            report_progress(f"{label}, epoch {progress.epochs + 1}/{training.epochs}{shown}", progress.steps, total)
    losses.read()
    # A sum shows any NaN or infinity, in a fifth of the time of `isfinite`.
    sums = [tensor.detach().sum(dtype=torch.float32) for tensor in _learnt(learner.model, learner.parameters)]
    if not torch.stack(sums).isfinite().all():
        raise Diverged("the weights became NaN or infinite")
    progress.epochs += 1
    progress.losses += [losses.total / losses.points] if losses.points else []


class _Losses:
    """The sum of an epoch's losses. Those on a GPU are read a few at a time."""

    def __init__(self) -> None:
        self.total, self.points = 0.0, 0
        self._unread: list[Tensor] = []
        self._sizes: list[int] = []

    def add(self, mean: Tensor, points: int) -> None:
        self._unread.append(mean)
        self._sizes.append(points)
        if may_look(len(self._unread) - 1, mean):
            self.read()

    def read(self) -> None:
        for mean, points in zip(torch.stack(self._unread).tolist() if self._unread else (), self._sizes, strict=True):
            self.total, self.points = self.total + mean * points, self.points + points
        self._unread, self._sizes = [], []
        if not math.isfinite(self.total):
            raise Diverged(f"the loss became {'NaN' if math.isnan(self.total) else 'infinite'}")


def lr_factor(schedule: str, share_done: float) -> float:
    if schedule == "cosine":
        return (1 + math.cos(math.pi * share_done)) / 2
    if schedule == "one_cycle":
        return min(share_done / 0.25, (1 - share_done) / 0.75)
    return 1.0


def _learnt(model: nn.Module, parameters: list[nn.Parameter]) -> list[torch.Tensor]:
    """Other buffers, such as an attention mask, may be infinite on purpose."""
    return [*parameters, *(buffer for name, buffer in model.named_buffers() if "running_" in name)]
