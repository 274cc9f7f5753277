"""From a job's results to its report and the files in its folder."""

from collections.abc import Mapping
from pathlib import Path

from robaudit.api.audit import Audited, own_versions
from robaudit.api.baseline import Baseline
from robaudit.api.discretion import of_claim, tell_the_rest
from robaudit.api.job import Job
from robaudit.api.output import OutputFolder
from robaudit.errors import InputError
from robaudit.execution.hashing import current_hash, hash_bytes, hash_folder, hash_values
from robaudit.execution.inputs import own_code, parts
from robaudit.result.report import Report
from robaudit.result.verdict import worst
from robaudit.spec.audit import Spec
from robaudit.spec.load import Source


def hash_of_spec(source: Source) -> dict[str, str]:
    """For the report, and in no key: a comment in the file changes no result."""
    path = None if isinstance(source, Mapping) else Path(source).resolve()
    return {str(path): digest} if path and (digest := current_hash(path)) else {}


def publish(
    job: Job, results: list[Audited], spec_hash: dict[str, str], baseline: Baseline | None, folder: OutputFolder | None
) -> Report:
    """Raises InputError if bad input stopped every claim."""
    spec, claims = job.spec, [audited.claim for audited in results]
    statements = {
        audited.claim.statement: of_claim(spec, claim, audited.claim.statement, audited.quoted)
        for claim, audited in zip(spec.claims, results, strict=True)
        if audited.claim.verdict == "error"
    }
    if all(claim.bad_input for claim in claims):
        error = InputError("\n".join(statements))
        error.published = "\n".join(statements.values())
        raise error
    for whole, published in statements.items():
        tell_the_rest(whole, published)
    for audited in results:
        audited.claim.statement = statements.get(audited.claim.statement, audited.claim.statement)
        if folder and (files := audited.evidence.as_files()):
            paths = audited.claim.evidence = folder.write_evidence(audited.claim.name, files)
            audited.claim.evidence_hashes = {paths[Path(name).stem]: hash_bytes(files[name]) for name in files}
    resolved = spec.model_dump(mode="json", by_alias=True, exclude_none=True)
    report = Report(
        name=spec.name,
        verdict=worst(claim.verdict for claim in claims),
        pipeline=next((audited.pipeline for audited in results if audited.pipeline), None),
        claims=claims,
        spec=resolved,
        spec_hash=hash_values(resolved),
        seed=spec.seed,
        hashes=spec_hash | _shown(spec, {path: own for audited in results for path, own in audited.hashes.items()}),
        versions=own_versions() | {name: version for audited in results for name, version in audited.versions.items()},
        source=own_code(),
        device=results[0].device or job.options.device,
    )
    if baseline:
        report = baseline.judge(report, spec, {audited.claim.name: audited.evidence for audited in results})
    if folder:
        folder.write_report(report.model_dump_json(indent=1).encode() + b"\n", report.hashes)
    return report


def _shown(spec: Spec, hashes: dict[str, str]) -> dict[str, str]:
    """A folder of private records gets one hash, since the names or hashes of its files would list the records."""
    private = parts([claim for claim in spec.claims if claim.has_private_records()])
    for folder in (part for part in private if isinstance(part, Path) and part.is_dir()):
        if not (spec.data and spec.data.path == folder):  # Witnesses are replayed against the hashes of `data`.
            hashes = {path: digest for path, digest in hashes.items() if not Path(path).is_relative_to(folder)}
            hashes[str(folder)] = hash_folder(folder)
    return hashes
