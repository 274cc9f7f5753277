"""A translated ONNX graph as a torch module: a flat list of calls on named values."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robaudit.pipeline.declared import as_declared
from robaudit.pipeline.onnx.limits import TooLarge, Watched, check_values
from robaudit.pipeline.onnx.registry import Kernel
from robaudit.pipeline.seeding import draws_undone

_LARGEST_PROBE = 1 << 23
_WITH_SETTINGS = re.compile(
    "Clip|Dropout|Expand|Pad|Reduce.*|Res(hape|ize)|Slice|Split|(Uns|S)queeze|Tile|Trilu|Upsample"
)
"""The operators whose inputs after the first are read as Python numbers."""
_OF_SIZES = ("ConstantOfShape", "Range")
"""These read all their inputs so."""
_KEEP_THE_SHAPE = ("Clip", "Dropout", "Trilu")
_PRODUCTS = ("Einsum", "Gemm", "MatMul")
"""CUDA has no kernel for these on integers."""


def draws(operator: str, inputs: Sequence[str]) -> bool:
    return operator.startswith("Random") or (operator == "Dropout" and len(inputs) == 3)


def filled(x: Tensor, batch: int) -> Tensor:
    """With copies of the first point, up to a whole number of batches."""
    check_values(batch * math.prod(x.shape[1:]))
    return torch.cat([x, x[:1].expand(-len(x) % batch, *x.shape[1:])])


@dataclass(frozen=True)
class Call:
    operator: str
    kernel: Kernel
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The leading inputs, which it computes with."""
        return self.inputs[:1] if _WITH_SETTINGS.fullmatch(self.operator) else self.inputs

    def run(self, values: dict[str, Any], device: torch.device | None = None) -> None:
        """What is made from shapes lies on the CPU. With a `device`, it goes there when it meets a value that is."""
        arguments = [values[name] for name in self.inputs]
        if device and any(values[name] is not None and not values[name].is_cpu for name in self.operands):
            for position, name in enumerate(self.operands):
                arguments[position] = values[name].to(device, non_blocking=True) if name else None
        if device and self.operator in _PRODUCTS and not arguments[0].is_floating_point():
            result = self.kernel(*(part if part is None else part.cpu() for part in arguments)).to(device)
        else:
            result = self.kernel(*arguments)
        if isinstance(result, Tensor):
            values[self.outputs[0]] = result
        else:
            values.update((name, value) for name, value in zip(self.outputs, result, strict=True) if name)


def _sizes_follow_values(calls: Sequence[Call], source: str) -> bool:
    """Whether two inputs of one shape can lead to tensors of different sizes."""
    varying = {source}
    for call in calls:
        sizes = call.inputs if call.operator in _OF_SIZES else call.inputs[len(call.operands) :]
        if call.operator not in _KEEP_THE_SHAPE and varying.intersection(sizes):
            return True
        read = () if call.operator in ("Shape", "Size") else call.inputs[: 1 if call.operator == "CastLike" else None]
        if varying.intersection(read) or draws(call.operator, call.inputs):
            varying.update(filter(None, call.outputs))
    return False


@dataclass(frozen=True)
class Signature:
    input: str
    shape: tuple[int | None, ...] | None
    """The declared shape, batch first; None where it is free."""
    dtype: torch.dtype
    output: str


