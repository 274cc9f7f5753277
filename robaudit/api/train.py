"""`robaudit.train`: from a recipe to weights and their manifest."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from robaudit.api.discretion import texts_of
from robaudit.api.output import OutputFolder, locked, safe_name
from robaudit.api.specs import DEFAULT_OUT
from robaudit.errors import InputError
from robaudit.spec.load import Source, load
from robaudit.spec.manifest import MANIFEST, WEIGHTS, Manifest
from robaudit.spec.recipe import Recipe
from robaudit.withholding import withholding


@dataclass(frozen=True)
class Trained:
    path: Path
    """Of the manifest. A spec names it as `pipeline.model.path`."""
    manifest: Manifest


def train(
    recipe: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    device: str = "cpu",
    threads: int = 1,
) -> Trained:
    """Train the model of a recipe, which is a YAML file or a mapping, into the folder `out` (robaudit-out/NAME).

    An unfinished run of the same recipe on the same data in that folder is resumed. `overrides` are `KEY=VALUE` texts,
    as for `--set`. Raises InputError on bad input, and if the loss stops being finite.
    """
    if threads < 1:
        raise InputError(f"--threads {threads}: needs at least 1")
    checked = load(Recipe, recipe, overrides)
    path = DEFAULT_OUT / safe_name(checked.name) if out is None else Path(out)
    with locked(path) as folder:  # Two runs would share a checkpoint, and with it the count of private steps.
        return Trained(path / MANIFEST, _train(checked, folder, device, threads))


def _train(checked: Recipe, folder: OutputFolder, device: str, threads: int) -> Manifest:
    targets = {folder.path.resolve() / name for name in (WEIGHTS, MANIFEST)}
    if targets & {checked.pipeline.model.path, checked.pipeline.model.weights}:
        raise InputError(f"{folder.path}: holds the model that this recipe starts from; choose another --out")
    folder.reserve(WEIGHTS, MANIFEST)
    folder.prepare()

    import torch  # Only now: a bad recipe is answered without loading torch.

    from robaudit.execution.executor import single_threaded, torch_as_at_start
    from robaudit.pipeline.device import resolve_device
    from robaudit.training.record import train_recipe

    with torch_as_at_start(), single_threaded(), withholding(checked.has_private_records(), known=texts_of(checked)):
        torch.set_num_threads(threads)  # `single_threaded` gives the caller's number back.
        finished = train_recipe(checked, folder.path, resolve_device(str(device)))
    manifest = finished.manifest.model_dump_json(indent=1).encode() + b"\n"
    folder.write_files({WEIGHTS: finished.weights, MANIFEST: manifest})
    finished.checkpoint.unlink(missing_ok=True)
    return finished.manifest
