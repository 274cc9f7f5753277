"""What the judge accepts, what a ledger keeps, and when a point counts both ways.

The model is right about label 1 while its one input is above 0, so a point's input is its distance to the boundary.
"""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from robaudit.errors import AuditError, InputError, TransportError
from robaudit.execution.stopping import CutShort, checkpoint
from robaudit.pipeline.decision import Decision
from robaudit.pipeline.graph.ops import Unsupported
from robaudit.pipeline.pipeline import Pipeline
from robaudit.runners.robustness import order, refinement, shard, shards
from robaudit.runners.robustness.judge import Judge
from robaudit.runners.robustness.ledger import Ledger
from robaudit.runners.robustness.scoring import Scorer
from robaudit.spec.pipeline import DecisionSpec
from robaudit.threat.goal import Goal
from tests.live import audit
from tests.threat.test_sets import region_of

ONE = torch.tensor([0])
UNBOUNDED = {"input": {"range": "unbounded"}}
NO_PROOFS = {"method": "none"}


def scores(x):
    return torch.nn.functional.pad(x, (1, 0))


def judge_of(spec, model=scores, radii=(0,)):
    x = torch.tensor([[0.25]])
    ledger = Ledger(x, np.arange(1), len(radii), torch.tensor([True]))
    region, radii = region_of(spec, x, (-1.0, 1.0)), torch.tensor(radii, dtype=torch.float64)
    return Judge(Scorer(model, 2, 8), region, Goal(torch.tensor([1])), ledger, radii)


def propose(judge, value, state=None):
    inputs = torch.tensor([[value]])
    return bool(judge(ONE, inputs, inputs if state is None else torch.tensor([state]).double(), f"at {value}"))


def test_the_judge_keeps_the_first_witness_on_the_lowest_rung():
    judge = judge_of({"norm": "linf", "eps": 1}, radii=(0.1, 0.5, 1))
    ledger = judge.ledger
    steps = [(0.1, False, 3, None), (-0.5, True, 2, -0.5), (-0.25, True, 1, -0.25)]
    for value, accepted, rung, kept in [*steps, (-0.125, True, 1, -0.25), (-0.5, True, 1, -0.25)]:
        assert (propose(judge, value), ledger.broken) == (accepted, rung)
        assert kept is None or (ledger.witnesses, ledger.broken_by[0]) == (kept, f"at {kept}")
    assert float(ledger.witness_confidence) == pytest.approx(1 / (1 + math.exp(-0.25)))


def test_a_success_outside_the_set_is_no_witness():
    judge = judge_of({"type": "photometric", "brightness": 0.5})
    assert not propose(judge, -0.5, [-0.75, 0]) and not propose(judge, -0.25, [-0.3, 0]) and judge.ledger.broken == 1
    assert propose(judge, -0.25, [-0.5, 0]) and judge.ledger.parameters[0, :2].tolist() == [-0.5, 0]
    assert judge.ledger.broken == 0


@pytest.mark.parametrize("times", [1, 2])
def test_an_invalid_output_has_to_happen_twice(times):
    faults = iter([math.nan] * times)
    judge = judge_of({"norm": "linf", "eps": 0.1}, lambda x: scores(x) + next(faults, 0), (0.1,))
    assert propose(judge, 0.2) == (times == 2) and judge.ledger.witness_prediction == (-2 if times == 2 else 0)


def test_an_invalid_output_is_checked_again_whatever_shares_its_batch():
    faults = iter([torch.tensor([[math.nan], [0]])])
    judge = judge_of({"norm": "linf", "eps": 0.1}, lambda x: scores(x) + next(faults, 0), (0.1,))
    inputs = torch.tensor([[0.2], [0.3]])
    assert not judge(ONE.expand(2), inputs, inputs, "attack").any()


def test_an_invalid_output_outside_the_set_is_no_witness():
    judge = judge_of({"type": "photometric", "brightness": 0.5}, lambda x: scores(x) + math.nan)
    assert not propose(judge, -0.5, [-0.75, 0])


