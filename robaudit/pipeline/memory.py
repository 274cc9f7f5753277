"""How much work a GPU is given at once, and what happens when memory runs out all the same."""

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from robaudit.errors import AuditError, first_line

Result = TypeVar("Result")

_MOST_VALUES = 1 << 28
_BYTES_A_VALUE = 128
"""A pass holds many tensors as large as the one that is counted: the other layers', and their gradients."""
_SHARE_FOR_DATA = 0.25
# cuBLAS, cuDNN, TorchScript and the host's allocator all raise a plain RuntimeError.
_DEVICE_FULL = re.compile(r"CUDA out of memory|CUDA error: out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED")
_MACHINE = re.compile(
    r"can't allocate memory|not enough memory|Failed to allocate memory|bad[_ ]alloc|could not create a primitive$"
    r"|CUDA (driver )?error|cuDNN error|CU(BLAS|DNN|SOLVER)_STATUS|unable to find (an engine|a valid cuDNN)",
    re.IGNORECASE,
)
_halvings = ContextVar("halvings", default=0)


def room(device: torch.device, on_cpu: int) -> int:
    """How many values a batch's largest tensor may hold: `on_cpu`, or as many as the GPU's free memory allows.

    It is a power of two, so that small changes in the free memory change no result.
    """
    if device.type == "cpu":
        return on_cpu
    values = min(_MOST_VALUES, _free_bytes(device) // _BYTES_A_VALUE)
    return 1 << max(0, values.bit_length() - 1 - _halvings.get())


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def stored(x: np.ndarray, y: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    """Inputs and labels on the device, or on the host if they would crowd a GPU. Then each batch has to be sent."""
    if device != "cpu" and x.nbytes + y.nbytes > _SHARE_FOR_DATA * _free_bytes(torch.device(device)):
        device = "cpu"
    return torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)


def keep_freed_blocks() -> None:
    """Once glibc has freed a block this large it keeps smaller ones too, and each pass is spared its page faults."""
    torch.empty(31 << 20, dtype=torch.uint8)


def halving(work: Callable[[int], Result], size: int) -> Result:
    """`work(size)`, begun again with half the size, and half the `room`, whenever the GPU's memory runs out."""
    halvings = _halvings.get()
    while True:
        token = _halvings.set(halvings)
        try:
            return work(size)
        except Exception as error:
            if isinstance(error, AuditError) or not any(map(_is_device_full, _with_causes(error))):
                raise
            if size <= 1:
                raise AuditError(
                    f"the GPU's memory ran out even at the smallest batch ({first_line(error)}); free some of it, use "
                    "fewer --workers or --device cpu, or, if a batch norm is being trained, lower batch_size"
                ) from None
        finally:
            _halvings.reset(token)
        size, halvings = size // 2, halvings + 1  # Out here, the error no longer holds on to the failed pass.


def in_parts(function: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """The function of each `size` rows, or of fewer from the part on at which memory ran out."""
    parts: list[Tensor] = []

    def finish(size: int) -> None:
        for part in x[sum(map(len, parts)) :].split(size):
            parts.append(function(part))

    halving(finish, max(1, min(size, len(x))))
    return torch.cat(parts)


def raise_if_machine_failed(error: Exception) -> None:
    """For whoever would put an error down to a model or an attack: a lack of memory or a GPU's fault is neither's."""
    for cause in _with_causes(error):
        if isinstance(cause, MemoryError) or _is_device_full(cause) or _MACHINE.search(str(cause)):
            raise error


def _is_device_full(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_DEVICE_FULL.search(str(error)))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """A model may catch an error and raise its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
