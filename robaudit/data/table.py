"""The one reader of tables: Parquet, and delimited text as people and spreadsheets save it."""

import csv
import itertools
import re
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from robaudit.data import cells as sql
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_file
from robaudit.spec.base import suggest
from robaudit.withholding import of_record

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_COLUMNS = 25_000
MAX_LINE = 2_000_000
"""Characters. duckdb drops a line that is larger than its buffer, and says nothing."""
_PIECE = 1 << 18
_STREAMED_ROWS = 256
_SAMPLE_LINES = 100
_DELIMITERS = "\t;|,"  # On a tie the comma loses, since it may be a decimal mark.
_NOTHING = r'(?:(?:[^\S\n]|[,;|]|"")*|```\w*[^\S\n]*)'
_BLANK = re.compile(rf"{_NOTHING}\n?")
_BLANK_LINE = re.compile(rf'\n(?=[\s,;|"`]){_NOTHING}(?=\n)')  # The first look ahead is only for speed.
_NUMBER_OR_EMPTY = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?|")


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
    words: list[int]
    """The columns that hold text in one of the first rows."""


@dataclass(frozen=True)
class Table:
    """Rows count from 0 and leave out blank lines. Columns go by their names as written, without outer spaces."""

    path: Path
    values: dict[str, np.ndarray]
    """Every column as float64, with NaN wherever a cell is no number."""
    texts: dict[str, np.ndarray]
    """The cells, as strings, of each column in which some cell is no number. An empty cell is ""."""
    layout: _Layout | None = None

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
    hash_file(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # Under a wrong separator, a line is one cell.
    with _explained(path):
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        layout = None if is_parquet else _find_layout(path, {column_key(name) for name in expected})
    with _explained(path, layout), sql.connection() as (db, alias):
        header, scan = (layout.header, _open_text(path, alias, layout)) if layout else _open_parquet(db, path, alias)
        values, texts = sql.fetch(db, scan)
    if not len(values[0]):
        raise _no_rows(path)
    kept = {i: name or f"unnamed_{i}" for i, name in enumerate(header) if name or i not in texts or any(texts[i])}
    _check_unique(path, kept.values())
    named_texts = {name: texts[i] for i, name in kept.items() if i in texts}
    return Table(path, {name: values[i] for i, name in kept.items()}, named_texts, layout)


def stream_texts(path: Path, name: str) -> Iterator[str]:
    """One column of a Parquet file, of which only a few rows are in memory at a time."""
    with _explained(path), sql.connection() as (db, alias):
        header, scan = _open_parquet(db, path, alias)
        _check_unique(path, filter(None, header))
        position = header.index(Table(path, dict.fromkeys(header, np.empty(0)), {}).find(name))
        source = scan.blocks[position // sql.BLOCK]
        if not (first := db.execute(f"SELECT typeof(c{position}) FROM {source} LIMIT 1").fetchall()):
            raise _no_rows(path)
        if first != [("VARCHAR",)]:
            raise InputError(
                f"{path}: the column {name!r} holds lists, bytes or numbers, not text; save each document as the one "
                "string that the model saw"
            )
        db.execute(f"SELECT {sql.as_text(f'c{position}')} FROM {source}")
        while rows := db.fetchmany(_STREAMED_ROWS):
            yield from (text for (text,) in rows)


@contextmanager
def _explained(path: Path, layout: _Layout | None = None) -> Iterator[None]:
    import duckdb  # slow to import

    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f'{path}: is not UTF-8 text; save it as "CSV UTF-8"') from None
    except duckdb.OutOfMemoryException:
        raise InputError(f"{path}: is larger than the free memory; save fewer rows, or an .npy file") from None
    except (duckdb.Error, csv.Error) as error:
        raise InputError(_why_unreadable(path, layout, error)) from None


def _no_rows(path: Path) -> InputError:
    return InputError(f"{path}: has a header but no rows; export it again")


def _check_unique(path: Path, names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}: two columns are named {of_record(repr(twice[0]))}; rename one")


def _lines(path: Path, after: int = 0) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with path.open(encoding="utf-8-sig") as file:
        lines = iter(partial(file.readline, MAX_LINE + 1), "")
        for number, line in itertools.islice(enumerate(lines, 1), after, None):
            if len(line) > MAX_LINE:
                raise InputError(f"{path}: line {number} passes the limit of {MAX_LINE:,} characters; save as Parquet")
            if not _BLANK.fullmatch(line):
                yield number, line


def _pieces(path: Path, after: int) -> Iterator[str]:
    """What `_lines` gives, many lines at a time."""
    with path.open(encoding="utf-8-sig") as file:
        deque(itertools.islice(file, after), 0)
        while piece := file.read(_PIECE) + file.readline(MAX_LINE + 1):
            if len(piece) - 1 - piece.rfind("\n", 0, -1) > MAX_LINE:
                deque(_lines(path, after), 0)  # It refuses that line, by its number.
            yield _BLANK_LINE.sub("", "\n" + piece + "\n" * (piece[-1] != "\n"))[1:]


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
    width, rows = shapes[delimiter][0], [list(map(str.strip, row)) for row in split[delimiter]]
    _check_width(path, width)
    position = _header_position(rows, width, expected)
    header, line = rows[position], sample[position][0]
    if all(map(_NUMBER_OR_EMPTY.fullmatch, header)) and not expected & set(header):
        raise InputError(f"{path}: line {line} holds numbers where the column names should be; add a header line")
    if len(header) == width - 1 and not any(row[-1] for row in rows if len(row) == width):
        header.append("")  # Some writers end each row, but not the header, with a separator.
    words = [i for i, cell in enumerate(rows[-1][: len(header)]) if not _NUMBER_OR_EMPTY.fullmatch(cell)]
    return _Layout(delimiter, header, line, words)


def _check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{path}: has {width:,} columns, and the limit is {MAX_COLUMNS:,}; save it as .npz")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _header_position(rows: list[list[str]], width: int, expected: set[str]) -> int:
    """The first line that has an expected name, or else the first that names every column in use."""
    last = next(row for row in reversed(rows) if len(row) == width)
    used = [i for i, cell in enumerate(last) if cell and i]  # pandas leaves its index column without a name

    def complete(i: int) -> bool:
        return len(rows[i]) <= width and all(j < len(rows[i]) and rows[i][j] for j in used)

    def known() -> Iterator[int]:
        return (i for i, row in enumerate(rows) if expected and not expected.isdisjoint(map(column_key, row)))

    # Failing that, a line with an expected name is the header even if it is too short, which the rows then show.
    return next(itertools.chain(filter(complete, known()), known(), filter(complete, range(len(rows)))))


def _open_text(path: Path, copy: Path, layout: _Layout) -> sql.Scan:
    """duckdb reads a copy, as it refuses mixed line ends. Each block has its own, so that no cell is parsed twice."""
    width, size, commas = len(layout.header), sql.BLOCK, False
    blocks = {copy.with_name(f"{start}_{copy.name}"): range(start, width)[:size] for start in range(0, width, size)}
    sign_of_commas = '"' if layout.delimiter == "," else ","
    with ExitStack() as stack:
        files = [stack.enter_context(file.open("w", encoding="utf-8", newline="\n")) for file in blocks]
        if len(files) == 1:
            for piece in _pieces(path, layout.header_line):
                files[0].write(piece)
                commas |= sign_of_commas in piece
        else:
            lines = (line for _, line in _lines(path, layout.header_line))
            writers = [csv.writer(file, delimiter=layout.delimiter, lineterminator="\n") for file in files]
            for cells in csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=True):
                if len(cells) < width or any(cells[width:]):
                    raise InputError(_why_unreadable(path, layout, ValueError("its rows differ in length")))
                commas |= "," in "".join(cells)
                for writer, block in zip(writers, blocks.values(), strict=True):
                    writer.writerow(cells[block.start : block.stop])
    words = set(layout.words)

    def sources(others: str) -> list[str]:
        return [
            f"read_csv({sql.quoted(file)}, auto_detect = false, header = false, comment = '', quote = '\"', "
            f"escape = '\"', delim = {sql.quoted(layout.delimiter)}, "
            f"columns = { {f'c{i}': 'VARCHAR' if i in words else others for i in block} })"
            for file, block in blocks.items()
        ]

    return sql.Scan(sources("VARCHAR"), width, commas, layout.delimiter == ";", layout.words, sources("DOUBLE"))


def _open_parquet(db: "DuckDBPyConnection", path: Path, link: Path) -> tuple[list[str], sql.Scan]:
    """With the columns' names."""
    link.symlink_to(path.absolute())
    names = [name.strip() for name in db.read_parquet(str(link)).columns]
    _check_width(path, len(names))
    listed = [f"#{i + 1} AS c{i}" for i in range(len(names))]
    blocks = [
        f"(SELECT {', '.join(listed[start : start + sql.BLOCK])} FROM read_parquet({sql.quoted(link)}))"
        for start in range(0, len(names), sql.BLOCK)
    ]
    return names, sql.Scan(blocks, len(names))


def _why_no_number(cell: str) -> str:
    if not cell:
        return "is empty; fill the cell or remove the row"
    shown = of_record(repr(cell[:40]))
    if re.fullmatch(sql.THOUSANDS, cell):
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
