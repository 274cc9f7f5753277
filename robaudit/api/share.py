"""`robaudit.share`: a copy of an output folder that holds no input or witness, unless the data is public."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from robaudit.api.output import LEADERBOARDS, REPORT
from robaudit.api.pages import PAGES, is_page, page_of
from robaudit.api.saved import Location, Saved, result_folders
from robaudit.errors import InputError
from robaudit.execution.files import write_atomically
from robaudit.execution.hashing import hash_values
from robaudit.result.report import Report

_WITHOUT_INPUTS = ("points.csv", "columns.json")
"""Indices, labels and answers, which is all that a later run needs of its baseline."""
_OF_THE_DATA_ALONE = ("robustness", "calibration", "federated_backdoor")
"""The other kinds keep evidence of files that `data.public` does not speak of."""
NEUTRAL_ROOT = "/audit"


def share(result: Location, to: Location) -> list[Path]:
    """Copy the reports and pages of one result or a zoo into a new folder. Returns the files, relative to it."""
    source, target = Path(result), Path(to)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target}: is not empty, and what it holds would be shared too; name a new folder")
    folders = result_folders(source, REPORT, *PAGES.values(), *LEADERBOARDS)
    files = [file.relative_to(source) for folder in folders for file in _shareable(folder) if not file.is_symlink()]
    if not files:
        raise InputError(f"{source}: holds no result; name the folder that `robaudit run` wrote")
    rewritten = {folder / name: text for folder in folders for name, text in _of_no_machine(folder).items()}
    try:
        for file in files:
            text = rewritten.get(source / file)
            write_atomically(target / file, (source / file).read_bytes() if text is None else text.encode())
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be copied ({error.strerror}); name another folder") from None
    return files


def _of_no_machine(folder: Path) -> dict[str, str]:
    """The report and its pages, with a neutral name for the inputs' folder, or else for the home folder."""
    if not (folder / REPORT).exists():
        return {}
    report = Saved.read(folder).report
    text = report.model_dump_json()
    for place, name in ((report.root, NEUTRAL_ROOT), (os.environ.get("HOME", ""), "/home")):
        if place.strip("/"):
            spelt = re.escape(json.dumps(place.rstrip("/"), ensure_ascii=False)[1:-1])
            text = re.sub(rf'(?<![\w/]){spelt}(?=[/"])', name, text)
    neutral = Report.model_validate_json(text)
    if report.spec_hash == hash_values(report.spec):  # One that was edited stays so.
        neutral.spec_hash = hash_values(neutral.spec)
    pages = {file: page_of(neutral, folder, name) for name, file in PAGES.items()}
    return pages | {REPORT: neutral.model_dump_json(indent=1) + "\n"}


def _shareable(folder: Path) -> Iterator[Path]:
    yield from filter(is_page, (folder / name for name in PAGES.values()))
    yield from filter(Path.is_file, (folder / name for name in LEADERBOARDS))
    if not (folder / REPORT).exists():
        return
    saved = Saved.read(folder)
    yield folder / REPORT
    for claim in saved.report.claims:
        whole = saved.report.is_public and claim.kind in _OF_THE_DATA_ALONE
        for path in claim.evidence.values():
            inside = saved.has(path) and ".." not in Path(path).parts and not Path(path).is_absolute()
            if inside and (whole or Path(path).name in _WITHOUT_INPUTS):
                yield folder / path