class OnnxModel(nn.Module):
    def __init__(self, calls: list[Call], constants: dict[str, Tensor], signature: Signature, structure: str) -> None:
        super().__init__()
        self.structure_hash = structure
        self._calls = calls
        self._signature = signature
        # Integers describe shapes, so they stay on the CPU when the module moves.
        self._integers = {name: value for name, value in constants.items() if value.dtype == torch.int64}
        self._buffer_names = [name for name in constants if name not in self._integers]
        for position, name in enumerate(self._buffer_names):
            self.register_buffer(f"constant{position}", constants[name])
        operands = {name for call in calls for name in call.operands}
        self._settings = {name: constants[name] for name in self._buffer_names if name not in operands}
        """To read a buffer's copy on a GPU would mean waiting for it."""
        last_use = {name: position for position, call in enumerate(calls) for name in call.inputs}
        self._spent = [
            {name for name in call.inputs if last_use[name] == position and name not in ("", signature.output)}
            for position, call in enumerate(calls)
        ]
        self._affordable: set[tuple[int, ...]] = set()
        self._sizes_vary = _sizes_follow_values(calls, signature.input)
        self._fixed_batch = signature.shape[0] if signature.shape else None
        self._stretches = self._fixed_batch is not None and self._takes_any_batch(self._fixed_batch)

    @property
    def input_shape(self) -> tuple[int | None, ...] | None:
        return self._signature.shape

    @property
    def is_random(self) -> bool:
        return any(draws(call.operator, call.inputs) for call in self._calls)

    def forward(self, x: Tensor) -> Tensor:
        x = as_declared(x, self._signature.shape, "the ONNX file").to(self._signature.dtype)
        self._check_cost(x)
        if self._fixed_batch is None or self._stretches or len(x) == self._fixed_batch:
            return self._run(x)
        return self._run_in_pieces(x, self._fixed_batch)

    def _check_cost(self, x: Tensor) -> None:
        """Raises TooLarge. Once for each shape of a point, on two points or on the file's fixed batch; but on every
        input, if sizes depend on its values."""
        if (self._sizes_vary or x.shape[1:] not in self._affordable) and len(x):
            tried = x if self._sizes_vary else x[: min(2, self._fixed_batch or 2)]
            with torch.inference_mode(False), torch.no_grad(), draws_undone(x.device):
                for piece in filled(tried, self._fixed_batch or 1).split(self._fixed_batch or len(tried)):
                    with Watched():
                        self._run(piece, counting=True)
            self._affordable.add(x.shape[1:])

    def _run(self, x: Tensor, counting: bool = False) -> Tensor:
        values: dict[str, Any] = dict(zip(self._buffer_names, self._buffers.values(), strict=True))
        values |= self._integers | self._settings | {"": None, self._signature.input: x}
        stretched, device = self._fixed_batch not in (None, len(x)), None if x.is_cpu else x.device
        held: dict[str, int] = {}
        for call, spent in zip(self._calls, self._spent, strict=True):
            if stretched and call.operator == "Reshape" and call.inputs[-1] in self._integers:
                values[call.outputs[0]] = self._reshape_for_any_batch(call, values)
            else:
                call.run(values, device)
            for name in spent:
                del values[name]
                held.pop(name, None)
            if counting:
                held.update({name: values[name].numel() for name in call.outputs if name})
                check_values(sum(held.values()))
        return values[self._signature.output]

    def _reshape_for_any_batch(self, call: Call, values: dict[str, Any]) -> Tensor:
        """Exporters write a fixed batch size into each target shape; let the first axis take up the rest instead."""
        x, shape = (values[name] for name in call.inputs)
        sizes = shape.tolist()
        if -1 not in sizes:
            sizes[0] = -1
        elif sizes[0] == self._fixed_batch:
            sizes[0] = 0
        return call.kernel(x, torch.tensor(sizes))

    def _run_in_pieces(self, x: Tensor, batch: int) -> Tensor:
        return torch.cat([self._run(piece).reshape(batch, -1) for piece in filled(x, batch).split(batch)])[: len(x)]

    def _takes_any_batch(self, batch: int) -> bool:
        """Whether a file with a fixed batch size gives the same answers for a larger batch at once."""
        shape = [size or 0 for size in self._signature.shape or ()]
        if self._sizes_vary or not 0 < math.prod(shape) <= _LARGEST_PROBE or not shape[1:]:
            return False
        x = torch.rand(batch + 2, *shape[1:], generator=torch.Generator().manual_seed(0)).to(self._signature.dtype)
        try:
            self._check_cost(x)
            with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
                pieces = self._run_in_pieces(x, batch)
                with Watched():
                    whole = self._run(x)
        except Exception as error:  # if single pieces fail too, that is reported when data arrives
            if isinstance(error, TooLarge) and not self._affordable:
                raise
            return False
        if whole.shape[:1] != x.shape[:1] or not 0 < whole.numel() == pieces.numel():
            return False
        # Judged against how much the answers differ between inputs, so that a mix-up of rows cannot pass.
        return bool((whole.reshape(pieces.shape) - pieces).abs().max() < 1e-3 * (pieces - pieces[0]).abs().max())