def ledger_of(states):
    """One letter for each point: proved, broken, undecided, or `?` for undecided and untested."""
    ledger = Ledger(torch.zeros(len(states), 1), np.arange(len(states)), 1, torch.ones(len(states), dtype=torch.bool))
    proved, broken = (torch.tensor([state == letter for state in states]).nonzero()[:, 0] for letter in "pb")
    ledger.mark_proved(proved, 0, "proof")
    ledger.mark_broken(broken, 0 * broken, "attack")
    ledger.unresolved = torch.tensor([state != "u" for state in states])
    return ledger


def test_a_union_of_ledgers():
    first, second = ledger_of("ppppbbbbuuuu????"), ledger_of("pbu?" * 4)
    first.witnesses[:], second.witnesses[:], second.notes = 1, 2, ["note"]
    first.absorb(second)
    conditions = [first.broken == 0, first.proved == 1, first.unresolved]
    assert "".join(np.select(conditions, list("bp?"), "u")) == "pbu?" + "bbbb" + "ubu?" + "?b??"
    assert first.witnesses[first.broken == 0].flatten().tolist() == [2, 1, 1, 1, 1, 2, 2] and first.notes == ["note"]


def test_a_proof_is_never_lowered_and_never_meets_a_witness():
    ledger = Ledger(torch.zeros(2, 1), np.arange(2), 3, torch.tensor([True, False]))
    ledger.mark_proved(ONE, 1, "proof")
    ledger.mark_proved(ONE, 0, "proof")
    assert ledger.proved[0] == 2 and ledger.undecided.tolist() == [True, False]
    with pytest.raises(AuditError, match="certified by proof, yet attack found"):
        ledger.mark_broken(ONE, ONE + 1, "attack")


def line(distances, eps=0.5, model=scores, pipeline=None, **claim):
    claim = {"perturbation": {"norm": "linf", "eps": eps}, "attack": {"method": "fgsm"}, "certify": NO_PROOFS} | claim
    x, pipeline = np.array(distances)[:, None], UNBOUNDED | (pipeline or {})
    return audit(model, x, [1] * len(x), pipeline, **claim).points


def test_an_abstention_is_a_success_unless_the_claim_says_otherwise():
    reject = {"reject": {"below_confidence": 0.7}}  # within 0.85 of the boundary
    assert line([1], pipeline=reject)["status"] == "broken"
    points = line([1], pipeline=reject, success={"abstention": "failure"})
    assert (points["status"], points["top_class"]) == ("undecided", 1)


def test_each_point_of_a_curve_is_attacked_down_to_the_rung_that_it_withstands():
    points = line([-1, 0.05, 0.15, 0.25, 0.35], [0.1, 0.2, 0.3])
    assert points["status"].tolist() == ["misclassified", "broken", "broken", "broken", "undecided"]
    assert np.nan_to_num(points["broken_eps"]).tolist() == [0, 0.1, 0.2, 0.3, 0] and not points["unresolved"].any()
    assert points["by"].tolist() == ["clean", "fgsm", "fgsm", "fgsm", ""]


def test_a_union_is_attacked_under_each_set():
    sets = [{"norm": "linf", "eps": eps} for eps in (0.1, 0.3, 0.2)]
    points = line([-1, 0.05, 0.25, 0.35], perturbation={"type": "union", "sets": sets})
    assert points["status"].tolist() == ["misclassified", "broken", "broken", "undecided"]
    assert points["witness_prediction"].tolist() == ["", 0, 0, ""]


def test_a_white_box_attacker_who_queries_has_no_meter(monkeypatch):
    """With one, a model without gradients would pass for attacked."""
    meters = []
    monkeypatch.setattr(shard, "decide_points", lambda case: meters.append(case.meter))
    line([1], attack={"method": "square"})
    assert meters == [None]


