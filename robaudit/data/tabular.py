"""Points from a table: numbers as they are, and categories as one-hot groups or codes."""

import re
from dataclasses import replace
from unicodedata import normalize

import numpy as np

from robaudit.data.labels import label_column
from robaudit.data.layout import Column, Layout
from robaudit.data.selection import distinct, value_key
from robaudit.data.source import Source, check_keys
from robaudit.data.table import Table, read_table
from robaudit.errors import InputError
from robaudit.spec.data import DataSpec
from robaudit.withholding import of_record

MAX_CATEGORIES = 1000
_NUMBER_LIKE = re.compile(r"[-+\u2212(]?[$€£]?\s*\d[\d.,'\s]*[%$€£)]?")
_MISSING = ("", "?", "na", "n/a", "nan", "null", "none", "#n/a", "<na>")


def table_source(spec: DataSpec, needs_labels: bool) -> Source:
    check_keys(spec, "a table", "label_column", "features", "categories", "encoding", "fill")
    table = read_table(spec.path, [*spec.features, *filter(None, [spec.label_column])])
    label = label_column(table, spec.label_column, required=needs_labels)
    names = [table.find(name) for name in spec.features] or default_features(table, label)
    if not names or label in names or len(set(names)) < len(names):
        raise InputError(f"{spec.path}: needs one or more features, each once and none the labels; mend `features`")
    categories = {table.find(name): listed for name, listed in spec.categories.items()}
    fill = {table.find(name): value for name, value in spec.fill.items()}
    columns: list[Column] = []
    cells = []
    for name in names:
        values, found = _cells(table, name, categories.get(name), fill.get(name))
        start, one_hot = columns[-1].positions[-1] + 1 if columns else 0, bool(found) and spec.encoding == "one_hot"
        whole = bool((np.isnan(values) | (values == values.round())).all())
        positions = tuple(range(start, start + (len(found) if one_hot else 1)))
        columns.append(Column(name, positions, found, one_hot, whole, guessed=bool(found) and name not in categories))
        cells.append(values)
    layout = Layout(tuple(columns))
    return Source(
        len(table),
        lambda rows: _encoded(layout, [values[rows] for values in cells]),
        table.column(label) if label else None,
        spec.prepare,
        {name.lower(): table.column(name) for name in table.names},
        layout,
    )


def default_features(table: Table, label: str | None) -> list[str]:
    """pandas saves its index as a first column without a name."""
    return [name for name in table.names if name not in (label, "unnamed_0", "Unnamed: 0", "__index_level_0__")]


def _encoded(layout: Layout, cells: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    x = np.zeros((len(cells[0]), layout.width), order="F")
    for column, values in zip(layout.columns, cells, strict=True):
        if column.one_hot:
            x[np.arange(len(x)), column.positions[0] + values] = 1
        else:
            x[:, column.positions[0]] = values
    return x, np.asarray(np.isnan(x).any(axis=1))


def _cells(
    table: Table, name: str, listed: list[str] | None, fill: float | str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Numbers, with NaN where one is missing; or codes, and the categories that they stand for."""
    if listed is None and name not in table.texts and not isinstance(fill, str):
        return table.values[name], ()
    if listed is None and name in table.texts and not isinstance(fill, str):
        gaps = np.isnan(table.values[name])
        if all(value_key(cell) in _MISSING for cell in set(table.texts[name][gaps])):  # No need to read each number.
            return _numbers(table, name, np.zeros_like(gaps), gaps, fill), ()
    levels, level = distinct(table.column(name))
    keys = [value_key(value) for value in levels.tolist()]
    missing = np.array([key in _MISSING for key in keys])[level]
    words = np.isnan(table.values[name]) & ~missing
    if listed is None and words.any() and set(keys) <= {"0", "1", *_MISSING}:  # True and False, as Parquet gives them
        flags = np.array([float(key) if key.isdecimal() else np.nan for key in keys])[level]
        table, words = replace(table, values={name: flags}), np.zeros_like(words)
    numeric = np.array([bool(_NUMBER_LIKE.fullmatch(key)) for key in keys])[level]
    if listed is None and (words & ~numeric).sum() <= (~missing).sum() / 2:
        return _numbers(table, name, words, missing, fill), ()
    filled = [fill if fill is not None and key in _MISSING else own for own, key in zip(levels, keys, strict=True)]
    # As objects: an array of text would give every row the room of the longest cell.
    spelled = np.array([value if isinstance(value, str) else value_key(value) for value in filled], object)
    return _codes(table, name, spelled, level, listed)


def _numbers(table: Table, name: str, words: np.ndarray, missing: np.ndarray, fill: float | str | None) -> np.ndarray:
    """One mistyped cell must not turn a column of numbers into thousands of categories."""
    if words.any():
        advice = "if the column holds categories, list them in data.categories"
        raise InputError(f"{table.why_no_number(name, int(words.argmax()))} ({advice})")
    if isinstance(fill, str):
        raise InputError(f"data.fill: {name!r} holds numbers, so {fill!r} cannot stand for one; give a number")
    return table.values[name] if fill is None else np.where(missing, fill, table.values[name])


def _codes(
    table: Table, name: str, spelled: np.ndarray, level: np.ndarray, listed: list[str] | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """A row's cell is `spelled[level[row]]`."""
    found = sorted(set(spelled))
    if listed is None:
        if len(found) > MAX_CATEGORIES:
            raise InputError(
                f"{table.path}: column {name!r} has {len(found):,} different texts, and the limit is "
                f"{MAX_CATEGORIES:,} categories; if it is no input of the model, list those that are in data.features"
            )
        spellings: dict[str, str] = {}
        for value in found:
            other = spellings.setdefault(value_key(value), value)
            if normalize("NFC", other) != normalize("NFC", value):
                raise InputError(
                    f"{table.path}: in column {name!r}, {of_record(f'{other!r} and {value!r}')} may be one category "
                    "or two; list the column's categories in data.categories"
                )
        listed = sorted(
            spellings.values(), key=lambda value: (value == "", value)
        )  # scikit-learn's order: the missing one last
    if len(set(listed)) < len(listed):
        raise InputError(f"data.categories: {name!r} has a category twice; keep one")
    exact, alike = ({spell(value): code for code, value in enumerate(listed)} for spell in (str, value_key))
    codes = np.array([exact.get(value, alike.get(value_key(value), -1)) for value in spelled])[level]
    if (codes < 0).any():
        row = int(codes.argmin())
        raise InputError(
            f"{table.place(row)}: column {name!r} holds {of_record(repr(str(spelled[level[row]])[:40]))}, which is "
            "not among its data.categories; add it there, or give data.fill if it stands for a missing value"
        )
    return codes, tuple(listed)
