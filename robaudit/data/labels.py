"""From labels as the data spells them to the model's class numbers. No order of classes is ever guessed."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from robaudit.data.selection import distinct, value_key
from robaudit.data.table import Table, column_key
from robaudit.errors import InputError
from robaudit.spec.base import closest
from robaudit.withholding import of_record

LABEL_COLUMNS = ("label", "labels", "y", "target", "class")


def label_column(table: Table, named: str | None, *, required: bool = True) -> str | None:
    if named:
        return table.find(named)
    usual = [name for name in table.names if column_key(name) in LABEL_COLUMNS]
    if len(usual) > 1 or (required and not usual):
        raise InputError(
            f"{table.path}: it is not clear which column holds the labels; name it, as in "
            f"`label_column: {usual[-1] if usual else of_record(table.names[-1])}`"
        )
    return usual[0] if usual else None


def check_class_names(named: Sequence[str], count: int, own: Sequence[str] = ()) -> None:
    """`named` are the spec's, `count` is the model's number of scores, and `own` are the names in its files."""
    if (names := named or own) and len(names) != count:
        raise InputError(
            f"pipeline.classes: {len(names)} classes are named, but the model scores {count}; name each output once"
        )
    given, stored = ([_key(name) for name in some] for some in (named, own))
    if given != stored and sorted(given) == sorted(stored):
        shown = ", ".join(own[:6]) + ", ..." * (len(own) > 6)
        raise InputError(f"pipeline.classes: the model's own order is {shown}; list them so, or remove the key")


def from_one_hot(labels: np.ndarray) -> np.ndarray:
    """The position of each row's 1. Labels of any other form stay as they are."""
    is_matrix = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
    one_hot = is_matrix and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
    return labels.argmax(axis=1) if one_hot else labels


def class_numbers(
    labels: np.ndarray, rows: np.ndarray, label_map: Mapping[str, float | str], classes: Sequence[str], path: Path
) -> np.ndarray:
    """The class of each of `rows`. `classes` are the model's names, if it has any."""
    named_by_numbers = bool(classes) and all(_is_number(name) for name in classes)
    if labels.dtype.kind in "biuf" and not label_map and not named_by_numbers:
        numbers = labels[rows].astype(np.float64)
        if (wrong := np.flatnonzero(~((numbers >= 0) & (numbers < 2**31) & (numbers == np.floor(numbers))))).size:
            raise InputError(
                f"{path}: row {rows[wrong[0]]} has the label {of_record(labels[rows[wrong[0]]])}; use whole class "
                "numbers from 0, or give data.label_map"
            )
        return numbers.astype(np.int64)
    levels, level = distinct(labels)
    first = np.full(len(levels), len(labels))
    np.minimum.at(first, level, np.arange(len(labels)))
    names = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in levels.tolist()]
    matcher = _Matcher(classes, {value_key(label): target for label, target in label_map.items()}, names)
    matched = [matcher.number(name, f"{path}: row {row}") for name, row in zip(names, first, strict=True)]
    return np.array(matched, np.int64)[level[rows]]


class _Matcher:
    def __init__(self, classes: Sequence[str], label_map: dict[str, float | str], labels: list[object]) -> None:
        self._classes, self._map, self._labels = classes, label_map, labels
        self._whole: dict[str, set[int]] = defaultdict(set)
        self._synonyms: dict[str, set[int]] = defaultdict(set)
        for number, name in enumerate(classes):
            self._whole[_key(name)].add(number)
            for synonym in name.split(", "):  # as in ImageNet's "tench, Tinca tinca"
                self._synonyms[_key(synonym)].add(number)
        self._takes_numbers = not classes or not all(map(_is_number, classes))

    def number(self, label: object, place: str) -> int:
        key = value_key(label)
        if key not in self._map and key in ("", "nan"):
            raise InputError(f"{place} has no label; give it one, or remove the row")
        target = self._map.get(key, label)
        if key in self._map and isinstance(target, int):
            return target
        found = self._whole.get(_key(target)) or self._synonyms.get(_key(target), set())
        if len(found) == 1:
            return min(found)
        # Beside a map, a number that was left out of it is more likely forgotten than right.
        if not found and self._takes_numbers and not self._map and key.isdecimal() and int(key) < 2**31:
            return int(key)
        raise InputError(f"{place} has the label {of_record(repr(label))}, which {self._why(target, found)}")

    def _why(self, target: object, found: set[int]) -> str:
        if found:
            numbers = of_record(" or ".join(map(str, sorted(found))))
            return f"may be the model's class {numbers}; choose in data.label_map"
        if self._classes:
            near = closest(str(target), map(str.lower, self._classes))
            known = f"the nearest is {of_record(repr(near))}" if near else f"they are {', '.join(self._classes[:6])}"
            more = ", ..." * (not near and len(self._classes) > 6)
            return f"matches none of the model's classes ({known}{more}); map it in data.label_map"
        if self._map:
            return "has no class number in data.label_map; add one"
        example = json.dumps({str(name): number for number, name in enumerate(self._labels[:4])}, ensure_ascii=False)
        return (
            "is a name, but the model does not name its classes; list them in its order in pipeline.classes, or give "
            f"data.label_map, like {of_record(example)}"
        )


def _key(name: object) -> str:
    key = value_key(name)
    return key if _is_number(key) else column_key(key)


def _is_number(name: str) -> bool:
    return value_key(name).removeprefix("-").replace(".", "", 1).isdecimal()
