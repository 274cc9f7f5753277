"""Weights from a safetensors file or a torch checkpoint, without running any code in it."""

import argparse
import pickle
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file
from robaudit.execution.trust import HOW, code_allowed

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
_NUMPY_BUILDERS = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, PosixPath, np.dtype, np.ndarray, *_NUMPY_BUILDERS),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
    *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _NUMPY_BUILDERS),  # type: ignore[union-attr]
]
"""What training scripts save beside the weights: their arguments, and NumPy's numbers. None of it runs code."""


def load_weights(model: nn.Module, path: Path) -> None:
    """Fill every parameter and buffer of the model from the file, or refuse: nothing is left at its random start."""
    hash_file(path)
    expected = model.state_dict()
    state = _without_prefixes(_read_state(path), expected)
    # safetensors stores a tied tensor under one of its names only.
    shaped = {key: value for key, value in expected.items() if not nn.parameter.is_lazy(value)}
    stored = {_identity(value): state[key] for key, value in shaped.items() if key in state and value.numel()}
    tied = {key: stored[_identity(value)] for key, value in shaped.items() if _identity(value) in stored}
    counters = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")}
    state = counters | tied | state
    problems = _mismatches(state, expected)
    if problems:
        raise InputError(
            f"{path}: the weights do not fit the model: {'; '.join(problems)}. "
            "Check that `factory` and `args` build the net that was saved"
        )
    model.load_state_dict(state)


def _identity(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape


def _read_state(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"version h"):
        raise InputError(f"{path}: this is a Git LFS pointer, not the weights; run `git lfs pull`")
    if start[8:] == b"{" or path.suffix == ".safetensors":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path}: not a complete safetensors file ({error}); copy or save it again") from None
    content = _unpickle(path)
    if isinstance(content, Mapping):
        inner = (content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping | nn.Module))
        content = next(inner, content)
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{path}: holds no map from names to tensors; save `model.state_dict()`")
    return {str(key): value for key, value in content.items()}


def _unpickle(path: Path) -> Any:
    added = [kind for kind in _PLAIN_DATA if kind not in torch.serialization.get_safe_globals()]
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(added), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=not code_allowed())
    except Exception as error:  # a damaged pickle can raise nearly anything
        wanted = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if wanted or "TorchScript" in str(error):
            raise InputError(
                f"{path}: loading this file would run code ({wanted[1] if wanted else 'TorchScript'}), so it is "
                f"refused; save `model.state_dict()` alone, best with safetensors, or {HOW}"
            ) from None
        raise InputError(
            f"{path}: not a complete torch checkpoint of plain tensors; it may be truncated, so copy or save it again"
        ) from None


def _without_prefixes(state: dict[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop what DataParallel, torch.compile and a Lightning module put before every name."""
    for prefix in _WRAPPER_PREFIXES * 2:
        if not state.keys() & expected.keys() and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def _mismatches(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    reshaped = [
        f"{key} is {tuple(state[key].shape)} in the file and {tuple(value.shape)} in the model"
        for key, value in expected.items()
        if key in state and not nn.parameter.is_lazy(value) and state[key].shape != value.shape
    ]
    kinds = {
        "the file lacks ": [key for key in expected if key not in state],
        "the model has no ": [key for key in state if key not in expected],
        "": reshaped,
    }
    return [opening + _some(names) for opening, names in kinds.items() if names]


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" (and {len(names) - 3} more)" if len(names) > 3 else "")
