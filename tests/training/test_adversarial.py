import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robaudit.spec.recipe import Training
from robaudit.threat.balls import L2, Ball
from robaudit.training.learner import Learner
from robaudit.training.loop import fit
from robaudit.training.rule import Rule

WEIGHTS = torch.tensor([3.0, -4.0, 12.0])
ROWS = torch.arange(50)


def rule_for(model, x, y, norm, eps, bounds=None, noise=None, **attack):
    adversarial = {"perturbation": {"norm": norm, "eps": eps}, **attack}
    training = Training(epochs=150, batch_size="all", lr=0.1, adversarial=adversarial, noise=noise)
    return Rule(Learner(model, x, training, bounds), x, y, training)


def moves_on_a_linear_score(norm, eps, epochs_done=1, **attack):
    """The perturbations, signed so that a positive weight times a positive move hurts."""
    torch.manual_seed(0)
    model, x, y = nn.Linear(3, 1, bias=False), torch.rand(50, 3), ROWS % 2
    model.weight.data = WEIGHTS[None] / 13
    attacked, _ = rule_for(model, x, y, norm, eps, **attack).examples(ROWS, epochs_done)
    return (attacked - x) * (1 - 2 * y[:, None])


@pytest.mark.parametrize(("norm", "best"), [("linf", WEIGHTS.sign()), ("l2", WEIGHTS / 13)])
def test_the_attack_finds_the_closed_form_worst_case(norm, best):
    attack = {"steps": 25, "step_size": 0.3}
    torch.testing.assert_close(moves_on_a_linear_score(norm, 0.3, **attack), 0.3 * best.expand(50, 3))
    warming = moves_on_a_linear_score(norm, 0.3, epochs_done=1, warmup_epochs=3, **attack)
    torch.testing.assert_close(warming, 0.1 * best.expand(50, 3))


@pytest.mark.parametrize(("norm", "order"), [("linf", torch.inf), ("l2", 2)])
def test_the_step_size_is_a_length_in_the_norm(norm, order, monkeypatch):
    for kind in (Ball, L2):
        monkeypatch.setattr(kind, "sample", lambda region, generator: region.x, raising=False)
    moves = moves_on_a_linear_score(norm, 1, steps=3, step_size=0.1)
    assert moves.norm(order, dim=1).tolist() == pytest.approx([0.3] * 50, abs=1e-5)


@pytest.mark.parametrize(
    ("norm", "eps", "order"), [("linf", 0.1, torch.inf), ("l2", 0.5, 2), ("l1", 2, 1), ("l0", 3, 0)]
)
def test_examples_lie_in_the_set_raise_the_loss_and_leave_the_model_alone(norm, eps, order):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
    x, y = torch.rand(50, 1, 6, 6), ROWS % 2
    rule = rule_for(model, x, y, norm, eps, bounds=(0, 1), warmup_epochs=1.25)
    rule.learner.chunk_size = 16
    attacked, _ = rule.examples(ROWS, 1)
    assert (attacked - x).flatten(1).norm(order, dim=1).max() <= eps * 0.8 + 1e-5
    assert ((attacked >= 0) & (attacked <= 1)).all()
    assert model.training
    assert model[1].num_batches_tracked == 0
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())
    before, after = (F.cross_entropy(rule.learner.predict(inputs), y, reduction="none") for inputs in (x, attacked))
    assert (after > before).all()


def test_training_drops_the_features_that_eps_can_flip():
    """The example of Tsipras et al.: one sturdy feature, and many that predict well but are smaller than eps."""
    torch.manual_seed(0)
    y = torch.arange(200) % 2
    x = (2 * y[:, None] - 1) * torch.tensor([1.0] + [0.1] * 10)
    model = nn.Linear(11, 1, bias=False)
    fit(rule_for(model, x, y, "linf", 0.3, steps=2), 0)
    sturdy, *brittle = model.weight[0].tolist()
    assert max(map(abs, brittle)) < 0.05 * sturdy


@pytest.mark.parametrize(("precision", "agreement"), [("float32", 0.999), ("bfloat16", 0.97)])
@pytest.mark.parametrize("pooled", [False, True])
def test_one_long_step_follows_autograd(pooled, precision, agreement, monkeypatch):
    monkeypatch.setattr(Ball, "sample", lambda region, generator: region.x)
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 4, 2, 1), nn.Tanh(), nn.Conv2d(4, 4, 3, 2), nn.Flatten(), nn.Linear(8, 2)
    if pooled:
        dense = nn.Linear(160, 300), nn.ELU(inplace=True), nn.Linear(300, 2)
        layers = nn.Conv2d(2, 8, 3, padding=1), nn.MaxPool2d(2), nn.ELU(inplace=True), nn.Flatten(), *dense
    model, x, y = nn.Sequential(*layers), torch.rand(50, 2, 9, 10, requires_grad=True), ROWS % 2
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
    attack = {"perturbation": {"norm": "linf", "eps": 0.1}, "steps": 1}
    training, x = Training(epochs=1, adversarial=attack, precision=precision), x.detach()
    rule = Rule(Learner(model, x, training, None), x, y, training)
    attacked, _ = rule.examples(ROWS, 1)
    assert torch.isclose(attacked, x + 0.1 * gradient.sign(), atol=1e-5).float().mean() > agreement
    rule.gradient(attacked, y)
    assert all(parameter.grad.any() for parameter in model.parameters())
