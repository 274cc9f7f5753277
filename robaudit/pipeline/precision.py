"""Real float32 for whatever judges or proves.

By default cuDNN rounds a convolution's operands to TF32, which keeps 10 bits. The caller, or the code of a model or an
attack, may at any time ask the same of matrix products, or bfloat16 of a CPU. cuDNN may also choose its kernels
by timing them, anew for each size of batch, and some of them add in another order at each call.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_SETTINGS = {
    "cpu": (_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
    "cuda": (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
}
_FULL = {"none", "ieee"}
_REPEATABLE = {"benchmark": False, "deterministic": True}


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """No TF32 and no autocast within the block, unless it turns them on itself. Then the caller's are back."""
    kind = device.type
    matmul, conv, rnn = _SETTINGS[kind]
    is_full = {matmul.fp32_precision, conv.fp32_precision, rnn.fp32_precision} <= _FULL
    repeats = kind == "cpu" or all(getattr(_BACKENDS.cudnn, name) == value for name, value in _REPEATABLE.items())
    return nullcontext() if is_full and repeats and not torch.is_autocast_enabled(kind) else pinned_precision(device)


@contextmanager
def pinned_precision(device: torch.device) -> Iterator[None]:
    """The same, more slowly, and whatever the block itself sets is undone too. For the user's code."""
    # torch keeps an older flag beside each setting, and raises an error on reading one that disagrees with it.
    kind = device.type
    settings = [*_SETTINGS["cpu"], *_SETTINGS["cuda"][: 3 if kind == "cuda" else 1]]
    with ExitStack() as stack:
        stack.callback(_restore, settings, [setting.fp32_precision for setting in settings])
        _set_full(settings)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if kind == "cuda":
            stack.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _older_cudnn_flag())
            _BACKENDS.cudnn.allow_tf32 = False
            _set_full(settings)  # That only made them follow torch.backends.fp32_precision.
            for name, value in _REPEATABLE.items():
                stack.callback(setattr, _BACKENDS.cudnn, name, getattr(_BACKENDS.cudnn, name))
                setattr(_BACKENDS.cudnn, name, value)
        stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _set_full(settings: Sequence[Any]) -> None:
    for setting in settings:
        setting.fp32_precision = "ieee"


def _older_cudnn_flag() -> bool:
    """Once the settings are at full precision."""
    try:
        return _BACKENDS.cudnn.allow_tf32
    except RuntimeError:
        return True


def _restore(settings: Sequence[Any], values: Sequence[str]) -> None:
    for setting, value in zip(settings, values, strict=True):
        setting.fp32_precision = "none"  # One that followed a more general setting goes on following it.
        if setting.fp32_precision != value:
            setting.fp32_precision = value
