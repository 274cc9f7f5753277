"""`robaudit run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robaudit.api.specs import default_out, single_spec
from robaudit.cli.exits import complain, guarded
from robaudit.execution.streams import ignore_output_errors

if TYPE_CHECKING:
    from robaudit.result.leaderboard import Member

Specs = Annotated[list[str], typer.Argument(metavar="SPEC...", help="YAML files, folders of them, or patterns.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for the results. [default: robaudit-out/NAME]")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key; repeatable.")]
Workers = Annotated[int, typer.Option(min=1, metavar="N", help="Processes that share the work, one core each.")]
Device = Annotated[str, typer.Option(metavar="D", help="cpu, cuda, cuda:N or auto.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Join a Dask cluster, like tcp://HOST:8786.")]
Cache = Annotated[Path | None, typer.Option(metavar="DIR", help="Folder for finished work. [default: OUT/.cache]")]
Resume = Annotated[bool, typer.Option("--resume", help="Reuse finished work also of a model that may have changed.")]
Gate = Annotated[bool, typer.Option("--gate", help="Stop when no verdict can change; skip proofs that no check needs.")]
TimeLimit = Annotated[str | None, typer.Option(metavar="TIME", help="For each model's audit, like 90s, 5m or 1h.")]
Baseline = Annotated[Path | None, typer.Option(metavar="DIR", help="An earlier result to compare with.")]
AllowCode = Annotated[bool, typer.Option("--allow-code", help="Load model files that can run code, such as pickles.")]


def run(
    specs: Specs,
    out: Out = None,
    overrides: Overrides = None,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    device: Device = "cpu",
    cache: Cache = None,
    resume: Resume = False,
    gate: Gate = False,
    time_limit: TimeLimit = None,
    baseline: Baseline = None,
    allow_code: AllowCode = False,
) -> None:
    """Audit the claims of one or more specs. Several models get a folder each, and a leaderboard.

    Exits 0 if every check passed, 1 if one is refuted, 2 on bad input, 3 if one is inconclusive, 4 if the audit failed.
    """
    options: dict[str, Any] = {"overrides": overrides or (), "baseline": baseline, "cache": cache, "resume": resume}
    options |= {"workers": workers, "scheduler": scheduler, "device": device, "gate": gate, "time_limit": time_limit}
    options["allow_code"] = allow_code

    def command() -> int:
        ignore_output_errors()
        spec, folder = single_spec(specs, overrides or ()), out or default_out(specs)
        return _run_one(spec, folder, options) if spec else _run_zoo(specs, folder, options)

    raise typer.Exit(guarded(command))


def _run_one(spec: Path, folder: Path, options: dict[str, Any]) -> int:
    from robaudit.api.run import run as audit

    report = audit(spec, out=folder, **options)

    from robaudit.report.terminal import show_report

    show_report(report, folder)
    for claim in report.claims:
        if claim.verdict == "error":
            complain(f"{claim.name}: {claim.statement}", report.exit_code)
    return report.exit_code


def _run_zoo(specs: list[str], folder: Path, options: dict[str, Any]) -> int:
    from robaudit.api.run_zoo import run_zoo
    from robaudit.report.leaderboard import show_leaderboard

    def tell_errors(member: "Member") -> None:
        for row in member.rows:
            if row.verdict == "error":
                complain(": ".join(filter(None, (member.name, row.claim, row.note))), member.exit_code)

    board = run_zoo(specs, out=folder, on_member=tell_errors, **options)
    show_leaderboard(board, folder)
    return board.exit_code
