"""Points from a folder of images: one subfolder for each class, or a table that gives each file's label."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from robaudit.data.images import check_pixels, geometric_start, read_image
from robaudit.data.labels import LABEL_COLUMNS, label_column
from robaudit.data.source import Source, check_keys
from robaudit.data.table import Table, column_key, is_table, read_table
from robaudit.errors import InputError
from robaudit.execution.files import visible_files
from robaudit.execution.hashing import hash_file
from robaudit.spec.data import DataSpec
from robaudit.withholding import of_record

# Some of these cannot be decoded. They are still points, which a count must not lose in silence.
_IMAGES = {f".{end}" for end in "jpg jpeg jpe jfif png bmp gif tif tiff webp ppm pgm pbm avif heic heif jp2".split()}  # noqa: SIM905
_SMALL_IMAGE, _KEPT_PIXELS = 64 * 64, 1 << 24
"""To open so small an image costs about as much as to decode it, so both are done at once if all can be kept."""
_THUMBNAILS = {"__MACOSX", "@eaDir"}
_FILE_COLUMNS = ("file", "filename", "file_name", "path", "filepath", "file_path", "image", "image_id", "name", "id")


def folder_source(spec: DataSpec, needs_labels: bool) -> Source:
    check_keys(spec, "a folder", "labels", "color", *["label_column"] * bool(spec.labels))
    labels: np.ndarray | None
    if spec.labels:
        files, labels, columns = _listed(spec.path, spec.labels, spec.label_column)
    else:
        files = _image_files(spec.path)
        files, labels = _by_class(spec.path, files) if needs_labels else (files, None)
        columns = {}
    if not files:
        raise InputError(f"{spec.path}: holds no images; name a folder of JPEG or PNG files")
    reader = _Reader(spec, files)
    columns |= {"file": np.array(files)} | ({} if labels is None else {"class": labels})
    return Source(len(files), reader.read, labels, spec.prepare[len(reader.steps) :], columns, admit=reader.admit)


class _Reader:
    def __init__(self, spec: DataSpec, files: list[str]) -> None:
        self._folder, self._files, self._color = spec.path, files, spec.color or "rgb"
        self.steps = geometric_start(spec.prepare)
        self._first: tuple[str, tuple[int, ...]] = "", ()
        self._kept: dict[int, np.ndarray] = {}

    def admit(self, rows: np.ndarray) -> None:
        small = min(_SMALL_IMAGE, _KEPT_PIXELS // len(rows))
        for row in rows.tolist():
            if (path := self._folder / self._files[row]).is_file():
                if (pixels := check_pixels(path, self._color, self.steps, small)) is not None:
                    self._kept[row] = pixels
                with suppress(InputError):
                    hash_file(path)
        for row in rows:
            if (pixels := self._pixels(row)) is not None:
                self._first = self._files[row], pixels.shape
                return
        raise InputError(
            f"{self._folder}: none of the {len(rows):,} images can be read, such as "
            f"{of_record(self._files[rows[0]])}; check the names, and that the files are whole JPEG or PNG images"
        )

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, shape = self._first
        x, unreadable = np.zeros((len(rows), *shape), np.uint8), np.zeros(len(rows), bool)
        for position, row in enumerate(rows.tolist()):
            if (pixels := self._pixels(row)) is None:
                unreadable[position] = True
            elif pixels.shape == shape:
                x[position] = pixels
            else:
                own, usual = (f"{size[1]} x {size[2]}" for size in (pixels.shape, shape))
                sizes = of_record(f"{self._files[row]} is {own} but {first} is {usual}")
                raise InputError(
                    f"{self._folder}: {sizes}; start data.prepare with steps that give one size, like "
                    "[resize: 256, center_crop: 224]"
                )
        return x, unreadable

    def _pixels(self, row: int) -> np.ndarray | None:
        if (kept := self._kept.pop(row, None)) is not None:
            return kept
        path = self._folder / self._files[row]
        return read_image(path, self._color, self.steps) if path.is_file() else None


def _image_files(folder: Path) -> list[str]:
    depth = len(folder.parts)
    files = (file.parts[depth:] for file in visible_files(folder))
    return ["/".join(parts) for parts in files if _ending(parts[-1]) in _IMAGES and _THUMBNAILS.isdisjoint(parts)]


def _ending(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _by_class(folder: Path, files: list[str]) -> tuple[list[str], np.ndarray]:
    sorted_in = [file for file in files if "/" in file]
    if len(files) > 2 * len(sorted_in):
        table = next((path.name for path in sorted(folder.iterdir()) if is_table(path)), "labels.csv")
        raise InputError(
            f"{folder}: its images have no labels; put each class in a subfolder, or name a table of files and "
            f"labels, as in `labels: {folder.name}/{table}`"
        )
    return sorted_in, np.array([file.partition("/")[0] for file in sorted_in])


def _listed(folder: Path, path: Path, named: str | None) -> tuple[list[str], np.ndarray, dict[str, np.ndarray]]:
    table = read_table(path, [*_FILE_COLUMNS, *LABEL_COLUMNS, *filter(None, [named])])
    keys = {column_key(name): name for name in table.names}
    column = next((keys[key] for key in _FILE_COLUMNS if key in keys), table.names[0])
    others = [name for name in table.names if name != column]
    if not others or _ending(column) in _IMAGES:
        raise InputError(f"{path}: needs a header and two columns; start it with the line `file,label`")
    label = others[0] if len(others) == 1 and not named else label_column(table, named)
    columns = {name.lower(): table.column(name) for name in others}
    return _files(folder, table, column), table.column(label or ""), columns


def _files(folder: Path, table: Table, column: str) -> list[str]:
    """A name may lack its ending, or its subfolder, where only one file fits it."""
    fitting: dict[str, list[str]] = {}
    present = set(_image_files(folder))
    for file in present:
        path = PurePosixPath(file.casefold())
        for name in {str(path), path.name, path.stem, str(path.with_suffix("")), *_as_number(path.stem)}:
            fitting.setdefault(name, []).append(file)
    rows: dict[str, int] = {}
    for row, cell in enumerate(table.column(column).tolist()):
        written = PurePosixPath(cell.replace("\\", "/") if isinstance(cell, str) else f"{cell:.0f}")
        written = written.relative_to(folder) if written.is_relative_to(folder) else written
        shown = of_record(repr(cell))
        if written.is_absolute() or ".." in written.parts:
            raise InputError(f"{table.place(row)}: {shown} lies outside {folder}; give names relative to that folder")
        found = [str(written)] if str(written) in present else sorted(fitting.get(str(written).casefold(), ()))
        if len(found) > 1:
            raise InputError(
                f"{table.place(row)}: {shown} may be {of_record(' or '.join(found[:2]))}; write it in full"
            )
        if rows.setdefault(found[0] if found else str(written), row) != row:
            raise InputError(f"{table.place(row)}: {shown} is listed twice; keep one row")
    return list(rows)


def _as_number(stem: str) -> list[str]:
    """A table reads the name 007 as 7."""
    return [str(int(stem))] if stem.isdecimal() else []
