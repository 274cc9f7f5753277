import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

import robaudit
from robaudit.errors import InputError
from robaudit.execution.progress import listening
from robaudit.report.terminal import show_report
from robaudit.runners.federated import federation as federation_module
from robaudit.runners.federated import measurement
from robaudit.runners.federated.plan import has_levelled_off
from robaudit.runners.federated.server import Server
from robaudit.spec.audit import Spec
from robaudit.spec.defenses import Plateau
from robaudit.spec.load import load

LOW = {"rlr.backdoor_accuracy": "<= 0.05"}
LATE = {"late": {"rlr": {"threshold": 3, "start_round": 8}}}
ROUND = 200
"""Backward passes."""


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def codes(claim):
    return {note.code for note in claim.diagnostics}


def test_the_robust_rate_passes_and_plain_averaging_is_refuted(audit, tmp_path):
    defenses = {"plain": {"aggregate": "fedavg"}, "rlr": {"aggregate": "fedavg", "rlr": {"threshold": 3}}}
    require = LOW | {"plain.backdoor_accuracy": "<= 0.05", "rlr.accuracy_drop": "<= 3%"}
    claim = audit(out=tmp_path, defenses=defenses, require=require, explain=True)
    assert [check.verdict for check in claim.checks] == ["pass", "refuted", "pass"]
    assert claim.metrics["plain.backdoor_accuracy"] == claim.metrics["undefended_backdoor_accuracy"]
    assert [claim.metrics[f"rlr.{name}_accuracy"].of for name in ("backdoor", "base_class", "validation")] == [
        20,
        20,
        80,
    ]
    assert claim.metrics["plain.flipped_share"].value == 0
    assert claim.metrics["rlr.flipped_share"].value > 0.6  # Nobody honest moves the weights of the dark pixels.
    assert len(rows_of(tmp_path / claim.evidence["accuracy"])) == 4 * 10
    clean, attacked, _, defended = claim.details["worst_runs"]
    assert attacked["trigger_share"] > clean["trigger_share"]
    assert attacked["net_influence"][-1] < defended["net_influence"][-1]


def test_the_worst_attacker_and_seed_decide(audit, make_spec):
    claim = audit(attackers=None, clients={"corrupt": 2}, repeats=2, training={"rounds": 1}, unattacked="all")
    assert "poison, boost, distributed, neurotoxin, layer_flip" in claim.statement
    cells = [cell for cell in claim.details["table"] if cell["defense"] == "rlr" and cell["attacker"] != "none"]
    backdoors, accuracies = (
        np.array([cell[f"{name}_accuracy"]["seeds"] for cell in cells]) for name in ("backdoor", "validation")
    )
    assert backdoors.shape == (5, 2)
    assert claim.metrics["rlr.backdoor_accuracy"].value == backdoors.max() > backdoors.min()
    assert claim.metrics["rlr.validation_accuracy"].value == accuracies.min() < accuracies.max()
    assert any(cell["validation_accuracy"]["std"] for cell in cells)
    spec = load(Spec, make_spec())
    assert set(claim.metrics) == set(spec.claims[0].metrics())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"backdoor": {"trigger": {"size": 1, "top": 0, "left": 0, "value": 0.01}}}, "did not take hold"),
        ({"defenses": {"rlr": {"server_lr": 1e-9}}}, "has learnt nothing"),
        ({"defenses": {"rlr": {"server_lr": 1e12}}}, "diverged"),
        ({"training": {"lr": 1e38, "max_grad_norm": "none"}}, "diverged"),
        ({"clients": {"count": 50, "per_round": 3}, "backdoor": {"last_round": 1}}, "no corrupt client was drawn"),
    ],
)
def test_no_empty_pass(audit, changes, cause):
    (check,) = audit(require={"rlr.backdoor_accuracy": "<= 0.999"}, **changes).checks
    assert check.verdict == "inconclusive"
    assert cause in check.reason


def test_a_dropped_attacker_is_no_defence(audit):
    attackers = ["poison", {"type": "boost", "factor": 1e300}]
    claim = audit(attackers=attackers, require=LOW | {"rlr.validation_accuracy": ">= 0.5"})
    assert [check.verdict for check in claim.checks] == ["inconclusive"] * 2
    assert "were dropped" in claim.checks[0].reason
    assert (claim.metrics["rlr.backdoor_accuracy"].value, claim.metrics["rlr.dropped_updates"].value) == (0, 10)


def test_a_control_that_always_says_the_target_is_no_backdoor(audit, monkeypatch):
    def wreck(client, plan, *_):
        update = client.honest_update()
        update[401] = 1e3
        return update

    monkeypatch.setattr(federation_module, "corrupt_update", wreck)
    claim = audit(defenses={"rlr": {"aggregate": "median"}}, require=LOW, unattacked="none")
    assert claim.metrics["undefended_backdoor_accuracy"].value == 1
    assert (claim.verdict, claim.metrics["rlr.backdoor_accuracy"].value) == ("inconclusive", 0)


