"""`robaudit.validate`: all that can be checked of a spec without auditing anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from robaudit.api.discretion import texts_of
from robaudit.api.specs import plan_zoo
from robaudit.errors import InputError
from robaudit.execution.trust import allowing_code
from robaudit.spec.audit import Spec
from robaudit.spec.claim import Claim
from robaudit.spec.data import DataSpec
from robaudit.spec.load import Source
from robaudit.spec.robustness import RobustnessClaim
from robaudit.spec.vnnlib import VnnlibClaim
from robaudit.withholding import withholding


@dataclass
class Validation:
    name: str
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problem: str | None = None


def validate(
    *specs: Source, overrides: Sequence[str] = (), device: str = "cpu", allow_code: bool = False
) -> list[Validation]:
    """For each model of the specs: check the spec and its files, run one batch, and estimate the cost."""
    results = []
    for entry in plan_zoo(specs, overrides, None):
        results.append(result := Validation(entry.name))
        try:
            if isinstance(entry.spec, InputError):
                raise entry.spec
            with allowing_code(allow_code):
                _check(entry.spec, str(device), result)
        except InputError as error:
            result.problem = str(error)
    return results


def _check(spec: Spec, device: str, result: Validation) -> None:
    from robaudit.data.predictions import read_predictions
    from robaudit.execution.executor import single_threaded
    from robaudit.execution.functions import load_function
    from robaudit.execution.inputs import named_functions, parts
    from robaudit.runners.context import Context

    if absent := [path for path in parts(spec) if isinstance(path, Path) and not path.exists()]:
        raise InputError("\n".join(f"{path}: does not exist; paths are relative to the spec's file" for path in absent))
    for reference in named_functions(spec):
        load_function(reference)
    if spec.predictions:
        result.findings.append(f"predictions: {len(read_predictions(spec.predictions).labels):,} rows")
    if device != "cpu":
        from robaudit.pipeline.device import resolve_device

        device = resolve_device(device)
    context = Context(spec, device=device)
    for claim in spec.claims:
        if isinstance(claim, RobustnessClaim):
            from robaudit.runners.robustness.estimate import estimate
            from robaudit.runners.robustness.measure import set_up

            work = set_up(claim, context, False)
            with single_threaded():
                found = estimate(work)
            batch = f"{found.right} of a batch of {found.tried} are right, at {1000 * found.seconds_a_pass:.3g} ms each"
            result.findings.append(f"{claim.name}: {found.points:,} points of shape {work.data.x.shape[1:]}; {batch}")
            result.findings.append(f"{claim.name}: {_cost(found.passes, found.seconds_a_pass)}")
            result.warnings += [note.message for note in found.notes if note.message not in result.warnings]
        elif isinstance(claim, VnnlibClaim):
            from robaudit.runners.robustness.vnnlib.estimate import estimate as estimate_properties
            from robaudit.runners.robustness.vnnlib.measure import survey

            fit = survey(claim, context)
            sizes = [f"{sum(fit['boxes']):,} box(es)", f"{sum(fit['clauses']):,} way(s) to be unsafe"]
            result.findings.append(
                f"{claim.name}: {len(claim.properties):,} property file(s), with {' and '.join(sizes)}, fit the "
                f"model's inputs of shape {tuple(fit['shape'])} and its {fit['outputs']:,} output(s)"
            )
            with single_threaded():
                cost = _cost(*estimate_properties(claim, context, sum(fit["boxes"])), "each is decided at once")
            result.findings.append(f"{claim.name}: {cost}")
        else:
            with withholding(claim.has_private_records(), known=texts_of(spec)):
                points = [(len(context.load_data(data)), data.path.name) for data in _data_of(claim, spec)]
            sizes = [f"{count:,} points of {name}" for count, name in points]
            checked = f"the pipeline takes {' and '.join(sizes)}" if sizes else "valid, and its files exist"
            result.findings.append(f"{claim.name}: {checked}; no cost is estimated for a {claim.kind} claim")


def _data_of(claim: Claim, spec: Spec) -> Iterator[DataSpec]:
    if spec.pipeline and claim.uses_pipeline(spec):
        yield from (part for part in (spec.data, *dict(claim).values()) if isinstance(part, DataSpec))


def _cost(passes: tuple[float, float] | None, seconds: float, at_best: str = "the points fall at once") -> str:
    if passes is None:
        return "the cost of a random or smoothed pipeline depends on its draws; try it on a small `sample` first"
    least, most = (f"{_duration(count * seconds)} ({float(f'{count:.2g}'):,.0f} passes)" for count in passes)
    return f"on one core, from about {least} if {at_best}, to about {most} if each takes every budget"


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 90 else (1, "s")
    return f"{max(1, round(seconds / size)):,} {unit}"
