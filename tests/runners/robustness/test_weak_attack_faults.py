"""An attack that could not really try a point leaves it unresolved; one that could does not."""

import math
from types import SimpleNamespace

import pytest
import torch

from robaudit.attack.custom import custom_attack, mended
from robaudit.attack.search import Search
from robaudit.result.findings import Findings, Metric
from robaudit.runners.robustness import metered, order
from robaudit.runners.robustness.cut_short import as_cut_short
from robaudit.threat.goal import Goal
from tests.runners.robustness.test_judge_faults import line, scores
from tests.threat.test_sets import region_of


def leftwards(model, x, y, region):
    """As far as a radius of 0.5 goes, and too far from 2 on."""
    return x - 0.5 - (x >= 2).float()


def greedy(model, x, y, region):
    """Asks about every point once, and then about the first until it is stopped."""
    model(x - 0.5)
    while True:
        model(x[:1], [0])


def to_the_edge(model, x, y, region):
    return region.lower


def own(function, method="none"):
    return {"method": method, "function": f"{__file__}:{function}"}


@pytest.mark.parametrize("access", [{}, {"level": "scores", "queries": 20}])
def test_proposals_outside_the_set_test_nothing(access):
    points = line([-1, 0.25, 1, 2], attack=own("leftwards"), access=access)
    assert points["status"].tolist() == ["misclassified", "broken", "undecided", "undecided"]
    assert points["unresolved"].tolist() == [0, 0, not access, 1]
    assert not line([1], attack=own("leftwards"), access=access)["unresolved"].any()
    assert not line([2], attack=own("leftwards", "auto"), access=access)["unresolved"].any()


@pytest.mark.parametrize(("queries", "unresolved"), [(1, [1, 1, 1]), (3, [0, 0, 0]), (4, [0, 1, 0])])
def test_a_point_on_which_a_stopped_attack_spent_under_half_is_untested(queries, unresolved):
    access = {"level": "scores", "queries": queries}
    assert line([1, 1, 0.25], attack=own("greedy"), access=access)["unresolved"].tolist() == unresolved


def test_a_stopped_attack_on_a_transformation_has_tested_nothing():
    claim = {"perturbation": {"type": "photometric", "brightness": 0.1}, "access": {"level": "scores", "queries": 3}}
    assert line([1], pipeline={"input": {"range": [-9, 9]}}, attack=own("greedy"), **claim)["unresolved"] == 1


def test_the_spec_s_own_attack_is_called_again_for_each_smaller_radius():
    points = line([0.15], [0.1, 0.2, 0.3], attack=own("to_the_edge"), access={"level": "scores", "queries": 9})
    assert points["broken_eps"] == 0.2


@pytest.mark.parametrize(
    ("method", "kind", "called"),
    [("fgsm", "box", "fgsm"), ("pgd", "box", "pgd"), ("auto", "box", "auto"), ("pgd", "light", "grid")],
)
def test_each_method_is_the_attack_that_it_names(monkeypatch, method, kind, called):
    calls, x = [], torch.zeros(1, 1)
    monkeypatch.setattr(order.classic, "fgsm", lambda *_: calls.append("fgsm"))
    monkeypatch.setattr(order.classic, "pgd", lambda *_: calls.append("pgd"))
    monkeypatch.setattr(order, "grid_search", lambda *_: calls.append("grid"))
    monkeypatch.setattr(order, "_white_box", lambda *_: SimpleNamespace(finish=lambda: calls.append("auto")))
    spec = {"norm": "linf", "eps": 0.1} if kind == "box" else {"type": "photometric", "brightness": 0.1}
    attack = SimpleNamespace(method=["auto"], steps=1, restarts=1, effort="quick")
    case = SimpleNamespace(plan=SimpleNamespace(claim=SimpleNamespace(attack=attack), own_attack=leftwards))
    order._method(case, method, SimpleNamespace(region=region_of(spec, x)))()
    assert calls == [called]


def test_only_rounding_is_forgiven_in_a_proposal():
    x = torch.tensor([[4.0, 0]] * 4)
    ball = region_of({"norm": "linf", "eps": 1}, x, (-9.0, 9.0))
    proposals = torch.tensor([[5.00003, 0], [5.0001, 0], [4, -1.0001], [math.nan, 0]])
    assert mended(ball, proposals)[2].tolist() == [True, False, False, False]
    sparse = region_of({"norm": "l0", "eps": 1}, x[:1], (-9.0, 9.0))
    assert mended(sparse, x[:1] + torch.tensor([0.5, 0]))[2] and not mended(sparse, x[:1] + 0.5)[2]
    light = region_of({"type": "photometric", "brightness": 0.5}, x[:3], (-9.0, 9.0))
    proposals = torch.tensor([[0.500001, 0], [0.6, 0], [-0.6, 0]]).double()
    assert mended(light, proposals)[2].tolist() == [True, False, False]


def test_a_refusal_in_any_batch_counts():
    x = torch.tensor([[2.0], [1]])
    region, everyone = region_of({"norm": "linf", "eps": 0.5}, x, (-9.0, 9.0)), torch.tensor([True, True])
    search = Search(scores, region, Goal(everyone.long()), scores(x), everyone, lambda points, *_: points < 0, None, 1)
    custom_attack(search, leftwards)
    assert search.unreliable


@pytest.mark.parametrize(("methods", "unresolved"), [(["fgsm"], 1), (["pgd"], 1), (["fgsm", "auto"], 0)])
def test_masked_gradients_void_a_plain_attack_unless_the_full_one_runs_too(monkeypatch, methods, unresolved):
    monkeypatch.setattr(order, "signs_of_masking", lambda *_: ["A sign."])
    monkeypatch.setattr(order, "_white_box", lambda _, search: SimpleNamespace(finish=list, open=list, search=search))
    assert line([0.25, 1], attack={"method": methods})["unresolved"].tolist() == [0, unresolved]


def test_a_success_that_the_judge_cannot_repeat_leaves_its_point_unresolved(monkeypatch):
    def claims_both(case, method, search):
        search.win(search.points, search.region.x - 0.5, "square")

    monkeypatch.setattr(metered, "_run", claims_both)
    points = line([0.25, 1], attack={"method": "square"}, access={"level": "scores", "queries": 9})
    assert (points["status"].tolist(), points["unresolved"].tolist()) == (["broken", "undecided"], [0, 1])


def test_a_metered_attack_aims_at_the_largest_radius_and_a_point_without_queries_is_untested(monkeypatch):
    aimed, access = [], {"level": "scores", "queries": 1}

    def spend(case, method, search):
        aimed.append((search.points.tolist(), float(search.region.eps[-1]), int(search.lowest[-1])))
        search.meter.succeeds(search.points, search.region.x[search.points])

    monkeypatch.setattr(metered, "_run", spend)
    assert not line([-1, 1], [0, 0.25, 0.5], attack={"method": "square"}, access=access)["unresolved"].any()
    assert aimed == [([1], 0.5, 1)]
    assert line([-1, 1], attack={"method": ["square", "rays"]}, access=access)["unresolved"].tolist() == [0, 1]


def test_what_describes_the_whole_attack_is_open_when_that_was_cut_short():
    found = as_cut_short(Findings(1, "", {"max_queries": Metric(value=3), "clean_ece": Metric(value=0)}), "by a limit")
    assert [metric.allowed for metric in found.metrics.values()] == [(0, math.inf), None]
