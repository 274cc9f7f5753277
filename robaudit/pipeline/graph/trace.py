"""Run a function once on a tensor that cannot be read, and write down the operators that it applies.

One tracer serves ONNX and Python models and the steps before them. Since the function never sees a value, a trace
that completes is the same for every input.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.jit._fuser import optimized_execution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from robaudit.errors import first_line
from robaudit.pipeline.graph import activations  # noqa: F401  (it fills RULES)
from robaudit.pipeline.graph.builder import KEEPS_STATE, NO_NODE, Builder, Traced
from robaudit.pipeline.graph.lower import RULES, SAME_VALUES, Call
from robaudit.pipeline.graph.ops import Unsupported, pruned
from robaudit.pipeline.graph.products import Power
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.withholding import for_report

_HEADS = {"_softmax": "softmax", "_log_softmax": "log_softmax"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
_READS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "any", "all"}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne", "where"}


def trace(function: Callable[[Tensor], Tensor], example: Tensor) -> tuple[Builder, Traced]:
    """The nodes of `function` for a batch of one, and its output."""
    builder = Builder(tuple(example.shape[1:]), example.device)
    tracer, witness = _Tracer(builder), _Log()
    # TorchScript would rewrite its operators between the calls.
    with torch.inference_mode(False), torch.no_grad(), optimized_execution(False), _CircularPadding():
        x = tracer.wrap(example.clone(), 0)
        try:
            function(example.clone())  # whatever the model sets up in its first call is no part of the trace
            with tracer:
                output = function(x)
            builder.finished, plain = True, example.clone()
            with witness:
                function(plain)
        except Exception as error:
            raise_if_machine_failed(error)
            builder.refusals.append(_reason(error))
        finally:
            builder.finished = True
    if builder.refusals:
        raise Unsupported(builder.refusals[0])
    if not isinstance(output, Traced):
        raise Unsupported("the model's output is not computed from its input by torch operators")
    tracer.check_usable(output)
    if witness.saw_traced:
        raise Unsupported(KEEPS_STATE)
    if witness.calls != tracer.calls:
        raise Unsupported(f"{KEEPS_STATE}, or applies other operators when it is traced")
    for node in pruned(builder.nodes, output.node):
        if isinstance(node.op, Power):
            raise Unsupported(node.op.refusal)
    return builder, output


def _reason(error: Exception) -> str:
    own = isinstance(error, Unsupported)
    return for_report(str(error) if own else f"the model could not be traced: {first_line(error)}")


class _CircularPadding(TorchFunctionMode):
    """torch pads in a circle by writing into an empty tensor. Picking the same values needs no write."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.pad or kwargs["mode"] != "circular" or min(args[1]) < 0:
            return func(*args, **(kwargs or {}))
        x, widths = args
        for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
            length = x.shape[-axis]
            x = x.index_select(-axis, torch.arange(-before, length + after, device=x.device) % length)
        return x


class _Log(TorchDispatchMode):
    """Lists the operators that run, so that a real call can be compared with the traced one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[str] = []
        self.saw_traced = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing dynamo takes over a second

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        self.saw_traced |= any(isinstance(leaf, Traced) for leaf in leaves)
        if func.overloadpacket.__name__ not in SAME_VALUES:
            self.calls.append(repr([func, *(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)]))
        return self._run(func, args, kwargs or {})

    def _run(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class _Tracer(_Log):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder = builder
        self._writes: Counter[int] = Counter()
        self._alive: list[Tensor] = []  # so that no address is used twice

    def wrap(self, value: Tensor, node: int) -> Traced:
        traced = Traced(value)
        traced.builder, traced.node, traced.writes = self.builder, node, self._writes[_memory(value)]
        self._alive.append(value)
        return traced

    def check_usable(self, x: Traced) -> None:
        if x.builder is not self.builder:
            raise Unsupported(KEEPS_STATE)
        if x.node == NO_NODE:
            raise Unsupported("the model uses the positions of maxima, which is a branch on the data")
        if x.writes != self._writes[_memory(x.value)]:
            raise Unsupported("the model writes in place into part of a tensor, which has no bound rule")

    def _run(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._record(func, args, kwargs)
        except Exception as error:
            self.builder.refusals.append(_reason(error))
            raise

    def _record(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise Unsupported(f"the model has a random layer ({name})")
        traced = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Traced)]
        real_args, real_kwargs = tree_map_only(Traced, lambda x: x.value, (args, kwargs))
        if not traced or name in _SHAPE_ONLY:
            return func(*real_args, **real_kwargs)
        if name in SAME_VALUES and traced[0].node == NO_NODE and not func._schema.is_mutable:
            return self.wrap(func(*real_args, **real_kwargs), NO_NODE)
        for x in traced:
            self.check_usable(x)
            if x.head and name not in SAME_VALUES and (name, x.head) != ("log", "softmax"):
                raise Unsupported(f"the operator {x.head} has no bound rule, unless it ends the model")
        in_place = func._schema.is_mutable
        _check_known(func, name, in_place and (not isinstance(args[0], Traced) or "out" in kwargs), traced[0])
        result = func(*real_args, **real_kwargs)
        if torch.Tag.inplace_view in func.tags and name in SAME_VALUES:
            return return_and_correct_aliasing(func, args, kwargs, args[0])
        outputs = self._lower(_call(func, name, args, kwargs, result), traced[0])
        if in_place:
            self._writes[_memory(result)] += 1
            args[0].node, args[0].head, args[0].writes = outputs[0].node, outputs[0].head, self._writes[_memory(result)]
            return args[0]
        return outputs[0] if isinstance(result, Tensor) else type(result)(outputs)

    def _lower(self, call: Call, first: Traced) -> list[Traced]:
        results = tree_leaves(call.result)
        if results[0].dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"the model computes in {results[0].dtype}; proofs need float32 or float64")
        head = first.head
        if call.name in _HEADS or call.name == "log":
            if call.name != "log" and not 1 < first.shape[call.arguments[1]] == first.numel():
                raise Unsupported("the operator softmax has no bound rule, unless it ends the model")
            nodes, head = [first.node], _HEADS.get(call.name, "log_softmax")
        else:
            lowered = RULES[call.name](self.builder, call, *call.arguments)
            nodes = [lowered] if isinstance(lowered, int) else lowered
        outputs = [self.wrap(value, node) for value, node in zip(results, chain(nodes, repeat(NO_NODE)), strict=False)]
        outputs[0].head = head
        return outputs


def _check_known(func: OpOverload, name: str, writes_elsewhere: bool, first: Traced) -> None:
    if name in _READS or name in _COMPARISONS:
        raise Unsupported(f"the model has a branch on the data ({name.strip('_')})")
    if writes_elsewhere or name == "copy" or (torch.Tag.inplace_view in func.tags and name not in SAME_VALUES):
        raise Unsupported("the model writes in place into part of a tensor, which has no bound rule")
    if func.namespace != "aten" or not (name in RULES or name in _HEADS or (name == "log" and first.head)):
        raise Unsupported(f"the operator {name.strip('_').removeprefix('native_')} has no bound rule")
    if func is torch.ops.aten.view.dtype:
        raise Unsupported("the model reads the bits of a value as another type")


def _call(func: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Call:
    schema = func._schema.arguments
    arguments = [*args, *(kwargs.get(argument.name, argument.default_value) for argument in schema[len(args) :])]

    def run(values: Sequence[Any]) -> Any:
        return func(*values[: len(args)], **kwargs)

    return Call(name, run, arguments, result)


def _memory(value: Tensor) -> int:
    return value.untyped_storage().data_ptr()