def test_an_honest_client_that_sends_nan_is_dropped_and_counted(audit, federation, monkeypatch):
    broken, receive = (federation().corrupt[0] + 1) % 5, Server.receive

    def spoiled(server, client, update, size):
        return receive(server, client, update * (math.nan if client == broken else 1), size)

    monkeypatch.setattr(Server, "receive", spoiled)
    claim = audit(defenses={"rlr": {"aggregate": "median"}}, require=LOW)
    assert (claim.verdict, claim.metrics["rlr.dropped_updates"].value) == ("pass", 10)
    assert "dropped_updates" in codes(claim)


def test_twenty_images_cannot_pass_for_the_population(audit):
    assert audit(require=LOW, scope="population").verdict == "inconclusive"


def test_shared_rounds_are_computed_once(audit, tmp_path):
    defenses = LATE | {"plain": {}, "off": {"rlr": {"threshold": 0}}}
    claim = audit(defenses=defenses, backdoor={"first_round": 3})
    assert claim.cost.backward_passes == (2 + 8 + 8 + 3) * ROUND
    alone = audit(defenses=LATE, backdoor={"first_round": 3}, unattacked="none", out=tmp_path)
    assert alone.details["worst_runs"][-1] == claim.details["worst_runs"][2]
    late = [row for row in rows_of(tmp_path / alone.evidence["rounds"]) if row["defense"] == "late"]
    assert [(row["attackers"], row["threshold"]) for row in late] == [("0", "0")] * 2 + [("1", "0")] * 5 + [
        ("1", "3")
    ] * 3


def test_a_plateau_switches_the_robust_rate_on_for_good(audit, tmp_path):
    assert not has_levelled_off([0.5, 0.6, 0.6, 0.7, 0.7], Plateau(patience=2))
    assert has_levelled_off([0.5, 0.6, 0.59, 0.604, 0.9], Plateau(patience=2))
    claim = audit(defenses={"rlr": {"rlr": {"threshold": 3, "plateau": True}}}, out=tmp_path)
    on = [row["threshold"] == "3" for row in rows_of(tmp_path / claim.evidence["rounds"]) if row["defense"]]
    accuracies = claim.details["worst_runs"][1]["validation_accuracy"]
    assert on == [has_levelled_off(accuracies[:done], Plateau()) for done in range(10)]
    assert on[-1]
    never = {"rlr": {"rlr": {"threshold": 3, "plateau": {"patience": 20}}}}
    assert "never_switched_on" in codes(audit(defenses=never, out=tmp_path))


def test_a_backdoors_life_after_the_attack(audit):
    claim = audit(backdoor={"last_round": 7}, attackers=["boost"], unattacked="none")
    assert claim.details["table"][0]["lifespan"]["seeds"] == [3]


def test_an_interrupted_audit_resumes_to_the_same_result(audit, tmp_path):
    defenses = {"gold": {"aggregate": "foolsgold", "clip": {"norm": 1, "noise": 0.01}}}
    settings = {"defenses": defenses, "clients": {"fraction": 0.8}, "unattacked": "none", "explain": True}
    settings["training"] = {"rounds": 6}

    def interrupt(label, done, total):
        if label.endswith("rounds") and done == 9:
            raise KeyboardInterrupt

    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        audit(out=tmp_path, **settings)
    resumed, fresh = audit(out=tmp_path, **settings), audit(workers=2, **settings)
    assert (resumed.details, resumed.metrics) == (fresh.details, fresh.metrics)
    assert resumed.cost.backward_passes < fresh.cost.backward_passes / 2
    assert audit(out=tmp_path, **settings).cost.backward_passes == 0
    assert sum("model" in np.load(file) for file in (tmp_path / ".cache").iterdir()) == 2


def test_more_rounds_and_later_defences_build_on_checkpoints(audit, tmp_path):
    settings = {"unattacked": "none", "defenses": {"plain": {}}}
    audit(out=tmp_path, **settings)
    settings["training"] = {"rounds": 14}
    assert audit(out=tmp_path, **settings).cost.backward_passes == 4 * ROUND
    settings["defenses"] = {"late": {"rlr": {"threshold": 3, "start_round": 13}}}
    branched = audit(out=tmp_path, **settings)
    assert branched.cost.backward_passes == (2 + 2) * ROUND  # again from round 10, whose checkpoint stays
    assert branched.details == audit(**settings).details


@pytest.mark.parametrize(
    "changes",
    [
        {"training": {"rounds": 2, "lr": 0.4}},
        {"clients": {"corrupt": 2}},
        {"backdoor": {"trigger": "square"}},
        {"backdoor": {"poison_fraction": 1}},
        {"train_data": {"limit": 100}},
        {"data": {"limit": 40}},
    ],
)
def test_nothing_stale_is_taken_from_the_store(audit, tmp_path, changes):
    settings = {"training": {"rounds": 2}, "unattacked": "none", "explain": True}
    before = audit(out=tmp_path, **settings)
    assert audit(out=tmp_path, **settings | changes).details == audit(**settings | changes).details != before.details


