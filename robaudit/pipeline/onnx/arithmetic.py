"""Elementwise operators, activations and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.pipeline.onnx.registry import TRANSLATIONS, Kernel, Operator, Untranslatable, torch_dtype, translates


def _dividing(kernel: Kernel) -> Kernel:
    """The least integer divided by -1 makes a CPU end the process, in torch and in onnxruntime."""

    def divide(a: Tensor, b: Tensor) -> Tensor:
        dtype = torch.result_type(a, b)
        if a.is_cpu and dtype in (torch.int32, torch.int64):
            a, b = a.to(dtype), b.to(dtype)
            if ((a == torch.iinfo(dtype).min) & (b == -1)).any():
                raise Untranslatable("a division of integers that overflows")
        return kernel(a, b)

    return divide


_PLAIN: dict[str, Kernel] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Atan": torch.atan,
    "CastLike": lambda x, like: x.to(like.dtype),
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Div": _dividing(lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Mean": lambda *xs: reduce(torch.add, xs) / len(xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mish": F.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda x, exponent: torch.pow(x, exponent).to(x.dtype),
    "PRelu": torch.ops.aten._prelu_kernel,  # F.prelu takes slopes only along the channels
    "Reciprocal": torch.reciprocal,
    "Relu": F.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}


def _plain(kernel: Kernel, _: Operator) -> Kernel:
    return kernel


TRANSLATIONS.update({name: partial(_plain, kernel) for name, kernel in _PLAIN.items()})
TRANSLATIONS.update(
    Cast=lambda node: partial(Tensor.to, dtype=torch_dtype(node.get("to"))),
    Celu=lambda node: partial(F.celu, alpha=node.get("alpha", 1.0)),
    Elu=lambda node: partial(F.elu, alpha=node.get("alpha", 1.0)),
    Gelu=lambda node: partial(F.gelu, approximate=node.get("approximate", "none")),
    HardSigmoid=lambda node: lambda x: (x * node.get("alpha", 0.2) + node.get("beta", 0.5)).clamp(0, 1),
    LeakyRelu=lambda node: partial(F.leaky_relu, negative_slope=node.get("alpha", 0.01)),
    Mod=lambda node: _dividing(torch.fmod if node.get("fmod") else torch.remainder),
    Selu=lambda node: lambda x: node.get("gamma", 1.050701022148) * F.elu(x, node.get("alpha", 1.673263192177)),
    Swish=lambda node: lambda x: x * torch.sigmoid(node.get("alpha", 1.0) * x),
    ThresholdedRelu=lambda node: lambda x: F.threshold(x, node.get("alpha", 1.0), 0.0),
    RandomNormalLike=lambda node: lambda x: _like(node, x).normal_(node.get("mean", 0.0), node.get("scale", 1.0)),
    RandomUniformLike=lambda node: lambda x: _like(node, x).uniform_(node.get("low", 0.0), node.get("high", 1.0)),
)


def _like(node: Operator, x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch_dtype(code) if (code := node.get("dtype")) else x.dtype)


@translates("Clip")
def _clip(node: Operator) -> Kernel:
    def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
        ends = [node.get(name) if end is None else end.item() for name, end in (("min", low), ("max", high))]
        return x if ends == [None, None] else torch.clamp(x, *ends)

    return clip


@translates("Dropout")
def _dropout(node: Operator) -> Kernel:
    def dropout(x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> Tensor:
        return F.dropout(x, 0.5 if ratio is None else float(ratio)) if training else x

    return dropout


def _widened(x: Tensor) -> Tensor:
    """A sum in half precision would overflow, or lose its small terms."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _normalised(function: Callable[[Tensor, int], Tensor], node: Operator) -> Kernel:
    if node.opset >= 13:
        return lambda x: function(_widened(x), node.get("axis", -1)).to(x.dtype)
    return lambda x: function(_widened(x).flatten(node.get("axis", 1)), -1).reshape(x.shape).to(x.dtype)


TRANSLATIONS.update(Softmax=partial(_normalised, torch.softmax), LogSoftmax=partial(_normalised, torch.log_softmax))

_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x, 2, axes, True),
    "ReduceLogSumExp": lambda x, axes: x.logsumexp(axes, True),
    "ReduceMax": lambda x, axes: x.amax(axes, True),
    "ReduceMean": lambda x, axes: x.mean(axes, True),
    "ReduceMin": lambda x, axes: x.amin(axes, True),
    "ReduceProd": lambda x, axes: reduce(lambda value, axis: value.prod(axis, True), axes, x),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, True),
}


def _reduction(function: Callable[[Tensor, list[int]], Tensor], node: Operator) -> Kernel:
    def run(x: Tensor, given: Tensor | None = None) -> Tensor:
        axes = node.integers("axes", given)
        if not axes and node.get("noop_with_empty_axes"):
            return function(x.unsqueeze(0), [0]).squeeze(0)
        axes = axes or list(range(x.ndim))
        result = function(_widened(x), axes).to(x.dtype)
        return result if node.get("keepdims", 1) else result.squeeze(axes)

    return run


TRANSLATIONS.update({name: partial(_reduction, function) for name, function in _REDUCTIONS.items()})


def _arg_extreme(function: Callable[[Tensor, int, bool], Tensor], node: Operator) -> Kernel:
    axis, keep = node.get("axis", 0), bool(node.get("keepdims", 1))
    if node.get("select_last_index"):
        return lambda x: x.shape[axis] - 1 - function(x.flip(axis), axis, keep)
    return lambda x: function(x, axis, keep)


TRANSLATIONS.update(ArgMax=partial(_arg_extreme, torch.argmax), ArgMin=partial(_arg_extreme, torch.argmin))


@translates("LpNormalization")
def _lp_normalization(node: Operator) -> Kernel:
    return partial(F.normalize, p=node.get("p", 2), dim=node.get("axis", -1), eps=math.ldexp(1, -126))


@translates("Scaler")
def _scaler(operator: Operator) -> Kernel:
    """scikit-learn's scalers, as skl2onnx writes them."""
    offset, scale = torch.tensor(operator.get("offset", [0.0])), torch.tensor(operator.get("scale", [1.0]))
    return lambda x: (x.float() - offset.to(x.device, non_blocking=True)) * scale.to(x.device, non_blocking=True)
