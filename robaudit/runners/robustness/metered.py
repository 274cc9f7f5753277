"""One attack through the meter on one shard: it is shown nothing else, and the judge sees only what it found."""

from functools import partial

import torch
from torch import Tensor

from robaudit.attack.queries.choice import NAMED, by_labels, by_scores
from robaudit.attack.queries.own import own_attack
from robaudit.attack.queries.search import QuerySearch
from robaudit.attack.queries.transfer import transfer
from robaudit.result.findings import Diagnostic
from robaudit.runners.robustness.plan import Case
from robaudit.threat.meter import Meter
from robaudit.threat.region import Region
from robaudit.threat.sets import place

_NO_QUERIES = (
    "no_queries_left",
    "The cap is too small to give each set and each attack a query; raise access.queries.",
)
_NOT_REPLAYED = (
    "not_replayed",
    "An input met the goal when it was queried, but not when the judge ran it again; the pipeline's rounding decides.",
)
_LEFT_EARLY = (
    "The attack left some points before their cap, because their progress showed that the remaining queries could not "
    "break them; attack.effort thorough spends the whole cap."
)


def metered_attack(case: Case, method: str, meter: Meter, broken: Tensor) -> None:
    """Attack each point on the rungs that are not proved and lie below `broken`."""
    plan, ledger, attacker = case.plan, case.ledger, case.plan.attacker
    assert attacker
    lowest = ledger.proved.clamp(min=int((case.radii == 0).sum()) if hasattr(case.set, "eps") else 0)
    judging = case.search(ledger.rungs - 1, ledger.alive, "metered", method)
    search = QuerySearch(
        meter,
        case.goal,
        _placed(case, torch.arange(len(broken), device=broken.device), (broken - 1).clamp(min=0)),
        partial(_placed, case),
        case.radii,
        lowest,
        broken.clone(),
        ledger.alive & (lowest < broken),
        attacker.examples,
        judging.generator,
        plan.scorer.for_attacks.batch,
        plan.claim.attack.effort,
    )
    search.doubt((search.open & (meter.left == 0)).nonzero()[:, 0], *_NO_QUERIES)
    try:
        if search.open.any():
            _run(case, method, search)
        search.collect()
    finally:
        for name in sorted(set(search.found_by) - {""}):
            points = torch.from_numpy(search.found_by == name).to(broken.device).nonzero()[:, 0]
            accepted = judging.propose(points, search.states[points], name, search.witnesses[points])
            search.doubt(points[~accepted], *_NOT_REPLAYED)
        ledger.unresolved |= search.doubted
        ledger.notes += search.notes
    if (search.left_early & (search.broken > lowest)).any():
        ledger.notes.append(Diagnostic(code="left_early", level="info", message=_LEFT_EARLY))


def _placed(case: Case, points: Tensor, rungs: Tensor) -> Region:
    return place(case.set, case.x[points], case.plan.pipeline.bounds, case.radii[rungs])


def _run(case: Case, method: str, search: QuerySearch) -> None:
    plan = case.plan
    assert plan.attacker
    if method == "custom" and plan.own_attack:
        own_attack(search, plan.own_attack, alone=plan.claim.attack.method == ["none"])
    elif method in NAMED:
        NAMED[method](search)
    elif plan.attacker.surrogates:
        transfer(search, plan.attacker.surrogates)
    else:
        (by_scores if search.meter.shows_scores else by_labels)(search)
