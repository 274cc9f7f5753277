"""Transfer from surrogates, and the user's own attack behind the meter."""

import numpy as np
import pytest
import torch

import robaudit
from robaudit.errors import InputError
from tests.conftest import ROOT
from tests.live import audit, random_mlp
from tests.runners.robustness.limited.test_access import L2, LINF, NO_PROOFS, Counting, broken, limited, linear


def twin(scale=1.0, classes=5, seed=1, dtype="float32"):
    model = random_mlp(48, classes, seed=seed, hidden=0)
    model[1].weight *= scale
    model[1].bias *= scale
    return model.to(getattr(torch, dtype))


def surrogates(*arguments, **access):
    models = [{"factory": f"{__file__}:twin", "args": args} for args in arguments]
    return {"level": "transfer", "surrogates": [{"model": m, "input": {"range": [0, 1]}} for m in models]} | access


@pytest.mark.parametrize(
    "claim",
    [
        {"perturbation": LINF},
        {"perturbation": L2},
        {"perturbation": {"norm": "l1", "eps": 1}},
        {"perturbation": {"norm": "l0", "eps": 1}},
        {"perturbation": {"type": "photometric", "brightness": 0.1}},
        {"perturbation": LINF | {"eps": 0.08}, "success": {"goal": "targeted", "target": 2}},
    ],
    ids=str,
)
def test_an_exact_surrogate_needs_one_query_and_more_tries_reach_the_optimum(claim):
    model, x, y = linear()
    best = broken(audit(model, x, y, **NO_PROOFS, **claim))
    once = audit(Counting(model), x, y, access=surrogates({}), **NO_PROOFS, **claim)
    assert (once.points["queries"] == 1).all()
    assert set(once.points["by"][broken(once)]) == {"transfer"}
    assert 3 < 0.8 * best.sum() <= broken(once).sum()
    assert broken(audit(model, x, y, access=surrogates({}, queries=9), **NO_PROOFS, **claim)).sum() >= 0.9 * best.sum()


def test_only_the_pipelines_answers_count():
    case = linear()
    foreign, own = (audit(*case, perturbation=LINF, access=surrogates({"seed": seed}), **NO_PROOFS) for seed in (7, 1))
    assert broken(foreign).sum() < broken(own).sum() / 2
    assert not foreign.points["unresolved"].any()


def test_a_surrogate_does_not_outvote_the_others_by_its_scale():
    plain, scaled = (
        audit(*linear(), perturbation=LINF, access=surrogates({}, {"seed": 7, "scale": scale}), **NO_PROOFS)
        for scale in (1, 1024)
    )
    assert np.array_equal(plain.witnesses["x"], scaled.witnesses["x"])


def test_a_surrogate_may_have_another_precision():
    single, double = (
        audit(*linear(), perturbation=LINF, access=surrogates({"dtype": dtype}), **NO_PROOFS)
        for dtype in ("float32", "float64")
    )
    assert broken(double).any() and np.array_equal(broken(single), broken(double))


def test_a_curve_is_bisected_and_too_small_a_cap_is_no_evidence():
    case, claim = linear(), {"perturbation": LINF | {"eps": [0.01, 0.02, 0.04, 0.08, 0.16]}}
    result, exact = audit(*case, access=surrogates({}), **NO_PROOFS, **claim), audit(*case, **claim)
    assert result.points["queries"].max() == 3
    assert np.mean(result.points["broken_eps"] == exact.points["broken_eps"]) > 0.85
    assert not result.points["unresolved"].any()
    assert "no_queries_left" in audit(*case, access=surrogates({}, queries=1), **NO_PROOFS, **claim).codes


def test_surrogates_without_a_gradient_are_no_evidence():
    bar = {"require": {"attacked_accuracy": ">= 0.5"}}
    result = audit(*linear(), perturbation=LINF, access=surrogates({"scale": 0}), **NO_PROOFS, **bar)
    assert "blind_surrogates" in result.codes
    assert result.verdict == "inconclusive"


def test_a_surrogate_with_other_classes_is_refused():
    with pytest.raises(InputError, match=r"surrogates\[1\]: has 4 classes"):
        audit(*linear(), perturbation=LINF, access=surrogates({}, {"classes": 4}))


def corner(x, region):
    return region.corner(torch.randn_like(x), x)


def endless(model, x, y, region):
    """Never stops, and never returns what it finds."""
    while True:
        shown = model(corner(x, region))
        assert not shown.requires_grad
        assert shown.shape == (len(x),) or shown.shape == (len(x), 5)


def careful(model, x, y, region):
    best, rows = corner(x, region), torch.arange(len(x))
    while len(rows := rows[model.left[rows] > 0]):
        best[rows] = corner(x[rows], region[rows])
        rows = rows[model(best[rows], rows) == y[rows]]
    return best


def knowing(model, x, y, region):
    x.requires_grad_()
    return region.steepest(torch.autograd.grad(torch.nn.functional.cross_entropy(twin()(x), y), x)[0])


def differentiating(model, x, y, region):
    return torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0]


def unattributed(model, x, y, region):
    return model(x[:3])


def outside(model, x, y, region):
    model(1 - x)
    return 1 - x


def own(function, level="labels", queries=40, method="none", perturbation=LINF):
    attack = {"method": method, "function": f"{__file__}:{function}"}
    bar = {} if isinstance(perturbation["eps"], list) else {"require": {"attacked_accuracy": ">= 0.1"}}
    return limited(level, queries, *linear(), perturbation=perturbation, attack=attack, **bar)


@pytest.mark.parametrize("level", ["scores", "labels"])
def test_an_attack_that_never_stops_is_stopped_and_what_it_saw_counts(level):
    result = own("endless", level)
    assert result.codes >= {"out_of_queries"}
    assert result.verdict == "pass"
    assert (result.points["queries"] == 39).all()
    assert set(result.points["by"][broken(result)]) == {"custom"}


def test_an_attack_may_ask_for_some_rows_and_its_proposal_is_the_last_query():
    result = own("careful")
    assert not result.codes & {"out_of_queries", "attack_crashed"}
    assert (result.points["queries"][~broken(result)] == 40).all()
    assert (result.points["queries"][broken(result)] < 40).all() and broken(result).any()


def test_a_proposal_costs_a_query_on_each_rung_that_it_is_tried_on():
    result = own("knowing", perturbation=LINF | {"eps": [0.02, 0.04, 0.3]})
    assert set(result.points["broken_eps"]) == {0.02, 0.04, 0.3}
    assert (result.points["queries"] == np.where(result.points["broken_eps"] == 0.3, 2, 3)).all()


def test_the_cap_is_shared_with_the_built_in_attack():
    result = own("endless", "scores", method="auto")
    assert result.points["queries"].max() == 39
    assert "square" in result.points["by"]


@pytest.mark.parametrize(
    ("function", "code"),
    [("differentiating", "attack_crashed"), ("unattributed", "attack_crashed"), ("outside", "proposals_refused")],
)
def test_an_attack_that_breaks_the_rules_breaks_no_point_and_is_no_evidence(function, code):
    result = own(function, "scores")
    assert code in result.codes
    assert not broken(result).any()
    assert result.verdict == "inconclusive"


def test_the_example_runs(tmp_path):
    report = robaudit.run(ROOT / "specs" / "access.yaml", out=tmp_path)
    assert report.verdict == "pass"
    for claim, cap in zip(report.claims, (1000, 1000, 1), strict=True):
        assert 0 < claim.metrics["max_queries"].value <= claim.details["queries"]["cap"] == cap
    assert "queries" in (tmp_path / "scores" / "points.csv").read_text().partition("\n")[0].split(",")
