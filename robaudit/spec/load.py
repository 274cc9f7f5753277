"""From a YAML file or a mapping to a validated model, or to one error that lists every problem with its place."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from robaudit.errors import InputError
from robaudit.spec.base import Strict
from robaudit.spec.document import Document, read_document
from robaudit.spec.overrides import apply_override
from robaudit.spec.problems import Owners, explain_all

Model = TypeVar("Model", bound=Strict)
Source = str | os.PathLike[str] | Mapping[str, Any]
MAX_PROBLEMS_SHOWN = 50
_PROBLEMS_EXPLAINED = 1000


def load(model: type[Model], source: Source, overrides: Sequence[str] = ()) -> Model:
    """Paths in a file are relative to that file; those in a mapping, to the working directory."""
    return validate(model, *read_source(model, source, overrides))


def read_source(model: type[Strict], source: Source, overrides: Sequence[str]) -> tuple[Document, Path]:
    """The document with its overrides, and the folder that its paths start from."""
    if isinstance(source, Mapping):
        document, folder = Document("spec", _plain(source)), Path.cwd()
    else:
        document, folder = read_document(Path(source)), Path(source).absolute().parent
    if not isinstance(document.value, dict):
        keys = ", ".join(name for name, field in model.model_fields.items() if field.is_required())
        raise InputError(f"{document.source}: holds no mapping of keys; write one with at least {keys}")
    if "name" in model.model_fields and not isinstance(source, Mapping):
        document.value.setdefault("name", Path(source).stem.encode(errors="replace").decode())
    if isinstance(overrides, str | Mapping) or not all(isinstance(override, str) for override in overrides):
        raise InputError('overrides: give a list of KEY=VALUE texts, like ["seed=1"]')
    for override in overrides:
        apply_override(document, override)
    return document, folder


def _plain(value: Any) -> Any:
    """A copy as YAML would give it, with lists and numbers for tuples and for the arrays of numpy and torch."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def validate(model: type[Model], document: Document, folder: Path) -> Model:
    problems = list(document.problems)
    owners: Owners = {}
    try:
        result = model.model_validate(document.value, context={"folder": folder, "owners": owners})
    except ValidationError as error:
        problems += explain_all(error.errors()[:_PROBLEMS_EXPLAINED], document, model, owners)
    if problems:
        lines = [f"{place}: {problem}" for place, problem in sorted(set(problems))]
        more = ["... and more"] if len(lines) > MAX_PROBLEMS_SHOWN else []
        raise InputError("\n".join(lines[:MAX_PROBLEMS_SHOWN] + more))
    return result
