"""GEP and the convex trainers: how far one record can move a release, and the noise that is put on it.

Each draw is replaced by its scale in every coordinate, so a release shows exactly what it was given.
"""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.special import expit, softmax
from torch import nn

from robaudit.errors import InputError
from robaudit.stats.accounting import Accounting
from robaudit.training.private import logistic
from robaudit.training.private import rule as rule_module
from robaudit.training.private.convex import objective_budget
from robaudit.training.private.randomness import Randomness
from tests.pipeline.zoo import Net
from tests.training.private.test_private_rules import (
    CONVEX,
    clipped,
    flat_gradient,
    gep_rule,
    record_gradients,
    rule_for,
    table,
)

OUTPUT = CONVEX | {"method": "output_perturbation", "epsilon": 0.5, "delta": 0}


@pytest.fixture(autouse=True)
def draws_are_their_scales(monkeypatch):
    monkeypatch.setattr(Randomness, "normal", lambda _, count, std=1.0: torch.full((count,), float(std)))
    monkeypatch.setattr(Randomness, "gamma_norm", lambda _, count, scale: np.full(count, scale))
    monkeypatch.setattr(rule_module, "account", lambda *_: Accounting(1, 2, 3))
    monkeypatch.setattr(rule_module, "least_noise", lambda *_: 0.7)


@pytest.mark.parametrize("residual", ["noised", "dropped"])
def test_gep_clips_and_noises_embedding_and_residual_each_by_its_own_norm(residual):
    rule = gep_rule(3, residual=residual)
    bases = rule.anchor_bases()
    rule.anchor_bases, basis = lambda: bases, torch.block_diag(*bases)
    torch.testing.assert_close(basis.T @ basis, torch.eye(6))
    gradients = record_gradients(rule, rule.x[:40], rule.y[:40])
    expected = basis @ (clipped(gradients @ basis, 0.4).sum(0) + 3 * 0.4)
    if residual == "noised":
        expected += clipped(gradients - gradients @ basis @ basis.T, 0.2).sum(0) + 3 * 0.2
    torch.testing.assert_close(20 * flat_gradient(rule, torch.arange(40)), expected, rtol=0, atol=5e-3)
    assert rule.mechanism(7).joint_noise == approx(3 / math.sqrt(2) if residual == "noised" else 3)


def test_gep_leaves_room_for_the_rounding_in_a_residual_that_is_tiny_beside_its_gradient():
    rule = gep_rule(0, groups=1, basis=1, clip_norm=1e-9, residual_clip_norm=1e-3)
    gradient = record_gradients(rule, rule.x[:1], rule.y[:1])[0]
    direction = gradient / gradient.norm()
    direction[0] += 5e-3
    rule.anchor_bases = lambda: [direction[:, None] / direction.norm()]
    assert 0.2e-3 < 20 * flat_gradient(rule, torch.arange(1)).norm() < 0.9e-3


def clipped_rows(x, bias=True):
    rows = np.column_stack([x, np.ones(len(x))]) if bias else x.astype(float)
    return rows / np.maximum(1, np.linalg.norm(rows, axis=1, keepdims=True) / 2)


def errors(weights, rows, y, apart=False):
    """Each record's loss, differentiated by its scores."""
    scores, truth = rows @ weights.T, np.eye(y.max() + 1)[y][:, -len(weights) :]
    return (expit(scores) if apart or len(weights) == 1 else softmax(scores, 1)) - truth


def gradient(weights, rows, y, regularization=0.01, apart=False):
    return errors(weights, rows, y, apart).T @ rows / len(y) + regularization * weights


@pytest.mark.parametrize(("classes", "lipschitz"), [(2, 2), (3, 2 * math.sqrt(2))])
@pytest.mark.parametrize(
    ("keys", "scale"),
    [({}, 2 / 0.5), ({"adjacency": "add_remove", "records_per_unit": 3}, 3 / 0.5), ({"delta": 1e-4}, 0.7)],
)
def test_output_noise_is_scaled_by_how_far_one_record_moves_the_minimiser(monkeypatch, classes, lipschitz, keys, scale):
    """The accountant doubles a Gaussian's sensitivity for replace_one itself."""
    monkeypatch.setattr("robaudit.training.private.convex.TOLERANCE", 1e-3)
    x, y = table(classes=classes)
    rule = rule_for(nn.Linear(5, classes), OUTPUT | keys, x, y)
    (recorded,), released = rule.finish(0)["privacy"]["mechanisms"], rule.weights()
    reach = (lipschitz / 200 + 2 * 1e-3 * 2) / 0.01
    assert abs(gradient(released - scale * reach, clipped_rows(x), y)).max() < 1e-6
    level = {"noise_multiplier": 0.7} if "delta" in keys else {"epsilon": 0.5 / keys.get("records_per_unit", 1)}
    assert recorded == {"type": "output_perturbation", "adjacency": keys.get("adjacency", "replace_one"), **level}


