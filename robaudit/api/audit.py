"""Takes each claim of a job through measure, summarize and decide. It runs wherever the job was sent."""

import importlib
import logging
import platform
import sys
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from robaudit.api.discretion import is_public, texts_of
from robaudit.api.job import Job, luggage, open_models
from robaudit.errors import AuditError, InputError
from robaudit.execution.cost import Account, accounted
from robaudit.execution.executor import Executor, single_threaded, torch_as_at_start
from robaudit.execution.functions import describe_failure
from robaudit.execution.hashing import hash_values, recording_files
from robaudit.execution.inputs import LIBRARIES
from robaudit.execution.packing import pack, unpack
from robaudit.execution.stopping import CutShort, checkpoint, time_limit
from robaudit.execution.user_code import watching_user_code
from robaudit.execution.workers import Workers
from robaudit.result.evidence import Columns, Evidence
from robaudit.result.findings import Diagnostic, Findings, Metric
from robaudit.result.report import Check, ClaimReport, Cost
from robaudit.result.verdict import decide
from robaudit.runners import runner_for
from robaudit.runners.context import Context
from robaudit.runners.gate import Gate
from robaudit.spec.claim import DROP, Claim
from robaudit.spec.pipeline import ModelSpec
from robaudit.version import __version__
from robaudit.withholding import quoted_in, withholding

_AUDITED = ("pipeline", "language_model")
log = logging.getLogger(__name__)


@dataclass
class Audited:
    """A claim's result, and what the report has to say of how it came about."""

    claim: ClaimReport
    evidence: Evidence = field(default_factory=Evidence)
    pipeline: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    device: str | None = None
    quoted: set[str] = field(default_factory=set)
    """What the statement of a failure holds of the data."""


def audit_claims(job: Job, deliver: Callable[[Audited], None]) -> None:
    options, device = job.options, job.options.device
    if device != "cpu":
        from robaudit.pipeline.device import resolve_device

        device = resolve_device(device)
    if options.seconds and job.spec.pipeline:
        importlib.import_module("robaudit.pipeline.load")  # Loading torch is not the model's time.
    with (
        closing(Workers(options.workers, options.scheduler)) as workers,
        torch_as_at_start(),
        recording_files() as hashes,
        watching_user_code() if job.code else nullcontext(),
    ):
        if options.scheduler:
            workers.start()
        executor = Executor(workers, job.store, lambda: luggage(job.spec, hashes) if options.scheduler else None)
        context = Context(job.spec, executor, job.store, device, tried_first=job.tried_first)
        with time_limit(options.seconds):
            for claim in job.spec.claims:
                deliver(replace(_audit_or_fail(job, claim, context), hashes=dict(hashes), device=device))


def recall(job: Job) -> list[Audited] | None:
    """The whole result, if the store has it and no code has to run to know that."""
    if job.has_open_models or job.options.device != "cpu":
        return None
    results = []
    for claim in job.spec.claims:
        with recording_files() as hashes, accounted() as account:
            key = _claim_key(job, claim, "cpu", []) if _is_timeless(claim) else None
            if not key or not (stored := job.store.get(key)):
                return None
        results.append(replace(_judged(claim, _restored(claim, stored), account), hashes=hashes, device="cpu"))
    return results


def failed(claim: Claim, error: BaseException) -> Audited:
    """The result of a claim whose audit ended with this error."""
    result = ClaimReport(name=claim.name, kind=claim.kind, verdict="error", statement=str(error))
    if isinstance(error, CutShort):
        result.verdict, reason = "inconclusive", "the time limit ended the work"
        result.statement = "The work was cut short by the time limit before it established anything."
        result.diagnostics = [Diagnostic(code="cut_short", message=result.statement)]
        bars = (claim.require or {}).items()
        result.checks = [Check(metric=name, require=bar, verdict="inconclusive", reason=reason) for name, bar in bars]
    elif isinstance(error, KeyboardInterrupt):
        result.statement = "Interrupted before it was finished."
    elif isinstance(error, InputError):
        result.bad_input = True
    else:
        result.statement = f"The audit failed: {error if isinstance(error, AuditError) else describe_failure(error)}"
    return Audited(result, quoted=quoted_in(error))


def _audit_or_fail(job: Job, claim: Claim, context: Context) -> Audited:
    try:
        return _audit_claim(job, claim, context)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # such as a model's sys.exit, or a panic in Rust
        log.debug("the audit of %r failed", claim.name, exc_info=True)
        return replace(failed(claim, error), **_circumstances(context))


