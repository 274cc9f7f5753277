import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from robaudit.attack.convolution import Kernel, convolve
from robaudit.attack.pgd import gradient_of
from robaudit.attack.stand_ins import StandIns
from robaudit.attack.surrogate import Surrogate
from tests.pipeline.zoo import ZOO, zoo_pipeline

sides = st.tuples(st.integers(1, 5), st.integers(1, 5))


@given(sides, st.integers(1, 4), st.tuples(st.integers(0, 3), st.integers(0, 3)), sides, st.integers(1, 9))
def test_the_gradient_by_phases_equals_torchs(size, stride, padding, extra, channels):
    torch.manual_seed(0)
    weight = torch.randn(3, channels, *size)
    x = torch.randn(2, channels, size[0] + extra[0], size[1] + extra[1], requires_grad=True)
    ours, theirs = convolve(x, Kernel.of(weight, stride), None, padding), F.conv2d(x, weight, None, stride, padding)
    direction = torch.randn_like(theirs)
    assert torch.allclose(ours, theirs, atol=1e-4)
    assert torch.allclose(*(torch.autograd.grad(result, x, direction)[0] for result in (ours, theirs)), atol=1e-4)


@pytest.mark.parametrize("name", ZOO)
def test_surrogates_keep_the_scores_and_without_softness_the_gradient(name):
    pipeline, shape = zoo_pipeline(name)
    x = torch.rand(5, *shape, requires_grad=True)
    exact = pipeline(x)
    stand_ins = StandIns(pipeline, 0.1)
    for surrogate in (Surrogate(pipeline), stand_ins):
        assert torch.allclose(surrogate(x, 0.5).log_softmax(1), exact.log_softmax(1), atol=1e-3, rtol=1e-4)
    assert torch.allclose(
        gradient_of(Surrogate(pipeline)(x)[:, -1], x), gradient_of(exact[:, -1], x), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), torch.relu_, nn.ReLU6(), nn.LeakyReLU(0.0, True)])
def test_a_dead_unit_still_points_the_way(relu):
    x = torch.tensor([[-1.0, 3.0]], requires_grad=True)
    values = Surrogate(lambda x: relu(x * 1))(x, softness=0.5)
    assert values.tolist() == [[0, 3]]
    assert float(gradient_of(values[:, 0], x)[0, 0]) == pytest.approx(1 / (1 + torch.e), abs=1e-3)


def test_a_model_that_the_swapped_operators_upset_runs_without_them():
    convolution = nn.Conv2d(3, 4, 3).requires_grad_(False)
    x = torch.rand(2, 3, 6, 7)
    surrogate = Surrogate(lambda x: convolution(x).view_as(torch.empty(2, 80)))
    assert torch.equal(surrogate(x), convolution(x).flatten(1)) and not surrogate.rules


def test_a_model_that_views_its_activations_still_runs():
    convolution = nn.Conv2d(3, 4, 3).requires_grad_(False)
    x = torch.rand(2, 3, 6, 7)
    assert torch.allclose(Surrogate(lambda x: convolution(x).view(2, -1))(x), convolution(x).flatten(1), atol=1e-5)
