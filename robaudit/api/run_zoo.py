"""`robaudit.run_zoo`: from several specs or models to a folder for each, and a leaderboard."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from robaudit.api.audit import Audited
from robaudit.api.baseline import Baseline
from robaudit.api.discretion import of_run, tell_the_rest
from robaudit.api.dispatch import run_jobs
from robaudit.api.job import Job, make_job
from robaudit.api.options import Location, Options
from robaudit.api.output import LEADERBOARDS, REPORT, OutputFolder, locked
from robaudit.api.pages import retire_pages, write_failure_pages, write_pages
from robaudit.api.publish import hash_of_spec, publish
from robaudit.api.run import failure_on_pages, retire_results
from robaudit.api.specs import Entry, plan_zoo
from robaudit.errors import ExplainedError, InputError
from robaudit.execution.functions import describe_failure
from robaudit.execution.trust import allowing_code
from robaudit.report.leaderboard import leaderboard_csv, leaderboard_html, leaderboard_markdown
from robaudit.report.step_summary import append_step_summary
from robaudit.result.leaderboard import Leaderboard, Member
from robaudit.spec.load import Source

log = logging.getLogger(__name__)


def run_zoo(
    specs: Source | Sequence[Source],
    *,
    out: Location | None = None,
    overrides: Sequence[str] = (),
    baseline: Location | None = None,
    allow_code: bool = False,
    on_member: Callable[[Member], None] = lambda member: None,
    **options: Any,
) -> Leaderboard:
    """Audit every model of some specs, folders of specs or patterns. The options are those of `robaudit.run`.

    A model that fails gets the verdict `error` and stops no other. `on_member` is called as each one ends.
    """
    sources = [specs] if isinstance(specs, str | os.PathLike | Mapping) else list(specs)
    if not sources:
        raise InputError("no spec was given, so nothing would be checked; name at least one")
    with ExitStack() as stack:
        stack.enter_context(allowing_code(allow_code))
        path = None if out is None else Path(out)
        folder = stack.enter_context(locked(path)) if path else None
        if folder:
            stack.enter_context(failure_on_pages("zoo", folder, overrides))
        try:
            zoo = _Zoo(plan_zoo(sources, overrides, path), path, overrides, on_member)
            zoo.read_baselines(baseline)  # They may be the very reports that are retired next.
        finally:
            if folder:
                retire_results(folder)
        if folder:
            retire_pages(folder, LEADERBOARDS)
            folder.set_members([entry.folder for entry in zoo.entries])
        board = zoo.audit(Options(**options))
        if folder:
            markdown = leaderboard_markdown(board)
            contents = leaderboard_csv(board), markdown.encode(), leaderboard_html(board).encode()
            folder.write_files(dict(zip(LEADERBOARDS, contents, strict=True)))
            append_step_summary(markdown)
        return board


class _Zoo:
    def __init__(
        self, entries: list[Entry], out: Path | None, overrides: Sequence[str], on_member: Callable[[Member], None]
    ) -> None:
        self.entries, self._out, self._overrides, self._on_member = entries, out, overrides, on_member
        self._baselines: dict[str, Baseline] = {}
        self._members: dict[str, Member] = {}

    def read_baselines(self, location: Location | None) -> None:
        """A model that is new has none, which leaves its checks of a drop inconclusive."""
        if location is None:
            return
        root = Path(location)
        if root.is_file() or (root / REPORT).exists():
            self._baselines = dict.fromkeys((entry.folder for entry in self.entries), Baseline.read(root))
            return
        known = [entry.folder for entry in self.entries if (root / entry.folder / REPORT).exists()]
        if not known:
            raise InputError(f"--baseline {root}: holds no report of any of these models; give an earlier run's --out")
        self._baselines = {name: Baseline.read(root, name) for name in known}

    def audit(self, options: Options) -> Leaderboard:
        ready: list[tuple[Entry, Job, dict[str, str]]] = []

        def prepare(entry: Entry, folder: OutputFolder | None) -> None:
            if folder:
                retire_results(folder)
            if isinstance(entry.spec, InputError):
                raise entry.spec
            baseline = self._baselines.get(entry.folder)
            job = make_job(entry.spec, options, folder.path if folder else None, baseline.witnesses if baseline else {})
            ready.append((entry, job, hash_of_spec(entry.source)))

        def finish(position: int, results: list[Audited]) -> None:
            entry, job, spec_hash = ready[position]
            self._guarded(entry, partial(self._publish, job, results, spec_hash))

        for entry in self.entries:
            self._guarded(entry, prepare)
        run_jobs([job for _, job, _ in ready], finish, isolated=True)
        return Leaderboard([self._members[entry.folder] for entry in self.entries])

    def _publish(
        self, job: Job, results: list[Audited], spec_hash: dict[str, str], entry: Entry, folder: OutputFolder | None
    ) -> None:
        report = publish(job, results, spec_hash, self._baselines.get(entry.folder), folder)
        if folder:
            write_pages(report, folder)
        self._members[entry.folder] = Member.of(entry.name, entry.folder, report)

    def _guarded(self, entry: Entry, step: Callable[[Entry, OutputFolder | None], None]) -> None:
        """Take a step in the model's folder. Whatever goes wrong in it is that model's result."""
        with ExitStack() as stack:
            folder = None
            try:
                folder = stack.enter_context(locked(self._out / entry.folder)) if self._out else None
                step(entry, folder)
            except Exception as error:
                log.debug("the audit of %r failed", entry.name, exc_info=True)
                message = of_run(error, self._overrides)
                tell_the_rest(str(error) if isinstance(error, ExplainedError) else describe_failure(error), message)
                code = 2 if isinstance(error, InputError) else 4
                self._members[entry.folder] = Member.failed(entry.name, entry.folder, message, code)
                if folder:
                    write_failure_pages(entry.name, message, folder)
        if entry.folder in self._members:
            self._on_member(self._members[entry.folder])
