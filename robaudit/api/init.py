"""`robaudit.init`: a first spec for a model and its data, and a try of its first batch."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robaudit.api.options import Location
from robaudit.api.validate import Validation, validate
from robaudit.errors import InputError
from robaudit.execution.trust import allowing_code
from robaudit.spec.document import parse_document
from robaudit.spec.manifest import is_manifest, manifest_in, read_manifest

_HEAD = "# Written by `robaudit init`. For an editor's completion, see `robaudit schema`.\n"


def init(
    model: Location,
    data: Location,
    *,
    to: Location = "audit.yaml",
    weights: Location | None = None,
    args: Mapping[str, Any] | None = None,
    labels: Location | None = None,
    allow_code: bool = False,
) -> Validation:
    """Write the spec `to`. The result tells of its first batch.

    `weights` and `args` go with a factory; the weights may be a training manifest. `labels` is a file of labels, or a
    table's column. If the spec does not run as it is, it is still written, and the result's `problem` says what to
    change.
    """
    target = Path(to)
    if target.exists():
        raise InputError(f"{target}: exists already; name another file with --to")
    folder = target.absolute().parent
    if not Path(data).exists():
        raise InputError(f"{data}: does not exist; name a folder of images, a table, or an .npz, .npy or IDX file")
    keys = _with_weights(_model_keys(str(model)), weights, args)

    from robaudit.api.draft import draft  # loads torch

    with allowing_code(allow_code):
        lines = draft(
            keys, Path(data).resolve(), str(labels) if labels else None, lambda value: _written(value, folder)
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(_HEAD + "".join(map(_commented, lines)))
    except OSError as error:
        raise InputError(f"{target}: cannot be written ({error.strerror}); name another file with --to") from None
    return validate(target, allow_code=allow_code)[0]


def _with_weights(keys: dict[str, Any], weights: Location | None, args: Mapping[str, Any] | None) -> dict[str, Any]:
    if (weights or args) and "factory" not in keys:
        raise InputError("--weights and --arg go with a model like nets.py:build; any other is whole, so remove them")
    file = manifest_in(Path(weights).resolve()) if weights else None
    if file and is_manifest(file):
        keys, args = {"path": file} | keys, args or read_manifest(file).pipeline.args
    elif file:
        keys = keys | {"weights": file}
    return keys | ({"args": dict(args)} if args else {})


def _model_keys(model: str) -> dict[str, Any]:
    file, _, function = model.removesuffix("()").rpartition(":")
    if re.match(r"https?://", model):
        return {"url": model}
    if Path(model).exists():
        return {"path": manifest_in(Path(model).resolve())}
    if file and function.isidentifier():
        return {"factory": f"{Path(file).resolve() if file.endswith('.py') else file}:{function}"}
    is_file = Path(model).suffix.lower() in (".onnx", ".json", ".pt", ".pth", ".pkl", ".joblib", ".safetensors", ".py")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not is_file and not Path(model).parent.exists():
        return {"hub": model}
    raise InputError(f"{model}: does not exist; give a file or folder, nets.py:build, a Hugging Face id, or a URL")


def _written(value: Any, folder: Path) -> str:
    """YAML on one line, with paths relative to the spec's folder."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_written(key, folder)}: {_written(item, folder)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_written(item, folder) for item in value) + "]"
    if isinstance(value, Path):
        return _written(Path(os.path.relpath(value, folder.resolve())).as_posix(), folder)
    if (
        isinstance(value, str)
        and (factory := re.fullmatch(r"(.+\.py):(\w+)", value))
        and Path(factory[1]).is_absolute()
    ):
        value = f"{Path(os.path.relpath(factory[1], folder.resolve())).as_posix()}:{factory[2]}"
    plain = isinstance(value, str) and re.fullmatch(r"[\w.][\w./-]*", value, re.ASCII)
    if plain and parse_document(value, "").value == value:
        return value
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())


def _commented(line: tuple[str, str]) -> str:
    text, comment = line
    return f"{text:<44}  # {comment}\n" if comment else f"{text}\n"
