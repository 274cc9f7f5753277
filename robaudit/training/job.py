"""From a recipe to a model, its data and the rule that trains it."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robaudit.data.dataset import Dataset, check_alike, read_dataset
from robaudit.data.labels import check_class_names
from robaudit.data.trained import encoded_as, trained_table
from robaudit.errors import InputError
from robaudit.execution.seeds import derive_seed
from robaudit.pipeline.load import load_model
from robaudit.pipeline.memory import stored
from robaudit.pipeline.steps import prepare
from robaudit.spec.data import DataSpec
from robaudit.spec.manifest import TableRecord
from robaudit.spec.pipeline import PipelineSpec
from robaudit.spec.recipe import Recipe, Training
from robaudit.training.graph_job import graph_rule
from robaudit.training.learner import Learner
from robaudit.training.rule import Rule
from robaudit.withholding import before_records


@dataclass(frozen=True)
class Job:
    rule: Rule
    validation: tuple[Tensor, Tensor] | None = None
    graph: tuple[np.ndarray, ...] = ()
    """The features and the edges, where the rule's examples are node numbers."""
    table: TableRecord | None = None


def load_job(recipe: Recipe, device: str) -> Job:
    data = _read(encoded_as(recipe.data, trained_table(recipe.pipeline.model)), recipe)
    table = data.layout.record if data.layout else None
    if data.layout and (recipe.pipeline.model.path or recipe.pipeline.model.weights):
        data.layout.check_listed(data.source)
    if data.edges is not None:
        return Job(*graph_rule(recipe, data, device), (data.x, data.edges))
    if recipe.self_training:
        raise InputError(f"{data.source}: `self_training` needs a graph; add edge_index and train_mask, or remove it")
    if recipe.training.privacy:
        from robaudit.training.private.build import check_apart, check_read_by_record

        check_read_by_record(recipe.data, data)
    held_out = _read(encoded_as(recipe.validation, table), recipe) if recipe.validation else None
    rule = new_rule(recipe.pipeline, recipe.training, data, recipe.seed, device)
    if held_out is None:
        return Job(rule, table=table)
    check_alike(data, held_out)
    if recipe.training.privacy and recipe.validation and recipe.validation.public and not recipe.data.public:
        check_apart(data, held_out)
    held_out.check_labels(rule.learner.classes)
    return Job(rule, stored(held_out.x, held_out.y, device), table=table)


def new_rule(pipeline: PipelineSpec, training: Training, data: Dataset, seed: int, device: str = "cpu") -> Rule:
    """The rule that `training` asks for, on a new model. Without `weights`, its start is drawn from `seed`."""
    x, y = stored(data.x, data.y, device)
    # A layer may set itself up from the first inputs that it sees, which then must not be private ones.
    sample = (torch.zeros_like(x[:2]) if training.privacy else x[:2]).to(device)
    probabilities = pipeline.output == "probabilities"
    with before_records() if training.privacy else nullcontext():
        model = load_model(pipeline.model, derive_seed(seed, "weights"))
        learner = Learner(model, sample, training, pipeline.input.bounds, pipeline.steps, probabilities)
    check_class_names(pipeline.classes, learner.classes)
    data.check_labels(learner.classes)
    if training.privacy:
        from robaudit.training.private.build import private_rule, read_given  # The accountant is slow to import.

        return private_rule(learner, x, y, training, read_given(pipeline, training, data, learner, seed))
    if learner.mixes_records and 1 in (training.batch_size, len(data)):
        raise InputError("training.batch_size: a batch norm needs at least 2 points a batch; give more, or freeze it")
    return Rule(learner, x, y, training)


def _read(spec: DataSpec, recipe: Recipe) -> Dataset:
    bounds = recipe.pipeline.input.bounds
    return read_dataset(spec, bounds, recipe.seed, prepare, classes=recipe.pipeline.classes)
