"""The order of work on one shard under one set: a short attack, then proofs, then the attacks on what is left."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from robaudit.attack import classic
from robaudit.attack.custom import custom_attack
from robaudit.attack.grid import grid_search
from robaudit.attack.masking import signs_of_masking
from robaudit.attack.search import Search
from robaudit.attack.white_box import WhiteBox
from robaudit.errors import AuditError, InputError, TransportError
from robaudit.execution.cost import do_not_keep
from robaudit.execution.functions import describe_failure
from robaudit.pipeline.memory import raise_if_machine_failed
from robaudit.result.findings import Diagnostic
from robaudit.runners.robustness.carried_over import BASELINE, try_witnesses
from robaudit.runners.robustness.metered import metered_attack
from robaudit.runners.robustness.plan import Case
from robaudit.runners.robustness.proofs import prove_points, refine_points
from robaudit.spec.robustness import QUERY_METHODS
from robaudit.threat.box import Box

log = logging.getLogger(__name__)


def decide_points(case: Case) -> None:
    ledger, attack = case.ledger, case.plan.claim.attack
    methods: list[str] = [method for method in dict.fromkeys(attack.method) if method != "none"]
    methods += ["custom"] if case.plan.own_attack else []
    if case.tried_first:
        try_witnesses(case.search(ledger.rungs - 1, ledger.alive, BASELINE), case.tried_first)
    opened = None
    follows_gradients = bool(methods) and not case.meter and isinstance(case.region(0), Box)
    opaque = case.plan.pipeline.opaque if follows_gradients else None
    if "auto" in methods and follows_gradients and not opaque:
        with surviving(case, "auto", ledger.alive):
            opened = _open(case)
    prove_points(case)

    # Each method meets the same points, with its own random numbers, so that naming one more never hides a witness.
    first_broken = ledger.broken.clone()
    for position, method in enumerate(methods):
        with surviving(case, method, ledger.alive):
            if case.meter:
                later_sets = len(case.plan.claim.sets) - 1 - case.name[1]
                case.meter.allot(len(methods) - position + later_sets * len(methods))
                metered_attack(case, method, case.meter, ledger.broken)
            elif case.plan.attacker and (method in QUERY_METHODS or (opaque and method == "auto")):
                metered_attack(case, method, case.plan.attacker.meter(case.goal), first_broken)
            elif method == "auto" and opened:
                opened.search.open &= ledger.undecided
                _checked(case, opened.search, opened.finish)
            else:
                _descend(case, method, first_broken)
    refine_points(case)
    if opaque:
        message = (
            f"The model runs {opaque.where} and gives no gradient, so gradient-free attacks ran, which cannot stand "
            "for a white-box attacker. For a verdict, declare `access: {level: scores, queries: 5000}`."
        )
        ledger.notes.append(Diagnostic(code="no_gradient", message=message))
    if opaque or not methods:
        ledger.unresolved |= ledger.alive


def _open(case: Case) -> WhiteBox | None:
    """The short attack. Along a curve it is a minimum-norm search, which bisects each point's rungs."""
    ledger = case.ledger
    resisted = ledger.proved.clone()
    attack, turn = None, 0
    while (waiting := ledger.alive & (resisted < ledger.broken)).any():
        middle = (resisted + ledger.broken) // 2
        attack = _white_box(case, case.search(middle, waiting, "auto", turn))
        attack.open()
        resisted = resisted.where(~attack.search.open, middle + 1)
        turn += 1
    return attack if ledger.rungs == 1 else None


def _descend(case: Case, method: str, broken: Tensor) -> None:
    """Attack each point on its highest unbroken rung, until it resists: it then stands on all the lower ones too."""
    ledger = case.ledger
    rungs = broken - 1
    waiting = ledger.alive & (rungs >= ledger.proved)
    while waiting.any():
        search = case.search(rungs, waiting, method, int(rungs[waiting].max()))
        _checked(case, search, _method(case, method, search))
        rungs = (rungs - 1).minimum(ledger.broken - 1)
        waiting &= ~search.open & (rungs >= ledger.proved)


def _method(case: Case, method: str, search: Search) -> Callable[[], object]:
    attack, own_attack = case.plan.claim.attack, case.plan.own_attack
    if method == "custom" and own_attack:
        return lambda: custom_attack(search, own_attack, alone=attack.method == ["none"])
    if not isinstance(search.region, Box):
        return lambda: grid_search(search, attack.effort)
    if method == "auto":
        return _white_box(case, search).finish

    def plain() -> None:
        classic.fgsm(search) if method == "fgsm" else classic.pgd(search, attack.steps, attack.restarts)
        if "auto" not in attack.method and search.open.any():
            for sign in signs_of_masking(search, case.plan.pipeline.substitutions):
                search.note("masked_gradients", f"{sign} {method} has no remedy for that; use attack.method auto.")
                search.unreliable = True

    return plain


def _white_box(case: Case, search: Search) -> WhiteBox:
    return WhiteBox(search, case.plan.claim.attack.effort, case.plan.pipeline)


def _checked(case: Case, search: Search, run: Callable[[], object]) -> None:
    run()
    if search.unreliable:
        case.ledger.unresolved |= search.open


@contextmanager
def surviving(case: Case, method: str, points: Tensor) -> Iterator[None]:
    """An attack that crashes is no evidence of robustness; the rest of the audit goes on."""
    try:
        yield
    except TransportError as error:
        message = f"The attack {method} was cut off, so its points count both ways: {error}."
        case.ledger.notes.append(Diagnostic(code="transport_failure", message=message))
        case.ledger.unresolved |= points
    except (AuditError, InputError):
        raise
    except Exception as error:
        raise_if_machine_failed(error)
        log.debug("the attack %s crashed", method, exc_info=True)
        message = f"The attack {method} crashed ({describe_failure(error)}); its points count both ways."
        case.ledger.notes.append(Diagnostic(code="attack_crashed", message=message))
        case.ledger.unresolved |= points
        do_not_keep()
