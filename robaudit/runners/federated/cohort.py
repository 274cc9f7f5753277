"""Honest clients of a small dense net, trained side by side, since alone their steps are mostly overhead.

Their batches go through the one model end to end, and each linear layer applies each client's weights to its part.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from robaudit.execution.cost import count_passes
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.pipeline.seeding import seeded
from robaudit.runners.federated.flat import FlatModel
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner
from robaudit.training.loop import Diverged, epoch_seed, fit
from robaudit.training.rule import Rule

_COHORT_NUMBERS = 1 << 20
"""Of weights and inputs in one step. More would leave the cache."""
_WAITING_NUMBERS = 1 << 21
"""Of updates that wait for their turn, since the server takes them in the clients' order."""
_PADDING = -1


@dataclass(frozen=True)
class Member:
    rows: Tensor
    seed: int


class Cohorts:
    """Each client gets the batches, and up to rounding the update, that it would get alone."""

    def __init__(self, model: FlatModel, x: Tensor, y: Tensor, training: Training, largest_client: int) -> None:
        self._model, self._x, self._y, self._training = model, x, y, training
        batch = largest_client if training.batch_size == "all" else min(largest_client, training.batch_size)
        most = min(_COHORT_NUMBERS // (model.weights + batch * x[0].numel()), model.learner.chunk_size // batch)
        self._most = most if most > 1 and _can_stack(model, x[:6]) else 1
        self.window = _WAITING_NUMBERS // model.weights if self._most > 1 else 1
        """So many clients may be given to `updates` at a time."""

    def updates(self, start: Tensor, members: dict[int, Member]) -> dict[int, Tensor]:
        """Those of the clients who found company, in which no one diverged. The others must train alone."""
        by_steps = defaultdict(list)
        for client in sorted(members, key=lambda client: len(members[client].rows)):
            by_steps[self._alone(members[client]).steps_per_epoch].append(client)
        updates: dict[int, Tensor] = {}
        for clients in by_steps.values():
            parts = -(-len(clients) // self._most)
            for part in range(parts):
                cohort = clients[len(clients) * part // parts : len(clients) * (part + 1) // parts]
                if len(cohort) > 1:
                    updates.update(zip(cohort, self._train(start, [members[one] for one in cohort]), strict=False))
        return updates

    def _alone(self, member: Member) -> Rule:
        """The client's own rule, for its batches alone. Row numbers stand in for its data."""
        return Rule(self._model.learner, member.rows, member.rows, self._training)

    def _train(self, start: Tensor, members: list[Member]) -> Sequence[Tensor]:
        with _stacked(self._model, start.expand(len(members), -1)) as learner:
            alone = [(self._alone(member), member.seed) for member in members]
            try:
                fit(_CohortRule(learner, self._x, self._y, self._training, alone), 0)
            except Diverged:
                return ()
        return torch.cat([stack.detach().flatten(1) for stack in learner.parameters], 1).sub_(start).unbind()


class _CohortRule(Rule):
    """A batch is a matrix of rows, with a line for each client."""

    def __init__(
        self, learner: Learner, x: Tensor, y: Tensor, training: Training, alone: list[tuple[Rule, int]]
    ) -> None:
        super().__init__(learner, x, y, training)
        self._alone, self._epochs = alone, count()

    @property
    def steps_per_epoch(self) -> int:
        return self._alone[0][0].steps_per_epoch

    def batches(self) -> Iterator[Tensor]:
        epoch, orders = next(self._epochs), []
        for rule, seed in self._alone:
            torch.default_generator.manual_seed(epoch_seed(seed, epoch))
            orders.append([rule.y[batch] for batch in rule.batches()])
        for batches in zip(*orders, strict=True):
            yield pad_sequence(list(batches), batch_first=True, padding_value=_PADDING)

    def examples(self, rows: Tensor, epochs_done: float) -> tuple[Tensor, Tensor]:
        padding = rows == _PADDING
        x, y = super().examples(torch.where(padding, rows[:, :1], rows).flatten(), epochs_done)
        return x, y.view_as(rows).masked_fill(padding, _PADDING)

    def gradient(self, x: Tensor, y: Tensor) -> Tensor:
        losses = F.cross_entropy(self.learner(x), y.flatten(), reduction="none", ignore_index=_PADDING)
        loss = (losses.view_as(y).sum(1) / (y != _PADDING).sum(1)).sum()
        loss.backward()
        count_passes(backward=len(x))
        if self.training.max_grad_norm:
            gradients = [stack.grad.flatten(1) for stack in self.learner.parameters if stack.grad is not None]
            norms = torch.stack([gradient.norm(dim=1) for gradient in gradients]).norm(dim=0)
            if not (norms + 1e-6 <= self.training.max_grad_norm).all():  # As `clip_grad_norm_` does, for each client.
                for gradient in gradients:
                    gradient *= (self.training.max_grad_norm / (norms + 1e-6)).clamp(max=1)[:, None]
        return loss.detach()


@contextmanager
def _stacked(model: FlatModel, vectors: Tensor) -> Iterator[Learner]:
    """A learner whose parameters are stacks, with a copy of each of the vectors."""
    stacks = {
        parameter: nn.Parameter(
            vectors[:, span].clone(memory_format=torch.contiguous_format).view(-1, *parameter.shape)
        )
        for parameter, span in zip(model.learner.parameters, model.layers, strict=True)
    }
    learner, layers = copy.copy(model.learner), _linear_layers(model.learner)
    learner.parameters = list(stacks.values())
    for layer in layers:
        layer.forward = partial(_linear, stacks[layer.weight], stacks.get(layer.bias))
    try:
        yield learner
    finally:
        for layer in layers:
            del layer.forward


def _linear(weights: Tensor, biases: Tensor | None, x: Tensor) -> Tensor:
    # With the weights on the left, their gradient comes in their own layout.
    parts = x.reshape(len(weights), -1, x.shape[-1]).mT
    output = weights @ parts if biases is None else torch.baddbmm(biases[:, :, None], weights, parts)
    return output.mT.contiguous().view(*x.shape[:-1], -1)


def _linear_layers(learner: Learner) -> list[Any]:
    """The plain ones that are trained whole."""
    return [
        layer
        for layer in learner.model.modules()
        if type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and isinstance(layer.weight, nn.Parameter)
        and all(parameter.requires_grad for parameter in layer.parameters())
    ]


def _can_stack(model: FlatModel, sample: Tensor) -> bool:
    """Whether only linear layers learn, nothing is drawn, and two clients side by side score as each does alone."""
    learner, start = model.learner, model.vector.clone()
    stacked = {parameter for layer in _linear_layers(learner) for parameter in (layer.weight, layer.bias)} - {None}
    if stacked != set(learner.parameters) or list(learner.model.buffers()) or learner.mixes_records:
        return False
    if learner.bfloat16 or not start.is_cpu or len(sample) < 6:
        return False
    with seeded(0, start.device), torch.no_grad():
        vectors, alone = start + 0.1 * start.std().clamp(min=0.01) * torch.randn(2, len(start)), []
        draws = torch.get_rng_state()
        learner.train()
        try:
            with _stacked(model, vectors) as both:
                together = both(sample)
            for vector, part in zip(vectors, sample.chunk(2), strict=True):
                model.load(vector)
                alone.append(learner(part))
        except (RuntimeError, TypeError) as error:
            raise_if_machine_failed(error)
            return False
        finally:
            model.load(start)
            learner.model.eval()
        gap = (together - torch.cat(alone)).abs().max()
        return torch.equal(draws, torch.get_rng_state()) and bool(gap <= 1e-5 * together.abs().max())