def _audit_claim(job: Job, claim: Claim, context: Context) -> Audited:
    context.key = _claim_key(job, claim, context.device, _identities(job, claim, context))
    context.gate = _gate(claim) if job.options.gate else None
    key = context.key if _is_timeless(claim) else None
    with accounted() as account:
        stored = key and job.store.get(key)
    if stored:
        return _judged(claim, _restored(claim, stored), account)

    checkpoint()
    runner = runner_for(claim.kind)
    if job.spec.pipeline and claim.uses_pipeline(job.spec):
        context.expect_pipeline(job.fingerprint or context.pipeline.fingerprint)  # Loading is start-up, not cost.
    discreetly = withholding(claim.has_private_records(), public=is_public(job.spec, claim), known=texts_of(job.spec))
    with single_threaded(), accounted() as account, discreetly:
        evidence = runner.measure(claim.model_copy(update={"require": None}), context)
        measured = _Measured(evidence, runner.summarize(claim, evidence), _circumstances(context))
    if key and account.keepable:
        job.store.put(key, _stored(claim, measured), account.total)
    return _judged(claim, measured, account)


def _claim_key(job: Job, claim: Claim, device: str, identities: list[Any] | None) -> str | None:
    known = claim.name in job.keys and identities is not None
    return hash_values(job.keys[claim.name], device, identities) if known else None


def _is_timeless(claim: Claim) -> bool:
    """A time that is checked has to be taken on this machine. The shards can still be reused."""
    return not any(name.startswith("latency") for name in claim.require or ())


def _identities(job: Job, claim: Claim, context: Context) -> list[Any] | None:
    """What the models are that no file settles. A factory may get its weights from anywhere."""
    if claim.name not in job.keys:
        return None
    own = job.spec.pipeline.model if job.spec.pipeline else None
    identities = [context.pipeline.fingerprint] if own and own.factory and claim.uses_pipeline(job.spec) else []
    try:
        return identities + [_identity(model) for model in open_models([None if identities else own, claim])]
    except InputError:
        return None  # The runner gives the better message.


def _identity(spec: ModelSpec) -> str:
    from robaudit.pipeline.fingerprint import hash_structure, hash_weights
    from robaudit.pipeline.load import load_model
    from robaudit.pipeline.pretrained import download

    if spec.hub:
        return download(spec.hub, spec.revision, "").name
    model = load_model(spec)
    return hash_values(hash_structure(model), hash_weights(model))


def _gate(claim: Claim) -> Gate | None:
    """None where everything is wanted: to measure, or to compare with a baseline point by point."""
    if not claim.require or any(name.endswith(DROP) for name in claim.require):
        return None

    def settled(evidence: Evidence) -> bool:
        return decide(claim, runner_for(claim.kind).summarize(claim, evidence))[0] != "inconclusive"

    # One witness, which a proof may find, can decide a small class.
    return Gate(settled, any("certified" in name or name.startswith("worst_class.") for name in claim.require))


@dataclass
class _Measured:
    evidence: Evidence
    findings: Findings
    circumstances: dict[str, Any]


def _circumstances(context: Context) -> dict[str, Any]:
    loaded = {name: str(sys.modules[name].__version__) for name in LIBRARIES if sys.modules.get(name)}
    return {
        "pipeline": next((vars(context)[key].describe() for key in _AUDITED if key in vars(context)), None),
        "versions": own_versions() | loaded,
    }


def own_versions() -> dict[str, str]:
    return {"robaudit": __version__, "python": platform.python_version()}


def _stored(claim: Claim, measured: _Measured) -> Columns:
    """With the findings, so that an unchanged audit need not even import its runner."""
    findings = vars(measured.findings) | {
        "metrics": {name: dict(metric) for name, metric in measured.findings.metrics.items()},
        "diagnostics": [dict(note) for note in measured.findings.diagnostics],
    }
    return pack([vars(measured.evidence), findings, measured.circumstances, claim.require])


def _restored(claim: Claim, stored: Columns) -> _Measured:
    fields, findings, circumstances, require = unpack(stored)
    evidence = Evidence(**fields)
    if require != claim.require:
        return _Measured(evidence, runner_for(claim.kind).summarize(claim, evidence), circumstances)
    findings["metrics"] = {name: Metric(**metric) for name, metric in findings["metrics"].items()}
    findings["diagnostics"] = [Diagnostic(**note) for note in findings["diagnostics"]]
    return _Measured(evidence, Findings(**findings), circumstances)


def _judged(claim: Claim, measured: _Measured, account: Account) -> Audited:
    evidence = measured.evidence
    verdict, checks = decide(claim, measured.findings)
    rows = next((rows for rows in (*evidence.tables.values(), *evidence.arrays.values()) if "label" in rows), None)
    result = ClaimReport(
        name=claim.name,
        kind=claim.kind,
        verdict=verdict,
        checks=checks,
        cost=account.cost,
        reused=None if account.reused == Cost() else account.reused,
        labels=(rows and hash_values([rows[name].tolist() for name in ("index", "label") if name in rows])) or None,
        **vars(measured.findings),
    )
    return Audited(result, evidence, **measured.circumstances)
