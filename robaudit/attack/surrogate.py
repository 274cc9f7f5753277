"""The model as a gradient attack sees it: the same forward values, with a backward pass that points the way.

A TorchFunctionMode swaps operators while the model runs, so it serves any model without editing it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robaudit.attack.convolution import Kernel, convolve
from robaudit.attack.slopes import clamp_slope, relu_slope
from robaudit.pipeline.kernels import linear
from robaudit.pipeline.memory import raise_if_machine_failed

Rule = Callable[..., Any]
"""Takes the intercepted function and its arguments. Returns NotImplemented to leave the call as it is."""


class Surrogate(TorchFunctionMode):
    def __init__(self, model: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.softness = 0.0
        self._kernels: dict[tuple[int, int], Kernel] = {}
        self.rules: dict[Any, Rule] = {
            torch.conv2d: self._convolve,
            F.linear: _linear,
            Tensor.view: _reshape,
            **dict.fromkeys([F.relu, torch.relu, Tensor.relu], self._relu),
            **dict.fromkeys([torch.relu_, Tensor.relu_], partial(self._relu, inplace=True)),
            F.leaky_relu: self._leaky_relu,
            F.relu6: lambda func, x, inplace=False: self._hardtanh(F.hardtanh, x, 0.0, 6.0, inplace),
            F.hardtanh: self._hardtanh,
        }

    def __call__(self, x: Tensor, softness: float = 0.0) -> Tensor:
        self.softness = softness
        if self.rules:
            try:
                with self:
                    return self.model(x)
            except (RuntimeError, TypeError) as error:
                raise_if_machine_failed(error)
                scores = self.model(x)  # If this works, the swapped operators were at fault, and stay off.
                self.rules = {}
                return scores
        return self.model(x)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = self.rules.get(func)
        result = rule(func, *args, **(kwargs or {})) if rule and args else NotImplemented
        return func(*args, **(kwargs or {})) if result is NotImplemented else result

    def _convolve(
        self,
        func: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        if x.ndim != 4 or not x.is_cpu or weight.requires_grad or (bias is not None and bias.requires_grad):
            return NotImplemented
        (step, step_across), plain = _pair(stride), groups == 1 and _pair(dilation) == (1, 1)
        if not plain or step != step_across or isinstance(padding, str):
            return func(
                x.contiguous(memory_format=torch.channels_last), weight, bias, stride, padding, dilation, groups
            )
        key = id(weight), step
        if key not in self._kernels:
            if len(self._kernels) > 1000:  # The model computes its weights afresh in each call.
                self._kernels.clear()
            self._kernels[key] = Kernel.of(weight, step)
        return convolve(x, self._kernels[key], bias, _pair(padding))

    def _relu(self, func: Any, x: Tensor, inplace: bool = False) -> Any:
        return self._soften(x, torch.relu, relu_slope, inplace)

    def _leaky_relu(self, func: Any, x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Any:
        activation = partial(F.leaky_relu, negative_slope=negative_slope)
        return self._soften(x, activation, partial(relu_slope, left=negative_slope), inplace)

    def _hardtanh(
        self, func: Any, x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
    ) -> Any:
        activation = partial(F.hardtanh, min_val=min_val, max_val=max_val)
        return self._soften(x, activation, partial(clamp_slope, low=min_val, high=max_val), inplace)

    def _soften(
        self, x: Tensor, activation: Callable[[Tensor], Tensor], slope: Callable[[Tensor, float], Tensor], inplace: bool
    ) -> Any:
        if not (self.softness and x.requires_grad and x.ndim > 1 and torch.is_grad_enabled()):
            return NotImplemented
        result = with_slope(x, activation(x.detach()), slope(x.detach(), self.softness))
        return x.copy_(result) if inplace else result


def with_slope(x: Tensor, value: Tensor, slope: Tensor | float) -> Tensor:
    """`value`, as an elementwise function of x whose derivative is `slope`."""
    return _WithSlope.apply(x, [value], slope)  # type: ignore[no-untyped-call]


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, boxed: list[Tensor], slope: Tensor | float) -> Tensor:
        # The value comes in a list: returned as an argument it would count as a view, and refuse in-place changes.
        ctx.slope = slope
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.slope * gradient, None, None


def _linear(func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.ndim < 2 or weight.ndim != 2 or weight.requires_grad or (bias is not None and bias.requires_grad):
        return NotImplemented
    result = linear(x.reshape(-1, x.shape[-1]), weight, bias)
    return result if x.ndim == 2 else result.reshape(*x.shape[:-1], -1)


def _reshape(func: Any, x: Tensor, *shape: Any, **named: Any) -> Any:
    """`view` refuses the channels-last tensors that the convolutions here return."""
    if named or x.is_contiguous() or isinstance(shape[0], torch.dtype):
        return NotImplemented
    return x.reshape(*shape)


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
