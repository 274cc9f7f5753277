"""From a YAML file or a mapping to a validated model, or to one error that lists every problem with its place."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from robaudit.errors import InputError
from robaudit.spec.base import FieldError, Strict, closest, suggest
from robaudit.spec.document import Document, KeyPath, Place, read_document
from robaudit.spec.overrides import apply_override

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
    known_keys: dict[tuple[str, int], list[str]] = {}
    try:
        result = model.model_validate(document.value, context={"folder": folder, "known_keys": known_keys})
    except ValidationError as error:
        problems += _explain_all(error.errors()[:_PROBLEMS_EXPLAINED], document, known_keys)
    if problems:
        lines = [f"{place}: {problem}" for place, problem in sorted(set(problems))]
        more = ["... and more"] if len(lines) > MAX_PROBLEMS_SHOWN else []
        raise InputError("\n".join(lines[:MAX_PROBLEMS_SHOWN] + more))
    return result


def _explain_all(
    errors: list[ErrorDetails], document: Document, known_keys: dict[tuple[str, int], list[str]]
) -> list[tuple[Place, str]]:
    problems: dict[KeyPath, tuple[Place, str]] = {}
    misspelt: set[KeyPath] = set()
    for error in errors:
        path = _path_in_document(error, document.value)
        if error["type"] == "extra_forbidden":
            key = str(error["loc"][-1])
            known = known_keys.get((key, id(error["input"])), [])
            misspelt.add((*path[:-1], closest(key, known) or key))
            advice = suggest(key, known) if known else "remove it"
            problems[path] = document.place(path, of_key=True), f"unknown key {_shown(key)}; {advice}"
        elif error["type"] != "missing":
            path, text = _explain(error, path)
            # Every branch of a union complains; the first one says enough.
            problems.setdefault(path, (document.place(path), f"{_dotted(path)}: {text}" if path else text))
    for error in errors:
        path = _path_in_document(error, document.value)
        if error["type"] == "missing" and (key_path := (*path, error["loc"][-1])) not in misspelt:
            what = f"key {key_path[-1]!r}" if isinstance(key_path[-1], str) else f"item {key_path[-1] + 1}"
            text = f"{_dotted(path) or 'the spec'} lacks the required {what}; add it"
            problems.setdefault(key_path, (document.place(path, of_key=True), text))
    return list(problems.values())


def _path_in_document(error: ErrorDetails, value: Any) -> KeyPath:
    """pydantic's location also names the branches of unions, which the document does not have."""
    path: KeyPath = ()
    location = error["loc"][:-1] if error["type"] == "missing" else error["loc"]
    for part in location:
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            path, value = (*path, part), value[part]
    return path


def _explain(error: ErrorDetails, path: KeyPath) -> tuple[KeyPath, str]:
    context, given = error.get("ctx", {}), error["input"]
    match error["type"]:
        case "value_error":
            cause = context["error"]
            return (*path, *cause.path) if isinstance(cause, FieldError) else path, str(cause)
        case "literal_error" if choices := re.findall(r"'([^']*)'", context["expected"]):
            return path, f"{_shown(given)} is not allowed; {suggest(str(given), choices)}"
        case "union_tag_invalid":
            key, choices = context["discriminator"].strip("'"), re.findall(r"'([^']*)'", context["expected_tags"])
            return (*path, key) if key.isidentifier() else path, (
                f"{_shown(context['tag'])} is not allowed; {suggest(context['tag'], choices)}"
            )
        case "union_tag_not_found":
            return path, f"lacks the required key {context['discriminator']}; add it"
        case "too_short":
            return path, f"needs at least {context['min_length']} item(s); add what is missing"
        case "too_long":
            return path, f"passes the limit of {context['max_length']:,} item(s); keep fewer"
        case "model_type" | "model_attributes_type" | "dict_type":
            return path, f"should be a mapping like {{key: value}}, not {_shown(given)}"
        case _:
            return path, f"{error['msg'].replace('Input should', 'should')}, not {_shown(given)}"


def _shown(value: Any) -> str:
    text = "nothing" if value is None else getattr(value, "text", None) or repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
