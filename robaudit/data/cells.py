"""A table's cells as numbers and as text, by way of duckdb."""

import itertools
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

BLOCK = 500
"""duckdb takes about 100 kB for each column of a query, however few the rows, so it gets this many at a time."""
THOUSANDS = r"[-+]?[1-9]\d{0,2}([.,]\d{3})+"
_DECIMAL_COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"
Columns = dict[int, np.ndarray]


@dataclass(frozen=True)
class Scan:
    """What SQL selects each block of columns from. The columns are named c0, c1 and so on."""

    blocks: list[str]
    width: int
    commas: bool = True
    """A cell may hold a comma."""
    semicolons: bool = False
    """They part the cells."""
    words: Collection[int] = ()
    """The columns that are likely to hold text. It is fetched along with the numbers, which saves a pass."""
    typed: list[str] | None = None
    """The same blocks with the other columns parsed as numbers, which is faster, but fails on a cell that is none."""


@cache
def _database() -> "DuckDBPyConnection":
    """To open one takes longer than to read most tables. It has no thread of its own, and keeps nothing of a file."""
    import duckdb  # slow to import

    off = dict.fromkeys(("autoinstall_known_extensions", "enable_external_file_cache"), False)
    return duckdb.connect(config={"threads": 1, "temp_directory": "", **off})


@contextmanager
def connection() -> Iterator[tuple["DuckDBPyConnection", Path]]:
    """With a free name for the file, since duckdb would take some characters of the user's path for a pattern."""
    with tempfile.TemporaryDirectory() as folder, _database().cursor() as db:
        try:
            db.execute("SET enable_progress_bar = false")
            yield db, Path(folder) / "table"
        except Exception:
            _database.cache_clear()  # After some errors a database answers no more queries.
            raise


def quoted(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def as_text(cell: str) -> str:
    return f"coalesce(trim({cell}::VARCHAR), '')"


def _as_number(cell: str) -> str:
    return f"coalesce(try_cast({cell} AS DOUBLE), 'nan')"


def fetch(db: "DuckDBPyConnection", scan: Scan) -> tuple[Columns, Columns]:
    """Every column as numbers, and as text each in which some cell is none."""

    def not_numeric() -> list[int]:
        return [i for i, column in values.items() if np.isnan(column).any()]

    every, text = range(scan.width), as_text("raw")
    values, texts = _first_pass(db, scan)
    thousands = f"regexp_full_match({text}, '{THOUSANDS}')"
    # 1,234 alone does not say what its comma is; 0,5 anywhere in the table does.
    decimal = f"if(contains(raw, ','), regexp_full_match({text}, '{_DECIMAL_COMMA}') AND NOT {thousands}, false)"
    doubted = [i for i in not_numeric() if scan.commas and (i not in texts or "," in "".join(texts[i].tolist()))]
    if any(found.any() for found in _each(db, scan, decimal, doubted).values()):
        with_point = _as_number(f"replace({text}, ',', '.')")
        values = _each(db, scan, f"if(contains({text}, '.') AND {thousands}, 'nan', {with_point})", every)
    elif scan.semicolons:
        # Where cells are parted like this, a column of 77.516 and 215.646 most likely groups thousands.
        small = f"regexp_full_match({text}, '[-+]?\\d{{0,3}}')"
        kinds = _each(db, scan, f"if({thousands}, 2, {small}::TINYINT)::TINYINT", every)
        grouped = [i for i, found in kinds.items() if found.all() and (found == 2).any()]
        values |= {i: np.where(kinds[i] == 2, np.nan, values[i]) for i in grouped}
    wanted = not_numeric()
    texts |= _plain(db, scan, (), [i for i in wanted if i not in texts])[1]
    return values, {i: texts[i] for i in wanted}


def _first_pass(db: "DuckDBPyConnection", scan: Scan) -> tuple[Columns, Columns]:
    import duckdb  # slow to import

    if scan.typed:
        with suppress(duckdb.ConversionException, duckdb.InvalidInputException):
            return _plain(db, replace(scan, blocks=scan.typed), range(scan.width), scan.words)
    return _plain(db, scan, range(scan.width), scan.words)


def _plain(
    db: "DuckDBPyConnection", scan: Scan, numbers: Iterable[int], texts: Iterable[int]
) -> tuple[Columns, Columns]:
    """In one pass."""
    found: tuple[Columns, Columns] = {}, {}
    forms, asked = (_as_number, as_text), [_by_block(numbers), _by_block(texts)]
    for block, source in enumerate(scan.blocks):
        if chosen := [(form, i) for form, columns in enumerate(asked) for i in columns.get(block, ())]:
            listed = ", ".join(f"{forms[form](f'c{i}')} AS v{form}_{i}" for form, i in chosen)
            arrays = db.execute(f"SELECT {listed} FROM {source}").fetchnumpy()
            for form, i in chosen:
                found[form][i] = np.array(arrays.pop(f"v{form}_{i}"))  # duckdb's own array takes 40 kB or more.
    return found


def _each(db: "DuckDBPyConnection", scan: Scan, expression: str, columns: Iterable[int]) -> Columns:
    """An expression of each cell, `raw`. The cells pass in one column: duckdb takes milliseconds to plan a pattern."""
    found: Columns = {}
    for block, chosen in _by_block(columns).items():
        listed = ", ".join(f"c{i}::VARCHAR" for i in chosen)
        query = f"SELECT {expression} AS v FROM (SELECT unnest([{listed}]) AS raw FROM {scan.blocks[block]})"
        rows = np.asarray(db.execute(query).fetchnumpy()["v"]).reshape(-1, len(chosen))
        found.update(zip(chosen, rows.T.copy(), strict=True))
    return found


def _by_block(columns: Iterable[int]) -> Mapping[int, list[int]]:
    return {block: list(group) for block, group in itertools.groupby(columns, lambda i: i // BLOCK)}
