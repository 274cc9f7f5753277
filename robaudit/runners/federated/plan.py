"""Which runs a claim asks for, and what happens in each round of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from robaudit.spec.backdoor import Attacker
from robaudit.spec.base import Strict
from robaudit.spec.defenses import Aggregator, Clip, Defense, Krum, Plateau, RobustRate
from robaudit.spec.federated import FederatedClaim


@dataclass(frozen=True)
class Run:
    repeat: int
    attacker: Attacker | None
    defense: str | None
    """None is the control: plain FedAvg."""


class RoundPlan(Strict):
    """All that sets one run's round apart from another's. Runs whose plans have been equal so far are one run."""

    attacker: Attacker | None = None
    aggregate: Aggregator
    clip: Clip | None = None
    server_lr: float = 1.0
    threshold: int = 0
    """Of the robust learning rate; 0 while it is off."""


def list_runs(claim: FederatedClaim) -> list[Run]:
    defenses = [None, *claim.defenses]
    unattacked = {"none": [], "undefended": defenses[:1], "all": defenses}[claim.unattacked]
    pairs: list[tuple[Attacker | None, str | None]] = [(None, defense) for defense in unattacked]
    pairs += [(attacker, defense) for attacker in claim.tried() for defense in defenses]
    return [Run(repeat, *pair) for repeat in range(claim.repeats) for pair in pairs]


def plan_round(claim: FederatedClaim, run: Run, number: int, accuracies: Sequence[float]) -> RoundPlan:
    """`accuracies` are those on the validation set in the evaluated rounds before round `number`."""
    defense = Defense() if run.defense is None else claim.defenses[run.defense]
    aggregate, rlr = defense.aggregate, defense.rlr
    if isinstance(aggregate, Krum) and aggregate.corrupt is None:
        aggregate = aggregate.model_copy(update={"corrupt": claim.clients.corrupt_per_round})
    attacks = claim.backdoor.first_round <= number <= (claim.backdoor.last_round or number)
    return RoundPlan(
        attacker=run.attacker if attacks else None,
        aggregate=aggregate,
        clip=defense.clip,
        server_lr=defense.server_lr or (1e-3 if aggregate.type == "sign" else 1.0),
        threshold=rlr.threshold if rlr and _is_on(rlr, number, accuracies) else 0,
    )


def _is_on(rlr: RobustRate, number: int, accuracies: Sequence[float]) -> bool:
    return number >= rlr.start_round and (rlr.plateau is None or has_levelled_off(accuracies, rlr.plateau))


def has_levelled_off(accuracies: Sequence[float], plateau: Plateau) -> bool:
    """At any time so far, so that a switch is never undone."""
    best = -1.0
    for position in range(len(accuracies) - plateau.patience):
        best = max(best, accuracies[position])
        if max(accuracies[position + 1 : position + 1 + plateau.patience]) < best + plateau.gain:
            return True
    return False


def attacker_name(attacker: Attacker | None) -> str:
    """Its type, with the settings that are not the defaults."""
    if attacker is None:
        return "none"
    settings = attacker.model_dump(exclude={"type"}, exclude_defaults=True)
    return " ".join([attacker.type, *(f"{key}={value}" for key, value in settings.items())])
