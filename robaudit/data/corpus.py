"""Text, read one document at a time. No message quotes it, since it may be what must not leak."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from robaudit.data.table import stream_texts
from robaudit.errors import InputError
from robaudit.execution.files import visible_files
from robaudit.execution.hashing import hash_file
from robaudit.spec.extraction import CorpusSpec

_PLAIN, _JSON_LINES, _TABLES = {".txt", ".md", ".text"}, {".jsonl", ".ndjson"}, {".parquet"}
_FORMATS = ", ".join(sorted(_PLAIN | _JSON_LINES | _TABLES))


class Corpus:
    """Can be iterated many times, and is never held in memory. Documents are numbered from 0, without blank ones."""

    def __init__(self, spec: CorpusSpec) -> None:
        self.spec = spec
        self.files = _files(spec.path)
        for file in self.files:
            hash_file(file)
        if next(iter(self), None) is None:
            raise InputError(f"{spec.path}: holds no text; give at least one document")

    def __iter__(self) -> Iterator[str]:
        return (text for file in self.files for text in self._documents(file) if text and not text.isspace())

    def _documents(self, file: Path) -> Iterator[str]:
        if file.suffix.lower() in _JSON_LINES:
            for place, record in _json_lines(file):
                yield _text(record, self.spec.field, place, "name the key that holds the text with `field`")
        elif file.suffix.lower() in _TABLES:
            yield from stream_texts(file, self.spec.field)
        else:
            with _opened(file) as lines:
                yield from _split(lines, self.spec.split or ("files" if self.spec.path.is_dir() else "lines"))


@dataclass(frozen=True, repr=False)
class Canary:
    prefix: str
    secret: str
    repeats: int
    """How often the training data holds it; 0 for a control."""


def read_canaries(path: Path) -> list[Canary]:
    hash_file(path)
    canaries: dict[str, Canary] = {}
    advice = 'write each line like {"prefix": "My code is ", "secret": "042917", "repeats": 10}'
    for place, record in _json_lines(path):
        prefix, secret = _text(record, "prefix", place, advice), _text(record, "secret", place, advice)
        repeats: Any = record.get("repeats")
        if type(repeats) not in (int, float) or repeats < 0 or repeats % 1 or repeats > 2**53:
            raise InputError(f"{place}: `repeats` must be a whole number, 0 for a control; {advice}")
        if prefix + secret in canaries:
            raise InputError(f"{place}: repeats an earlier canary; list each once, with its count in `repeats`")
        canaries[prefix + secret] = Canary(prefix, secret, int(repeats))
    if not canaries:
        raise InputError(f"{path}: holds no canaries; {advice}")
    return list(canaries.values())


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        if path.exists() and path.suffix.lower() not in _PLAIN | _JSON_LINES | _TABLES:
            raise InputError(f"{path}: its ending names no known format; unpack, convert or rename it ({_FORMATS})")
        return [path]
    # A file that is skipped could hide a leak, so each must be readable.
    return [known for file in visible_files(path) for known in _files(file)]


@contextmanager
def _opened(file: Path) -> Iterator[TextIO]:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            yield lines
    except UnicodeDecodeError:
        raise InputError(f"{file}: is not UTF-8 text; save it as UTF-8") from None


def _split(lines: TextIO, split: str) -> Iterator[str]:
    if split == "files":
        yield lines.read()
    elif split == "lines":
        yield from (line.removesuffix("\n") for line in lines)
    else:
        yield from ("".join(group).removesuffix("\n") for _, group in itertools.groupby(lines, str.isspace))


def _json_lines(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with _opened(file) as lines:
        for number, line in enumerate(lines, start=1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(f"{file}:{number}: is not a JSON object; write one whole object on each line")
            yield f"{file}:{number}", record


def _text(record: dict[str, Any], key: str, place: str, advice: str) -> str:
    text = record.get(key)
    if not isinstance(text, str):
        raise InputError(f"{place}: has no string under {key!r}; {advice}")
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
