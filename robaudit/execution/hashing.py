"""Content hashes, and the record of which files an audit read."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from stat import S_ISCHR, S_ISFIFO
from typing import Any

from robaudit.errors import InputError
from robaudit.execution.files import visible_files
from robaudit.execution.link import as_named

_COARSEST_TICK = 2.0
_files_read: ContextVar[dict[str, str] | None] = ContextVar("files_read", default=None)


@contextmanager
def recording_files() -> Iterator[dict[str, str]]:
    """Collect the hash, by path, of each file that the block passes to `hash_file`."""
    files: dict[str, str] = {}
    token = _files_read.set(files)
    try:
        yield files
    finally:
        _files_read.reset(token)


def files_read() -> dict[str, str] | None:
    """The record that is open."""
    return _files_read.get()


def record_files(hashes: dict[str, str]) -> None:
    if (files := _files_read.get()) is not None:
        for path, digest in hashes.items():
            files[path] = digest if files.get(path, digest) == digest else "changed during the audit"


def hash_file(path: Path) -> str:
    try:
        stat = path.stat()
        if S_ISFIFO(stat.st_mode) or S_ISCHR(stat.st_mode):  # It would be read for ever, or be empty the second time.
            raise InputError(f"{path}: is a pipe or a device; save its content as a file")
        digest = _digest(path, stat)
    except OSError as error:
        advice = "check the path, which is relative to the spec's file"
        raise InputError(f"{path}: cannot be read ({error.strerror}); {advice}") from None
    record_files({as_named(str(path)): digest})
    return digest


def hash_source(path: Path) -> str:
    """Of a file; or of a folder's listing, which says which file each row number stands for."""
    if not path.is_dir():
        return hash_file(path)
    files = filter(Path.is_file, visible_files(path))
    return hash_values([[file.relative_to(path).as_posix(), file.stat().st_size] for file in files])


def hash_folder(folder: Path) -> str:
    """Of the names and contents of all its files, as one hash that shows none of them."""
    return hash_values([[file.relative_to(folder).as_posix(), current_hash(file)] for file in visible_files(folder)])


def current_hash(path: Path) -> str | None:
    """Without a record, and None for what is no readable file."""
    try:
        return _digest(path, path.stat()) if path.is_file() else None
    except OSError:
        return None


def _digest(path: Path, stat: os.stat_result) -> str:
    """A zoo's models share their data, which is hashed once. A file that is very new could change within one tick."""
    state = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    settled = time.time() - stat.st_ctime > _COARSEST_TICK
    return _digest_at(path, state) if settled else _digest_at.__wrapped__(path, state)


@lru_cache(maxsize=1 << 17)
def _digest_at(path: Path, state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


def hash_bytes(content: bytes) -> str:
    """What `hash_file` gives for a file of this content."""
    return "sha256:" + hashlib.sha256(content).hexdigest()


def hash_values(*values: Any) -> str:
    """One hash of JSON values, bytes, paths, pydantic models and numpy arrays, however nested."""
    return "sha256:" + hashlib.sha256(json.dumps(values, sort_keys=True, default=_as_json).encode()).hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if value.shape == ():
        return value.item()
    return {"dtype": value.dtype.str, "shape": value.shape, "data": hashlib.sha256(value.ravel().data).hexdigest()}
