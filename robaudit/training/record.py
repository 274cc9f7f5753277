"""Trains a recipe, and describes the result in a manifest."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save

from robaudit.execution.hashing import hash_bytes, hash_file, hash_values
from robaudit.pipeline.fingerprint import hash_structure, hash_weights
from robaudit.pipeline.load import without_manifest
from robaudit.spec.manifest import WEIGHTS, DataRecord, Manifest, TrainedPipeline, Validation, Weights
from robaudit.spec.pipeline import ModelSpec, PipelineSpec
from robaudit.spec.recipe import Recipe
from robaudit.training.job import Job, load_job
from robaudit.training.loop import fit
from robaudit.version import __version__


@dataclass(frozen=True)
class Finished:
    manifest: Manifest
    weights: bytes
    checkpoint: Path
    """To be deleted once the other two are safe."""


def train_recipe(recipe: Recipe, folder: Path, device: str) -> Finished:
    job = load_job(recipe, device)
    rule, model = job.rule, without_manifest(recipe.pipeline.model)
    start = hash_file(model.weights) if model.weights else None
    data = DataRecord(hash=hash_values(rule.x.cpu().numpy(), rule.y.cpu().numpy(), *job.graph), points=len(rule.y))
    checkpoint = folder / f"checkpoint-{_run_key(recipe, job, data)[-16:]}.pt"
    progress = fit(rule, recipe.seed, checkpoint=checkpoint, label=recipe.name)
    entries = rule.finish(progress.steps_charged)
    # Copies, since safetensors refuses tensors that share memory, as tied weights do.
    state = {name: value.cpu().contiguous().clone() for name, value in rule.learner.model.state_dict().items()}
    weights = save(state)
    # The accuracy on private points would be a release that no accountant has seen.
    may_validate = not rule.private or bool(recipe.validation and recipe.validation.public)
    manifest = Manifest(
        robaudit_manifest=1,
        name=recipe.name,
        weights=Weights(file=WEIGHTS, hash=hash_bytes(weights)),
        pipeline=_describe(recipe.pipeline, model, job),
        start=start,
        training=recipe.training.model_dump(mode="json", exclude_none=True) | {"lr": recipe.training.peak_lr},
        epochs=progress.epochs,
        steps=progress.steps,
        steps_charged=progress.steps_charged,
        rule=entries,
        seed=None if rule.private else recipe.seed,
        data=None if rule.private else data,
        losses=progress.losses,
        validation=_validate(job) if may_validate else None,
        environment={
            "robaudit": __version__,
            "torch": str(torch.__version__),
            "device": device,
            "threads": torch.get_num_threads(),
            "precision": "bfloat16" if rule.learner.bfloat16 else "float32",
        },
    )
    return Finished(manifest, weights, checkpoint)


def _run_key(recipe: Recipe, job: Job, data: DataRecord) -> str:
    """Everything that decides the weights, by content: files may move, but a run never resumes from another's state."""
    settings = recipe.model_dump(
        mode="json", exclude={"name": True, "data": True, "validation": True, "pipeline": {"model"}}
    )
    model = job.rule.learner.model
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    # The key names a file, and a hash of private records would let whoever knows all but one test for the last.
    records = (recipe.data, data.points) if job.rule.private else data
    return hash_values(__version__, settings, records, hash_structure(model), hash_weights(model), trainable)


def _describe(pipeline: PipelineSpec, model: ModelSpec, job: Job) -> TrainedPipeline:
    return TrainedPipeline(
        architecture=model.architecture,
        factory=model.factory and Path(model.factory).name,
        args=model.args,
        range=pipeline.input.range,
        steps=pipeline.steps,
        output=pipeline.output,
        classes=pipeline.classes,
        table=job.table,
    )


def _validate(job: Job) -> Validation | None:
    if job.validation is None:
        return None
    x, y = job.validation
    count = int((job.rule.learner.predict(x).argmax(1).to(y.device) == y).sum())
    return Validation(accuracy=count / len(y), count=count, of=len(y))
