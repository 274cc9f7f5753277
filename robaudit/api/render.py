"""`robaudit.render`: the pages of a saved result, made again."""

from collections.abc import Collection

from robaudit.api.output import locked
from robaudit.api.pages import PAGES, retire_pages, write_pages
from robaudit.api.saved import Location, Saved
from robaudit.errors import InputError
from robaudit.result.report import Report
from robaudit.spec.base import suggest


def render(result: Location, formats: Collection[str] = PAGES.keys()) -> Report:
    """Write `junit`, `markdown` or `html` beside a report.json, from it and its evidence alone."""
    formats = [formats] if isinstance(formats, str) else formats
    for name in formats:
        if name not in PAGES:
            raise InputError(f"{name!r} is not a format; {suggest(name, PAGES)}")
    saved = Saved.read(result)
    if formats:
        with locked(saved.folder) as folder:
            retire_pages(folder, [PAGES[name] for name in formats])
            write_pages(saved.report, folder, formats)
    return saved.report
