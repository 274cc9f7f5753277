"""Each layer that has a bound rule, or a rule for private training, gives on a GPU what it gives on the CPU."""

import copy

import pytest
import torch
from torch import nn

from robaudit.attack.pgd import ascend, cosine
from robaudit.certification.branch import branch
from robaudit.certification.clauses import Clauses
from robaudit.certification.prove import prove
from robaudit.pipeline.onnx.module import Call
from robaudit.pipeline.pipeline import Pipeline
from robaudit.pipeline.precision import full_precision
from robaudit.pipeline.steps import Steps
from robaudit.spec.steps import Step
from robaudit.threat.balls import L2, Linf
from robaudit.threat.domain import Domain
from robaudit.threat.projections import stretch_l2
from robaudit.training.private.dp_sgd import clip_factors
from tests.exact import relu_net
from tests.pipeline.zoo import ZOO, zoo_pipeline
from tests.training.private.test_per_record import GENERAL, ONE_PASS, ours, prepared


def bounds(pipeline, x):
    graph = pipeline.graph(x.shape[1:])
    rows = torch.eye(graph.nodes[-1].size, dtype=torch.float64, device=x.device).diff(dim=0).expand(len(x), -1, -1)
    with full_precision(x.device):
        return prove(graph, L2(x, Domain(0, 1), 0.05).hull(), rows, lambda lower, _: (lower > 0).all(1), "crown").lower


@pytest.mark.parametrize("name", ZOO)
def test_bounds(gpu, name):
    pipeline, shape = zoo_pipeline(name)
    x = torch.rand(2, *shape)
    expected = bounds(pipeline, x)
    with gpu():
        moved = Pipeline(copy.deepcopy(pipeline.model), steps=pipeline.steps, device="cuda:0")
        found = bounds(moved, x.to("cuda:0")).cpu()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def pooling_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 3, 2), nn.LeakyReLU(0.1), nn.MaxPool2d(2), nn.Flatten(), *relu_net(0, 12, 8, 1)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("build", "shape", "ball", "eps"),
    [
        (lambda: relu_net(0, 3, 12, 12, 1), (3,), Linf, 0.5),
        (lambda: relu_net(1, 10, 12, 12, 1), (10,), Linf, 0.3),
        (lambda: relu_net(1, 10, 12, 12, 1), (10,), L2, 0.6),
        (pooling_net, (1, 5, 5), Linf, 0.3),
    ],
)
def test_branch_and_bound_proves_more_than_crown_and_nothing_false(gpu, build, shape, ball, eps):
    """A third of the way from the least value that an attack finds to CROWN's bound, and just above that value."""
    net, x = build(), torch.full((1, *shape), 0.5)
    region = ball(x, Domain(0, 1), eps)
    starts = region[torch.zeros(64, dtype=torch.long)]
    ends = ascend(lambda x, *_: -net(x)[:, 0], starts, starts.sample(torch.manual_seed(0)), cosine(0.5, 0.01, 40))
    least, rows = net(ends).min().item(), torch.tensor([[[0.0, 1.0]]] * 2).double()
    crown = prove(Pipeline(net).graph(shape), region.hull(), rows[:1], lambda lower, _: lower[:, 0] > 0, "crown").lower
    offsets = -torch.tensor([[least + (crown.item() - least) / 3], [least + 1e-3]]).double()
    with gpu(), full_precision(device := torch.device("cuda:0")):
        clauses = Clauses(*(part.to(device) for part in (torch.arange(2), rows, offsets)))
        hull = ball(torch.cat([x, x]).to(device), Domain(0, 1), eps).hull()
        graph = Pipeline(net, device="cuda:0").graph(shape)
        proved = branch(graph, hull, clauses, 2e10, lambda points, _: points < 0).tolist()
    assert crown < least and proved == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_l2_projection(gpu, dtype):
    """With coordinates that do not move or have no room, and radii from nothing to beyond the box."""
    size, room = (torch.rand(2, 60, 30, generator=torch.manual_seed(0), dtype=dtype) - 0.2).relu()
    size[0], room[1], eps = 0, 0, torch.arange(60, dtype=dtype).roll(2)[:, None] / 20
    for most in (1.0, 1e18):
        expected = (size * stretch_l2(size, room, eps, most)).minimum(room)
        with gpu():
            stretch = stretch_l2(*(part.to("cuda:0") for part in (size, room, eps)), most).cpu()
        torch.testing.assert_close((size * stretch).minimum(room), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["conv2d, groups", "conv2d, large", "prelu"])
def test_a_record_without_a_finite_gradient_adds_nothing(gpu, name):
    def clipped_sum(model, x, y, clean):
        total = x.new_zeros(sum(parameter.numel() for parameter in model.parameters()))
        with full_precision(x.device):
            for chunk in ours(model, clean, y).chunks(x, y):
                chunk.add_to(total, clip_factors(chunk.norms, 0.1))
                assert chunk.matrix(range(2)).isfinite().all()
        return total.cpu()

    model, x, y = prepared(*(ONE_PASS | GENERAL)[name], records=8)
    expected = clipped_sum(model, x[2:], y[2:], x[2:])
    spoilt = torch.cat([x[:1] * torch.nan, x[1:2] * torch.inf, x[2:]])
    with gpu():
        found = clipped_sum(copy.deepcopy(model), *(part.to("cuda:0") for part in (spoilt, y, x)))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_levels_are_the_cpus_to_the_last_bit(gpu):
    steps, x = Steps([Step.model_validate({"bit_depth": 8})], (0, 1), "steps"), torch.arange(256)[None] / 255
    with gpu():
        found = steps(x.to("cuda:0")).cpu()
    assert torch.equal(found, x)


def test_an_onnx_product_of_integers(gpu):
    with gpu():
        values = {"a": torch.tensor([[2**31, 1]], device="cuda:0"), "b": torch.tensor([[2**31], [1]])}
        Call("MatMul", torch.matmul, ("a", "b"), ("c",)).run(values, torch.device("cuda:0"))
        assert values["c"].is_cuda and values["c"].item() == 2**62 + 1


def norms(model, x, y):
    with full_precision(x.device):
        per_record = ours(model, x, y)
        return per_record.way, torch.cat([chunk.norms for chunk in per_record.chunks(x, y)]).cpu()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["conv2d, large", "conv2d, groups", "embedding", "tied", "instance norm", "prelu"])
def test_each_records_gradient(gpu, name):
    model, x, y = prepared(*(ONE_PASS | GENERAL)[name])
    way, expected = norms(model, x, y)
    with gpu():
        found = norms(copy.deepcopy(model), x.to("cuda:0"), y.to("cuda:0"))
    assert found[0] == way
    torch.testing.assert_close(found[1], expected, atol=1e-4, rtol=1e-3)
