"""The rows that a `where` selects."""

import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from robaudit.data.table import column_key
from robaudit.errors import InputError
from robaudit.spec.base import suggest
from robaudit.withholding import of_record


def matching(
    columns: Mapping[str, np.ndarray], where: Mapping[str, Sequence[bool | float | str]], source: Path
) -> np.ndarray:
    """A mask of the rows in which each named column has one of its values. A value with no row is an error."""
    by_key = {column_key(name): column for name, column in columns.items()}
    selected = np.ones(len(next(iter(by_key.values()))), dtype=bool)
    for name, values in where.items():
        if column_key(name) not in by_key:
            raise InputError(f"{source}: has no column {name!r} to select rows by; {suggest(name, list(columns)[:50])}")
        levels, level = distinct(by_key[column_key(name)])
        names, wanted = [value_key(value) for value in levels.tolist()], {value_key(value) for value in values}
        selected &= np.array([name in wanted for name in names])[level]
        # A misspelt value among several would leave its rows out, while the statement still names them.
        if missing := wanted.difference(names) if selected.any() else wanted:
            held = of_record(", ".join(names[:10]))
            raise InputError(
                f"{source}: no row is left with {name} = {' or '.join(sorted(missing))}; "
                f"the column holds {held}{', ...' * (len(names) > 10)}"
            )
    return selected


def distinct(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its different values, sorted, and each row's place among them. NumPy would sort all the rows of a text."""
    if column.dtype != object:
        return np.unique(column, return_inverse=True)
    cells = column.tolist()
    places = {value: place for place, value in enumerate(sorted(set(cells)))}
    return np.array(list(places), object), np.fromiter(map(places.__getitem__, cells), np.intp, len(cells))


def value_key(value: object) -> str:
    """One spelling for a label or a category: 1, 1.0, "1" and "TRUE" are one value, as are "Cat" and "cat"."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    try:
        number = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return text
    return str(int(number)) if number.is_integer() else repr(number)
