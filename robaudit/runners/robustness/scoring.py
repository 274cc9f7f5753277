"""The real pipeline's scores, for the clean pass, the judge and enumeration."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robaudit.errors import AuditError, InputError
from robaudit.execution.cost import do_not_keep
from robaudit.pipeline.batches import check_batch
from robaudit.pipeline.memory import keep_freed_blocks, raise_if_machine_failed, room
from robaudit.threat.goal import Goal
from robaudit.threat.region import per_row

_CACHE_ELEMENTS = 1 << 19
_MAX_BATCH, _MAX_TABLE_BATCH = 256, 2048
_RAISES_AT_RANDOM = (
    "pipeline.model: it raises an exception on some draws and not on others, so its failures cannot be counted; "
    "let it return NaN scores for the inputs that fail"
)


@dataclass(frozen=True)
class Scorer:
    model: Callable[[Tensor], Tensor]
    classes: int
    batch: int
    counts_draws: bool = False
    """Each call is a draw, so to try a failed one again would hide a failure."""
    one_by_one: bool = False
    """Where calls are counted, a batch for each input takes the place of scoring it twice."""
    widening: int = 1
    """An attack's batches are so many times as large."""

    @property
    def for_attacks(self) -> "Scorer":
        return replace(self, batch=self.widening * self.batch, widening=1)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """A row on which the model raises an exception, alone and twice, scores NaN. A failed request does not."""
        lost = x.flatten(1)[:, 0].isnan()
        # An input that could not be read is kept from the model, which might well make finite scores of NaN.
        if not x.is_cpu:  # To ask whether there is one would mean waiting for the GPU.
            return self._in_batches(x.masked_fill(per_row(lost, x), 0)).masked_fill(lost[:, None], torch.nan)
        if not lost.any():
            return self._in_batches(x)
        scores = x.new_empty(0, self.classes) if lost.all() else self(x[~lost])
        return scores.new_full((len(x), self.classes), torch.nan).index_put_((~lost,), scores)

    def check_own(self, x: Tensor, scores: Tensor, goal: Goal, relied_on: Tensor) -> None:
        """Refuse the model if the scores of these rows are due to their batch. Those nearest a boundary go first."""
        if self.one_by_one:
            return
        nearness = goal.gaps(scores).amin(1).abs().nan_to_num(0)
        for part in (~x.flatten(1)[:, 0].isnan()).nonzero()[:, 0].split(self.batch):
            rows = nearness[part].argsort(stable=True)
            check_batch(self, x[part], scores[part], rows[relied_on[part][rows]])

    def _in_batches(self, x: Tensor) -> Tensor:
        size = 1 if self.one_by_one else self.batch
        return torch.cat([self._guarded(part) for part in (x.split(size) if len(x) > size else [x])])

    def _guarded(self, x: Tensor) -> Tensor:
        for attempt in range(2 if len(x) == 1 or self.counts_draws else 1):
            try:
                scores = self.model(x)
                if attempt and self.counts_draws:
                    raise InputError(_RAISES_AT_RANDOM)
                return scores
            except (InputError, AuditError):
                raise
            except Exception as error:
                raise_if_machine_failed(error)
                do_not_keep()  # It may not happen again.
        if len(x) == 1:
            return x.new_full((1, self.classes), torch.nan)
        return torch.cat([self._guarded(half) for half in x.chunk(2)])


def batch_size(model: Callable[[Tensor], Tensor], x: Tensor, most: int = _MAX_BATCH) -> int:
    """As many inputs as keep the largest activation near the size of a CPU's cache, or within a GPU's memory."""
    with torch.no_grad(), _LargestActivation() as watch:
        model(x[:1].expand(3, *x.shape[1:]))
    keep_freed_blocks()
    fitting = room(x.device, _CACHE_ELEMENTS) // max(watch.elements, x[0].numel())
    return max(2, min(most if x.is_cpu else 16 * _MAX_BATCH, fitting))


def table_scorer(model: Callable[[Tensor], Tensor], classes: int, x: Tensor) -> Scorer:
    """A table's rows are so small that a call costs more than the rows in it, so attacks send many at once."""
    widest = batch_size(model, x, _MAX_TABLE_BATCH)
    batch = min(widest, _MAX_BATCH) if x.is_cpu else widest
    return Scorer(model, classes, batch, widening=widest // batch)


class _LargestActivation(TorchFunctionMode):
    elements = 1

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.shape[:1] == (3,):
            self.elements = max(self.elements, result[0].numel())
        return result
