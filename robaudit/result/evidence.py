"""What a runner measured. Findings are a pure function of this, and all of it is stored beside the report."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]
_ESCAPED_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
"""A spreadsheet would run such text as a formula; the last is the escape itself."""
_TYPES = "columns.json"
_ROWS_AT_ONCE = 512
"""As Python objects, rows take many times their size in the file, and slow the garbage collector."""


@dataclass
class Evidence:
    tables: dict[str, Columns] = field(default_factory=dict)
    """Each becomes NAME.csv, with its types in columns.json. NaN is written as an empty cell."""
    arrays: dict[str, Columns] = field(default_factory=dict)
    """Each becomes NAME.npz."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Ready-made files, by file name."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Plain JSON values; they become facts.json."""

    def as_files(self) -> dict[str, bytes]:
        files = {f"{name}.csv": _csv(columns) for name, columns in self.tables.items()}
        files |= {f"{name}.npz": npz_bytes(arrays) for name, arrays in self.arrays.items()}
        if self.facts:
            files["facts.json"] = json.dumps(self.facts, indent=1, allow_nan=False).encode()
        if self.tables:
            types = {name: [column.dtype.str for column in table.values()] for name, table in self.tables.items()}
            files[_TYPES] = json.dumps(types).encode()
        return files | self.files

    @classmethod
    def from_files(cls, files: dict[str, bytes]) -> "Evidence":
        """The inverse of `as_files`, to the last bit."""
        evidence, types = cls(), json.loads(files.get(_TYPES, "{}"))
        for file, content in files.items():
            name, _, ending = file.rpartition(".")
            if ending == "csv" and name in types:
                evidence.tables[name] = _table(content, types[name])
            elif ending == "npz":
                with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                    evidence.arrays[name] = dict(arrays)
            elif file == "facts.json":
                evidence.facts = json.loads(content)
            elif file != _TYPES:
                evidence.files[file] = content
        return evidence


def joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def npz_bytes(arrays: Columns) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def _csv(columns: Columns, quote_all: bool = False) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerow(map(_cell, columns))
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    content = text.getvalue().encode()
    # Before Python 3.13, the writer does not quote a cell for holding a carriage return.
    return _csv(columns, quote_all=True) if b"\r" in content and not quote_all else content


def _table(content: bytes, types: list[str]) -> Columns:
    rows = csv.reader(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""))
    headings = next(rows)
    blocks = iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])
    return joined([_block(headings, block, types) for block in chain([next(blocks, [])], blocks)])


def _block(headings: list[str], rows: list[list[str]], types: list[str]) -> Columns:
    if any(length != len(headings) for length in set(map(len, rows))):
        raise ValueError("a row has too many or too few cells")
    cells = (list(map(itemgetter(place), rows)) for place in range(len(headings)))
    return {
        heading.removeprefix("'"): _column(column, np.dtype(dtype))
        for heading, column, dtype in zip(headings, cells, types, strict=True)
    }


def _column(cells: list[str], dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind == "f":
        return np.array([float(cell or "nan") for cell in cells], dtype)
    read: dict[str, Callable[[str], object]] = {
        "b": lambda cell: cell == "True",
        "U": lambda cell: cell.removeprefix("'"),
        "O": lambda cell: int(cell) if cell.removeprefix("-").isdecimal() else cell.removeprefix("'"),
    }
    if dtype.kind not in read:
        return np.array(list(map(int, cells)), dtype)
    # Texts repeat, so each is read once.
    levels = {cell: level for level, cell in enumerate(dict.fromkeys(cells))}
    values = np.array(list(map(read[dtype.kind], levels)), dtype)
    return values[np.fromiter(map(levels.__getitem__, cells), np.intp, len(cells))]


def _cells(column: np.ndarray) -> Iterable[Any]:
    """Most columns need no cell changed, which is far quicker to see than to try on each."""
    values = column.tolist()
    if column.dtype.kind in "biuf":
        plain = not np.isnan(column).any()
    else:
        plain = all(_cell(value) == value for value in set(values))
    return values if plain else map(_cell, values)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return "'" + value if value.startswith(_ESCAPED_STARTS) else value
    return "" if value != value else value
