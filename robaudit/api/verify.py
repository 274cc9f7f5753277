"""`robaudit.verify`: checks a result without trusting its author, and says what it could not check."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from robaudit.api.baseline import Baseline
from robaudit.api.recount import recount
from robaudit.api.saved import Location, Saved
from robaudit.errors import InputError
from robaudit.execution.executor import single_threaded, torch_as_at_start
from robaudit.execution.hashing import current_hash, hash_folder, hash_values, recording_files
from robaudit.execution.trust import allowing_code
from robaudit.result.evidence import Evidence
from robaudit.result.report import ClaimReport
from robaudit.result.verdict import worst
from robaudit.result.verification import Verification
from robaudit.runners.context import Context
from robaudit.spec.audit import AnyClaim, Spec
from robaudit.spec.claim import DROP, Claim
from robaudit.spec.load import load
from robaudit.spec.robustness import RobustnessClaim
from robaudit.spec.vnnlib import VnnlibClaim
from robaudit.version import __version__

_PROBLEMS_SHOWN = 8
_WITHOUT_CODE = ("path", "architecture", "weights")
"""A model given by these keys alone is data. Any other key needs the verifier's leave, whatever it may come to mean."""
_ON_TRUST = {
    "robustness": "No attack or proof was run again, so undecided and certified points stand on the author's word.",
    "vnnlib": "No attack or proof was run again, so properties that hold stand on the author's word.",
    "calibration": "The stored scores were not computed again from the model or its predictions.",
    "membership": "The stored attack scores were not computed again, and no shadow model was trained.",
    "extraction": "The language model was not run: samples, continuations and ranks stand as stored.",
    "differential_privacy": "The accounting was done again, but not whether training followed that mechanism.",
    "federated_backdoor": "No training was run again: each round's counts stand as stored.",
}
_ALWAYS_ON_TRUST = "Costs, times and the other formats of the report; `robaudit report` renders those again."


def verify(
    result: Location, *, allow_code: bool = False, root: Location | None = None, baseline: Location | None = None
) -> Verification:
    """Check the hashes of a saved result, count its metrics again and replay its witnesses.

    Code that the report names runs only with `allow_code`. `root` is where the folder that held all the inputs lies
    now. With the `baseline` of the run, its drops are counted again too.
    """
    saved = Saved.read(result)
    verifier = _Verifier(saved, allow_code, root, Baseline.read(baseline) if baseline else None)
    verifier.check_report()
    verifier.check_inputs()
    with torch_as_at_start(), single_threaded(), allowing_code(allow_code):
        for stated in saved.report.claims:
            verifier.check_claim(stated)
    kinds = dict.fromkeys(claim.kind for claim in saved.report.claims)
    verifier.found.on_trust += [*(_ON_TRUST[kind] for kind in kinds if kind in _ON_TRUST), _ALWAYS_ON_TRUST]
    return verifier.found


