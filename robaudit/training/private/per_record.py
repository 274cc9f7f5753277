"""The gradient of each record's own loss: from one backward pass where the model allows it, else record by record."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robaudit.errors import InputError
from robaudit.execution.cost import count_passes
from robaudit.execution.functions import describe_failure
from robaudit.pipeline.fingerprint import hash_weights
from robaudit.pipeline.memory import raise_if_machine_failed, room
from robaudit.pipeline.precision import full_precision
from robaudit.pipeline.seeding import draws_undone
from robaudit.training.learner import Learner
from robaudit.training.private.layers import RULES, NotByRecord, Tape
from robaudit.training.private.pieces import Piece, dense_piece

Pieces = dict[int, Piece]
"""By position in `learner.parameters`. A parameter that the loss does not depend on is left out."""

CHANGES_ITSELF = (
    "pipeline.model: changes its own weights or buffers when it runs (running statistics, or an embedding's max_norm), "
    "which would store private data without noise; switch that off"
)
_CHUNK_NUMBERS = 1 << 20
"""About so many numbers of gradients are held at a time on a CPU, where they should fit the cache."""
_LARGE_CHUNK_NUMBERS = 1 << 26
_PROBED_RECORDS = 3
_SIZE_STEP = 16
"""Chunks are filled up to a multiple of this. oneDNN compiles, and keeps, a kernel for each new shape."""


@dataclass(frozen=True)
class Chunk:
    """The gradients of a few records."""

    norms: Tensor
    """Of each record's whole gradient."""
    _pieces: Pieces
    _filling: int
    """So many more rows of the pieces belong to no record."""
    _parameters: list[nn.Parameter]

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add the weighted sum of the gradients to a flat vector."""
        parts = total.split([parameter.numel() for parameter in self._parameters])
        weights = F.pad(weights, (0, self._filling))
        for place, piece in self._pieces.items():
            parts[place].view(self._parameters[place].shape).add_(piece.weighted_sum(weights))

    def matrix(self, places: range) -> Tensor:
        """A float32 row for each record, of its gradients for the parameters at these places."""
        rows = len(self.norms) + self._filling
        blocks = [
            self._pieces[place].dense().reshape(rows, -1)
            if place in self._pieces
            else self.norms.new_zeros(rows, self._parameters[place].numel())
            for place in places
        ]
        return torch.cat(blocks, 1)[: len(self.norms)].float()


class _Recording(TorchFunctionMode):
    """Works on torch's functions, not on modules, so it sees every use of a weight, however the model is written."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return RULES[func](self._tape, *args, **kwargs or {}) if func in RULES else func(*args, **kwargs or {})


