"""A point's scores must not depend on the others in its batch, or a result would hold only for these very batches.

Batches of one shape take the same kernels, so in any precision a row's scores are the same whatever its mates are.
A batch of another size may round otherwise; what that explains is measured on the model itself.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from robaudit.errors import InputError
from robaudit.pipeline.randomness import Generators, Randomness

Model = Callable[[Tensor], Tensor]
_ALONE = 4
_FLOAT32_NOISE = 2.0**-15
"""As a share of the scores' size. It leaves room for kernels whose sums come in no fixed order."""
_STEP, _STEPS, _SAFETY = 2.0**-9, 8, 4.0
"""A step moves some values even in bfloat16, and is too short for a net to bend much."""
_ON_MATES = (
    "a point's scores depend on the others in its batch, as under batch norm without running statistics, scaling by "
    "the batch's range, or dynamic quantisation"
)
_ON_SHAPE = "a point's scores depend on the size of its batch, or on its place in it, by more than rounding explains"


@torch.no_grad()
def check_stands_alone(model: Model, generators: Generators, probe: Tensor, randomness: Randomness | None) -> None:
    def seeded(x: Tensor) -> Tensor:
        with generators.seeded(0):
            return model(x)

    if not randomness:
        check_batch(model, probe, model(probe), torch.arange(len(probe), device=probe.device))
    elif randomness.seedable:
        _check_mates(seeded, probe, 0)


@torch.no_grad()
def check_batch(model: Model, x: Tensor, scores: Tensor, rows: Tensor) -> None:
    """Score these rows of a batch again: the first few alone, and if there are more, all of them among other mates."""
    if len(x) < 2 or not len(rows):
        return
    if len(rows) > _ALONE:
        halves = rows[1::2], rows[::2]
        moved = torch.cat([_excess(scores[half], model(x[half])) for half in halves])
        rows = torch.cat([rows[: _ALONE - 1], torch.cat(halves)[moved.argmax()][None]])
    alone = torch.cat([model(row) for row in x[rows].split(1)])
    excess, worst = _excess(scores[rows], alone).max(0)
    if excess > 0:
        row = int(rows[worst])
        among_copies = _check_mates(model, x, row)
        _check_shape(model, x, row, among_copies, alone[worst][None])


def _check_mates(model: Model, x: Tensor, row: int) -> Tensor:
    among_others, among_copies = (model(batch)[row : row + 1] for batch in (x, torch.empty_like(x).copy_(x[row])))
    if _excess(among_others, among_copies) > 0:
        raise _refusal(_ON_MATES)
    return among_copies


def _check_shape(model: Model, x: Tensor, row: int, among_copies: Tensor, alone: Tensor) -> None:
    """Along a short line a model is all but straight, so its second differences are its rounding (Moré, Wild 2011)."""
    direction = torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x) * 2 - 1
    steps = torch.arange(-_STEPS, _STEPS + 1).to(x).view(-1, *[1] * direction.ndim)
    line = (x[row] + _STEP * steps * direction * x.abs().amax(0)).clamp(x.min(), x.max())
    scores = torch.cat([among_copies, alone, *map(model, line.split(len(x)))]).double()
    if _is_valid(scores[2:]).all():  # At the edge of where a model fails, rounding can decide that too.
        if (scores[2:].logsumexp(1).abs() < 0.05).all():  # A probability is rounded before its logarithm is taken.
            scores = scores.exp()
        along = scores[2:].nan_to_num(neginf=0)
        noise = _spread(along[2:] - 2 * along[1:-1] + along[:-2]).max()
        if _excess(scores[:1], scores[1:2]) > _SAFETY * noise:
            raise _refusal(_ON_SHAPE)


def _excess(scores: Tensor, again: Tensor) -> Tensor:
    """For each row, by how much more than float32's noise some gap between two scores has moved."""
    moved = _spread((scores - again).masked_fill(scores == again, 0)).nan_to_num(nan=math.inf, posinf=math.inf)
    size = scores.nan_to_num(0, 0, 0).abs().amax(1).clamp(min=1)
    return (moved - _FLOAT32_NOISE * size).masked_fill(~_is_valid(scores) & ~_is_valid(again), 0)


def _is_valid(scores: Tensor) -> Tensor:
    return scores.amax(1).isfinite()


def _spread(scores: Tensor) -> Tensor:
    return scores.amax(1) - scores.amin(1)


def _refusal(cause: str) -> InputError:
    return InputError(
        f"pipeline.model: {cause}; make each point's scores its own, or, if the model is always given one input at a "
        "time, write `one_at_a_time: true` in the pipeline"
    )
