"""From a recipe's `training.privacy` to the rule that carries it out."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from robaudit.data.dataset import Dataset, check_alike, read_dataset
from robaudit.data.row_keys import row_keys
from robaudit.data.trained import encoded_as
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_values
from robaudit.pipeline.steps import prepare
from robaudit.spec.data import DataSpec
from robaudit.spec.manifest import is_manifest, read_manifest
from robaudit.spec.pipeline import PipelineSpec
from robaudit.spec.private_training import privacy_record
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner
from robaudit.training.private.convex import GradientRule, MinimiserRule
from robaudit.training.private.dp_sgd import DpSgdRule
from robaudit.training.private.gep import GepRule
from robaudit.training.private.rule import Given, PrivateRule

RULES: dict[str, type[PrivateRule]] = {
    "dp_sgd": DpSgdRule,
    "gep": GepRule,
    "output_perturbation": MinimiserRule,
    "objective_perturbation": MinimiserRule,
    "gradient_perturbation": GradientRule,
}


def private_rule(learner: Learner, x: Tensor, y: Tensor, training: Training, given: Given) -> PrivateRule:
    assert training.privacy
    return RULES[training.privacy.method](learner, x, y, training, given)


def read_given(pipeline: PipelineSpec, training: Training, data: Dataset, learner: Learner, seed: int) -> Given:
    """The public points and the history of the starting weights. Refuses either if it holds the private records."""
    assert training.privacy
    given = _history(pipeline, data)
    if (spec := training.privacy.public_data) is None:
        return given
    spec = encoded_as(spec, data.layout.record if data.layout else None)
    public = read_dataset(spec, learner.bounds, seed, prepare, classes=pipeline.classes, needs_labels=False)
    check_alike(data, public)
    check_apart(data, public)
    # Points from elsewhere may come with no labels, or with another task's.
    labelled = public.y.max() < learner.classes
    x, y = (torch.from_numpy(array).to(learner.device) for array in (public.x, public.y))
    return replace(given, public_x=x, public_y=y if labelled else None)


def check_apart(private: Dataset, public: Dataset) -> None:
    """Two samples of a table share some rows by chance; a copy shares most."""
    if np.isin(row_keys(public.x), row_keys(private.x)).mean() > 0.5:
        raise InputError(
            f"{public.source}: most of these points are also in `data`. Public points are used without noise, so "
            "they cannot be private too; keep the two apart"
        )


def check_read_by_record(spec: DataSpec, data: Dataset) -> None:
    """Refuse a way of reading the data in which one record can change how the others are encoded or chosen."""
    if spec.stratify:
        raise InputError("data.stratify: lets the private labels decide which other records are used; remove it")
    if found := [column.name for column in (data.layout.columns if data.layout else ()) if column.guessed]:
        raise InputError(
            f"{data.source}: the categories of {', '.join(map(repr, found))} would be taken from the private "
            "records, where one rare value shifts every code; list all possible values in data.categories"
        )


def _history(pipeline: PipelineSpec, data: Dataset) -> Given:
    path = pipeline.model.path
    if path is None or not is_manifest(path):
        return Given()
    manifest = read_manifest(path)
    if record := privacy_record(manifest, path):
        return Given(earlier=[*record.earlier, *record.mechanisms], earlier_private=record.private)
    if manifest.data and manifest.data.hash == hash_values(data.x, data.y):
        raise InputError(
            f"{path}: these weights were trained on the same records without privacy, which no later noise can undo; "
            "start from weights that were trained on public data"
        )
    return Given()
