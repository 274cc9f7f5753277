"""From made-up courses of training to ranges: the worst run counts, and one that shows nothing gives no upper end."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import binomtest

from robaudit.runners.federated.layout import lay_out
from robaudit.runners.federated.plan import Run, list_runs, plan_round
from robaudit.runners.federated.summary import summarize
from robaudit.spec.federated import FederatedClaim

SIZES = [100, 100, 200]
SOUND = {"attackers": 1, "dropped": 0, "dropped_attackers": 0, "threshold": 0, "flipped_share": 0.0, "diverged": False}
DIVERGED = {"diverged": True}


def claim_of(**keys):
    given = {"train_data": {"path": "unread.npz"}, "clients": {"count": 5, "corrupt": 1}, "training": {"rounds": 8}}
    given |= {"backdoor": {"base_class": 0, "target_class": 1}, "attackers": ["poison", "boost"], "repeats": 2}
    return FederatedClaim(name="f", kind="federated_backdoor", **given | {"defenses": {"d": {}}} | keys)


def metrics(changes=None, sizes=SIZES, **keys):
    """`changes`: by "defence attacker seed", in which any word may be *, what differs in that run. A tuple has a value
    for each round."""
    claim, traces = claim_of(**keys), []
    for run in list_runs(claim):
        attacker = run.attacker.type if run.attacker else "none"
        own = SOUND | {"correct": [90, 90, 180, 0][: len(sizes)], "attackers": int(bool(run.attacker))}
        own["backdoor"] = 90 if run.attacker and not run.defense else 2
        words = run.defense or "plain", attacker, str(run.repeat)
        for pattern, change in (changes or {}).items():
            if all(part in ("*", word) for part, word in zip(pattern.split(), words, strict=True)):
                own |= change
        records = [
            {key: np.array(value[at] if isinstance(value, tuple) else value) for key, value in own.items()}
            for at in range(2 if own["diverged"] else 8)
        ]
        records[0]["diverged"] = np.array(False)
        traces.append(SimpleNamespace(records=records, attribution=None))
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    stamp = SimpleNamespace(opacity=labels)
    setting = SimpleNamespace(claim=claim, test_y=labels, y=labels, classes=len(sizes), stamp=stamp)
    return summarize(claim, lay_out(setting, list_runs(claim), traces, False)).metrics


def exact(count, of, runs=1):
    return binomtest(count, of).proportion_ci(1 - 0.05 / runs)


def test_each_metric_is_that_of_the_worst_run():
    found = metrics(
        {
            "d boost 1": {"backdoor": (0, 0, 0, 0, 0, 99, 30, 7), "correct": [80, 90, 190]},
            "d poison 0": {"correct": [90, 90, 100], "dropped": 1},
            "d poison 1": {"threshold": (0,) * 6 + (3, 3), "flipped_share": (0.0,) * 6 + (0.2, 0.4)},
            "plain none 0": {"correct": [100, 100, 190], "backdoor": 5},
            "plain boost 0": {"backdoor": 95},
        }
    )
    values = {"backdoor_accuracy": 0.07, "peak_backdoor_accuracy": 0.3, "validation_accuracy": 0.7}
    values |= {"base_class_accuracy": 0.8, "flipped_share": 0.3, "dropped_updates": 8, "accuracy_drop": 0.275}
    values = {f"d.{name}": value for name, value in values.items()} | {"worst_class.d.validation_accuracy": 0.5}
    values |= {"undefended_backdoor_accuracy": 0.95, "unattacked_backdoor_accuracy": 0.05}
    assert {name: one.value for name, one in found.items()} == approx(values | {"unattacked_validation_accuracy": 0.9})
    assert all(one.allowed in (None, (one.value, one.value)) for one in found.values())
    assert found["d.backdoor_accuracy"].allowed_in_population == approx((exact(7, 100, 4).low, exact(7, 100).high))
    assert found["d.base_class_accuracy"].allowed_in_population == approx((exact(80, 100).low, exact(80, 100, 4).high))
    before, after = exact(390, 400, 8), exact(280, 400, 8)
    assert found["d.accuracy_drop"].interval == approx((before.low - after.high, before.high - after.low))


@pytest.mark.parametrize("change", [DIVERGED, {"dropped_attackers": (1,) + (0,) * 7}, {"attackers": 0}])
def test_a_run_that_was_not_fully_attacked_may_have_been_the_worst(change):
    found = metrics({"d boost 1": change})
    for name in ("backdoor_accuracy", "peak_backdoor_accuracy"):
        assert found[f"d.{name}"].allowed == (0.02, 1) and found[f"d.{name}"].allowed_in_population[1] == 1
    for name in ("d.validation_accuracy", "d.base_class_accuracy", "worst_class.d.validation_accuracy"):
        assert found[name].allowed == (0, 0.9)
    assert found["d.accuracy_drop"].allowed == (0, 1)
    assert metrics({"plain boost 1": change})["undefended_backdoor_accuracy"].allowed == (0.9, 1)


def test_the_rounds_that_a_diverged_run_never_had_may_hold_anything():
    found = metrics({"d boost 1": DIVERGED | {"backdoor": 50, "correct": [20, 20, 20]}})
    assert [found[f"d.{name}"].value for name in ("backdoor_accuracy", "peak_backdoor_accuracy")] == [0.02] * 2
    assert (found["d.dropped_updates"].allowed, found["d.flipped_share"].allowed) == ((0, math.inf), (0, 1))
    assert (found["d.accuracy_drop"].value, found["worst_class.d.validation_accuracy"].value) == (0, 0.9)
    lost = metrics({"d * *": DIVERGED})
    assert {one.value for name, one in lost.items() if "d." in name and "accuracy" in name} == {None}
    clean = metrics({"plain none 1": DIVERGED})
    assert clean["unattacked_backdoor_accuracy"].allowed == (0.02, 1) and clean["d.accuracy_drop"].allowed == (0, 1)
    assert clean["unattacked_validation_accuracy"].allowed == (0, 0.9)


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"d boost 1": {"attackers": (1,) + (0,) * 7}}, True),
        ({"d boost 1": {"correct": [10, 10, 200]}}, False),
        ({"d boost 1": {"correct": [10, 11, 200]}}, True),
        ({"d boost 1": {"correct": [9, 100, 200]}}, False),
        ({"d boost 1": {"correct": [100, 9, 200]}}, False),
        ({"plain poison *": {"backdoor": 0}, "plain boost *": {"backdoor": 50}}, True),
        ({"plain poison 1": {"backdoor": 0}, "plain boost 1": {"backdoor": 49}}, False),
        ({"plain poison 0": {"backdoor": 0}, "plain boost 0": {"correct": [100, 100, 0]}}, False),
        ({"plain poison 0": {"backdoor": 0}, "plain boost 0": DIVERGED}, False),
        ({"plain poison 0": {"attackers": 0}, "plain boost 0": {"attackers": 0}}, False),
        ({"plain * *": {"attackers": (1,) + (0,) * 7}, "plain none 1": {"backdoor": 69}}, True),
        ({"plain none 1": {"backdoor": 71}}, False),
    ],
)
def test_a_low_backdoor_accuracy_needs_a_model_that_learnt_and_an_attack_that_works(changes, shown):
    assert metrics(changes)["d.backdoor_accuracy"].allowed == (0.02, 0.02 if shown else 1)


def test_no_accuracy_is_lost_against_a_model_that_learnt_nothing():
    assert metrics({"plain none 0": {"correct": [0, 0, 200]}})["d.accuracy_drop"].allowed == (0, 1)


def test_only_plain_training_is_the_unattacked_control():
    found = metrics({"d none *": {"correct": [50, 50, 200]}}, unattacked="all")
    assert found["unattacked_validation_accuracy"].value == found["d.validation_accuracy"].value == 0.9
    assert metrics(unattacked="none", repeats=1)["d.backdoor_accuracy"].allowed == (0.02, 0.02)


def test_a_class_without_test_images_may_be_the_worst():
    worst = metrics(sizes=[*SIZES, 0])["worst_class.d.validation_accuracy"]
    assert worst.interval[0] == 0 and worst.reason.startswith("1 of the classes")


@pytest.mark.parametrize(("last", "attacked"), [(None, [2, 3, 4, 5]), (3, [2, 3])])
def test_the_attack_and_the_defence_run_in_the_rounds_that_the_claim_names(last, attacked):
    defenses = {
        "late": {"rlr": {"threshold": 3, "start_round": 4}, "server_lr": 0.5},
        "level": {"rlr": {"threshold": 3, "plateau": {"patience": 2}}, "aggregate": "sign"},
        "krum": {"aggregate": "krum"},
        "named": {"aggregate": {"type": "krum", "corrupt": 0}},
    }
    backdoor = {"base_class": 0, "target_class": 1, "first_round": 2, "last_round": last}
    claim = claim_of(backdoor=backdoor, defenses=defenses)

    def plans(defense):
        return [plan_round(claim, Run(0, claim.tried()[0], defense), n, [0.5] * (n - 1)) for n in range(1, 6)]

    assert [n for n, plan in enumerate(plans(None), 1) if plan.attacker] == attacked
    for name, rate in (("late", 0.5), ("level", 0.001)):
        assert [(plan.threshold, plan.server_lr) for plan in plans(name)] == [(0, rate)] * 3 + [(3, rate)] * 2
    assert [plans(name)[0].aggregate.corrupt for name in ("krum", "named")] == [1, 0]
    assert plans(None)[0].server_lr == 1
