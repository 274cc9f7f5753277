"""`robaudit.run`: from a spec to a report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robaudit.api.discretion import of_run
from robaudit.api.live import holding, name_live_inputs
from robaudit.api.options import Location, Options
from robaudit.api.output import LEADERBOARDS, OutputFolder, holds_results, locked
from robaudit.api.pages import retire_pages, write_failure_pages, write_pages
from robaudit.errors import InputError
from robaudit.execution.trust import allowing_code
from robaudit.report.step_summary import append_step_summary
from robaudit.result.report import Report
from robaudit.spec.audit import Spec
from robaudit.spec.load import Source, read_source, validate
from robaudit.spec.zoo import is_zoo

if TYPE_CHECKING:
    from robaudit.api.audit import Audited
    from robaudit.api.baseline import Baseline


def run(
    spec: Source,
    *,
    model: Any = None,
    data: Any = None,
    out: Location | None = None,
    overrides: Sequence[str] = (),
    workers: int = 1,
    scheduler: str | None = None,
    device: str = "cpu",
    cache: Location | None = None,
    resume: bool = False,
    gate: bool = False,
    time_limit: float | str | None = None,
    baseline: Location | None = None,
    allow_code: bool = False,
) -> Report:
    """Audit the claims of a spec, which is a YAML file or a mapping. The options are those of `robaudit run`.

    `model` is a torch module to audit in place of `pipeline.model`; it is left as it is. `data` stands in place of
    `data.path`: (x, y), a mapping of x, y and other columns, or a torch Dataset of pairs.

    With `out`, the report and its evidence are also written to that folder. `overrides` are `KEY=VALUE` texts, as for
    `--set`; `time_limit` is seconds or a text like "5m". Raises InputError if the spec is bad, or if bad input stops
    every claim; a claim that fails beside others has the verdict `error`.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(locked(Path(out))) if out is not None else None
        if folder:
            name = "audit" if isinstance(spec, Mapping) else Path(spec).stem
            stack.enter_context(failure_on_pages(name, folder, overrides))
        try:
            earlier = read_baseline(baseline)  # It may be the very report that is retired next.
        finally:
            if folder:
                retire_results(folder)
        options = Options(workers, scheduler, device, cache, resume, gate, time_limit)
        stack.enter_context(allowing_code(allow_code))
        checked = _checked(spec, overrides, model, data)
        if folder:
            folder.prepare()
        checked = stack.enter_context(
            holding(checked, model, data, options.cache_folder(folder.path if folder else None))
        )
        return _audit(spec, checked, options, earlier, folder)


def read_baseline(location: Location | None, model: str = "") -> "Baseline | None":
    if location is None:
        return None
    from robaudit.api.baseline import Baseline

    return Baseline.read(location, model)


def retire_results(folder: OutputFolder) -> None:
    """Whatever an earlier run left here, of one model or of a zoo, so that no failure leaves a stale pass."""
    with ExitStack() as steps:  # Each is taken, last first, even if another fails.
        for member in folder.members():
            steps.callback(_retire_member, member)
        steps.callback(retire_pages, folder, [name for name in LEADERBOARDS if folder.has_written(name)])
        steps.callback(retire_pages, folder)
        steps.callback(folder.retire_report)


def _retire_member(path: Path) -> None:
    with locked(path) as folder:
        retire_results(folder)


def record_failure(out: Path, message: str) -> None:
    """For a run that could not start. A folder that holds no result is left alone."""
    if holds_results(out):
        with locked(out) as folder:
            retire_results(folder)
            append_step_summary(write_failure_pages("audit", message, folder))


@contextmanager
def failure_on_pages(name: str, folder: OutputFolder, overrides: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not folder.has_report:
            message = "Interrupted." if isinstance(error, KeyboardInterrupt) else of_run(error, overrides)
            append_step_summary(write_failure_pages(name, message, folder))
        raise


def _checked(source: Source, overrides: Sequence[str], model: Any, data: Any) -> Spec:
    document, beside = read_source(Spec, source, overrides)
    name_live_inputs(document, model, data)
    if is_zoo(document, beside):
        raise InputError(f"{document.source}: names several models; audit them with robaudit.run_zoo")
    return validate(Spec, document, beside)


def _audit(
    source: Source, spec: Spec, options: Options, baseline: "Baseline | None", folder: OutputFolder | None
) -> Report:
    # Only now: a bad spec is answered without loading numpy or torch.
    from robaudit.api.dispatch import run_jobs
    from robaudit.api.job import make_job
    from robaudit.api.publish import hash_of_spec, publish

    job = make_job(spec, options, folder.path if folder else None, baseline.witnesses if baseline else {})
    spec_hash, reports = hash_of_spec(source), []

    def finish(_: int, results: list["Audited"]) -> None:
        reports.append(publish(job, results, spec_hash, baseline, folder))
        if folder:
            append_step_summary(write_pages(reports[0], folder))

    run_jobs([job], finish, isolated=False)
    return reports[0]
