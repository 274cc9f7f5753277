"""pydantic's errors in the words of a spec's author: each with its place, its cause and a fix."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic_core import ErrorDetails

from robaudit.spec.base import UNTYPED, FieldError, Strict, closest, suggest
from robaudit.spec.document import Document, KeyPath, Place

Owners = dict[tuple[str, int], type[Strict]]
"""For each unknown key, with the id of its value: the model that it was given to."""
_OTHER_COMMAND = {
    "training": "a file with `training` is a recipe, for `robaudit train`",
    "claims": "a file with `claims` is a spec, for `robaudit run`",
}


def explain_all(
    errors: list[ErrorDetails], document: Document, root: type[Strict], owners: Owners
) -> list[tuple[Place, str]]:
    problems: dict[KeyPath, tuple[Place, str]] = {}
    meant: set[KeyPath] = set()
    for error in errors:
        path = _path_in_document(error, document.value)
        if error["type"] == "extra_forbidden":
            key = str(error["loc"][-1])
            owner = owners.get((key, id(error["input"])))
            likely, advice = _unknown_key(key, owner, root) if owner else (key, "remove it")
            meant.add((*path[:-1], likely))
            problems[path] = document.place(path, of_key=True), f"unknown key {_shown(key)}; {advice}"
        elif error["type"] != "missing":
            path, text = _explain(error, path, root)
            # Every branch of a union complains; the first one says enough.
            problems.setdefault(path, (document.place(path), f"{_dotted(path)}: {text}" if path else text))
    for error in errors:
        path = _path_in_document(error, document.value)
        if error["type"] == "missing" and (key_path := (*path, error["loc"][-1])) not in meant:
            what = f"key {key_path[-1]!r}" if isinstance(key_path[-1], str) else f"item {key_path[-1] + 1}"
            text = f"{_dotted(path) or 'the spec'} lacks the required {what}; add it"
            problems.setdefault(key_path, (document.place(path, of_key=True), text))
    return list(problems.values())


def _unknown_key(key: str, owner: type[Strict], root: type[Strict]) -> tuple[str, str]:
    """The owner's key that was likely meant, which need not be reported as missing too, and the advice."""
    known = list(owner.model_fields)
    if owner is root and key in _OTHER_COMMAND:
        return next(other for other in _OTHER_COMMAND if other != key), _OTHER_COMMAND[key]
    if re.fullmatch(r"\d+", key):
        return key, "a comma ends a value inside {...}, so write numbers like 0.03 and 1000"
    if (joined := re.match(r"(\w+) ?[:=]", key)) and joined[1] in known:
        return joined[1], f"write `{joined[1]}: `, with a colon and a space, before its value"
    homes = [path for path, model in _below(owner) if key in model.model_fields]
    if homes and not closest(key, known, cutoff=0.8):
        nearest = dict.fromkeys(_dotted(path) for path in homes if len(path) == len(homes[0]))
        return str(homes[0][0]), f"it belongs under {' or '.join(f'`{home}`' for home in nearest)}"
    if not closest(key, known) and key in root.model_fields:
        return key, "it belongs at the top of the file, without indentation"
    return closest(key, known) or key, suggest(key, known)


def _below(model: type[Strict]) -> Iterator[tuple[KeyPath, type[Strict]]]:
    """The models inside this one, each with the keys that lead to it, the nearest first."""
    queue: list[tuple[KeyPath, type[Strict]]] = [((), model)]
    for path, outer in queue:
        for key, field in outer.model_fields.items():
            found = [((*path, key), inner) for inner in _models_in(field.annotation)]
            queue += found
            yield from found


def _models_in(annotation: Any) -> Iterator[type[Strict]]:
    if parts := get_args(annotation):
        for part in parts:
            yield from _models_in(part)
    elif isinstance(annotation, type) and issubclass(annotation, Strict):
        yield annotation


def _path_in_document(error: ErrorDetails, value: Any) -> KeyPath:
    """pydantic's location also names the branches of unions, which the document does not have."""
    path: KeyPath = ()
    location = error["loc"][:-1] if error["type"] == "missing" else error["loc"]
    for part in location:
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            path, value = (*path, part), value[part]
    return path


def _explain(error: ErrorDetails, path: KeyPath, root: type[Strict]) -> tuple[KeyPath, str]:
    context, given = error.get("ctx", {}), error["input"]
    match error["type"]:
        case "value_error":
            cause = context["error"]
            return (*path, *cause.path) if isinstance(cause, FieldError) else path, str(cause)
        case "literal_error" if choices := re.findall(r"'([^']*)'", context["expected"]):
            return path, f"{_shown(given)} is not allowed; {suggest(str(given), choices)}"
        case "union_tag_invalid":
            key, choices = context["discriminator"].strip("'"), re.findall(r"'([^']*)'", context["expected_tags"])
            advice = suggest(context["tag"], [choice for choice in choices if choice != UNTYPED])
            if UNTYPED in choices:
                key, advice = "type", f"for a ball write `norm` in place of `type`, or else {advice}"
            return (*path, key) if key.isidentifier() else path, f"{_shown(context['tag'])} is not allowed; {advice}"
        case "union_tag_not_found":
            return path, f"lacks the required key {context['discriminator']}; add it"
        case "too_short":
            return path, f"needs at least {context['min_length']} item(s); add what is missing"
        case "too_long":
            return path, f"passes the limit of {context['max_length']:,} item(s); keep fewer"
        case "model_type" | "model_attributes_type" | "dict_type":
            named = (model for _, model in _below(root) if model.__name__ == context.get("class_name"))
            keys = next((f", with keys from {', '.join(model.model_fields)}" for model in named), "")
            return path, f"should be a mapping like {{key: value}}{keys}; it is {_shown(given)}"
        case "list_type":
            return path, f"should be a list, like [a, b] or with `- ` before each item; it is {_shown(given)}"
        case _:
            return path, f"{error['msg'].replace('Input should', 'should')}, not {_shown(given)}"


def _shown(value: Any) -> str:
    text = "nothing" if value is None else getattr(value, "text", None) or repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
