"""The report's details: every defence against every attacker, on the same splits and seeds."""

from collections import defaultdict
from typing import Any

import numpy as np

from robaudit.result.evidence import Evidence
from robaudit.runners.federated.plan import attacker_name
from robaudit.runners.federated.results import HOLDS_FROM, Result, attacked, unattacked
from robaudit.spec.federated import FederatedClaim

_FIGURES = ("backdoor_accuracy", "validation_accuracy", "base_class_accuracy")
_MAP_SIZE = (12, 24)


def compare(claim: FederatedClaim, evidence: Evidence, results: list[Result]) -> dict[str, Any]:
    """Where a defence is null, it is the control: plain FedAvg."""
    groups = defaultdict(list)
    for result in results:
        groups[result.run.defense, result.run.attacker].append(result)
    worst = [unattacked(results, 0), *(worst_run(attacked(results, name)) for name in (None, *claim.defenses))]
    return {
        "defenses": list(claim.defenses),
        "table": [_cell(claim, group) for group in groups.values()],
        "worst_runs": [_course(result, evidence) for result in worst if result],
    }


def worst_run(runs: list[Result]) -> Result | None:
    """Of those that reached the last round, the one with the strongest backdoor."""
    return max((run for run in runs if not run.diverged), key=lambda run: run.last("backdoor_count"), default=None)


def _names(result: Result) -> dict[str, Any]:
    return {"defense": result.run.defense, "attacker": attacker_name(result.run.attacker)}


def _cell(claim: FederatedClaim, seeds: list[Result]) -> dict[str, Any]:
    finished, is_attacked = [result for result in seeds if not result.diverged], seeds[0].run.attacker
    cell = _names(seeds[0]) | {"diverged": len(seeds) - len(finished)}
    cell["doubts"] = [result.doubt for result in seeds if is_attacked and result.doubt]
    if finished:
        cell |= {figure: _spread([result.last(figure) for result in finished]) for figure in _FIGURES}
        if is_attacked and (last := claim.backdoor.last_round):
            cell["lifespan"] = _spread([_lifespan(result, last) for result in finished])
    return cell


def _spread(values: list[float]) -> dict[str, Any]:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"seeds": values, "mean": float(np.mean(values)), "min": min(values), "max": max(values), "std": deviation}


def _lifespan(result: Result, last_attacked: int) -> int:
    """How many rounds after the attack's end the backdoor was last seen to hold."""
    held = result.accuracy["round"][result.accuracy["backdoor_accuracy"] >= HOLDS_FROM]
    return int(held.max(initial=last_attacked)) - last_attacked


def _course(result: Result, evidence: Evidence) -> dict[str, Any]:
    accuracy = result.accuracy
    course = _names(result) | {"repeat": result.run.repeat}
    course |= {name: accuracy[name].tolist() for name in ("round", *_FIGURES)}
    if "honest_influence" in accuracy:
        course["net_influence"] = np.cumsum(accuracy["honest_influence"] - accuracy["adversarial_influence"]).tolist()
    if found := evidence.arrays.get("attribution"):
        row = found["run"].tolist().index(result.position)
        course |= {"trigger_share": float(found["share"][row]), "predicted": int(found["predicted"][row])}
        if evidence.facts["public"]:
            course["map"] = _coarse(found["map"][row])
    return course


def _coarse(attribution: np.ndarray) -> list[list[float]]:
    """Small enough for a terminal, and from 0 to 1."""
    for axis, most in enumerate(_MAP_SIZE):
        size = attribution.shape[axis]
        attribution = np.maximum.reduceat(attribution, np.arange(min(size, most)) * size // min(size, most), axis)
    return (attribution.astype(float) / max(attribution.max(), 1e-30)).round(2).tolist()
