"""Data as a pipeline takes it: in its range, prepared, and with a shape and labels that fit it."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from robaudit.data.dataset import Dataset, open_dataset
from robaudit.data.labels import check_class_names
from robaudit.errors import InputError
from robaudit.pipeline.batches import check_stands_alone
from robaudit.pipeline.memory import in_parts
from robaudit.pipeline.pipeline import Pipeline
from robaudit.pipeline.randomness import Generators, find_randomness
from robaudit.pipeline.steps import prepare
from robaudit.spec.data import DataSpec

_PROBED = 32


def points_for(pipeline: Pipeline, spec: DataSpec, seed: int, named_classes: Sequence[str]) -> Dataset:
    classes = named_classes or pipeline.card.classes

    def opened(**changes: object) -> Dataset:
        own = spec.model_copy(update={"prepare": spec.prepare or pipeline.own_prepare, **changes})
        return open_dataset(own, pipeline.bounds, seed, prepare, classes=classes)

    data = opened()
    try:
        count = _count_classes(pipeline, data)
    except InputError as error:
        count = 0
        if spec.path.is_dir() and spec.color is None:
            with suppress(InputError):
                count = _count_classes(pipeline, data := opened(color="grey"))
        if not count:
            raise InputError(f"{error}{_table_advice(data)}") from error
    check_class_names(named_classes, count, pipeline.card.classes)
    data.check_labels(count)
    if data.layout and not (pipeline.opaque and pipeline.opaque.takes_names):
        data.layout.check_listed(data.source)
    return data


def check_any_batch(pipeline: Pipeline, data: Dataset) -> None:
    """For a claim that takes each point's scores from one pass, in whatever batch."""
    if data.edges is None:
        probe = torch.from_numpy(data.probe(4 if data.has_large_inputs else _PROBED)).to(pipeline.device)
        generators = Generators(pipeline.model, pipeline.device)
        found = find_randomness(pipeline, generators, probe[:4], in_torch=not pipeline.opaque)
        check_stands_alone(lambda x: in_parts(pipeline, x, len(x)), generators, probe, found)


def _count_classes(pipeline: Pipeline, data: Dataset) -> int:
    if pipeline.opaque:
        pipeline.opaque.layout = data.layout
    edges = None if data.edges is None else torch.zeros(2, 0, dtype=torch.int64, device=pipeline.device)
    return pipeline.check_fits(data.probe(2), edges)


def _table_advice(data: Dataset) -> str:
    if not data.layout:
        return ""
    return (
        f". The table's {len(data.layout.columns)} features make {data.layout.width} numbers; data.features, "
        "data.categories and data.encoding decide which"
    )
