"""The one reader of tables: Parquet, and delimited text as people and spreadsheets save it."""

import csv
import itertools
import re
import shutil
import tempfile
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file
from robaudit.spec.base import suggest
from robaudit.withholding import of_record

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_COLUMNS = 25_000
MAX_LINE = 2_000_000
"""Characters. duckdb drops a line that is larger than its buffer, and says nothing."""
_BLOCK = 500
"""duckdb takes about 100 kB for each column of a query, however few the rows, so it gets this many at a time."""
_SAMPLE_LINES = 100
_DELIMITERS = "\t;|,"  # On a tie the comma loses, since it may be a decimal mark.
_BLANK = re.compile(r'(?:[\s,;|]|"")*|```\w*\s*')
_DECIMAL_COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2}([.,]\d{3})+"


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt", ".parquet", ".pq")


def column_key(name: str) -> str:
    """`True Label`, `true-label` and `TRUE_LABEL` are one name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def by_key(names: Iterable[str]) -> dict[str, list[str]]:
    alike = defaultdict(list)
    for name in names:
        alike[column_key(name)].append(name)
    return dict(alike)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    header_line: int


@dataclass(frozen=True)
class Table:
    """Rows count from 0 and leave out blank lines. Columns go by their names as written, without outer spaces."""

    path: Path
    values: dict[str, np.ndarray]
    """Every column as float64, with NaN wherever a cell is no number."""
    texts: dict[str, np.ndarray]
    """The cells, as strings, of each column in which some cell is no number. An empty cell is ""."""
    layout: _Layout | None = None
    typed: Collection[str] = ()
    """The Parquet columns of another type than text. A list or bytes among them is in `texts` as SQL prints it."""

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def names(self) -> list[str]:
        return list(self.values)

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        return by_key(self.values)

    def find(self, name: str) -> str:
        """The column with this name, whatever its letter case."""
        matches = [name] if name in self.values else self._by_key.get(column_key(name), [])
        if len(matches) > 1:
            raise InputError(f"{self.path}: {name!r} may be {matches[0]!r} or {matches[1]!r}; write it exactly")
        if not matches:
            raise InputError(f"{self.path}: has no column {name!r}; {of_record(suggest(name, self.names[:50]))}")
        return matches[0]

    def column(self, name: str) -> np.ndarray:
        """Numbers if every cell is one, else strings."""
        return self.texts.get(name, self.values[name])

    def numbers(self, name: str) -> np.ndarray:
        """A column in which every cell must be a number."""
        if name in self.texts:
            raise InputError(self.why_no_number(name, int(np.isnan(self.values[name]).argmax())))
        return self.values[name]

    def why_no_number(self, name: str, row: int) -> str:
        return f"{self.place(row)}: column {name!r} {_why_no_number(str(self.texts[name][row]))}"

    def place(self, row: int) -> str:
        """The start of a message about a row."""
        if self.layout is None:
            return f"{self.path}: row {row}"
        line, _ = next(itertools.islice(_records(self.path, self.layout), row, None))
        return f"{self.path}: row {row} (line {line})"


def read_table(path: Path, expected: Collection[str] = ()) -> Table:
    """Names that the caller expects help to tell the header from the lines above it."""
    import duckdb  # slow to import

    hash_file(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # Under a wrong separator, a line is one cell.
    settings: dict[str, str | bool | int | float | list[str]] = {"threads": 1, "autoinstall_known_extensions": False}
    # duckdb reads a copy: it would take some characters of a path for a pattern, and it refuses mixed line ends.
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=settings | {"temp_directory": folder}) as db:
        db.execute("SET enable_progress_bar = false")
        copy, layout, typed = Path(folder) / "table", None, list[str]()
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                header, blocks, typed = _open_parquet(db, path, copy)
            else:
                layout = _find_layout(path, {column_key(name) for name in expected})
                header, blocks = layout.header, _open_text(path, copy, layout)
            values, texts = _fetch(db, blocks, len(header), bool(layout and layout.delimiter == ";"))
        except UnicodeDecodeError:
            raise InputError(f'{path}: is not UTF-8 text; save it as "CSV UTF-8"') from None
        except duckdb.OutOfMemoryException:
            raise InputError(f"{path}: is larger than the free memory; save fewer rows, or an .npy file") from None
        except (duckdb.Error, csv.Error) as error:
            raise InputError(_why_unreadable(path, layout, error)) from None
    if not len(values[0]):
        raise InputError(f"{path}: has a header but no rows; export it again")
    kept = {i: name or f"unnamed_{i}" for i, name in enumerate(header) if name or i not in texts or any(texts[i])}
    if twice := [name for name, count in Counter(kept.values()).items() if count > 1]:
        raise InputError(f"{path}: two columns are named {of_record(repr(twice[0]))}; rename one")
    named_texts = {name: texts[i] for i, name in kept.items() if i in texts}
    return Table(path, {name: values[i] for i, name in kept.items()}, named_texts, layout, typed)


def _lines(path: Path, after: int = 0) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with path.open(encoding="utf-8-sig") as file:
        lines = iter(partial(file.readline, MAX_LINE + 1), "")
        for number, line in itertools.islice(enumerate(lines, 1), after, None):
            if len(line) > MAX_LINE:
                raise InputError(f"{path}: line {number} passes the limit of {MAX_LINE:,} characters; save as Parquet")
            if not _BLANK.fullmatch(line):
                yield number, line


def _records(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with its last line's number. Only messages need this slow way."""
    numbered, lines = itertools.tee(_lines(path, layout.header_line))
    for cells in csv.reader((line for _, line in lines), delimiter=layout.delimiter, skipinitialspace=True):
        number, _ = list(itertools.islice(numbered, 1 + sum(cell.count("\n") for cell in cells)))[-1]
        yield number, cells


