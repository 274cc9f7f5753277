"""Faster ways to the same float32 results on a CPU.

Torch gives matrix products and tanh to MKL. On AMD processors, oneDNN does the former twice as fast, and numpy the
latter ten times.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_WORTH_THE_CALL = 1 << 21
"""Multiply-adds. Smaller products are faster without oneDNN's fixed cost."""
_WORTH_PACKING, _USUAL_BATCH = 1 << 13, 64


def _pays(left: Tensor, right: Tensor) -> bool:
    large = left.shape[-2] * left.shape[-1] * right.shape[-1] >= _WORTH_THE_CALL
    return HAS_ONEDNN and large and left.is_cpu and left.dtype == right.dtype == torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right for two matrices, or two equally long stacks of them. Not differentiable."""
    if not _pays(left, right):
        return left @ right
    if left.ndim == 3:
        return torch.stack([product(one, other) for one, other in zip(left, right, strict=True)])
    # Given any other layout, oneDNN falls back on a reference loop.
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        output = product(x, weight.T)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return product(gradient, context.weight), None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on a matrix. Only the gradient with respect to x may be asked for."""
    if not _pays(x, weight.T):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]


def frozen_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """x -> x @ weight.T, with the weight laid out once. Not differentiable."""
    weight = weight.contiguous()
    if not HAS_ONEDNN or weight.numel() < _WORTH_PACKING:
        return partial(F.linear, weight=weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_BATCH)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


def frozen_convolution(
    weight: Tensor, bias: Tensor | None, shape: tuple[int, ...], *settings: tuple[int, int], groups: int = 1
) -> Callable[[Tensor], Tensor]:
    """The same for images of this shape, given stride, padding and dilation. The result has its channels last.

    On a small batch, laying out a large weight would take half the time.
    """
    stride, padding, dilation = settings
    if not HAS_ONEDNN or weight.numel() < _WORTH_PACKING:
        weight = weight.to(memory_format=torch.channels_last)
        return lambda x: F.conv2d(channels_last(x), weight, bias, stride, padding, dilation, groups)
    layout, convolve = (padding, stride, dilation, groups), torch.ops.mkldnn._convolution_pointwise.default
    weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *layout, (2, *shape))
    return lambda x: convolve(channels_last(x), weight, bias, *layout, "none", [], "")


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        output = torch.from_numpy(np.tanh(x.detach().numpy()))
        context.save_for_backward(output)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


def tanh(x: Tensor) -> Tensor:
    if not (x.is_cpu and x.dtype == torch.float32 and x.ndim):
        return torch.tanh(x)
    return _Tanh.apply(x)  # type: ignore[no-untyped-call]
