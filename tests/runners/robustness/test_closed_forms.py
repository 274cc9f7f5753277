"""Models whose true robust accuracy is known."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from tests.live import audit, own_labels, random_mlp
from tests.threat.test_sets import LEVELS, TABLE

UNBOUNDED = {"input": {"range": "unbounded"}}


def linear_score(inputs):
    """A margin of 1 at the origin, and weights 1/√d."""
    model = nn.Linear(inputs, 1).requires_grad_(False)
    model.weight[:], model.bias[:] = inputs**-0.5, 1
    return model


@pytest.mark.parametrize(("inputs", "boundary"), [(4, 1 / 2), (64, 1 / 8)])
def test_the_boundary_of_a_linear_score_and_a_tie_is_not_certified(inputs, boundary):
    def status(eps):
        result = audit(
            linear_score(inputs), np.zeros((1, inputs)), [1], UNBOUNDED, perturbation={"norm": "linf", "eps": eps}
        )
        return result.points["status"][0]

    assert status(boundary * 0.9999) == "certified"
    assert status(boundary) == "broken"  # At a score of 0 the lower class wins.
    assert status(boundary * 1.0001) == "broken"


def test_a_tie_that_the_label_wins_is_neither_broken_nor_certified():
    model = linear_score(4)
    model.bias[:] = -1
    assert audit(model, np.zeros((1, 4)), [0], UNBOUNDED, perturbation={"norm": "linf", "eps": 0.5}).counts == (1, 1, 0)


def test_a_curve_of_51_radii_equals_the_minimum_over_all_corners():
    model, radii = linear_score(4), [step / 50 for step in range(51)]
    result = audit(model, np.zeros((1, 4)), [1], UNBOUNDED, perturbation={"norm": "linf", "eps": radii})
    corners = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4)))
    for rung in result.report.details["curve"]:
        assert rung["attacked_accuracy"] == rung["certified_accuracy"] == (model(rung["eps"] * corners).min() > 0)


def test_ascent_from_zero_stalls_on_a_square_but_the_default_attack_finds_the_end():
    def status(**attack):
        claim = {"perturbation": {"norm": "linf", "eps": 1}, "attack": attack}
        return audit(lambda x: 0.999 - x**2, [[0]], [1], UNBOUNDED, **claim)

    assert status(method="fgsm").points["status"][0] == "undecided"
    assert abs(status().witnesses["x"][0, 0]) > 0.999


@pytest.mark.parametrize(
    "perturbation",
    [
        {"norm": "linf", "eps": 0.04},
        {"norm": "l2", "eps": 0.25},
        {"norm": "l1", "eps": 1.0},
        {"norm": "l0", "eps": 2},
        {"norm": "linf", "eps": 0.04, "quantize": "8bit"},
        {"type": "patch", "size": [1, 2]},
    ],
    ids=str,
)
def test_on_a_linear_model_attack_and_proof_meet(perturbation):
    model = random_mlp(48, 5, seed=1, hidden=0)
    x = LEVELS[torch.randint(-50, 306, (150, 1, 6, 8)).clamp(0, 255)]
    y = own_labels(model, x)
    attacked = audit(model, x, y, perturbation=perturbation, certify={"method": "none"}).count("attacked_accuracy")
    certified = audit(model, x, y, perturbation=perturbation, attack={"method": "none"}).count("certified_accuracy")
    assert 0 < attacked == certified < 150


@pytest.mark.parametrize(
    ("pipeline", "bar"),
    [({"decision": {"positive": 1, "threshold": 0.05}}, 0.05), ({"reject": {"below_confidence": 0.6}}, 0.6)],
)
def test_a_threshold_or_rejection_moves_the_boundary_to_its_logit(pipeline, bar):
    boundary = (1 - np.log(bar / (1 - bar))) / 2
    claim = {"perturbation": {"norm": "linf", "eps": [boundary - 1e-3, boundary + 1e-3]}}
    result = audit(linear_score(4), np.zeros((1, 4)), [1], UNBOUNDED | pipeline, **claim)
    assert [(rung["attacked_accuracy"], rung["certified_accuracy"]) for rung in result.report.details["curve"]] == [
        (1, 1),
        (0, 0),
    ]


def test_where_abstention_is_no_success_the_attacker_must_cross_the_whole_band():
    boundary = (1 + np.log(0.6 / 0.4)) / 2
    claim = {
        "perturbation": {"norm": "linf", "eps": [boundary - 1e-3, boundary + 1e-3]},
        "success": {"abstention": "failure"},
    }
    x = [[0] * 4, [-0.5] * 4]
    result = audit(linear_score(4), x, [1, 1], UNBOUNDED | {"reject": {"below_confidence": 0.6}}, **claim)
    assert [rung["attacked_accuracy"] for rung in result.report.details["curve"]] == [0.5, 0]
    assert result.points["status"].tolist() == ["broken", "abstained"] and result.count("coverage") == 1


@pytest.mark.parametrize(
    "success",
    [{}, {"goal": "targeted", "target": 2}, {"goal": "targeted", "target_column": "aim"}, {"top_k": 2}],
    ids=str,
)
def test_each_goal_agrees_with_a_dense_grid_in_two_dimensions(success):
    model, x = random_mlp(2, 4, seed=3), torch.rand(60, 2) * 0.7 + 0.15
    y, aim = own_labels(model, x), torch.randint(4, (60,))
    steps = torch.linspace(-0.15, 0.15, 61)
    scores = model((x[:, None] + torch.cartesian_prod(steps, steps)).flatten(0, 1)).reshape(60, -1, 4)
    target = aim if "target_column" in success else torch.full_like(y, success.get("target", 0))
    wins = (scores.topk(success.get("top_k", 1)).indices != y[:, None, None]).all(2)
    if "goal" in success:
        wins &= (scores.argmax(2) == target[:, None]) | (target == y)[:, None]
    result = audit(
        model, x, y, columns={"aim": aim.numpy()}, perturbation={"norm": "linf", "eps": 0.15}, success=success
    )
    assert 0 < wins.any(1).sum() < 60 and result.count("certified_accuracy") > 0
    assert (result.points["status"] == "broken").tolist() == wins.any(1).tolist()


def test_a_finite_table_is_decided_exactly_even_for_a_model_without_bounds():
    network, scale = random_mlp(7, 4, seed=0), torch.tensor([0.1, 0.2, 0.5, 0.5, 0.5, 1, 1])

    def model(x):
        return network(torch.sin(x * scale).abs())

    x = torch.cat([torch.randint(17, 91, (40, 2)), torch.eye(3)[torch.randint(3, (40,))], torch.rand(40, 2)], 1)
    y = own_labels(model, x)

    def robust(row, label):
        ages = [age for age in range(int(row[0]) - 2, int(row[0]) + 3) if 17 <= age <= 90]
        rows = [[age, row[1] + up, *hot, *row[5:]] for age in ages for up in (0, 1) for hot in torch.eye(3).tolist()]
        return bool((model(torch.tensor(rows)).argmax(1) == label).all())

    expected = ["certified" if robust(row, label) else "broken" for row, label in zip(x.tolist(), y, strict=True)]
    assert len(set(expected)) == 2
    for attack in ("auto", "none"):
        result = audit(model, x, y, UNBOUNDED, perturbation=TABLE, attack={"method": attack})
        assert result.points["status"].tolist() == expected


def test_whole_pixel_shifts_are_certified_by_enumeration_and_a_continuous_range_is_not():
    network, x = random_mlp(36, 3, seed=0), torch.rand(30, 1, 6, 6) * 0.2 + torch.rand(30, 1, 1, 1) * 0.8

    def model(x):
        return network(torch.sin(x))

    y, padded = own_labels(model, x), nn.functional.pad(x, [1] * 4, value=0.5)
    shifts = [padded[..., row : row + 6, column : column + 6] for row in range(3) for column in range(3)]
    robust = sum(torch.stack([own_labels(model, shifted) == y for shifted in shifts]).all(0).tolist())
    geometric = {"type": "geometric", "fill": 0.5}
    assert 0 < robust < 30
    assert audit(model, x, y, perturbation=geometric | {"translate": {"max": 1, "step": 1}}).counts == (
        30,
        robust,
        robust,
    )
    continuous = audit(model, x, y, perturbation=geometric | {"translate": 1})
    assert continuous.count("attacked_accuracy") <= robust and continuous.count("certified_accuracy") == 0
    assert continuous.witnesses["parameters"].shape == (len(continuous.witnesses["x"]), 3)


def test_brightness_breaks_a_mean_detector_exactly_within_its_reach():
    x = torch.linspace(0.51, 0.89, 20)[:, None].expand(20, 5)
    model = linear_score(5)
    model.weight[:], model.bias[:] = 0.2, -0.5
    result = audit(model, x, [1] * 20, perturbation={"type": "photometric", "brightness": 0.2})
    assert result.points["status"].tolist() == ["broken"] * 10 + ["certified"] * 10


@pytest.mark.parametrize("ball", [{"norm": "l2", "eps": 0.12}, {"norm": "l1", "eps": 0.25}])
def test_a_ball_of_few_inputs_is_decided_without_halving_boxes(ball, monkeypatch):
    monkeypatch.setattr("robaudit.certification.input_splits._Search", None)
    model, x = random_mlp(8, 10, seed=2, hidden=64), torch.rand(80, 8)
    points = audit(model, x, own_labels(model, x), perturbation=ball).points
    assert "undecided" not in points["status"] and "branch_and_bound" in points["by"]


def test_a_union_is_broken_by_any_member_and_certified_only_by_all():
    model, x = random_mlp(8, 3, seed=2), torch.rand(80, 8)
    y, sets = own_labels(model, x), [{"norm": "linf", "eps": 0.06}, {"norm": "l1", "eps": 0.25}]
    first, second = (audit(model, x, y, perturbation=member).points["status"] for member in sets)
    union = audit(model, x, y, perturbation={"type": "union", "sets": sets}).points["status"]
    assert (first != second).any()
    assert ((union == "broken") == ((first == "broken") | (second == "broken"))).all()
    assert ((union == "certified") == ((first == "certified") & (second == "certified"))).all()
