"""Runs the simulations, and lays their records out as evidence."""

from collections import defaultdict
from functools import partial

from robaudit.errors import InputError
from robaudit.execution.functions import load_function
from robaudit.execution.hashing import hash_values
from robaudit.execution.progress import report_progress
from robaudit.result.evidence import Evidence
from robaudit.runners.context import Context
from robaudit.runners.federated.federation import Federation
from robaudit.runners.federated.history import History, Trace
from robaudit.runners.federated.layout import lay_out
from robaudit.runners.federated.plan import Run, list_runs, plan_round
from robaudit.runners.federated.server import STREAMING
from robaudit.runners.federated.setting import Setting, load_setting
from robaudit.spec.defenses import OwnAggregator
from robaudit.spec.federated import FederatedClaim

MAX_HELD_BYTES = 8 * 2**30


def measure(claim: FederatedClaim, context: Context) -> Evidence:
    _check_defenses(claim, sum(parameter.numel() for parameter in context.pipeline.model.parameters()))
    setting, runs = load_setting(claim, context), list_runs(claim)
    families = _families(claim, runs)
    traces: dict[Run, Trace] = {}
    for family, traced in zip(families, _trace_all(setting, families, context), strict=True):
        traces.update(zip(family, traced, strict=True))
    assert context.spec.data
    return lay_out(setting, runs, [traces[run] for run in runs], context.spec.data.public)


def _families(claim: FederatedClaim, runs: list[Run]) -> list[list[Run]]:
    """Runs with the same first round go into one task, which computes what they share once."""
    families = defaultdict(list)
    for run in runs:
        families[hash_values(run.repeat, plan_round(claim, run, 1, []))].append(run)
    return list(families.values())


def _trace_all(setting: Setting, families: list[list[Run]], context: Context) -> list[list[Trace]]:
    trace = partial(_trace, setting, families, context)
    return context.executor.map(trace, range(len(families)), f"{setting.claim.name}, runs")


def _trace(setting: Setting, families: list[list[Run]], context: Context, position: int) -> list[Trace]:
    family, rounds = families[position], setting.claim.training.rounds

    def on_round(number: int) -> None:
        report_progress(f"{setting.claim.name}, rounds", position * rounds + number, len(families) * rounds)

    return History(Federation(setting, family[0].repeat), context.store).trace(family, on_round)


def _check_defenses(claim: FederatedClaim, weights: int) -> None:
    """Before any training, which may take hours."""
    clients = claim.clients
    for name, defense in claim.defenses.items():
        aggregator = defense.aggregate
        if isinstance(aggregator, OwnAggregator):
            load_function(aggregator.function)
        held = 0 if aggregator.type in STREAMING else clients.sampled
        if aggregator.type == "foolsgold":  # the histories, a round's new ones, and those stacked
            held += min(clients.count, clients.sampled * claim.training.rounds) + 2 * clients.sampled
        if 4 * held * weights > MAX_HELD_BYTES:
            raise InputError(
                f"defenses.{name}: {aggregator.type} would hold {4 * held * weights / 2**30:.0f} GiB of updates, above "
                f"the limit of {MAX_HELD_BYTES >> 30} GiB; use fewer clients, a smaller model, or fedavg or sign"
            )
