"""A module and data that the caller holds in memory, in place of those that a spec names."""

import copy
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robaudit.errors import InputError, first_line
from robaudit.spec.audit import Spec
from robaudit.spec.document import Document

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from robaudit.spec.data import DataSpec

HELD_MODEL = f"{__name__}:held_model"
_held: ContextVar[Any] = ContextVar("held", default=None)
_FILE = "in-memory.npz"
_FORMS = "give (x, y) as tensors or arrays, or a torch Dataset of (input, label) pairs"


def name_live_inputs(document: Document, model: Any, data: Any) -> None:
    if model is not None:
        _check_module(model)
    for given, part, key, value in (
        (model, "pipeline", "model", {"factory": HELD_MODEL}),
        (data, "data", "path", _FILE),
    ):
        if given is not None and isinstance(keys := document.value.get(part) or {}, dict):
            document.value[part] = keys | {key: value}


def _check_module(model: Any) -> None:
    from torch import nn

    if not isinstance(model, nn.Module):
        if isinstance(model, str | PathLike):
            fix = "name a file in the spec's pipeline.model.path"
        elif hasattr(model, "fit"):
            fix = "save it with joblib.dump, name that file in pipeline.model.path, and give allow_code=True"
        else:
            fix = "call the class first" if isinstance(model, type) else "wrap it in one"
        raise InputError(f"robaudit.run(model=...) takes a torch.nn.Module, not {type(model).__name__}; {fix}")


@contextmanager
def holding(spec: Spec, model: Any, data: Any, cache: Path | None) -> Iterator[Spec]:
    """The selected points lie in a private file for as long as the block lasts."""
    token, folder = _held.set(model), None
    try:
        if data is not None:
            assert spec.data
            folder = _written(_selected(data, spec.data, spec.seed), cache)
            spec = spec.model_copy(
                update={"data": spec.data.model_copy(update={"path": folder / _FILE, "labels": None})}
            )
        yield spec
    finally:
        _held.reset(token)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def held_model() -> "nn.Module":
    """A copy, since an audit freezes, moves and may train the module that it is given."""
    from torch import Tensor, no_grad

    model = _held.get()
    _check_module(model)  # A saved spec may name this function too.
    # deepcopy refuses tensors that a forward pass left behind with their history, as weight_norm does.
    kept = (value for module in model.modules() for value in (*vars(module).values(), *module.buffers(recurse=False)))
    memo = {id(value): value.detach().clone() for value in kept if isinstance(value, Tensor) and not value.is_leaf}
    try:
        with no_grad():  # TorchScript's copy would record a history for its weights.
            return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"robaudit.run(model=...): the module cannot be copied ({first_line(error)}); remove that attribute, or "
            "name a function that builds the module in pipeline.model.factory"
        ) from None


def _selected(data: Any, spec: "DataSpec", seed: int) -> dict[str, "np.ndarray"]:
    import numpy as np

    from robaudit.data.array_source import SELECTED
    from robaudit.data.subset import select_rows

    if isinstance(data, str | PathLike):
        raise InputError("robaudit.run(data=...): takes points in memory; name a file in the spec's data.path")
    if hasattr(data, "batch_sampler"):
        raise InputError("robaudit.run(data=...): a DataLoader has no fixed rows; give its `dataset`, or one batch")
    is_batch = isinstance(data, list) and bool(data) and hasattr(data[0], "shape")  # as a DataLoader yields it
    if is_batch or isinstance(data, tuple | Mapping):
        arrays = dict(data) if isinstance(data, Mapping) else dict(zip("xy", data, strict=False))
        if not {"x", "y"} <= arrays.keys() or len(data) != len(arrays):
            raise InputError(f"robaudit.run(data=...): lacks x or y, or has more; {_FORMS}")
        arrays = {name: _as_array(values) for name, values in arrays.items()}
        if len({values.shape[:1] for values in arrays.values()}) > 1 or not arrays["x"].ndim:
            raise InputError("robaudit.run(data=...): its arrays differ in length; give one label for each input")
        rows = select_rows(spec, len(arrays["x"]), seed, lambda: arrays["y"].ravel())
        return {name: values[rows] for name, values in arrays.items()} | {SELECTED: rows}
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or hasattr(data, "shape") or not len(data):
        raise InputError(f"robaudit.run(data=...): cannot take this {type(data).__name__}; {_FORMS}")
    rows = select_rows(spec, len(data), seed, lambda: np.array([_pair(data, row)[1] for row in range(len(data))]))
    inputs, labels = zip(*(_pair(data, row) for row in rows.tolist()), strict=True)
    if len({x.shape for x in inputs}) > 1:
        raise InputError("robaudit.run(data=...): the inputs differ in shape; resize them in the Dataset")
    return {"x": np.stack(inputs), "y": np.array(labels), SELECTED: rows}


def _pair(data: Any, row: int) -> tuple["np.ndarray", Any]:
    item = data[row]
    if not isinstance(item, tuple | list) or len(item) < 2 or (label := _as_array(item[1])).size != 1:
        raise InputError(f"robaudit.run(data=...): item {row} is no input with one label; {_FORMS}")
    return _as_array(item[0]), label.item()


def _as_array(values: Any) -> "np.ndarray":
    import numpy as np

    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError("robaudit.run(data=...): the inputs differ in shape; bring them to one size") from None
    return array.astype(str) if array.dtype.kind == "O" else array


def _written(arrays: dict[str, "np.ndarray"], cache: Path | None) -> Path:
    """In a cache the place follows from the content, so that the keys of finished work stay the same."""
    import numpy as np

    from robaudit.execution.hashing import hash_values

    folder = cache / f"data-{hash_values(arrays)[-24:]}" if cache else Path(tempfile.mkdtemp())
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    np.savez(folder / _FILE, allow_pickle=False, **arrays)
    return folder