@pytest.mark.parametrize("error", [KeyError, TransportError, CutShort])
def test_an_attack_that_ends_early_leaves_its_open_points_unresolved(monkeypatch, error):
    real = order.classic.fgsm

    def failing(search):
        real(search)
        raise error("lost")

    monkeypatch.setattr(order.classic, "fgsm", failing)
    assert line([-1, 0.25, 1])["unresolved"].tolist() == [0, 0, 1]


def test_work_that_was_cut_short_under_one_set_leaves_the_others_unresolved(monkeypatch):
    calls = []

    def stopped(case):
        calls.append(case)
        raise CutShort

    monkeypatch.setattr(shard, "decide_points", stopped)
    sets = [{"norm": "linf", "eps": 0.1}] * 2
    assert line([1], perturbation={"type": "union", "sets": sets})["unresolved"] == 1 and len(calls) == 1


def test_no_attack_or_a_blind_one_is_no_evidence():
    assert line([1])["unresolved"] == 0
    assert line([0.25], attack={"method": "none"})["unresolved"] == 1
    assert line([0.25], model=lambda x: scores(x.detach() + 0 * x))["unresolved"] == 1


@pytest.mark.parametrize("level", ["white_box", "scores"])
def test_enumeration_proves_for_any_attacker_but_breaks_only_for_a_white_box(monkeypatch, level):
    def no_graph(*arguments, **options):
        raise Unsupported("no bounds")

    monkeypatch.setattr(Pipeline, "graph", no_graph)
    table = {"type": "tabular", "features": [{"columns": 0, "eps": 2, "integer": True}]}
    access = {"level": level} | ({"queries": 1} if level == "scores" else {})
    points = line([2, 3], perturbation=table, access=access, certify={}, attack={"method": "none"})
    assert points["status"].tolist() == ["broken" if level == "white_box" else "undecided", "certified"]
    assert ("queries" in points) == (level == "scores")
    steps = {"type": "photometric", "brightness": {"max": 2, "step": 1}}
    claim = {"perturbation": steps, "access": access, "certify": {}, "attack": {"method": "none"}}
    assert line([2, 3], pipeline={"input": {"range": [-9, 9]}}, **claim)["status"].tolist() == points["status"].tolist()


def test_enumeration_proves_nothing_by_scores_that_are_due_to_their_batch():
    table = {"type": "tabular", "features": [{"columns": 0, "eps": 2, "integer": True}]}
    claim = {"perturbation": table, "certify": {}, "attack": {"method": "none"}}
    with pytest.raises(InputError, match="others in its batch"):
        line([1], model=lambda x: scores(x + 9 * (x.min() == -1) * (x.max() == 3)), **claim)


def test_the_gate_sees_no_union_before_all_its_sets_have_had_their_turn(monkeypatch):
    """Points proved under the first set would count as certified."""
    looks, real = [], shard.audit_shard
    monkeypatch.setattr(shard, "decide_points", lambda case: [checkpoint() for _ in range(4)])
    monkeypatch.setattr(shards, "audit_shard", lambda plan, part, _: real(plan, part, looks.append))
    line([1], perturbation={"type": "union", "sets": [{"norm": "linf", "eps": 0.1}] * 2})
    assert not looks
    line([1])
    assert [(look.finished, look.points["unresolved"]) for look in looks] == [(False, 1)]


BALL, TURN = {"norm": "linf", "eps": 1}, {"type": "photometric", "brightness": 1}


