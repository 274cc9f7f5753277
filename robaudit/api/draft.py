"""The lines of a first spec, from a look at the model and the data. Each guess is marked as one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from robaudit.api.draft_data import data_keys
from robaudit.data.dataset import open_source
from robaudit.data.layout import Column
from robaudit.data.selection import value_key
from robaudit.data.source import Source
from robaudit.data.trained import encoded_as, trained_table
from robaudit.errors import InputError
from robaudit.pipeline.card import card_of
from robaudit.pipeline.load import load_model
from robaudit.pipeline.onnx.module import OnnxModel
from robaudit.pipeline.opaque import Opaque
from robaudit.pipeline.pipeline import Pipeline
from robaudit.spec.data import DataSpec
from robaudit.spec.load import load
from robaudit.spec.manifest import is_manifest
from robaudit.spec.pipeline import ModelSpec

Line = tuple[str, str]
"""The text, and a comment on it."""
_LOOKED_AT, _LISTED_CLASSES, _LISTED_COLUMNS = 1000, 20, 1000
_SAMPLE, _LARGE_SAMPLE, _LARGE_INPUT = 100, 20, 50_000
_GUESSES = {
    "arrays": "a guess",
    "label_column": "check that it holds the true answers",
    "features": "a guess: the model's inputs, in its order",
}


def draft(model_keys: dict[str, Any], path: Path, labels: str | None, written: Callable[[Any], str]) -> list[Line]:
    model_spec = load(ModelSpec, model_keys)
    model = load_model(model_spec)
    table = trained_table(model_spec)
    keys = {"path": path} | data_keys(path, labels, model, table)
    source = open_source(encoded_as(load(DataSpec, keys), table))
    if not path.is_dir() and _is_channels_last(source.read(np.arange(1))[0], model):
        keys["channels_last"] = True
        source = open_source(load(DataSpec, keys))
    rows = np.linspace(0, source.size - 1, min(source.size, _LOOKED_AT), dtype=int)
    seen = None if path.is_dir() else source.read(rows)[0]
    parts = _Draft(model, source, seen, written)
    trained = is_manifest(model_spec.path)
    return [
        ("version: 1", ""),
        ("seed: 0", ""),
        ("pipeline:", ""),
        (f"  model: {written(model_keys)}", ""),
        *(() if trained else parts.input_lines()),
        ("data:", ""),
        *((f"  {key}: {written(value)}", _GUESSES.get(key, "")) for key, value in keys.items()),
        *parts.data_lines(path),
        ("claims:", ""),
        *parts.claim_lines(),
    ]


def _is_channels_last(x: np.ndarray, model: nn.Module) -> bool:
    """Three axes may be grey images without their channel, or sequences; only the model can tell."""
    if x.ndim == 3:
        return not _takes(model, x) and _takes(model, x[:, None])
    return x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 4


def _takes(model: nn.Module, x: np.ndarray) -> bool:
    try:
        return bool(Pipeline(model).check_fits(x[[0, 0]]))
    except InputError:
        return False


@dataclass(frozen=True)
class _Draft:
    model: nn.Module
    source: Source
    seen: np.ndarray | None
    """Some inputs as they are stored; None for images in files."""
    written: Callable[[Any], str]

    @property
    def is_images(self) -> bool:
        return self.seen is None or self.seen.ndim == 4

    @property
    def top(self) -> int | None:
        """The upper end of the range, if the data suggests one."""
        if self.seen is None or self.seen.dtype == np.uint8:
            return 1
        if self.source.layout or self.seen.min() < 0 or self.seen.max() > (255 if self.is_images else 1):
            return None
        return 1 if self.seen.max() <= 1 else 255

    def input_lines(self) -> Iterator[Line]:
        if self.top is None:
            yield "  input: {range: unbounded}", "eps is in the data's own units"
        else:
            yield f"  input: {{range: [0, {self.top}]}}", "a guess; eps is in these units, and 8-bit pixels map onto it"
        if self.is_images and self.top and not card_of(self.model).normalize:
            yield "  # steps:", "if the model was trained on normalised inputs, say how"
            is_grey = self.seen is not None and self.seen.shape[1] == 1
            mean, std = ([0.5], [0.5]) if is_grey else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
            example = {"mean": [round(self.top * m, 3) for m in mean], "std": [round(self.top * s, 3) for s in std]}
            yield f"  #   - normalize: {self.written(example)}", ""
        if 0 < len(own := card_of(self.model).classes) <= _LISTED_CLASSES:
            yield f"  classes: {self.written(own)}", "the model's own; a claim may name them"
        elif names := self._unmatched_names():
            yield f"  classes: {self.written(names)}", "a guess: the labels, sorted. Put them in the model's order"

    def _unmatched_names(self) -> list[str]:
        labels = self.source.labels
        if card_of(self.model).classes or labels is None or labels.dtype.kind not in "USO":
            return []
        names = np.unique(labels).astype(str).tolist()
        return [] if all(value_key(name).isdecimal() for name in names) else names

    def data_lines(self, path: Path) -> Iterator[Line]:
        large = self.seen is None or self.seen[0].size > _LARGE_INPUT
        yield f"  sample: {_LARGE_SAMPLE if large else _SAMPLE}", f"at random, of {self.source.size:,}; raise it later"
        if path.is_dir() and not card_of(self.model).prepare:
            yield from self._prepare_lines(path)
        layout = self.source.layout
        if categorical := [column for column in (layout.columns if layout else ()) if column.guessed]:
            yield "  encoding: one_hot", "or ordinal; for a model that takes one row of numbers"
            yield "  categories:", "a guess: those in the table, sorted. List the model's, in its order"
            yield from ((f"    {self.written(one.name)}: {self.written(one.categories)}", "") for one in categorical)

    def _prepare_lines(self, path: Path) -> Iterator[Line]:
        from PIL import Image

        sizes = self._declared_size()
        if sizes is None:
            found = set()
            for file in self.source.columns["file"][:: 1 + self.source.size // _LOOKED_AT]:
                try:
                    with Image.open(path / file, formats=("JPEG", "PNG", "BMP")) as image:
                        found.add(image.size)
                except (OSError, Image.DecompressionBombError):
                    continue
            if len(found) == 1:
                return
        steps = [{"resize": list(sizes)}] if sizes and sizes != (224, 224) else [{"resize": 256}, {"center_crop": 224}]
        yield f"  prepare: {self.written(steps)}", "a guess; it runs before the perturbation"

    def _declared_size(self) -> tuple[int, int] | None:
        shape = self.model.input_shape if isinstance(self.model, OnnxModel) else None
        if not shape or len(shape) != 4:
            return None
        height, width = shape[1:3] if shape[3] in (1, 3) else shape[2:]
        return (height, width) if height and width else None

    def claim_lines(self) -> Iterator[Line]:
        yield "  - name: first", ""
        yield "    kind: robustness", ""
        if self.source.layout and len(self.source.layout.columns) <= _LISTED_COLUMNS:
            yield "    perturbation:", "what an attacker may change: these budgets are only a start"
            yield "      type: tabular", ""
            yield "      features:", "a column that is not listed stays as it is"
            yield from map(self._feature_line, self.source.layout.columns)
        else:
            yield f"    perturbation: {{norm: linf, eps: {self._eps()}}}", "what an attacker may do; or l2, l1, l0"
        if isinstance(self.model, Opaque):
            yield "    access: {level: scores, queries: 1000}", f"the model runs {self.model.where}, without gradients"
        yield "    attack: {effort: standard}", "or quick, or thorough"
        yield '    # require: {attacked_accuracy: ">= 0.5"}', "with a bar, the exit code says whether it holds"

    def _eps(self) -> str:
        if self.top and self.is_images:
            return "2/255" if self.top == 1 else "2"
        assert self.seen is not None
        return f"{0.01 if self.top else float(np.nanstd(self.seen)) / 20 or 0.01:.1g}"

    @cached_property
    def _ends(self) -> dict[str, list[int]]:
        """The least and the greatest value of each column of whole numbers that has two, over the whole table."""
        assert self.source.layout
        whole = [column for column in self.source.layout.columns if column.whole and not column.categories]
        least, most = np.full((2, len(whole)), np.nan)
        for start in range(0, self.source.size, _LOOKED_AT):
            rows = self.source.read(np.arange(start, min(start + _LOOKED_AT, self.source.size)))[0]
            values = rows[:, [column.positions[0] for column in whole]]
            least, most = np.fmin(least, np.fmin.reduce(values)), np.fmax(most, np.fmax.reduce(values))
        ends = zip(whole, least, most, strict=True)
        return {column.name: [int(low), int(high)] for column, low, high in ends if 0 < high - low < np.inf}

    def _feature_line(self, column: Column) -> Line:
        assert self.seen is not None
        keys: dict[str, Any] = {"columns": [column.name]}
        if column.categories:
            return f"        - {self.written(keys | {'immutable': True})}", "or any_category: true"
        values = column.values(self.seen)
        eps = float(f"{values[np.isfinite(values)].std() / 10 if np.isfinite(values).any() else 1:.1g}") or 0.01
        keys |= {"eps": max(1, round(eps)), "integer": True} if column.whole else {"eps": eps}
        if column.whole and (ends := self._ends.get(column.name)):  # or a flag could become 2, and a count -1
            keys["range"] = ends
        return f"        - {self.written(keys)}", ""
