"""From the releases and the canaries to the range in which ε lies."""

import math
from dataclasses import asdict

import numpy as np

from robaudit.result.evidence import Columns, Evidence
from robaudit.result.findings import Diagnostic, Findings, Metric
from robaudit.runners.privacy.differential.releases import Releases
from robaudit.runners.privacy.differential.statement import exclusions, statement
from robaudit.spec.bars import parse_bar
from robaudit.spec.differential_privacy import DifferentialPrivacyClaim
from robaudit.stats.accounting import Accounting, account
from robaudit.stats.canary_bound import CanaryBound, audit_scores

_UNKNOWN = Accounting(0.0, math.inf, math.inf)
_NOT_PRIVATE = Accounting(math.inf, math.inf, math.inf)


def summarize(claim: DifferentialPrivacyClaim, evidence: Evidence) -> Findings:
    releases = Releases.model_validate(evidence.facts["releases"])
    accounted, doubt = _accounting(releases, claim.delta)
    bound = _canary_bound(evidence.tables["canaries"], claim) if claim.audit else None
    diagnostics = [doubt] if doubt else []
    low, high = max(accounted.lower, bound.epsilon if bound else 0.0), accounted.upper
    if low > high:
        high = math.inf
        message = (
            f"The canaries show an epsilon of at least {low:.4g}, but the mechanism accounts for {accounted.upper:.4g}:"
            " the trainer does not carry out that mechanism, so no upper bound holds."
        )
        diagnostics.insert(0, Diagnostic(code="audit_contradicts_accounting", message=message))
    elif bound and (lost := int(np.isnan(evidence.tables["canaries"]["score"]).sum())):
        high = math.inf
        message = (
            f"The audit is incomplete: {lost:,} canaries have no score, since the trained model holds or gives NaN, "
            "and they might have contradicted the mechanism; mend the model, or lower the learning rate."
        )
        diagnostics.insert(0, Diagnostic(code="canaries_lost", message=message))
    reason = diagnostics[0].message if diagnostics else "the accountant is no more precise here"
    reason = reason[0].lower() + reason[1:].rstrip(".")

    def metric(value: float, least: float, most: float) -> Metric:
        return Metric(value=value, allowed=(least, most), allowed_in_population=(least, most), reason=reason)

    rdp = max(accounted.rdp, high)
    metrics = {"epsilon": metric(high, low, high), "epsilon_rdp": metric(rdp, low, rdp)}
    if bound:
        # A failed attack proves nothing: a better one could show anything up to the upper bound.
        metrics["epsilon_lower_bound"] = metric(bound.epsilon, bound.epsilon, high)
        power = bound.refutable if math.isfinite(low) else None
        metrics["refutable_epsilon"] = Metric(
            value=power,
            allowed_in_population=None if power is None else (power, power),
            reason=reason if power is None else None,
        )
        diagnostics += _power_warnings(claim, bound)
    return Findings(
        n=releases.records or 0,
        statement=statement(claim, releases, accounted, bound),
        metrics=metrics,
        diagnostics=diagnostics,
        exclusions=exclusions(claim, releases),
        details={
            "delta": claim.delta,
            "adjacency": releases.adjacency,
            "records_per_unit": releases.records_per_unit,
            "verified": releases.record is not None and not releases.declared,
            "mechanisms": [mechanism.model_dump(mode="json", exclude_none=True) for mechanism in releases.mechanisms],
            **({"audit": asdict(bound)} if bound else {}),
        },
    )


def _accounting(releases: Releases, delta: float) -> tuple[Accounting, Diagnostic | None]:
    """The bounds, and why they are infinite or loose if they are."""
    record, mechanisms = releases.record, releases.mechanisms
    if releases.run and record is None:
        return _NOT_PRIVATE, Diagnostic(code="not_private", message="The model was trained without privacy.")
    if record and not record.private:
        message = "The run was seeded, so its noise can be subtracted: it is not private."
        return _NOT_PRIVATE, Diagnostic(code="not_private", message=message)
    if not record and not mechanisms:
        return _UNKNOWN, Diagnostic(code="no_mechanism", message="No mechanism is declared, so nothing bounds epsilon.")
    setting = delta, releases.adjacency, releases.records_per_unit
    accounted = account(mechanisms, *setting)
    if record and record.earlier:
        together = account([*record.earlier, *mechanisms], *setting)
        message = "The starting weights came from private runs, which count in full if they saw the same records."
        doubt = Diagnostic(code="earlier_runs", level="info", message=message)
        return Accounting(accounted.lower, together.upper, together.rdp), doubt
    if any(getattr(part, "sampling", "") == "shuffle" and getattr(part, "sample_rate", 1) < 1 for part in mechanisms):
        message = "Shuffled batches do not earn the Poisson epsilon; only the loose bound without sampling is known."
        return accounted, Diagnostic(code="shuffled_batches", message=message)
    if accounted.lower < 0.9 * accounted.upper:
        message = "The accounting of this mechanism is an upper bound that may be loose."
        return accounted, Diagnostic(code="loose_bound", level="info", message=message)
    return accounted, None


def _canary_bound(canaries: Columns, claim: DifferentialPrivacyClaim) -> CanaryBound:
    oversized = np.flatnonzero(canaries["oversized"])
    groups = [np.arange(len(canaries["score"])), *([oversized] if oversized.size else [])]
    return audit_scores(canaries["score"], canaries["included"], groups, claim.delta, 1 - claim.confidence)


def _power_warnings(claim: DifferentialPrivacyClaim, bound: CanaryBound) -> list[Diagnostic]:
    bar = (claim.require or {}).get("epsilon")
    if bar is None or parse_bar(bar).threshold < bound.refutable:
        return []
    message = (
        f"So many canaries cannot refute an epsilon of {bound.refutable:.3g} or more, whatever the trainer does; "
        "raise audit.canaries."
    )
    return [Diagnostic(code="too_few_canaries", message=message)]
