"""Convolutions arranged for an attack on a CPU: channels last, and a fast gradient where the input has few channels."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.pipeline.kernels import channels_last

_FEW_CHANNELS = 32  # With more input channels, oneDNN's own gradient of a strided convolution is the faster one.
_LANES = 16
"""oneDNN computes so many output channels at once, however few there are."""
_A_POSITION = 2000
"""What oneDNN spends on each output position besides its products, in multiply-adds."""


@dataclass(frozen=True)
class Kernel:
    """One layer's frozen weights, laid out once."""

    source: Tensor
    weight: Tensor
    stride: int
    phases: Tensor | None
    """The transposed convolution as a plain one, with an output channel for each value of a square of the input."""
    span: int
    """The side of that square, in strides."""

    @staticmethod
    def of(weight: Tensor, stride: int) -> "Kernel":
        phases, span = None, _span(weight, stride)
        if stride * span > 1 and stride <= min(weight.shape[2:]) and weight.shape[1] <= _FEW_CHANNELS:
            (height, width), side, slack = weight.shape[2:], stride * span, stride * (span - 1)
            padded = F.pad(weight, (slack, slack + -width % stride, slack, slack + -height % stride))
            windows = padded.unfold(2, side, stride).unfold(3, side, stride)
            phases = channels_last(windows.flip(2, 3).permute(4, 5, 1, 0, 2, 3).flatten(0, 2))
        # Unlike `contiguous`, `to` also restrides a one-channel weight, which makes the output channels last.
        return Kernel(weight, weight.to(memory_format=torch.channels_last), stride, phases, span)


def _span(weight: Tensor, stride: int) -> int:
    """Larger squares fill more lanes, but multiply by more zeros."""
    outputs, inputs, height, width = weight.shape

    def cost(span: int) -> float:
        taps = (-(-height // stride) + span - 1) * (-(-width // stride) + span - 1)
        lanes = -(-inputs * (stride * span) ** 2 // _LANES) * _LANES
        return (taps * outputs * lanes + _A_POSITION) / span**2

    return min((1, 2, 4), key=cost) if inputs * stride**2 < _LANES else 1


def convolve(x: Tensor, kernel: Kernel, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
    if kernel.phases is None or not (x.requires_grad and torch.is_grad_enabled()):
        return F.conv2d(channels_last(x), kernel.weight, bias, kernel.stride, padding)
    return _ByPhases.apply(x, kernel, bias, padding)  # type: ignore[no-untyped-call]


def gradient_by_phases(gradient: Tensor, kernel: Kernel, padding: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """The gradient of an input whose shape ends in (channels, height, width).

    oneDNN's own takes up to ten times as long as the forward pass.
    """
    assert kernel.phases is not None
    (top, left), (channels, height, width), side = padding, shape[-3:], kernel.stride * kernel.span
    reach = [taps - kernel.span for taps in kernel.phases.shape[2:]]
    below, beside = (-(size + pad) % kernel.span for size, pad in zip(gradient.shape[2:], reach, strict=True))
    if below or beside:
        gradient = F.pad(gradient, (0, beside, 0, below))
    squares = F.conv2d(channels_last(gradient), kernel.phases.to(gradient), None, kernel.span, reach)
    points, _, rows, columns = squares.shape
    image = squares.permute(0, 2, 3, 1).reshape(points, rows, columns, side, -1).transpose(2, 3)
    image = image.reshape(points, rows * side, columns * side, channels).permute(0, 3, 1, 2)
    if top + height > image.shape[2] or left + width > image.shape[3]:  # The stride skipped the last pixels.
        image = F.pad(image, (0, side, 0, side))
    return image[:, :, top : top + height, left : left + width]


class _ByPhases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Kernel, bias: Tensor | None, padding: tuple[int, int]) -> Tensor:
        ctx.layout = kernel, padding, x.shape
        return F.conv2d(channels_last(x), kernel.weight, bias, kernel.stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient_by_phases(gradient, *ctx.layout), None, None, None
