"""Faster passes for the changed copies, whose chance differences dwarf any rounding. Records get the real pipeline."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robaudit.attack.surrogate import Surrogate
from robaudit.pipeline.device import has_bfloat16
from robaudit.pipeline.kernels import linear
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.pipeline.pipeline import Pipeline
from robaudit.runners.privacy.membership.queries import Model, Queries

Hurry = Literal["bfloat16", "float32"]
"""The type of the convolutions, which are laid out as an attack's are."""

_TRIAL_RECORDS, _TRIAL_COPIES = 32, 3
_LEAST_COPIES = 5000
"""With fewer in all, the trial would cost much of what it can save."""
_TOLERANCE = 0.05
"""Of the spread among a record's copies. Rounding then adds at most a 400th to their variance."""
_PRODUCTS = (F.linear, torch.matmul, torch.addmm, Tensor.matmul)


def choose_hurry(pipeline: Pipeline, queries: Queries) -> Hurry | None:
    """The fastest way that a trial allows, or None if copies must get the real pipeline too."""
    copies = len(queries.data) * queries.copies if queries.changes else 0
    if copies < _LEAST_COPIES or pipeline.opaque or pipeline.device.type != "cpu":
        return None
    rows = np.linspace(0, len(queries.data) - 1, _TRIAL_RECORDS).astype(int)
    trial = replace(queries, data=queries.data[np.unique(rows)], copies=_TRIAL_COPIES)
    exact = trial.margins(pipeline)[:, 1:]
    # The median, so that a few records that are hit hard by the changes do not excuse rounding in all the others.
    limit = _TOLERANCE * np.median(exact.std(1, ddof=1))

    def error_of(way: Hurry) -> float:
        try:
            margins = trial.margins(partial(_hurried_pass, Surrogate(pipeline), way))[:, 1:]
        except (RuntimeError, TypeError) as error:  # Some operators refuse tensors of two types.
            raise_if_machine_failed(error)
            return np.inf
        return np.sqrt(np.square(margins - exact).mean())

    if not (least := error_of("float32")) <= limit:
        return None
    # A net with no convolution errs no more, since nothing in it is rounded.
    return "bfloat16" if has_bfloat16(pipeline.device) and least < error_of("bfloat16") <= limit else "float32"


def hurried(pipeline: Pipeline, way: Hurry | None) -> Model:
    """Only the real pipeline may say that a copy has no valid scores."""
    if way is None:
        return pipeline
    surrogate = Surrogate(pipeline)

    def scores(x: Tensor) -> Tensor:
        found = _hurried_pass(surrogate, way, x)
        return found if found.amax(1).isfinite().all() else pipeline(x)

    return scores


def _hurried_pass(surrogate: Surrogate, way: Hurry, x: Tensor) -> Tensor:
    with _Bfloat16Convolutions() if way == "bfloat16" else nullcontext():
        return surrogate(x)


class _Bfloat16Convolutions(TorchFunctionMode):
    """Unlike autocast, it leaves the dense layers, and so the scores, in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d:
            args = _cast(args, torch.float32, torch.bfloat16)
        elif func in _PRODUCTS:
            args = _cast(args, torch.bfloat16, torch.float32)
            if func is F.linear and len(args) == 3 and args[0].ndim == args[1].ndim == 2:
                return linear(*args)
        return func(*args, **(kwargs or {}))


def _cast(values: tuple[Any, ...], old: torch.dtype, new: torch.dtype) -> list[Any]:
    return [value.to(new) if isinstance(value, Tensor) and value.dtype == old else value for value in values]