@pytest.mark.parametrize(
    ("methods", "given", "calls", "trusted"),
    [
        ("auto", {}, "open, prove, finish", True),
        ("pgd auto", {"attacker": True}, "open, prove, pgd, finish", True),
        ("none", {"own_attack": True, "tried_first": True}, "baseline on rung 0, prove, custom", True),
        ("auto", {"spec": TURN, "opaque": True, "attacker": True}, "prove, auto", True),
        ("square auto", {"attacker": True}, "open, prove, square by queries, finish", True),
        ("auto", {"opaque": True, "attacker": True, "own_attack": True}, "prove, auto by queries, custom", False),
        ("auto rays", {"meter": True}, "prove, 1/4, auto by the meter, 1/3, rays by the meter", True),
        ("auto", {"meter": True, "opaque": True}, "prove, 1/2, auto by the meter", True),
    ],
)
def test_each_named_attack_runs_with_the_access_that_the_claim_gives(monkeypatch, methods, given, calls, trusted):
    """The case is the second of three sets, which share a meter."""
    made, ledger = [], ledger_of("u")
    meter = SimpleNamespace(allot=lambda attacks: made.append(f"1/{attacks}")) if "meter" in given else None
    plan = SimpleNamespace(
        claim=SimpleNamespace(attack=SimpleNamespace(method=methods.split()), sets=[1, 2, 3]),
        pipeline=SimpleNamespace(opaque=given.get("opaque") and SimpleNamespace(where="elsewhere")),
        attacker=given.get("attacker") and SimpleNamespace(meter=lambda goal: "queries"),
        bounds_methods=(),
        own_attack=given.get("own_attack"),
    )
    case = SimpleNamespace(plan=plan, ledger=ledger, meter=meter, goal=None, name=(0, 1), search=lambda rung, *_: rung)
    case.region, case.tried_first = (
        lambda _: region_of(given.get("spec", BALL), torch.zeros(1, 1)),
        "tried_first" in given,
    )
    opened = SimpleNamespace(search=SimpleNamespace(open=ledger.alive.clone(), unreliable=False))
    opened.finish = lambda: made.append("finish")
    for name, stand_in in {
        "try_witnesses": lambda rung, _: made.append(f"baseline on rung {rung}"),
        "_open": lambda _: made.append("open") or opened,
        "prove_points": lambda _: made.append("prove"),
        "_descend": lambda _, method, *rest: made.append(method),
        "metered_attack": lambda _, method, by, *rest: made.append(f"{method} by {'the meter' if by is meter else by}"),
    }.items():
        monkeypatch.setattr(order, name, stand_in)
    order.decide_points(case)
    assert (", ".join(made), not ledger.unresolved) == (calls, trusted)


@pytest.mark.parametrize("method", ["alpha_crown", "branch_and_bound"])
@pytest.mark.parametrize(
    ("goal", "head", "worst"),
    [
        ({}, None, [[1, 0, 0.8], [1, 0, 0.7]]),
        ({"decision": Decision(DecisionSpec(positive=0, threshold=0.9))}, None, [[2.4, 0], [2.5, 0]]),
        ({"targets": torch.tensor([1, 1])}, "softmax", [[1, 0, 99], [1, 0, 9]]),
    ],
)
def test_the_clauses_that_branching_is_given_imply_the_claim(monkeypatch, goal, head, worst, method):
    """The scores can fall to `worst`, and rounding may cost 0.25 more. Only the second point is safe."""
    worst, ledger = torch.tensor(worst, dtype=torch.float64), ledger_of("uu")

    def search(graph, hull, clauses, work, offer, listener):
        assert not offer(ONE, torch.zeros(1, 1)), "under limited access, a minimiser is no witness"
        listener.on_proof(clauses.values(worst[clauses.point]) > 0)

    monkeypatch.setattr(refinement, "optimise" if method == "alpha_crown" else "branch", search)
    monkeypatch.setattr(refinement, "has_kinks", lambda _: True)
    monkeypatch.setattr(refinement, "allowances", lambda *_: torch.full((2,), 0.25, dtype=torch.float64))
    claim, scorer = SimpleNamespace(certify=SimpleNamespace(effort="quick")), SimpleNamespace(classes=worst.shape[1])
    case = SimpleNamespace(ledger=ledger, clean=worst, goal=Goal(torch.tensor([0, 0]), **goal))
    case.plan = SimpleNamespace(bounds_methods=[method], claim=claim, scorer=scorer, proofs_may_break=False)
    case.search = lambda *_: SimpleNamespace(region=region_of(BALL, torch.zeros(2, 1)))
    refinement._refine(case, SimpleNamespace(head=head), torch.arange(2), 0, 1.0)
    assert ledger.proved.tolist() == [0, 1] and ledger.slack[1] == 0.25