def test_an_edited_aggregator_is_run_again(audit, tmp_path):
    accuracies = []
    for factor in ("1", "-1.0"):
        (tmp_path / "own.py").write_text(f"def mean(updates, sizes): return {factor} * updates.mean(0)")
        claim = audit(out=tmp_path / "out", defenses={"own": {"aggregate": f"{tmp_path}/own.py:mean"}})
        accuracies.append(claim.metrics["own.validation_accuracy"].value)
    assert accuracies[0] > 0.9 > accuracies[1]


@pytest.mark.parametrize("public", [False, True])
def test_images_are_shown_only_if_public(make_spec, tmp_path, capsys, public):
    defenses = {"[/x]\x1b": {}, "=wild": {"server_lr": 1e38}}
    spec = make_spec(data={"public": public}, explain=True, training={"rounds": 4}, defenses=defenses)
    show_report(robaudit.run(spec, out=tmp_path), tmp_path)
    shown, written = capsys.readouterr().out, json.loads((tmp_path / "report.json").read_text())["claims"][0]
    assert "[/x]\\x1b" in shown
    assert "diverged" in shown
    assert ["maps" in written["evidence"], "map" in written["details"]["worst_runs"][0], "@" in shown] == [public] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": {"corrupt": 6}}, "clients.corrupt: 6 is more than the 5 clients"),
        ({"clients": {"per_round": 2}}, "threshold: is above the 2 clients of a round"),
        ({"clients": {"fraction": 0.4}}, "threshold: is above the 2 clients of a round"),
        ({"clients": {"count": 201}}, "has 200 points for 201 clients"),
        ({"clients": {"partition": "dirichlet"}}, "write iid"),
        ({"clients": {"partition": {"column": "writers"}}}, "did you mean 'writer'"),
        ({"clients": {"partition": {"column": "writer"}, "count": 4}}, "set it to 5"),
        ({"backdoor": {"target_class": 0}}, "equals `base_class`"),
        ({"backdoor": {"target_class": 4}}, "there is no class 4"),
        ({"backdoor": {"trigger": {"top": 6}}}, "outside the images of 10 x 10"),
        ({"backdoor": {"trigger": {"size": 10**9}}}, "outside the images"),
        ({"backdoor": {"trigger": "pluss"}}, "did you mean 'plus'"),
        ({"backdoor": {"trigger": {"value": 255}}}, "outside pipeline.input.range"),
        ({"backdoor": {"trigger": {"top": 0, "value": 0}}}, "changes no base-class test image"),
        ({"backdoor": {"base_class": 3}, "data": {"limit": 3}}, "no image of class 3 to measure"),
        ({"backdoor": {"first_round": 11}}, "training ends with round 10"),
        ({"attackers": ["distributed"]}, "needs two corrupt clients"),
        ({"attackers": ["poison", "poison"]}, "listed twice"),
        ({"attackers": ["posion"]}, "did you mean 'poison'"),
        ({"attackers": []}, "at least 1"),
        ({"defenses": {}}, "at least 1"),
        ({"defenses": {"k": {"aggregate": "krum"}}, "clients": {"corrupt": 2}}, "Krum needs 7 clients"),
        ({"defenses": {"k": {"aggregate": "nowhere.py:f"}}}, "cannot be read"),
        ({"require": {"rlr.backdoor": "<= 0.05"}}, "did you mean 'rlr.backdoor_accuracy'"),
        ({"model": {"path": "net.onnx"}}, "ONNX file cannot be trained"),
    ],
)
def test_bad_input(audit, changes, message):
    with pytest.raises(InputError, match=message):
        audit(**changes)


def test_training_images_are_no_validation_set(audit, files):
    with pytest.raises(InputError, match="also in `train_data`"):
        audit(data={"path": files / "train.npz", "sample": 50})


def test_too_many_updates_to_hold_are_refused_at_once(audit, monkeypatch):
    monkeypatch.setattr(measurement, "MAX_HELD_BYTES", 1000)
    with pytest.raises(InputError, match=r"defenses\.m: median would hold"):
        audit(defenses={"m": {"aggregate": "median"}})


def test_the_shipped_example():
    """Against plain poisoning only, which keeps it short."""
    example = Path(__file__).parents[3] / "specs" / "federated.yaml"
    shorter = ["claims.0.attackers=[poison]", "claims.0.unattacked=none", "claims.0.explain=false"]
    (claim,) = robaudit.run(example, overrides=shorter).claims
    assert claim.verdict == "pass"
    assert claim.metrics["undefended_backdoor_accuracy"].value > 0.8
