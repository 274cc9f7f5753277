"""The `robaudit` command: parse, call the API, print, exit."""

import io
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Annotated, cast

import typer

from robaudit.cli.demo import demo
from robaudit.cli.exits import complain
from robaudit.cli.first_steps import init, schema, validate
from robaudit.cli.results import diff, report, share, verify
from robaudit.cli.run import run
from robaudit.cli.supervisor import supervised
from robaudit.cli.train import train
from robaudit.cli.usage import Commands
from robaudit.version import __version__

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(init)
app.command()(validate)
app.command()(run)
app.command()(report)
app.command()(diff)
app.command()(verify)
app.command()(share)
app.command()(train)
app.command()(demo)
app.command()(schema)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"robaudit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Audit claims about ML models: attack them, prove them, and report exactly what holds."""


def main() -> None:
    # One thread a worker: two OpenMP threads slow down many times over when another process is busy.
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    supervised(partial(app, prog_name="robaudit"), _tell_early_exit)


def _tell_early_exit(code: int) -> int:
    message = (
        f"robaudit failed: its process ended with exit code {code} before the work was done, as when a model or a "
        "library calls os._exit or exit; have it raise an exception instead"
    )
    cast(Commands, typer.main.get_command(app)).record_failure(sys.argv[1:], message)
    with suppress(OSError):
        complain(message, 4)
    return 4
