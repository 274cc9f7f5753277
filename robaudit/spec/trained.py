"""A pipeline whose model is a training manifest gets the range and the steps that the model was trained with."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from robaudit.errors import InputError
from robaudit.spec.base import FieldError
from robaudit.spec.data import Category
from robaudit.spec.manifest import TrainedPipeline, read_manifest
from robaudit.spec.steps import Step


def as_trained(
    pipeline: dict[str, Any], path: Path, factory: str | None, args: dict[str, Any], declared_range: object
) -> dict[str, Any]:
    """The pipeline's keys, completed from the manifest at `path`. Completing them twice changes nothing."""
    try:
        trained = read_manifest(path).pipeline
    except InputError as error:
        raise FieldError(str(error), "model", "path") from None
    _check_factory(trained, factory, args)
    if declared_range not in (None, trained.range):
        shown = json.dumps(trained.range)
        raise FieldError(f"the model was trained on the range {shown}; declare that, or leave `input` out", "input")
    steps = _with_trained_steps(TypeAdapter(list[Step]).validate_python(pipeline.get("steps", [])), trained.steps)
    classes = TypeAdapter(list[Category]).validate_python(pipeline.get("classes", []))
    if trained.classes and classes not in ([], trained.classes):
        raise FieldError(f"the model was trained with the classes {trained.classes}; remove this key", "classes")
    completed = {"steps": steps, "classes": classes or trained.classes}
    return {"input": {"range": trained.range}, "output": trained.output, **pipeline, **completed}


def _check_factory(trained: TrainedPipeline, factory: str | None, args: dict[str, Any]) -> None:
    if trained.factory is None and (factory or args):
        key = "factory" if factory else "args"
        raise FieldError("the manifest describes a built-in net; remove this key", "model", key)
    if trained.factory is not None and (factory is None or args != trained.args):
        needed = f"`factory: {trained.factory}`" + (f" and `args: {json.dumps(trained.args)}`" if trained.args else "")
        raise FieldError(
            f"a manifest never runs code, so the spec has to name it: beside `path`, give {needed}", "model"
        )


def _with_trained_steps(given: list[Step], trained: list[Step]) -> list[Step]:
    """The spec's own steps come first, unless it repeats the trained ones and so says where they go."""
    reserved = {"normalize", *(step.name for step in trained)}
    repeated = [step for step in given if step.name in reserved]
    if not repeated:
        return given + trained
    if repeated != trained:
        shown = json.dumps([step.model_dump(mode="json") for step in trained])
        raise FieldError(
            f"the model was trained with the steps {shown}, which are applied anyway; remove {repeated[0].name} here",
            "steps",
        )
    return given
