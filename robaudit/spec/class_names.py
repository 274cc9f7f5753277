"""Wherever a spec asks for a class, one of `pipeline.classes` may stand for its number."""

import copy
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from robaudit.spec.base import NUMBER, FieldError, suggest
from robaudit.spec.document import KeyPath
from robaudit.spec.pipeline import PipelineSpec

_IN_A_CLAIM = (
    ("where", "label"),
    ("fit", "where", "label"),
    ("positive",),
    ("success", "target"),
    ("backdoor", "base_class"),
    ("backdoor", "target_class"),
)


def with_class_numbers(spec: dict[str, Any], context: Any) -> dict[str, Any]:
    """The spec as it is written, with each such name replaced. Saved predictions have their own names."""
    if not isinstance(spec.get("pipeline"), dict) or not next(_names(spec), None):
        return spec
    try:
        classes = PipelineSpec.model_validate(spec["pipeline"] | {"decision": None}, context=context).classes
    except ValidationError:
        return spec  # The pipeline reports its own problems.
    spec, spelled = copy.deepcopy(spec), [name.casefold() for name in classes]
    for holder, path in list(_names(spec)):
        name = holder[path[-1]]
        if spelled.count(name.casefold()) != 1:
            fix = suggest(name, classes) if classes else "list them there in the model's order, or give a number from 0"
            raise FieldError(f"{name!r} is not one of pipeline.classes; {fix}", *path)
        holder[path[-1]] = spelled.index(name.casefold())
    return spec


def _names(spec: dict[str, Any]) -> Iterator[tuple[Any, KeyPath]]:
    yield from _names_at(spec, (), ("pipeline", "decision", "positive"))
    claims = spec.get("claims")
    for position, claim in enumerate(claims if isinstance(claims, list) else ()):
        if isinstance(claim, dict) and not (claim.get("kind") == "calibration" and spec.get("predictions")):
            for keys in _IN_A_CLAIM:
                yield from _names_at(claim, ("claims", position), keys)


def _names_at(holder: Any, path: KeyPath, keys: KeyPath) -> Iterator[tuple[Any, KeyPath]]:
    """Each name below `keys`, as the mapping or list that holds it, and its path."""
    value = holder.get(keys[0]) if isinstance(holder, dict) else None
    path = (*path, keys[0])
    if keys[1:]:
        yield from _names_at(value, path, keys[1:])
    elif isinstance(value, list):
        yield from ((value, (*path, at)) for at, item in enumerate(value) if _is_name(item))
    elif _is_name(value):
        yield holder, path


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and not NUMBER.fullmatch(value[:200]) and value.lower() not in ("true", "false")
