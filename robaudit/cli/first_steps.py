"""`robaudit init`, `validate` and `schema`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robaudit.cli.exits import complain, guarded
from robaudit.cli.run import AllowCode, Device, Overrides, Specs
from robaudit.errors import InputError
from robaudit.report.text import printable
from robaudit.spec.document import parse_document

if TYPE_CHECKING:
    from robaudit.api.validate import Validation


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A file or folder, nets.py:build, a hub id, or a URL.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A folder of images, a table, or a file of arrays.")],
    to: Annotated[Path, typer.Option("--to", "--out", metavar="FILE", help="The spec to write.")] = Path("audit.yaml"),
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A checkpoint or a training manifest, for nets.py:build.")
    ] = None,
    arguments: Annotated[
        list[str] | None, typer.Option("--arg", metavar="KEY=VALUE", help="An argument of nets.py:build; repeatable.")
    ] = None,
    labels: Annotated[str | None, typer.Option(metavar="FILE|COLUMN", help="Where the labels are.")] = None,
    allow_code: AllowCode = False,
) -> None:
    """Write a commented spec for a first audit, on a random sample, and try one batch of it."""

    def command() -> int:
        from robaudit.api.init import init as write_spec

        args = dict(map(_argument, arguments or ()))
        code = _show(write_spec(model, data, to=to, weights=weights, args=args, labels=labels, allow_code=allow_code))
        step = "Mend that, and then: robaudit validate" if code else "Check its guesses, and then: robaudit run"
        print(printable(f"Wrote {to}. {step} {shlex.quote(str(to))}{' --allow-code' * allow_code}"))
        return code

    raise typer.Exit(guarded(command))


def _argument(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):
        raise InputError(f"--arg {text}: expected KEY=VALUE, like num_classes=10")
    return key, parse_document(value, f"--arg {text}").value


def validate(
    specs: Specs,
    overrides: Overrides = None,
    device: Device = "cpu",
    allow_code: AllowCode = False,
) -> None:
    """Check specs, their files and one batch, and estimate the cost. Nothing is audited or written.

    Exits 0 if all are valid, 2 on bad input.
    """

    def command() -> int:
        from robaudit.api.validate import validate as check

        return max(map(_show, check(*specs, overrides=overrides or (), device=device, allow_code=allow_code)))

    raise typer.Exit(guarded(command))


def schema() -> None:
    """Print the JSON Schema of a spec, for an editor's completion and checks."""
    from robaudit.spec.schema import spec_schema

    print(json.dumps(spec_schema(), indent=1))


def _show(result: "Validation") -> int:
    print(printable(f"{result.name}: {'not valid' if result.problem else 'valid'}"))
    for line in result.findings:
        print(printable(f"  {line}"))
    for warning in result.warnings:
        complain(f"  {warning}", 0)
    return complain(result.problem, 2) if result.problem else 0
