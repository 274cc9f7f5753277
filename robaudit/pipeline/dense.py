"""Gives a model's large dense layers to oneDNN, whatever classes they are written in. For inference on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robaudit.pipeline.kernels import HAS_ONEDNN

_LEAST_WEIGHTS = 1 << 16
"""Smaller layers gain nothing."""


class FastDense(TorchFunctionMode):
    """Under autocast it rounds as autocast would, and keeps the rounded weights for as long as it lives."""

    def __init__(self) -> None:
        super().__init__()
        self._rounded: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = None
        if func is F.linear and len(args) == 3:
            output = self._dense(args[0], args[1], args[2], transposed=False)
        elif func is torch.addmm and len(args) == 3 and not kwargs:  # GPT-2's layers
            output = self._dense(args[1], args[2], args[0], transposed=True)
        return func(*args, **(kwargs or {})) if output is None else output

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
        plain = HAS_ONEDNN and weight.is_cpu and weight.ndim == 2 and weight.is_contiguous()
        if not plain or weight.numel() < _LEAST_WEIGHTS:
            return None
        if bias is not None and bias.shape != (weight.shape[transposed],):
            return None
        if torch.is_autocast_enabled("cpu"):
            x, weight, bias = x.bfloat16(), self._round(weight), None if bias is None else bias.bfloat16()
        elif not x.dtype == weight.dtype == torch.float32 or x.numel() <= x.shape[-1]:  # MKL is as fast on one row.
            return None
        weight = weight.T if transposed else weight
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    def _round(self, weight: Tensor) -> Tensor:
        if not isinstance(weight, nn.Parameter):  # It may be made anew for each call.
            return weight.bfloat16()
        if weight not in self._rounded:
            self._rounded[weight] = weight.bfloat16()
        return self._rounded[weight]
