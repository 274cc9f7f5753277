import pytest
import torch
from torch import nn

from robaudit.attack.pgd import gradient_of
from robaudit.attack.replica import Replica, faithful_replica
from robaudit.attack.surrogate import Surrogate
from robaudit.pipeline import kernels
from robaudit.pipeline.pipeline import Pipeline
from robaudit.threat.balls import Linf
from robaudit.threat.domain import Domain
from tests.pipeline.zoo import ZOO, Net, zoo_pipeline


def gradient(model, x, *softness):
    scores = model(x, *softness)
    return gradient_of(scores[:, -1] - scores[:, 0], x)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ZOO)
def test_a_replica_has_the_scores_and_the_gradient_of_its_model(name, packed, monkeypatch):
    if packed:
        monkeypatch.setattr(kernels, "_WORTH_PACKING", 0)
    pipeline, shape = zoo_pipeline(name)
    replica = Replica(pipeline.graph(shape, checked=False))
    x = torch.rand(5, *shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    before = x.detach().clone()
    for scores in (replica(x), replica(x, 0.5), replica(x.detach())):
        assert torch.allclose(scores.log_softmax(1), pipeline(x).log_softmax(1), atol=1e-4, rtol=1e-4)
    exact = gradient(pipeline, x)
    assert torch.allclose(gradient(replica, x), exact, atol=1e-4, rtol=1e-3)
    # As the softness vanishes, only the rounding of bfloat16 is left.
    assert (gradient(replica, x, 1e-6) - exact).norm() <= 0.05 * exact.norm()
    assert torch.equal(x, before)


def convolutional(activation=nn.ReLU):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 24, 4, 2, 1), nn.BatchNorm2d(24), activation(), nn.Conv2d(24, 40, 3, 1, 1), activation()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(40 * 4 * 5, 12), activation(), nn.Linear(12, 4))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.LeakyReLU])
def test_it_softens_as_the_surrogate_does_and_gives_a_second_gradient(activation):
    pipeline = Pipeline(convolutional(activation), (0, 1))
    x = torch.rand(3, 3, 8, 10, requires_grad=True)
    ours, theirs = Replica(pipeline.graph(x.shape[1:]))(x, 0.5), Surrogate(pipeline)(x, 0.5)
    for rival in (1, 2):
        found, expected = (gradient_of(scores[:, rival], x, again=True) for scores in (ours, theirs))
        assert (found - expected).norm() < 0.02 * expected.norm()
        assert (gradient_of(pipeline(x)[:, rival], x) - expected).norm() > 0.1 * expected.norm()


def ball(shape):
    return Linf(torch.rand(4, *shape), Domain(0.0, 1.0), 0.1)


def test_a_replica_serves_only_while_it_agrees_with_the_model():
    pipeline, shape = Pipeline(convolutional(), (0, 1)), (3, 8, 10)
    assert faithful_replica(pipeline, ball(shape))
    pipeline.model[-1].bias += 1e-3
    assert faithful_replica(pipeline, ball(shape)) is None


def test_a_model_that_mostly_moves_values_gets_none():
    pipeline = Pipeline(Net(lambda x, last: last(x.flip(1)), nn.Linear(6, 3)), (0, 1))
    assert pipeline.graph((6,)) and faithful_replica(pipeline, ball((6,))) is None
