"""Each operator of a graph as a function that gives its value and its *pull*.

A pull maps the gradient of the value to those of the inputs, in the precision that it is given.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.attack.convolution import Kernel, gradient_by_phases
from robaudit.attack.slopes import clamp_slope, relu_slope
from robaudit.pipeline.graph import ops
from robaudit.pipeline.graph.ops import Node, Shape
from robaudit.pipeline.graph.transposes import transposed
from robaudit.pipeline.kernels import channels_last, frozen_convolution, frozen_linear

_ATEN: Any = torch.ops.aten


@dataclass(frozen=True)
class Pass:
    """The backward pass that will follow."""

    softness: float
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows(ops.Reshape):
    """Flattens an image in the order of its memory, with channels last."""

    def linear(self, *inputs: Tensor) -> Tensor:
        return inputs[0].permute(0, 2, 3, 1).flatten(1)


Pull = Callable[[Tensor], Sequence[Tensor]]
Layer = Callable[..., tuple[Tensor, Pull | None]]
"""(the backward pass, *inputs) -> value, pull. Without a backward pass there need be no pull."""


def layer_for(node: Node, shapes: Sequence[Shape], overwrite: bool) -> Layer:
    """`shapes` are those of the inputs. With `overwrite`, the value may take the place of the first."""
    op = node.op
    match op:
        case ops.Conv():
            return _conv(op.to(torch.float32), shapes[0], node.shape)
        case ops.Dense():
            return _dense(op.to(torch.float32))
        case ops.Affine():
            return _affine(op.to(torch.float32), shapes, overwrite)
        case ops.MaxPool():
            return _max_pool(op, shapes[0])
        case ops.Relu(slope=None):
            return _relu(overwrite)
    assert isinstance(op, ops.Nonlinear)
    return _elementwise(op)


def _conv(op: ops.Conv, shape: Shape, result: Shape) -> Layer:
    bias, border = None, None
    if op.bias is not None:  # With a scaling folded into a padded convolution, it differs along the border.
        if torch.equal(op.bias.amin((1, 2)), op.bias.amax((1, 2))):
            bias = op.bias[:, 0, 0].expand(len(op.weight)).contiguous()
        else:
            border = channels_last(op.bias[None])
    forward = frozen_convolution(op.weight, bias, shape, op.stride, op.padding, op.dilation, groups=op.groups)
    backward = cache(lambda dtype: _transposed_conv(op, shape, result, dtype))

    def pull(gradient: Tensor) -> Sequence[Tensor]:
        return [backward(gradient.dtype)(gradient)]

    def layer(how: Pass | None, x: Tensor) -> tuple[Tensor, Pull]:
        value = forward(x)
        return value if border is None else value.add_(border), pull

    return layer


def _transposed_conv(op: ops.Conv, shape: Shape, result: Shape, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    plain = op.groups == 1 and op.dilation == (1, 1) and op.stride[0] == op.stride[1]
    # In bfloat16, oneDNN has only a reference loop for some of the others, which is a hundred times as slow.
    weight = op.weight.to(dtype if plain or op.stride == op.dilation == (1, 1) else torch.float32)
    if plain and (kernel := Kernel.of(weight, op.stride[0])).phases is not None:
        return partial(gradient_by_phases, kernel=kernel, padding=op.padding, shape=shape)
    reach = (weight.shape[2] - 1 - op.padding[0], weight.shape[3] - 1 - op.padding[1])
    if plain and op.stride == (1, 1) and min(reach) >= 0:
        return frozen_convolution(weight.flip(2, 3).transpose(0, 1), None, result, (1, 1), reach, (1, 1))
    weight = weight.to(memory_format=torch.channels_last)
    settings = (None, op.stride, op.padding, op.dilation, False, (0, 0), op.groups, (True, False, False))

    def backward(gradient: Tensor) -> Tensor:
        gradient = gradient.to(weight.dtype)
        return _ATEN.convolution_backward(gradient, _like(gradient, shape), weight, *settings)[0].to(dtype)

    return backward


def _like(gradient: Tensor, shape: Shape) -> Tensor:
    """Stands for an input of which only the layout matters."""
    return torch.empty(len(gradient), *shape, dtype=gradient.dtype, memory_format=torch.channels_last)


def _dense(op: ops.Dense) -> Layer:
    forward = frozen_linear(op.weight)
    backward = cache(lambda dtype: frozen_linear(op.weight.T.to(dtype)))

    def along_axis(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return product(x) if x.ndim == 2 else product(x.transpose(op.axis, -1)).transpose(op.axis, -1)

    def pull(gradient: Tensor) -> Sequence[Tensor]:
        return [along_axis(backward(gradient.dtype), gradient)]

    def layer(how: Pass | None, x: Tensor) -> tuple[Tensor, Pull]:
        value = along_axis(forward, x)
        return value if op.bias is None else value.add_(op.bias), pull

    return layer


def _affine(op: ops.Affine, shapes: Sequence[Shape], overwrite: bool) -> Layer:
    """The operators that need no product of matrices."""

    def pull(gradient: Tensor) -> Sequence[Tensor]:
        if isinstance(op, Rows):
            return [gradient.reshape(len(gradient), *shapes[0][1:], shapes[0][0]).permute(0, 3, 1, 2)]
        return transposed(op, gradient, shapes, batch_axes=1)

    def layer(how: Pass | None, *inputs: Tensor) -> tuple[Tensor, Pull]:
        value = inputs[0].add_(inputs[1]) if overwrite and isinstance(op, ops.Add) else op.linear(*inputs)
        return value if op.bias is None else value + op.bias, pull

    return layer


def _max_pool(op: ops.MaxPool, shape: Shape) -> Layer:
    settings = (op.kernel, op.stride, op.padding, op.dilation, op.ceil)

    def layer(how: Pass | None, x: Tensor) -> tuple[Tensor, Pull]:
        value, places = F.max_pool2d_with_indices(channels_last(x), *settings)
        backward = _ATEN.max_pool2d_with_indices_backward
        return value, lambda gradient: [backward(gradient, _like(gradient, shape), *settings, places)]

    return layer


def _relu(overwrite: bool) -> Layer:
    def layer(how: Pass | None, z: Tensor) -> tuple[Tensor, Pull]:
        slope = relu_slope(z, how.softness).to(how.dtype) if how and how.softness else None
        value = z.relu_() if overwrite else z.relu()
        if slope is None:
            return value, lambda gradient: [_ATEN.threshold_backward(gradient, value, 0)]
        return value, _times(slope)

    return layer


def _elementwise(op: ops.Nonlinear) -> Layer:
    def layer(how: Pass | None, z: Tensor) -> tuple[Tensor, Pull | None]:
        if not how:
            return op(z), None
        if how.softness and isinstance(op, ops.Relu) and op.slope is not None:
            value, slope = op(z), relu_slope(z, how.softness, op.slope.float())
        elif how.softness and isinstance(op, ops.Clamp):
            value, slope = op(z), clamp_slope(z, how.softness, op.low, op.high)
        else:
            with torch.enable_grad():
                value = op(z := z.detach().requires_grad_())
                (slope,) = torch.autograd.grad(value.sum(), z)
        return value.detach(), _times(slope.to(how.dtype))

    return layer


def _times(slope: Tensor) -> Pull:
    return lambda gradient: [slope * gradient]
