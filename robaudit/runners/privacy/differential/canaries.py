"""Records that are planted in a training run, each by a fair coin, and the scores that try to tell which were.

White-box canaries enter as ordinary records, so that they pass through the trainer's own clipping and noise. The model
is given a weight for each of them, which that canary's gradient alone can move.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robaudit.errors import InputError
from robaudit.pipeline.outputs import as_matrix, as_scores
from robaudit.pipeline.precision import full_precision
from robaudit.pipeline.steps import Steps

OVERSIZE = 1000.0
"""Clipping makes such a gradient like the others. Without clipping it stands far above the noise."""


@dataclass(frozen=True)
class Planted:
    """What to train, and how to score the canaries on the trained model: the higher, the more likely included."""

    model: nn.Module
    x: Tensor
    y: Tensor
    oversized: np.ndarray
    score: Callable[[nn.Module], Tensor]


class Stepped(nn.Module):
    """A model with the pipeline's steps before it."""

    def __init__(self, model: nn.Module, steps: Steps) -> None:
        super().__init__()
        self.model, self._steps = model, steps

    def forward(self, x: Tensor) -> Tensor:
        return as_scores(as_matrix(self.model(self._steps(x)), len(x)), "logits")


class _Marks:
    """A canary is an input filled with one value above all the data. The value survives flips and crops."""

    def __init__(self, x: Tensor, count: int) -> None:
        self._top, self._count = float(x.max()), count
        self._gap = max(1.0, abs(self._top) / 1024)

    def plant(self, x: Tensor, y: Tensor, included: np.ndarray) -> tuple[Tensor, Tensor]:
        """A canary that is left out becomes a record without effect, so the number of records tells nothing."""
        numbers = torch.from_numpy(np.where(included, np.arange(1, self._count + 1), self._count + 1)).to(x)
        marked = (self._top + self._gap * numbers).view(-1, *[1] * (x.ndim - 1)).expand(-1, *x.shape[1:])
        order = torch.from_numpy(np.random.default_rng(0).permutation(len(x) + self._count)).to(x.device)
        return torch.cat([x, marked])[order], torch.cat([y, y.new_zeros(self._count)])[order]

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each input's number, which is 0 for an ordinary record; and the inputs with the canaries blanked."""
        numbers = ((x.flatten(1).amax(1) - self._top) / self._gap).round().clamp(0, self._count + 1).long()
        return numbers, x * (numbers == 0).view(-1, *[1] * (x.ndim - 1))


class _WithGradientCanaries(nn.Module):
    """Under the cross-entropy, canary j's gradient is `norms[j]` on its own weight, and 0 on every other."""

    def __init__(self, model: nn.Module, marks: _Marks, norms: Tensor) -> None:
        super().__init__()
        self.model, self._marks = model, marks
        self.canaries = nn.Embedding.from_pretrained(norms.new_zeros(len(norms) + 2, 1), freeze=False)
        self.register_buffer("norms", F.pad(norms, (1, 1)), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        numbers, blanked = self._marks.read(x)
        logits = self.model(blanked) * (numbers == 0)[:, None]
        weights, classes = self.canaries(numbers), logits.shape[1]
        # Always 0, so a canary's scores stay even, and its gradient stays the same as its weight moves.
        push = (weights - weights.detach()) * self.get_buffer("norms")[numbers, None] * classes / (classes - 1)
        return logits + F.pad(push, (0, classes - 1))


def gradient_canaries(model: nn.Module, x: Tensor, y: Tensor, included: np.ndarray, clip_norm: float) -> Planted:
    marks, oversized = _Marks(x, len(included)), np.arange(len(included)) % 2 == 1
    norms = torch.from_numpy(np.where(oversized, OVERSIZE, 1) * clip_norm).to(x)

    def score(trained: nn.Module) -> Tensor:
        """The weight's whole move: the sum of all the updates' inner products with the canary's gradient."""
        for module in trained.modules():
            if isinstance(module, _WithGradientCanaries):
                return module.canaries.weight[1:-1, 0]
        raise InputError("audit.function: returned another model; train the one that it is given, or a copy of it")

    # A trainer may drop a gradient that is NaN, and the canaries would then show nothing.
    with torch.no_grad(), full_precision(x.device):
        if not model(torch.zeros_like(x[:2])).isfinite().all():
            raise InputError(
                "pipeline.model: gives NaN or infinity for an input of zeros, which is what it sees of a white-box "
                "canary; mend that, or set audit.access to black_box"
            )
    return Planted(_WithGradientCanaries(model, marks, norms), *marks.plant(x, y, included), oversized, score)


class _WithFeatureCanaries(nn.Module):
    """A linear model with one more feature for each canary, for the trainers that need a convex loss."""

    def __init__(self, steps: Steps, marks: _Marks, width: int, classes: int, norms: Tensor) -> None:
        super().__init__()
        self._steps, self._marks = steps, marks
        self.linear = nn.Linear(width + len(norms) + 1, classes, bias=False)
        self.register_buffer("norms", norms, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        (numbers, blanked), norms = self._marks.read(x), self.get_buffer("norms")
        ordinary = F.pad(self._steps(blanked).flatten(1), (0, 1), value=1.0) * (numbers == 0)[:, None]
        own = (numbers[:, None] == torch.arange(1, len(norms) + 1, device=x.device)) * norms
        return self.linear(torch.cat([own, ordinary], 1))


def feature_canaries(
    steps: Steps, x: Tensor, y: Tensor, included: np.ndarray, classes: int, row_norm: float
) -> Planted:
    marks, oversized = _Marks(x, len(included)), np.arange(len(included)) % 2 == 1
    norms = torch.from_numpy(np.where(oversized, OVERSIZE, 1) * row_norm).to(x)
    model = _WithFeatureCanaries(steps, marks, steps(x[:1]).numel(), classes, norms)

    def score(_: nn.Module) -> Tensor:
        weights = model.linear.weight[:, : len(included)]
        return weights[0] - weights.mean(0)

    return Planted(model, *marks.plant(x, y, included), oversized, score)


def mislabelled_canaries(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    included: np.ndarray,
    logits: Callable[[nn.Module, Tensor], Tensor],
    replaces: bool,
    rng: np.random.Generator,
) -> Planted:
    """Records with a wrong label, scored by how far their loss fell. One that is left out is dropped from the data,
    or, where adjacency `replaces` records, keeps its true label."""
    if len(included) > len(y):
        raise InputError(
            f"audit.canaries: {len(included):,} black-box canaries are taken from audit.data, which has only "
            f"{len(y):,} points; use fewer, or more data"
        )
    rows = torch.from_numpy(rng.choice(len(y), len(included), replace=False)).to(x.device)
    before = logits(model, x[rows])
    wrong = (y[rows] + torch.from_numpy(rng.integers(1, before.shape[1], len(rows))).to(y)) % before.shape[1]
    coins = torch.from_numpy(included).to(x.device)
    labels, kept = y.clone(), torch.ones_like(y, dtype=torch.bool)
    labels[rows[coins]] = wrong[coins]
    kept[rows[~coins]] = replaces

    def score(trained: nn.Module) -> Tensor:
        losses = [F.cross_entropy(scores, wrong, reduction="none") for scores in (before, logits(trained, x[rows]))]
        return losses[0] - losses[1]

    return Planted(model, x[kept], labels[kept], np.zeros(len(included), bool), score)


def as_stored(scores: Tensor) -> np.ndarray:
    """A weight that overflowed has moved far; one that is NaN tells nothing, and stays so."""
    return np.nan_to_num(scores.detach().cpu().double().numpy(), nan=np.nan)