@dataclass
class _Verifier:
    saved: Saved
    allow_code: bool
    root: Location | None
    baseline: Baseline | None
    found: Verification = field(default_factory=Verification)
    inputs_changed: bool = False
    context: Context | None = None

    def __post_init__(self) -> None:
        report = self.saved.report
        self.old_root = report.root
        self.spec: dict[str, Any] = self._moved(report.spec)
        self.hashes = {self._moved(path): digest for path, digest in report.hashes.items()}

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._moved(item) for item in value]
        if self.root and self.old_root and isinstance(value, str) and Path(value).is_relative_to(self.old_root):
            return str(Path(self.root).resolve() / Path(value).relative_to(self.old_root))
        return value

    def check_report(self) -> None:
        report, found = self.saved.report, self.found
        asked = [(entry.get("name"), entry.get("kind")) for entry in report.spec.get("claims", ())]
        agreements = {
            "the resolved spec has changed since the audit": hash_values(report.spec) == report.spec_hash,
            "the claims are not those of the spec": asked and asked == [(one.name, one.kind) for one in report.claims],
            "the name or the seed is not the spec's": report.spec.get("seed") == report.seed
            and report.spec.get("name") == report.name,
            "the verdict is not the worst of the claims'": worst(one.verdict for one in report.claims)
            == report.verdict,
        }
        found.problems += [f"In the report, {problem}." for problem, agrees in agreements.items() if not agrees]
        if all(agreements.values()):
            found.checked.append("The resolved spec has its hash, and the verdict follows from those of its claims.")
        if (version := report.versions.get("robaudit")) != __version__:
            found.on_trust.append(f"robaudit {version} wrote the report; {__version__} may count it otherwise.")

    def check_inputs(self) -> None:
        now = {
            path: hash_folder(Path(path)) if Path(path).is_dir() else current_hash(Path(path)) for path in self.hashes
        }
        absent = [path for path, digest in now.items() if digest is None]
        changed = [path for path, digest in now.items() if digest not in (None, self.hashes[path])]
        self.inputs_changed = bool(changed)
        self.found.problems += [f"{path} has changed since the audit." for path in changed[:_PROBLEMS_SHOWN]]
        if absent:
            self.found.skipped.append(
                f"{len(absent):,} of {len(self.hashes):,} input files cannot be read, such as {absent[0]}; "
                f"if {self.old_root} lies elsewhere now, name that folder with --root."
            )
        if same := len(self.hashes) - len(absent) - len(changed):
            self.found.checked.append(f"{same:,} of {len(self.hashes):,} input files have their hashes.")

    def check_claim(self, stated: ClaimReport) -> None:
        found, name = self.found, stated.name
        if stated.verdict == "error":
            found.skipped.append(f"{name}: its audit failed, so there is nothing to check.")
            return
        if stated.verdict == "inconclusive" and not (stated.metrics or stated.evidence):
            found.skipped.append(f"{name}: its audit ran out of time, so there is nothing to check.")
            return
        try:
            evidence = self.saved.evidence(stated)
        except InputError as error:
            found.problems.append(f"{name}: {error}.")
            return
        try:
            claim: Claim = TypeAdapter(AnyClaim).validate_python(self._moved(self.saved.report.asked(stated)))
        except ValidationError as error:
            found.skipped.append(f"{name}: the claim is not valid here ({error.errors()[0]['msg']}).")
            return
        try:
            self._recount(claim, stated, evidence)
            if isinstance(claim, RobustnessClaim | VnnlibClaim):
                self._replay(claim, evidence)
        except (LookupError, ValueError, TypeError, AssertionError) as error:
            found.problems.append(f"{name}: the evidence does not fit the claim ({type(error).__name__}: {error}).")

    def _recount(self, claim: Claim, stated: ClaimReport, evidence: Evidence) -> None:
        found, name = self.found, stated.name
        again = recount(claim, self.saved.report, stated, evidence, self.baseline)
        found.problems += [f"{name}: {problem}." for problem in again.problems[:_PROBLEMS_SHOWN]]
        found.skipped += [f"{name}: {doubt}." for doubt in again.skipped]
        found.on_trust += [f"{name}: {note}" for note in again.on_trust]
        on_word = [key for key in stated.metrics if key.endswith(DROP) and stated.baseline and not self.baseline]
        if not again.problems:
            words = "" if again.on_trust else ", statement"
            found.checked.append(
                f"{name}: its {len(stated.evidence)} evidence file(s) have their hashes, and give the same "
                f"{len(stated.metrics) - len(on_word)} metrics{words} and verdict."
            )
        if stated.baseline and not self.baseline:
            decides = any(check.metric.endswith(DROP) for check in stated.checks)
            notes = found.skipped if decides else found.on_trust
            notes.append(f"{name}: the comparison with the baseline was not made again; name it with --baseline.")

    def _replay(self, claim: RobustnessClaim | VnnlibClaim, evidence: Evidence) -> None:
        found, name = self.found, claim.name
        if evidence.facts["pipeline"] != self.saved.report.pipeline:
            found.problems.append(f"{name}: the report's pipeline is not the one that the evidence describes.")
        try:
            with recording_files() as read:
                context = self._context()
                if isinstance(claim, VnnlibClaim):
                    from robaudit.runners.robustness.vnnlib.replay import replay_counterexamples

                    replayed = replay_counterexamples(claim, context, evidence)
                else:
                    from robaudit.runners.robustness.replay import replay

                    replayed = replay(claim, context, evidence)
        except InputError as error:
            found.skipped.append(f"{name}: no witness was replayed: {error}.")
            return
        strangers = [path for path, digest in read.items() if self.hashes.get(path) != digest]
        problems = [*replayed.problems, *(f"the report has no matching hash of {path}" for path in strangers)]
        found.problems += [f"{name}: {problem}." for problem in problems]
        found.skipped += [f"{name}: {doubt}." for doubt in replayed.doubts]
        if not (problems or replayed.doubts):
            clean = f", and the pipeline gives the same {replayed.clean:,} clean answers" if replayed.clean else ""
            found.checked.append(f"{name}: all {replayed.witnesses:,} witnesses are in the set and succeed{clean}.")
        if isinstance(claim, VnnlibClaim):
            return
        if not replayed.clean and not problems:
            found.on_trust.append(f"{name}: the draws on the clean inputs were not made again.")
        if claim.access.level != "white_box":
            found.on_trust.append(f"{name}: that the witnesses were found within the attacker's queries.")

    def _context(self) -> Context:
        if self.inputs_changed:
            raise InputError("an input file has changed")
        if self.context is None:
            spec = load(Spec, self.spec)
            assert spec.pipeline
            given = spec.pipeline.model.model_dump(exclude_defaults=True, exclude=set(_WITHOUT_CODE))
            if given and not self.allow_code:
                what = spec.pipeline.model.factory or ", ".join(given)
                raise InputError(f"the model needs code ({what}); read it, and give --allow-code if you trust it")
            self.context = Context(spec)
        return self.context
