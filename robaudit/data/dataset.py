"""Labelled points in the units of the declared input range."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from robaudit.data.array_source import array_source
from robaudit.data.folder import folder_source
from robaudit.data.labels import class_numbers
from robaudit.data.layout import Layout
from robaudit.data.rows import LazyRows
from robaudit.data.selection import matching
from robaudit.data.source import Source
from robaudit.data.subset import select_rows
from robaudit.data.table import is_table
from robaudit.data.tabular import table_source
from robaudit.errors import InputError
from robaudit.spec.data import DataSpec
from robaudit.spec.steps import Step
from robaudit.withholding import of_record

Bounds = tuple[float, float] | None
Prepare = Callable[[Sequence[Step], np.ndarray, Bounds], np.ndarray]
NO_LABEL = 2**31 - 1
"""Stands for the labels of a file that need not have any. No model has such a class."""
HELD_VALUES = 1 << 26
"""Inputs with more values than this stay in their files."""
_PART_VALUES, _CACHED_VALUES = 1 << 22, 1 << 19
_LARGE_INPUT = 100_000
_OTHER_FORMS = {
    (".xlsx", ".xls", ".ods"): 'is a workbook; save its sheet as "CSV UTF-8"',
    (".zip", ".tar", ".tar.gz", ".tgz", ".csv.gz", ".tsv.gz"): "is packed; unpack it, and name what it holds",
    (".jpg", ".jpeg", ".png"): "is one image; name a folder of images, with a subfolder for each class",
    (".pt", ".pth", ".pkl", ".h5", ".hdf5", ".mat"): "is not read as data; save it with numpy.savez(file, x=, y=)",
}


@dataclass(frozen=True)
class Dataset:
    source: Path
    x: np.ndarray
    """float32, points first. Until `loaded`, it may be LazyRows, and a point that cannot be read is all NaN."""
    y: np.ndarray
    """int64."""
    index: np.ndarray
    """Each point's row in the file."""
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """The file's other arrays that have one value for each point."""
    edges: np.ndarray | None = None
    """(2, edges), if the points are all the nodes of a graph."""
    layout: Layout | None = None
    """If the points are the rows of a table."""
    array: str = "x"
    """Which of an .npz file's arrays holds the inputs."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray | slice) -> "Dataset":
        held: object = self.x
        x = cast(np.ndarray, replace(held, rows=held.rows[rows])) if isinstance(held, LazyRows) else self.x[rows]
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Dataset(self.source, x, self.y[rows], self.index[rows], columns, layout=self.layout, array=self.array)

    def where(self, values: Mapping[str, Sequence[bool | float | str]]) -> "Dataset":
        return self[matching(self.columns | {"label": self.y}, values, self.source)]

    @property
    def has_large_inputs(self) -> bool:
        """Each pass is then dear, so that the checks before an audit look at fewer points."""
        return math.prod(self.x.shape[1:]) > _LARGE_INPUT

    def in_memory(self) -> "Dataset":
        return replace(self, x=self.x[:])

    def readable_parts(self, size: int | None = None) -> Iterator["Dataset"]:
        """The points that can be read, a few at a time and in memory."""
        size = size or _part_size(self.x.shape[1:])
        for start in range(0, len(self), size):
            part = self[start : start + size].in_memory()
            if (readable := ~unreadable(part.x)).any():
                yield part if readable.all() else part[readable]

    def probe(self, count: int) -> np.ndarray:
        """Up to so many of the first inputs that can be read."""
        found = list(itertools.islice((x for part in self.readable_parts(count) for x in part.x), count))
        if found:
            return np.stack(found)
        raise InputError(f"{self.source}: not one of the points can be read; {self.describe_unreadable(0)}")

    def loaded(self) -> "Dataset":
        """In memory and whole, for work that has no place for a point without an input."""
        data = self.in_memory()
        if (lost := np.flatnonzero(unreadable(data.x))).size:
            raise InputError(f"{self.source}: {self.describe_unreadable(lost[0])} ({lost.size:,} such points)")
        return data

    def describe_unreadable(self, position: int) -> str:
        if self.layout:
            return f"row {self.index[position]} lacks a number; say in data.fill what stands for it"
        return f"{of_record(self.columns['file'][position])} is missing, cut short or no image; mend or remove it"

    def check_labels(self, classes: int) -> None:
        if (wrong := np.flatnonzero(self.y >= classes)).size:
            raise InputError(
                f"{self.source}: row {self.index[wrong[0]]} has the label {of_record(self.y[wrong[0]])}, but the model "
                f"has {classes} classes; number the labels from 0 to {classes - 1}, or give data.label_map"
            )


def check_alike(first: Dataset, other: Dataset) -> None:
    """For two sets of points that go into one model."""
    check_encoded_alike(first, other)
    if other.x.shape[1:] != first.x.shape[1:]:
        raise InputError(
            f"{other.source}: its points have shape {other.x.shape[1:]}, but those of {first.source} have shape "
            f"{first.x.shape[1:]}; save or prepare both alike"
        )


def check_encoded_alike(first: Dataset, other: Dataset) -> None:
    """Each table finds its own categories, and a code must mean the same in both."""
    if first.layout and other.layout:
        for own, theirs in zip(first.layout.columns, other.layout.columns, strict=False):
            if other.layout.find(own.name) != theirs or own.categories != theirs.categories:
                raise InputError(
                    f"{other.source}: its column {theirs.name!r} differs in place or categories from {own.name!r} of "
                    f"{first.source}; give both the same `features` and `categories`"
                )


def unreadable(x: np.ndarray) -> np.ndarray:
    return np.isnan(x.reshape(len(x), math.prod(x.shape[1:]))[:, 0])


def open_source(spec: DataSpec, needs_labels: bool = True) -> Source:
    if spec.path.is_dir():
        return folder_source(spec, needs_labels)
    for endings, advice in _OTHER_FORMS.items():
        if spec.path.name.lower().endswith(endings):
            raise InputError(f"{spec.path}: {advice}")
    return (table_source if is_table(spec.path) else array_source)(spec, needs_labels)


def read_dataset(
    spec: DataSpec,
    bounds: Bounds,
    seed: int,
    prepare: Prepare | None = None,
    *,
    classes: Sequence[str] = (),
    needs_labels: bool = True,
) -> Dataset:
    return open_dataset(spec, bounds, seed, prepare, classes=classes, needs_labels=needs_labels).loaded()


def open_dataset(
    spec: DataSpec,
    bounds: Bounds,
    seed: int,
    prepare: Prepare | None,
    *,
    classes: Sequence[str] = (),
    needs_labels: bool = True,
) -> Dataset:
    """The selected points, checked against `bounds` and never clamped. uint8 maps 0..255 onto `bounds`.

    `prepare` applies steps, which takes torch. `classes` are the model's names for its classes.
    """
    source = open_source(spec, needs_labels)
    whole = source.index is not None
    rows = np.arange(source.size) if whole else select_rows(spec, source.size, seed, lambda: source.labels)
    if source.edges is not None and len(rows) < source.size:
        raise InputError(f"{spec.path}: is a graph, which `limit` or `sample` would tear; select nodes with `where`")
    if source.labels is None:
        y = np.full(len(rows), NO_LABEL)
    else:
        y = class_numbers(source.labels, rows, spec.label_map, classes, spec.labels or spec.path)
    if source.admit:
        source.admit(rows)
    index = np.arange(source.size) if source.index is None else source.index

    def read_part(part: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        stored, lost = source.read(part)
        if lost.any():
            stored[lost] = bounds[0] if bounds and stored.dtype != np.uint8 else 0
        x = np.empty(stored.shape, np.float32) if out is None or source.steps else out
        _convert(stored, x, index[part], bounds, spec.path)
        if source.steps:
            assert prepare, "whoever may be given steps says how to apply them"
            x = prepare(source.steps, x, bounds)
        x[lost] = np.nan
        return x

    x = _held_or_lazy(read_part, rows, math.prod(source.read(rows[:1])[0].shape))
    columns = {name: column[rows] for name, column in source.columns.items()}
    return Dataset(spec.path, x, y, index[rows], columns, source.edges, source.layout, spec.input_array)


def _held_or_lazy(
    read_part: Callable[[np.ndarray, np.ndarray | None], np.ndarray], rows: np.ndarray, stored_values: int
) -> np.ndarray:
    """`read_part` may put its result into the array that it is given, which then needs no copy."""
    shape = read_part(rows[:1], None).shape[1:]
    size = max(1, _CACHED_VALUES // max(math.prod(shape), stored_values))

    def read(asked: np.ndarray) -> np.ndarray:
        x = np.empty((len(asked), *shape), np.float32)
        for start in range(0, len(asked), size):
            out = x[start : start + size]
            out[:] = read_part(asked[start : start + size], out)
        return x

    return read(rows) if len(rows) * math.prod(shape) <= HELD_VALUES else cast(np.ndarray, LazyRows(read, rows, shape))


def _part_size(shape: tuple[int, ...]) -> int:
    return max(1, _PART_VALUES // math.prod(shape))


def grey_levels(bounds: tuple[float, float]) -> np.ndarray:
    """The float32 value of each of the 256 levels of an 8-bit image."""
    return (bounds[0] + (bounds[1] - bounds[0]) * np.arange(256) / 255).astype(np.float32)


@cache
def _as_quotient(low: float, high: float) -> tuple[np.float32, np.float32] | None:
    """For the usual ranges, (level + shift) / divisor gives each grey level to the bit, and faster than a look-up."""
    with np.errstate(all="ignore"):
        divisor = 255 / np.float32(high - low)
        shift = np.float32(low) * divisor
        levels = (np.arange(256, dtype=np.float32) + shift) / divisor
    return (shift, divisor) if levels.tobytes() == grey_levels((low, high)).tobytes() else None


def _convert(stored: np.ndarray, x: np.ndarray, index: np.ndarray, bounds: Bounds, path: Path) -> None:
    """Fills `x`."""
    if stored.dtype != np.uint8 or not bounds:
        with np.errstate(over="ignore"):
            x[:] = stored
        _check_values(x, index, bounds, path)
    elif quotient := _as_quotient(*bounds):
        shift, divisor = quotient
        np.divide(np.add(stored, shift, out=x) if shift else stored, divisor, out=x)
    else:
        grey_levels(bounds).take(stored, out=x, mode="wrap")  # The default mode would write to a buffer first.


def _check_values(x: np.ndarray, index: np.ndarray, bounds: Bounds, path: Path) -> None:
    ends = np.array([x.min(), x.max()])
    if np.isfinite(ends).all() and (
        not bounds or (ends[0] >= np.float32(bounds[0]) and ends[1] <= np.float32(bounds[1]))
    ):
        return
    flat = x.reshape(len(x), -1)
    least, most = flat.min(axis=1), flat.max(axis=1)
    if (broken := np.flatnonzero(~(np.isfinite(least) & np.isfinite(most)))).size:
        raise InputError(f"{path}: row {index[broken[0]]} of x holds NaN or infinity; mend or remove it")
    if bounds and (outside := np.flatnonzero((least < np.float32(bounds[0])) | (most > np.float32(bounds[1])))).size:
        extent = of_record(f"from {least.min():.8g} to {most.max():.8g}")
        raise InputError(
            f"{path}: row {index[outside[0]]} of x lies outside pipeline.input.range [{bounds[0]:g}, {bounds[1]:g}] "
            f"(the data runs {extent}); declare the true range, or save the data "
            "unnormalised and put `normalize` in pipeline.steps"
        )