class _Loss(nn.Module):
    """The learner's loss as a module, whose weights torch.func can swap."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.model, self._learner = learner.model, learner

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self._learner(x), y, reduction="none")


class PerRecord:
    """Chooses its way by trying it on a few of the records x: every way gives the same gradients."""

    def __init__(self, learner: Learner, x: Tensor, y: Tensor) -> None:
        _refuse_mixing(learner)
        if any(torch.finfo(parameter.dtype).bits < 32 for parameter in learner.parameters):
            raise InputError("pipeline.model: clipping needs exact norms, so trainable weights must be float32")
        learner.bfloat16 = False  # Clipping must measure the very numbers that are summed.
        self._learner, self._losses = learner, _Loss(learner)
        self._places = {id(parameter): place for place, parameter in enumerate(learner.parameters)}
        rows = torch.linspace(0, len(y) - 1, 2 * _PROBED_RECORDS, dtype=torch.float64).long().to(x.device)
        (x, others), y = x[rows].to(learner.device).chunk(2), y[rows[:_PROBED_RECORDS]].to(learner.device)
        with _unchanged(learner), full_precision(x.device):
            self.keeps_records_apart = False
            self.way = self._choose(x, others, y)
            """`one_pass`, `vmap` or `loop`."""
            held = sum(piece.held() for piece in self._pieces(x, y).values()) // len(x)
        self.chunk_size = max(1, room(x.device, _LARGE_CHUNK_NUMBERS) // max(1, held))
        if x.is_cpu:
            self.chunk_size = min(self.chunk_size, max(32, _CHUNK_NUMBERS // max(1, held)))

    def chunks(self, x: Tensor, y: Tensor, most: int | None = None) -> Iterator[Chunk]:
        size = min(self.chunk_size, self._learner.chunk_size, most or self.chunk_size)
        step = _SIZE_STEP if size >= _SIZE_STEP and self.way == "one_pass" and x.is_cpu else 1
        size -= size % step
        # A short rest joins the chunk before it.
        starts = list(range(0, max(1, len(y) - size // 4), size))
        for start, end in zip(starts, [*starts[1:], len(y)], strict=True):
            if chunk := self._chunk(x[start:end], y[start:end], (start - end) % step):
                yield chunk
                del chunk  # Before the next one is made.

    def _chunk(self, x: Tensor, y: Tensor, filling: int) -> Chunk | None:
        """A record whose gradient is not finite is left out: a NaN in the sum would give it away."""
        if not len(y):
            return None
        filled = [torch.cat([part, part[:1].expand(filling, *part.shape[1:])]) if filling else part for part in (x, y)]
        if not (pieces := self._pieces(*filled)):
            return None
        count_passes(backward=len(y) + filling)
        norms = torch.stack([piece.squared_norms() for piece in pieces.values()]).sum(0).sqrt()
        finite = norms.isfinite()
        if not finite.is_cpu:  # To ask whether there is such a record would mean waiting for the GPU.
            norms = norms.where(finite, 0)
            pieces = {place: pieces.pop(place).only(finite) for place in list(pieces)}
        elif not finite.all():
            return self._chunk(x[finite[: len(y)]], y[finite[: len(y)]], 0)
        return Chunk(norms[: len(y)], pieces, filling, self._learner.parameters)

    def _pieces(self, x: Tensor, y: Tensor) -> Pieces:
        if self.way == "one_pass":
            try:
                return self._one_pass(x, y)
            except NotByRecord:  # A branch that the probe did not take.
                return self._loop(x, y)
        return self._vmap(x, y) if self.way == "vmap" else self._loop(x, y)

    def _one_pass(self, x: Tensor, y: Tensor) -> Pieces:
        tape = Tape(len(y), self._learner.parameters)
        with _Recording(tape):
            loss = self._losses(x, y).sum()
        if not tape.entries:
            raise NotByRecord
        # Asked only for the gradients of the layers' outputs, autograd computes none for the weights.
        gradients = torch.autograd.grad(loss, [edge for edge, _ in tape.entries], allow_unused=True)
        pieces: Pieces = {}
        with torch.no_grad():
            for gradient, (_, recipes) in zip(gradients, tape.entries, strict=True):
                for weight, recipe in recipes if gradient is not None else []:
                    place, piece = self._places[id(weight)], recipe(gradient)
                    # The uses of a tied weight have cross terms in its norm, so they are added up first.
                    pieces[place] = dense_piece(pieces[place].dense() + piece.dense()) if place in pieces else piece
        return pieces

    def _vmap(self, x: Tensor, y: Tensor) -> Pieces:
        named = {name: value for name, value in self._losses.named_parameters() if id(value) in self._places}

        def loss(weights: dict[str, Tensor], one_x: Tensor, one_y: Tensor) -> Tensor:
            return torch.func.functional_call(self._losses, weights, (one_x[None], one_y[None]))[0]

        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0), randomness="different")
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # It warns of operators that it loops over.
            gradients = each({name: value.detach() for name, value in named.items()}, x, y)
        count_passes(forward=len(y) - 1)
        return {self._places[id(named[name])]: dense_piece(values) for name, values in gradients.items()}

    def _loop(self, x: Tensor, y: Tensor) -> Pieces:
        return self._by_autograd(self._losses(x[row, None], y[row, None])[0] for row in range(len(y)))

    def _by_autograd(self, losses: Iterable[Tensor]) -> Pieces:
        parameters = self._learner.parameters
        rows = [torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True) for loss in losses]
        columns = zip(*rows, strict=True)
        return {place: dense_piece(torch.stack([one.to_dense() for one in all_])) for place, all_ in enumerate(columns)}

    def _choose(self, x: Tensor, others: Tensor, y: Tensor) -> str:
        try:
            self.keeps_records_apart = self._keeps_records_apart(x, others, y)
            if self.keeps_records_apart and self._one_pass_is_right(x, y):
                return "one_pass"
        except (NotByRecord, RuntimeError, TypeError) as error:
            raise_if_machine_failed(error)
        # The other ways show the model one record at a time, so they are safe whatever it does with a batch.
        self._learner.channels_last = False
        try:
            self._vmap(x, y)
        except (RuntimeError, ValueError) as refusal:
            raise_if_machine_failed(refusal)
            try:
                self._loop(x, y)
            except (RuntimeError, ValueError) as error:
                raise_if_machine_failed(error)
                raise InputError(
                    f"pipeline.model: has no gradient for one record alone ({describe_failure(error)}); private "
                    "training needs a model that treats each record by itself"
                ) from error
            return "loop"
        return "vmap"

    def _repeatable_losses(self, x: Tensor, y: Tensor) -> Tensor:
        with draws_undone(x.device):
            return self._losses(x, y)

    def _keeps_records_apart(self, x: Tensor, others: Tensor, y: Tensor) -> bool:
        with torch.no_grad():
            losses = self._repeatable_losses(x, y)
            for row in range(len(x)):
                among_others = torch.cat([others[:row], x[row, None], others[row + 1 :]])
                if not torch.allclose(self._repeatable_losses(among_others, y)[row], losses[row], 1e-6, 1e-7):
                    return False
        return True

    def _one_pass_is_right(self, x: Tensor, y: Tensor) -> bool:
        """It is not if a weight is used in a way that has no rule, or if records do not lie along the first axis."""
        with draws_undone(x.device):
            found = self._one_pass(x, y)
        losses = self._repeatable_losses(x, y)
        for row in range(len(x)):  # One at a time, since each is as large as the model.
            chosen = F.one_hot(torch.tensor(row, device=x.device), len(x)).float()
            expected = torch.autograd.grad(losses[row], self._learner.parameters, retain_graph=True, allow_unused=True)
            scale = max((float(one.to_dense().abs().max()) for one in expected if one is not None), default=0.0)
            for place, one in enumerate(expected):
                if (one is None) != (place not in found):
                    return False
                if one is not None and not found[place].weighted_sum(chosen).sub_(one).abs_().max() <= 1e-3 * scale:
                    return False
        return True


def _refuse_mixing(learner: Learner) -> None:
    if learner.mixes_records:
        raise InputError(
            "pipeline.model: has a batch norm that is not frozen. It mixes the records of a batch and stores their "
            "statistics without noise, so clipping bounds nothing; use group or layer norm (`norm: group`), or start "
            "from public weights and name the batch norms in training.freeze"
        )


@contextmanager
def _unchanged(learner: Learner) -> Iterator[None]:
    """Run the block in training mode, and refuse a model that meanwhile stores something about its inputs."""
    before = hash_weights(learner.model)
    learner.train()
    try:
        with draws_undone(learner.device):
            yield
    finally:
        learner.model.eval()
    if hash_weights(learner.model) != before or any(
        getattr(module, "max_norm", None) for module in learner.model.modules()
    ):
        raise InputError(CHANGES_ITSELF)
