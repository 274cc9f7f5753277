"""Listing a folder, and writing a file so that it is either whole or absent."""

import os
import uuid
from pathlib import Path

from robaudit.errors import InputError


def visible_files(folder: Path) -> list[Path]:
    """Sorted, without hidden ones, and through links to folders too, of which data sets are often made."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}); mend or remove it")

    files: list[Path] = []
    for parent, below, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents) if below}  # A link may lead back up.
        below[:] = [name for name in below if name[0] != "." and (here / name).resolve() not in above]
        files += (here / name for name in names if name[0] != ".")
    return sorted(files, key=lambda file: file.parts)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