def _find_layout(path: Path, expected: set[str]) -> _Layout:
    sample = [line for line in itertools.islice(_lines(path), _SAMPLE_LINES) if not line[1].startswith("sep=")]
    if not sample:
        raise InputError(f"{path}: is empty; export it again")
    split = {mark: [_cells(line, mark) for _, line in sample] for mark in _DELIMITERS}
    shapes = {mark: Counter(map(len, reversed(rows))).most_common(1)[0] for mark, rows in split.items()}
    delimiter = max(shapes, key=lambda mark: shapes[mark][1] * (shapes[mark][0] > 1))
    width, rows = shapes[delimiter][0], split[delimiter]
    _check_width(path, width)
    position = _header_position(rows, width, expected)
    header, line = rows[position], sample[position][0]
    if all(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?|", name) for name in header) and not expected & set(header):
        raise InputError(f"{path}: line {line} holds numbers where the column names should be; add a header line")
    if len(header) == width - 1 and not any(row[-1] for row in rows if len(row) == width):
        header.append("")  # Some writers end each row, but not the header, with a separator.
    return _Layout(delimiter, header, line)


def _check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{path}: has {width:,} columns, and the limit is {MAX_COLUMNS:,}; save it as .npz")


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _header_position(rows: list[list[str]], width: int, expected: set[str]) -> int:
    """The first line that has an expected name, or else the first that names every column in use."""
    last = next(row for row in reversed(rows) if len(row) == width)
    used = [i for i, cell in enumerate(last) if cell and i]  # pandas leaves its index column without a name
    complete = [len(row) <= width and all(i < len(row) and row[i] for i in used) for row in rows]
    known = [i for i, row in enumerate(rows) if expected.intersection(map(column_key, row))]
    # Failing that, a line with an expected name is the header even if it is too short, which the rows then show.
    return next(itertools.chain((i for i in known if complete[i]), known, [complete.index(True)]))


def _open_text(path: Path, copy: Path, layout: _Layout) -> list[str]:
    """For each block of columns, what SQL selects it from. Each has its own file, so that no cell is parsed twice."""
    width, lines = len(layout.header), (line for _, line in _lines(path, layout.header_line))
    blocks = {copy.with_name(f"{start}_{copy.name}"): range(start, width)[:_BLOCK] for start in range(0, width, _BLOCK)}
    with ExitStack() as stack:
        files = [stack.enter_context(file.open("w", encoding="utf-8", newline="\n")) for file in blocks]
        if len(files) == 1:
            files[0].writelines(lines)
        else:
            writers = [csv.writer(file, delimiter=layout.delimiter, lineterminator="\n") for file in files]
            for cells in csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=True):
                if len(cells) < width or any(cells[width:]):
                    raise InputError(_why_unreadable(path, layout, ValueError("its rows differ in length")))
                for writer, block in zip(writers, blocks.values(), strict=True):
                    writer.writerow(cells[block.start : block.stop])
    return [
        f"read_csv({_quoted(file)}, auto_detect = false, header = false, comment = '', quote = '\"', escape = '\"', "
        f"delim = {_quoted(layout.delimiter)}, columns = {dict.fromkeys((f'c{i}' for i in block), 'VARCHAR')})"
        for file, block in blocks.items()
    ]