@pytest.mark.parametrize(("classes", "epsilon"), [(2, 3), (3, 9), (3, 0.9)])
def test_the_tilt_gets_the_budget_that_the_hessian_leaves_of_each_class_s_share(classes, epsilon):
    (x, y), share = table(classes=classes), epsilon / (3 if classes == 3 else 1)
    privacy = CONVEX | {"method": "objective_perturbation", "epsilon": epsilon}
    rule = rule_for(nn.Linear(5, classes), privacy, x, y)
    assert rule.finish(0)["privacy"]["mechanisms"][0]["epsilon"] == epsilon
    regularization = max(0.01, 1 / 200 / math.expm1(share / 4))
    left = share - 2 * math.log(1 + 1 / 200 / regularization)
    tilt = -200 * gradient(rule.weights(), clipped_rows(x), y, regularization, apart=True)
    np.testing.assert_allclose(tilt, 2 * 2 / left, rtol=1e-4)


def test_the_hessian_s_share_grows_with_the_square_of_the_row_norm():
    assert objective_budget(5, 100, 0.1, 3) == approx((0.1, 5 - 2 * math.log(1 + 9 / 4 / 10)))
    assert objective_budget(1e4, 100, 0.1, 3)[0] == 0.1


@pytest.mark.parametrize(("outputs", "clip_norm", "bias"), [(1, None, True), (2, 0.3, False), (3, 0.3, True)])
def test_each_step_s_gradients_are_clipped_and_noised_by_the_same_norm(outputs, clip_norm, bias):
    x, y = table(classes=max(2, outputs))
    privacy = CONVEX | {"method": "gradient_perturbation", "noise_multiplier": 3, "clip_norm": clip_norm}
    rule, rows = rule_for(nn.Linear(5, outputs, bias), privacy, x, y), clipped_rows(x, bias)
    assert not rule.weights().any() and rule.mechanism(0) is None
    assert (rule.mechanism(4).steps, rule.mechanism(4).sample_rate, rule.mechanism(4).noise_multiplier) == (4, 1, 3)
    weights = np.linspace(-1, 2, math.prod(rule.shape)).reshape(rule.shape)
    rule.set_weights(weights)
    each = torch.from_numpy(errors(weights, rows, y)[:, :, None] * rows[:, None]).flatten(1)
    total = clipped(each, clip_norm or 2).sum(0).numpy().reshape(rule.shape) + 3 * (clip_norm or 2)
    rule.gradient(rule.x[:0], rule.y[:0])
    for parameter in rule.learner.parameters:
        parameter.data = parameter.grad
    np.testing.assert_allclose(rule.weights(), total / 200 + 0.01 * weights, atol=1e-6)


def test_no_row_is_longer_than_its_norm_whatever_its_features():
    x, y = table()
    x[:3, 0] = 1e30, np.inf, np.nan
    rule = rule_for(nn.Linear(5, 2), OUTPUT, x, y)
    np.testing.assert_allclose(rule.rows, clipped_rows(np.nan_to_num(x, posinf=0)))
    short = 0.01 * table()[0]
    short[5, 0] = 1.75
    np.testing.assert_allclose(rule_for(nn.Linear(5, 2), OUTPUT, short, y).rows, clipped_rows(short))


@pytest.mark.parametrize(
    ("function", "layers"),
    [
        (lambda x, last: last(x - 0.01 * x.mean(0)), []),
        (lambda x, last: last(x).tanh(), []),
        (lambda x, last: last(x) * torch.tensor([1, 2]), []),
        (lambda x, last: last(x) + 0 * last(x.flip(0)), []),
        (lambda x, last: last(x[:, None])[:, 0], []),
        (lambda x, last: torch.cat([last(x), last.bias.expand(len(x), 2)], 1), []),
        (lambda x, last: x[:, :2] + last.bias, []),
        (lambda x, last, first: last(first(x)), [nn.Linear(5, 5)]),
        (lambda x, last, first: last(first(x)), [nn.BatchNorm1d(5, affine=False)]),
    ],
)
def test_a_model_that_is_not_one_linear_layer_on_each_record_s_own_features_is_refused(function, layers):
    torch.manual_seed(0)
    with pytest.raises(InputError, match="convex"):
        rule_for(Net(function, nn.Linear(5, 2), *layers), OUTPUT, *table())


@pytest.mark.parametrize("apart", [False, True])
def test_the_solver_stops_only_within_its_tolerance_for_every_class(monkeypatch, apart):
    x, y = table(classes=3)
    rows = clipped_rows(x) / 100
    for tolerance in np.geomspace(1e-3, 1e-10, 8):
        monkeypatch.setattr(logistic, "TOLERANCE", tolerance)
        tilt = np.array([[0], [0], [0.003 * apart]])
        weights = logistic.Objective(rows, np.eye(3)[y], 1e-6, tilt, apart).minimise(0.02)
        left = gradient(weights, rows, y, 1e-6, apart) + tilt
        assert np.linalg.norm(left, axis=1 if apart else None).max() <= tolerance * 0.02
