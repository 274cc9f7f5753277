"""A few bytes of ONNX can ask for any amount of memory or time. These checks refuse that before it is spent."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, NodeProto
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from robaudit.errors import InputError

_MOST_VALUES = 1 << 28
_MOST_WORK = 1 << 40
_WORK_OF_A_VALUE = 128
"""Writing a value to memory takes about as long as this many multiplications in a matrix product."""
_LEAST_VALUES = 1 << 13
"""A call of an operator takes about as long as writing so many values, which bounds a loop of tiny steps."""
_MOST_STEPS = 1 << 16
_MOST_INLINED = Counter(nodes=100_000, bytes=1 << 28)


class TooLarge(InputError):
    """It can arise at load, where the file is named, or in a later call."""

    def at(self, place: object) -> str:
        return f"{place}: {self.args[0]}; export it for a smaller input or a free batch size"

    def __str__(self) -> str:
        return self.at("pipeline.model")


def check_values(count: float, extra: int = 0) -> None:
    if count > (allowed := _MOST_VALUES + extra):
        raise TooLarge(f"the graph needs {count:.3g} values at once, and the limit is {allowed:.3g}")


def check_steps(count: int) -> None:
    if count > _MOST_STEPS:
        raise TooLarge(f"a recurrent layer takes {count:,} steps, and the limit is {_MOST_STEPS:,}")


class Watched(TorchDispatchMode):
    """Works out what each torch operator will cost before it runs. (Meta tensors would take a second to import.)"""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._work = 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            values, products = _cost(func, args)
            check_values(values)
            self._work += max(values, _LEAST_VALUES) * _WORK_OF_A_VALUE + products
            if self._work > _MOST_WORK:
                raise TooLarge(f"the graph needs more than the limit of {_MOST_WORK:.3g} multiplications")
        result = func(*args, **(kwargs or {}))
        # These hold few values or none, but a sum or a loop over one of their axes pays for the others.
        if isinstance(result, Tensor) and (func.overloadpacket.__name__ == "expand" or not result.numel()):
            check_values(math.prod(max(1, size) for size in result.shape))
        return result


def _cost(func: OpOverload, args: Sequence[Any]) -> tuple[float, float]:
    """About how many values the operator writes, and how many products it sums. Only those named here can grow."""
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    match func.overloadpacket.__name__, args:
        case "arange", [start, end, *step]:
            return abs(end - start) / abs(step[0] if step else 1), 0
        case "arange", [end]:
            return end, 0
        case ("zeros" | "ones" | "empty" | "full", [shape, *_]) | ("new_zeros", [_, shape]):
            return math.prod(shape), 0
        case "repeat", [x, times]:
            return x.numel() * math.prod(times), 0
        case "cat" | "stack", _:
            return sum(x.numel() for x in tensors), 0
        case "index_select", [x, axis, index]:
            return _with_length(x, axis, index.numel()), 0
        case "index_put", [x, indices, *_]:
            return max(x.numel(), indices[0].numel() * math.prod(x.shape[len(indices) :])), 0
        case "constant_pad_nd", [x, widths, *_]:
            added = [a + b for a, b in zip(widths[::2], widths[1::2], strict=True)] + [0] * x.ndim
            return math.prod(size + more for size, more in zip(reversed(x.shape), added, strict=False)), 0
        case "mm" | "bmm" | "addmm", _:
            a, b = tensors[-2:]
            return _with_length(a, -1, b.shape[-1]), a.numel() * b.shape[-1]
        case "convolution", [x, weight, _, *settings]:
            return _convolution_cost(x, weight, *settings)
        case name, [x, kernel, *_] if "pool" in name:
            values = math.prod(x.shape[:2]) * math.prod(size + 1 for size in x.shape[2:])
            return values, _pooling_cost(x, kernel, args[2] if args[2:] else ())
        case name, _ if torch.Tag.pointwise in func.tags or name == "_prelu_kernel":
            return math.prod(np.broadcast_shapes(*(x.shape for x in tensors))), 0
    return max((x.numel() for x in tensors), default=0), 0


def _with_length(x: Tensor, axis: int, length: int) -> int:
    shape = list(x.shape) or [1]
    shape[axis] = length
    return math.prod(shape)


def _convolution_cost(x: Tensor, weight: Tensor, *settings: Any) -> tuple[float, float]:
    stride, padding, dilation, transposed, _, groups = settings
    sizes, places = x.shape[2:], len(x)
    for axis, size in enumerate(sizes):
        step, margin, gap = (values[axis % len(values)] for values in (stride, padding, dilation))
        span = (weight.shape[2 + axis] - 1) * gap + 1
        places *= size * step + span if transposed else max(1, (size + 2 * margin - span) // max(1, step) + 1)
        check_values(len(x) * x.shape[1] * max(size + 2 * margin, span, step))  # some kernels lay these out
    if transposed:
        return places * weight.shape[1] * groups, len(x) * math.prod(sizes) * weight.numel()
    check_values(places * math.prod(weight.shape[1:]) / 16)  # the windows may be laid out side by side
    return places * len(weight), places * weight.numel()


def _pooling_cost(x: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> float:
    return _WORK_OF_A_VALUE / 8 * x.numel() * math.prod(kernel) / max(1, math.prod(stride or kernel))


def check_inlining(model: ModelProto) -> None:
    """Local functions that call each other double in size at each level. Raises CycleError if they call in a circle."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    sizes: dict[tuple[str, str, str], Counter[str]] = {}

    def inlined(nodes: Iterable[NodeProto], own: bool) -> Counter[str]:
        total: Counter[str] = Counter()
        for node in _with_subgraphs(nodes):
            if (called := sizes.get(_callee(node))) is not None:
                if any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
                    raise TooLarge("the graph hands a graph to a local function, whose size then has no limit")
                total.update(nodes=called["nodes"] + 1, bytes=called["bytes"] + called["nodes"] * node.ByteSize())
            elif own:
                total.update(nodes=1, bytes=node.ByteSize())
        if not total <= _MOST_INLINED:
            raise TooLarge("local functions unfold to over {nodes} nodes or {bytes} bytes".format_map(_MOST_INLINED))
        return total

    calls = {key: set(map(_callee, _with_subgraphs(body.node))) & functions.keys() for key, body in functions.items()}
    for key in TopologicalSorter(calls).static_order():
        sizes[key] = inlined(functions[key].node, own=True)
    inlined(model.graph.node, own=False)


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _with_subgraphs(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _with_subgraphs(graph.node)


def check_shapes(graph: GraphProto) -> None:
    """The sizes that the graph states, with 1 for each that is free."""
    weights = {tensor.name for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.name not in weights:
            check_values(math.prod(max(1.0, axis.dim_value) for axis in value.type.tensor_type.shape.dim))
