"""The device that `--device` names, and how inner loops keep from waiting for it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from robaudit.errors import InputError

_STEPS_A_LOOK = 8


def resolve_device(name: str) -> str:
    """`cpu` or `cuda:N`, so that a worker takes the same one."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    present = [f"cuda:{number}" for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if name.startswith("cuda") and not present:
        cause = "torch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
        if not torch.backends.cuda.is_built():
            cause = f"torch {torch.__version__} was built without CUDA; install a build that has it"
        raise InputError(f"--device {name}: {cause}, or use --device cpu")
    if name not in ("auto", "cuda", *present):
        raise InputError(f"--device {name}: is not available here; choose from {', '.join(['auto', 'cpu', *present])}")
    try:
        torch.cuda.init()  # Until then torch lists no generator of the device, and so none would be seeded.
    except RuntimeError as error:
        raise InputError(f"--device {name}: CUDA does not start ({error}); mend that, or use --device cpu") from None
    return name if name in present else f"cuda:{torch.cuda.current_device()}"


def has_bfloat16(device: torch.device) -> bool:
    """Where it is only emulated, bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def has_cudnn_rnn(model: nn.Module, device: torch.device) -> bool:
    return device.type == "cuda" and any(
        isinstance(module, nn.RNNBase) or getattr(module, "original_name", "") in ("RNN", "LSTM", "GRU")  # TorchScript
        for module in model.modules()
    )


def eval_gradients(cudnn_rnn: bool) -> AbstractContextManager[None]:
    """For a pass in eval mode, where cuDNN's recurrent layers refuse a backward pass. torch's own do not."""
    return _without_cudnn() if cudnn_rnn and torch.is_grad_enabled() else nullcontext()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False  # cudnn.flags would turn TF32 on.
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def send(values: Tensor, device: torch.device) -> Tensor:
    """To the device without waiting for it. From memory that is not pinned, CUDA may wait before it copies."""
    if values.is_cpu and device.type != "cpu":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values


def may_look(step: int, values: Tensor) -> bool:
    """Whether a loop should read values at this step, counted from 0. To read any, the host has to wait for a GPU."""
    return values.is_cpu or (step + 1) % _STEPS_A_LOOK == 0


def copy_where(chosen: Tensor, rows: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """`target[rows[chosen]] = values[chosen]` for each (target, values), but without waiting. No row may repeat."""
    if chosen.is_cpu:
        positions = chosen.nonzero()[:, 0]
        rows = rows.index_select(0, positions)
        for target, values in pairs:
            target.index_copy_(0, rows, values.index_select(0, positions))
        return
    for target, values in pairs:
        mask = chosen.reshape(-1, *[1] * (values.ndim - 1))
        target.index_copy_(0, rows, values.where(mask, target.index_select(0, rows)))
