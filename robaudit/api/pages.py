"""The formats beside report.json: written after every run, failed ones included, and again by `robaudit report`."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from robaudit.api.output import OutputFolder, numbered
from robaudit.errors import AuditError, InputError
from robaudit.report.text import MARK
from robaudit.result.report import ClaimReport, Report

if TYPE_CHECKING:
    from robaudit.report.markup import Html

PAGES = {"junit": "junit.xml", "markdown": "report.md", "html": "report.html"}


def retire_pages(folder: OutputFolder, names: Collection[str] = PAGES.values()) -> None:
    """Before anything can fail, so that no format keeps a stale pass. A page that was edited or copied is kept, under
    a name that no CI looks for."""
    foreign = []
    for path in filter(os.path.lexists, (folder.path / name for name in names)):
        try:
            if _is_listed(folder, path.name):
                path.unlink()
            elif is_page(path):
                free = (path.with_name(name) for name in numbered(f"{path.name}.previous"))
                path.rename(next(other for other in free if not os.path.lexists(other)))
            else:
                foreign.append(path.name)
        except OSError as error:
            raise InputError(f"{path}: cannot be removed ({error.strerror}); choose another --out") from None
    folder.reserve(*foreign)


def _is_listed(folder: OutputFolder, name: str) -> bool:
    try:
        folder.reserve(name)
    except InputError:
        return False
    return True


def is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(200)


def write_pages(report: Report, folder: OutputFolder, formats: Collection[str] = PAGES.keys()) -> str:
    """Returns the Markdown, for the summary of a CI step."""
    page = cache(partial(page_of, report, folder.path))
    for name in formats:
        folder.write_files({PAGES[name]: page(name).encode()})
    return page("markdown")


def page_of(report: Report, folder: Path, name: str) -> str:
    """In one of the formats. `folder` holds the evidence."""
    from robaudit.report.html.document import html
    from robaudit.report.junit import junit
    from robaudit.report.markdown import markdown

    if name == "html":
        return html(report, _pictures(report, folder))
    return junit(report) if name == "junit" else markdown(report)


def write_failure_pages(name: str, message: str, folder: OutputFolder) -> str:
    """For a run that has no report. If the folder cannot take the pages, the first failure is the one to tell."""
    from robaudit.report.markdown import markdown

    claim = ClaimReport(name="audit", kind="", verdict="error", statement=message)
    report = Report(name=name, verdict="error", claims=[claim], spec={}, seed=0, hashes={}, versions={}, device="")
    for page in PAGES:
        with suppress(InputError, AuditError):
            write_pages(report, folder, [page])
    return markdown(report)


def _pictures(report: Report, folder: Path) -> "dict[str, Html | None]":
    claims = [claim for claim in report.claims if claim.evidence.keys() & {"examples", "maps"}]
    if not (claims and report.is_public):
        return {}
    from robaudit.api.saved import Saved  # These two import numpy, which the answer to a bad spec does without.
    from robaudit.report.html.witnesses import draw_inputs

    saved = Saved(folder, report)
    return {claim.name: draw_inputs(saved.evidence(claim, ["examples", "maps", "points"])) for claim in claims}