def _open_parquet(db: "DuckDBPyConnection", path: Path, copy: Path) -> tuple[list[str], list[str], list[str]]:
    """The columns' names, what SQL selects each block of them from, and the names of those that are not text."""
    relation = db.read_parquet(str(shutil.copyfile(path, copy)))
    names = [name.strip() for name in relation.columns]
    _check_width(path, len(names))
    listed = [f"#{i + 1} AS c{i}" for i in range(len(names))]
    blocks = [
        f"(SELECT {', '.join(listed[start : start + _BLOCK])} FROM read_parquet({_quoted(copy)}))"
        for start in range(0, len(names), _BLOCK)
    ]
    return names, blocks, [name for name, kind in zip(names, relation.types, strict=True) if str(kind) != "VARCHAR"]


def _quoted(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def _fetch(
    db: "DuckDBPyConnection", blocks: list[str], width: int, semicolons: bool
) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
    def select(expression: str, columns: Sequence[int], cell: str = "CELL::VARCHAR") -> dict[int, np.ndarray]:
        """The cells pass in one column: duckdb takes milliseconds to plan a pattern, and 40 kB to hand an array out."""
        found: dict[int, np.ndarray] = {}
        for block, group in itertools.groupby(columns, lambda i: i // _BLOCK):
            chosen = list(group)
            listed = ", ".join(cell.replace("CELL", f"c{i}") for i in chosen)
            query = f"SELECT {expression} AS v FROM (SELECT unnest([{listed}]) AS raw FROM {blocks[block]})"
            rows = np.asarray(db.execute(query).fetchnumpy()["v"]).reshape(-1, len(chosen))
            found.update(zip(chosen, rows.T.copy(), strict=True))
        return found

    def not_numeric() -> list[int]:
        return [i for i, column in values.items() if np.isnan(column).any()]

    def number(cell: str) -> str:
        return f"coalesce(try_cast({cell} AS DOUBLE), 'nan')"

    text = "coalesce(trim(raw), '')"
    thousands = f"regexp_full_match({text}, '{_THOUSANDS}')"
    values = select("raw", range(width), number("CELL"))
    # 1,234 alone does not say what its comma is; 0,5 anywhere in the table does.
    commas = select(f"regexp_full_match({text}, '{_DECIMAL_COMMA}') AND NOT {thousands}", not_numeric())
    if any(found.any() for found in commas.values()):
        with_point = number(f"replace({text}, ',', '.')")
        values = select(f"if(contains({text}, '.') AND {thousands}, 'nan', {with_point})", range(width))
    elif semicolons:  # Where cells are parted like this, a column of 77.516 and 215.646 most likely groups thousands.
        small = f"regexp_full_match({text}, '[-+]?\\d{{0,3}}')"
        kinds = select(f"if({thousands}, 2, {small}::TINYINT)::TINYINT", range(width))
        grouped = [i for i, found in kinds.items() if found.all() and (found == 2).any()]
        values |= {i: np.where(kinds[i] == 2, np.nan, values[i]) for i in grouped}
    return values, select(text, not_numeric())


def _why_no_number(cell: str) -> str:
    if not cell:
        return "is empty; fill the cell or remove the row"
    shown = of_record(repr(cell[:40]))
    if re.fullmatch(_THOUSANDS, cell):
        fix = "use decimal points only, and commas between the cells"
        return f"holds {shown}, whose mark may be a decimal mark or group thousands; {fix}"
    if cell.endswith("%"):
        return f"holds {shown}, which is in percent; save plain fractions, such as 0.95"
    return f"holds {shown}, which is not a number; mend the cell or remove the row"


def _why_unreadable(path: Path, layout: _Layout | None, error: Exception) -> str:
    if layout:
        line = layout.header_line
        try:
            for row, (line, cells) in enumerate(_records(path, layout)):
                if len(cells) != len(layout.header):
                    return (
                        f"{path}: row {row} (line {line}) has {len(cells)} cell(s), but the header has "
                        f"{len(layout.header)}; mend or remove the line, and quote cells that hold {layout.delimiter!r}"
                    )
        except csv.Error:
            return f"{path}: a quote that opens after line {line} is not closed in time; close or remove it"
    cause = re.sub(r"""["'][^"']*[/_]table["']""", "it", str(error).splitlines()[0])
    return f"{path}: is damaged or not a table ({of_record(cause)}); export it again as CSV or Parquet"
