"""A result on disk. It may come from anyone, so its paths lead nowhere outside its folder."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from robaudit.api.output import REPORT, OutputFolder, holds_results
from robaudit.errors import InputError
from robaudit.execution.hashing import hash_bytes
from robaudit.result.evidence import Evidence
from robaudit.result.report import ClaimReport, Report
from robaudit.spec.base import briefly

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Saved:
    folder: Path
    report: Report

    @classmethod
    def read(cls, location: Location) -> "Saved":
        """From an output folder, or from a report in one."""
        path = Path(location) / REPORT if Path(location).is_dir() else Path(location)
        page = path.parent / "report.md"
        if path.name == REPORT and not path.exists() and page.is_file() and holds_results(path.parent):
            raise InputError(f"{path}: there is no such file, since the last run here failed; {page} says why")
        if not path.is_file():
            raise InputError(f"{path}: there is no such file; name the folder that `robaudit run` wrote for one model")
        try:
            return cls(path.parent, Report.model_validate_json(path.read_bytes().decode("utf-8-sig")))
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path}: cannot be read as UTF-8 text ({error}); use the file as it was written"
            ) from None
        except ValidationError as error:
            problem = briefly(error.errors()[0])
            raise InputError(f"{path}: is not a report of this robaudit ({problem}); run the audit again") from None

    def claim(self, name: str) -> ClaimReport | None:
        return next((claim for claim in self.report.claims if claim.name == name), None)

    def has(self, path: str) -> bool:
        file = self.folder / path
        return file.is_file() and file.resolve().is_relative_to(self.folder.resolve())

    def file(self, claim: ClaimReport, path: str) -> bytes:
        if not self.has(path):
            fix = "use the folder as `robaudit run` wrote it, since a copy by `robaudit share` lacks private evidence"
            raise InputError(f"{self.folder / path}: is not in the report's folder; {fix}")
        content = (self.folder / path).read_bytes()
        if hash_bytes(content) != claim.evidence_hashes.get(path):
            raise InputError(f"{self.folder / path}: has changed since the report was written; run the audit again")
        return content

    def evidence(self, claim: ClaimReport, names: Collection[str] | None = None) -> Evidence:
        """All of a claim's evidence, or those of the named parts that are there."""
        paths = [
            path
            for name, path in claim.evidence.items()
            if names is None or (name in (*names, "columns") and self.has(path))
        ]
        files = {Path(path).name: self.file(claim, path) for path in paths}
        try:
            return Evidence.from_files(files)
        except Exception as error:  # whatever numpy, zipfile, csv or json make of a stranger's bytes
            raise InputError(f"{self.folder}: the evidence of {claim.name!r} cannot be read ({error})") from None


def result_folders(root: Path, *marks: str) -> list[Path]:
    """`root` and the folders below it that hold one of the named files: a zoo has one for each model."""
    found = []
    for folder, below, files in os.walk(root):
        below[:] = sorted(name for name in below if not name.startswith("."))
        if set(marks) & set(files):
            found.append(Path(folder))
    return found


def model_in(zoo: Path, model: Location) -> Path:
    """A model's folder within a zoo's. A single result stands for every model."""
    return zoo if zoo.is_file() or (zoo / REPORT).exists() else zoo / model


def without_report(zoo: Path) -> list[Path]:
    """The folders of a zoo's models whose audit failed, or never ran."""
    members = [] if (zoo / REPORT).exists() else OutputFolder(zoo).members()
    return [zoo / member.name for member in members if not (member / REPORT).exists()]


def saved_reports(location: Path) -> list[Path]:
    """The one result at `location`, or else those of the zoo there."""
    return [location] if (location / REPORT).exists() else result_folders(location, REPORT) or [location]
