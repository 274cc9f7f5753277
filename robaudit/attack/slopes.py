"""Softened derivatives of the activations that have kinks, so that dead units still point the way.

The step in a derivative becomes sigmoid(z / (softness * mean|z|)), with the mean over one point's layer.
"""

from typing import Protocol

import torch
from torch import Tensor

from robaudit.threat.region import per_row


class Softened(Protocol):
    def __call__(self, x: Tensor, softness: float = 0.0) -> Tensor:
        """The model's scores. Their gradient is exact at a softness of 0."""


def relu_slope(z: Tensor, softness: float, left: Tensor | float | None = None) -> Tensor:
    """`left` is the slope below 0."""
    rising = _scaled(z, softness)[0].sigmoid_()
    return rising if left is None else rising.mul_(1 - left).add_(left)


def clamp_slope(z: Tensor, softness: float, low: float, high: float) -> Tensor:
    scaled, sharpness = _scaled(z, softness)
    return (scaled - low * sharpness).sigmoid_().sub_(scaled.sub_(high * sharpness).sigmoid_())


def _scaled(z: Tensor, softness: float) -> tuple[Tensor, Tensor]:
    sizes = z.abs()
    sharpness = per_row(sizes.mean(tuple(range(1, z.ndim))).mul_(softness).clamp_(min=1e-20).reciprocal_(), z)
    return torch.mul(z, sharpness, out=sizes), sharpness
