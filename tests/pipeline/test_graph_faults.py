"""The tracer's rules and its rounding allowance on their own, without the check against the pipeline to catch them."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from robaudit.pipeline.graph import curves, ops
from robaudit.pipeline.graph.build import build_graph, check_graph
from robaudit.pipeline.graph.fold import folded
from robaudit.pipeline.graph.ops import Graph, Node, Unsupported
from robaudit.pipeline.graph.rounding import ROUNDOFF, rounding_error

SHAPE = (2, 4, 6)


def values(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


X, ROW, CHANNEL = 8 * values(12, *SHAPE), values(6), values(2, 1, 1)
VARIANCE, KERNEL = 1 + values(2).abs(), values(2, 2, 3, 2)


def graph_of(function, x=X, probabilities=False, closest=0.5):
    return build_graph(lambda x: function(x).reshape(len(x), -1), x[:1], probabilities, closest)


def tanh_gelu(x, shift=1.0, cubic=0.044715):
    return x * (shift + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.add(x, x.flip(1), alpha=3) - torch.sub(ROW, x, alpha=2) + torch.rsub(-x, CHANNEL, alpha=5),
        lambda x: torch.add(x[:, :1], CHANNEL, alpha=3) / ROW,
        lambda x: x[..., :1] + CHANNEL * x[:, :1] + torch.rsub(ROW, x, alpha=2),
        lambda x: (x * CHANNEL) @ values(6, 2) * CHANNEL,
        lambda x: values(3, 4) @ (x * values(4, 1)) * values(3, 1),
        lambda x: (x * ROW + 1) @ values(6, 5) * values(5) - 2,
        lambda x: (x * values(4, 1)) @ values(6, 6) * values(4, 1),
        lambda x: x.flatten(2) @ values(24),
        lambda x: x.flatten(1) @ values(48, 3) * torch.arange(3),
        lambda x: (x.flatten(1) * values(48) + 1) @ values(48, 3),
        lambda x: (x * values(4, 1)).sum(2) + (x * CHANNEL).sum(2),
        lambda x: torch.stack([values(3, 6) @ one[0, 0] + one[0, 1] @ ROW for one in x]),
        lambda x: torch.addmm(values(3), x.flatten(1), values(48, 3), beta=2),
        lambda x: torch.bmm(x.flatten(0, 1), values(6, 3).expand(2 * len(x), 6, 3)),
        lambda x: F.conv2d(x * CHANNEL + 1, KERNEL, values(2), (2, 1), (1, 0), (1, 2)) * (CHANNEL + 2),
        lambda x: F.conv2d(x * CHANNEL, KERNEL[:, :1], groups=2) * values(5),
        lambda x: F.conv2d(x * ROW, KERNEL),
        lambda x: F.conv1d(x.flatten(1, 2), values(3, 8, 2), None, 2, 1, 2),
        lambda x: (shared := x @ values(6, 2)) * 3 + shared.relu(),
        lambda x: F.batch_norm(x, values(2), VARIANCE, VARIANCE - 3, values(2) + 1, eps=0.5),
        lambda x: F.batch_norm(x.flatten(1)[:, :2], values(2), VARIANCE),
        lambda x: F.max_pool2d(x, (3, 2), (2, 1), 1, (1, 2), ceil_mode=True),
        lambda x: F.max_pool2d(x, 2) + F.adaptive_max_pool2d(x, (2, 3)) + F.adaptive_max_pool2d(x, 1),
        lambda x: F.adaptive_max_pool2d(x, (3, 5)),
        lambda x: x.amax((1, -1)) + x.max(2).values[:, 0, :4],
        lambda x: x.sum((1, 3)) + x.mean((-3, -1)) + x[:, :1, :, :1].sum((1, 3)),
        lambda x: torch.stack([one.mean() + one.max() + one.sum([]) for one in x]),
        lambda x: F.avg_pool2d(x, (2, 3), (1, 2), 1),
        lambda x: F.avg_pool2d(x, 2, divisor_override=3),
        lambda x: F.avg_pool2d(x, 3, 1, (1, 0), count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True, divisor_override=2),
        lambda x: F.interpolate(x, (5, 3), mode="bicubic"),
        lambda x: F.pad(x, (2, 0, -1, 1), value=7.0),
        lambda x: (2 * x).unsqueeze_(1).sum(1) + x,
        lambda x: torch.cat([x[:, 1:], ROW.expand(len(x), 1, 4, 6), x.relu()], 1),
        lambda x: F.prelu(x, torch.tensor([3, -0.5]).double()) + F.prelu(x, torch.tensor([0, 0.5]).double()) + x.abs(),
        lambda x: F.selu(x) + F.celu(x, 0.3) + F.softplus(x, 2) + F.hardsigmoid(x),
        lambda x: F.gelu(x) + 2 * F.gelu(x, approximate="tanh") + 3 * F.mish(x) + x.clamp_min(2) + x.clamp_max(9),
        lambda x: x.clamp(min=0) + x.clamp(max=0) + F.relu6(x) + x.maximum(ROW[0]) - x.minimum(ROW[1]),
        lambda x: x.maximum(ROW) + 2 * x.minimum(CHANNEL) + x.minimum(x[:, :1]),
        lambda x: (3 * x) * (2 * (1.5 * x).sigmoid()) + x * (3 * F.softplus(x * 2).tanh()),
        lambda x: x * (3 * (2 + 0.3 * x).clamp(0, 4)) + (x * 2) * (3 + 3 * (x / 4).erf()) + tanh_gelu(2 * x),
        lambda x: (shifted := x + 1) * shifted.sigmoid() + (soft := F.softplus(x)) * (1 + (1.1 * soft).erf()),
        lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + (2 * x) * ((x * 0.5) ** 2 * 0.08943))).tanh()),
        lambda x: tanh_gelu(F.softplus(x)),
    ],
)
def test_the_graph_is_the_function_far_from_zero_too_and_so_is_the_folded_one(function):
    graph, expected = graph_of(function), function(X).reshape(len(X), -1)
    slopes = [node.op.slope for node in graph.nodes if isinstance(node.op, ops.Relu) and node.op.slope is not None]
    assert all(slope.max() <= 1 for slope in slopes), "the bounds take each kink for convex"
    for nodes in (graph.nodes, folded(graph.nodes)):
        found = ops.evaluate(nodes, X, lambda node, inputs: node.op(*inputs).expand(len(X), *node.shape))
        torch.testing.assert_close(found[:, -expected.shape[1] :], expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.div(x, 2, rounding_mode="floor"),
        lambda x: ROW / x,
        lambda x: torch.bmm(x[0], torch.stack([values(6, 3), values(6, 3) * torch.tensor([1, 1, 2])])),
        lambda x: torch.addmm(values(3), x.flatten(1), values(48, 3), alpha=2),
        lambda x: F.conv3d(x[:, None], values(1, 1, 1, 1, 1)),
        lambda x: F.conv_transpose2d(x, values(2, 2, 1, 1)),
        lambda x: F.conv2d(x.transpose(0, 1), values(1, 1, 1, 1)),
        lambda x: F.adaptive_max_pool2d(x, (3, 4)),
        lambda x: F.celu(x, -1.0),
        lambda x: F.softplus(x, threshold=19),
        lambda x: x.clamp(ROW, ROW + 9),
        lambda x: x.clamp(ROW[0], ROW + 9),
        lambda x: x.clamp(2, 1),
        lambda x: x * x.sigmoid() ** ROW,
        lambda x: x * (x.sigmoid() + 0.1),
        lambda x: x * (x * ROW).sigmoid(),
        lambda x: x * (x + ROW.relu()).sigmoid(),
        lambda x: x * math.prod([x, *[1.1] * 9]).sigmoid(),
        lambda x: x * (x * 1e4).sigmoid(),
        lambda x: x * (x * 1e-4).sigmoid(),
        lambda x: x * (x * 900 - x * 899).sigmoid(),
        lambda x: x * (x + x.relu()).sigmoid(),
        lambda x: x * F.softplus(x).sigmoid(),
        lambda x: x * x.tanh(),
        lambda x: x * x.relu().tanh(),
        lambda x: x * (0.1 + F.softplus(x).tanh()),
        lambda x: x * (0.1 + F.relu6(x + 3)),
        lambda x: x * F.relu6(x + 2),
        lambda x: x * (1 + F.softplus(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
        lambda x: tanh_gelu(x, shift=2),
        lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3.2)).tanh()),
        lambda x: x.softmax(1),
        lambda x: x.flatten(1).log_softmax(1) * 2,
        lambda x: x.flatten(1)[:, :1].log_softmax(1),
        lambda x: F.pad(x.flatten(1, 2), (2, -3), "circular"),
        lambda x: x.abs().log(),
        lambda x: torch.ops.prims.abs(x),
        lambda x: x + torch.zeros(x.shape, dtype=x.dtype).add_(x),
        lambda x: torch.add(x + 1, 1, out=2 * x),
        lambda x: (2 * x).transpose_(2, 3),
    ],
)
def test_what_only_resembles_a_rule_has_no_graph(function):
    with pytest.raises(Unsupported, match=r"bound rule"):
        graph_of(function)


def test_neither_a_constant_nor_a_branch_on_the_place_of_a_maximum_has_a_graph():
    with pytest.raises(Unsupported, match="not computed from its input"):
        graph_of(lambda x: torch.zeros(x.shape))
    with pytest.raises(Unsupported, match="positions of maxima"):
        graph_of(lambda x: -x if torch.equal(x.flatten(1).max(1).indices, torch.tensor([99])) else x)


def error_of(*steps, probes=((1.0, -2), (-3, 0.5))):
    """In doubled roundoffs. A step is an operator, or one and the nodes that it reads."""
    nodes = [Node(ops.Input(), (), (2,))]
    for step in steps:
        op, *inputs = step if isinstance(step, tuple) else (step, len(nodes) - 1)
        nodes.append(Node(op, tuple(inputs), (2,)))
    found = rounding_error(Graph(tuple(nodes), None, 2 * ROUNDOFF), *torch.tensor(probes)[:, None])
    return pytest.approx((found.flatten() / (2 * ROUNDOFF) - 1).tolist(), rel=1e-5, abs=1e-6)


def test_the_rounding_allowance_is_the_one_that_is_documented():
    """A sum of n products errs by 2 + sqrt(n) roundoffs of their magnitudes, which the probes put at 3 and 2."""
    same, hypot = ops.Scale(weight=torch.ones(1)), math.hypot
    dense = ops.Dense(weight=torch.tensor([[2.0, -5], [0, 1]]), bias=torch.tensor([-7.0, 0]))
    own = [23 * (2 + math.sqrt(2)), 2 * (2 + math.sqrt(2))]
    assert error_of(same) == error_of(same, ops.Relu()).expected == [9, 6] and error_of(dense) == own
    assert error_of(same, dense) == [hypot(own[0], 18, 30), hypot(own[1], 6)]
    assert error_of(same, (ops.Add(), 1, 1)) == [hypot(18, 18), hypot(12, 12)]
    assert error_of(same, ops.Gather(index=torch.tensor([1, 1]))) == [hypot(9, 9)] * 2
    assert error_of(same, ops.Reshape(shape=(1, 1, 2)), ops.MaxPool((1, 2), (1, 2))) == [9]
    assert error_of(same, ops.Sigmoid()) == [hypot(9 / 4, 4), hypot(6 / 4, 4)]
    assert error_of(same, ops.Relu(torch.tensor([-4.0]))) == [hypot(36, 24), hypot(24, 16)]
    steepest = curves.Gelu().steepest
    assert error_of(same, curves.Gelu()) == [steepest * hypot(9, 16), steepest * hypot(6, 12)]


def test_an_error_too_small_to_square_is_not_lost():
    small, large = (ops.Scale(weight=torch.tensor([factor])) for factor in (1e-25, 1e15))
    assert min(error_of(small, large, large, probes=[[1e-20, 0]]).expected) > 1e-15
    there, back = (ops.Scale(weight=torch.ones(1), bias=torch.tensor([shift])) for shift in (1e17, -1e17))
    assert min(error_of(there, back, small, large).expected) > 3e17 * 1e-10


def test_a_head_has_an_error_of_its_own_and_must_be_what_the_pipeline_takes_it_for():
    x = values(3, 2)
    assert graph_of(lambda x: x.log_softmax(1), x).head_error == 128 * ROUNDOFF and not graph_of(abs, x).head_error
    assert graph_of(lambda x: x[:, 0].sigmoid(), x, True, 0.01).head_error == 528 * ROUNDOFF
    assert graph_of(lambda x: x[:, 0].sigmoid(), x).head is None
    for function, probabilities in ((torch.sigmoid, True), (lambda x: x[:, 0], True), (lambda x: x.softmax(1), False)):
        with pytest.raises(Unsupported, match="neither logits"):
            graph_of(function, x, probabilities)
    with pytest.raises(Unsupported, match="no axis"):
        graph_of(abs, ROW)
    with pytest.raises(Unsupported, match="no values"):
        graph_of(lambda x: x + x[:, :0, None].abs().sum(1), x)


@pytest.mark.parametrize("head", [None, "log_softmax", "sigmoid"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_graph_is_refused_if_one_score_strays_further_than_rounding_explains(head, sign):
    x = torch.tensor([[0.0, 1], [100, 0]])
    graph = Graph((Node(ops.Input(), (), (2,)), Node(ops.Scale(weight=torch.ones(1)), (0,), (2,))), head, 1e-3)
    exact = x.log_softmax(1) if head else x
    allowed = {None: 1e-3, "log_softmax": 2e-3, "sigmoid": 2e-3 / math.exp(exact[0, 0])}[head]

    def check(share):
        check_graph(graph, lambda _: exact + torch.tensor([[sign * share * allowed, 0], [0, 0]]), torch.nn.ReLU(), x)

    check(0.95)
    with pytest.raises(Unsupported, match="differs"):
        check(1.05)


def test_a_pipeline_that_answers_differently_the_second_time_has_no_graph():
    x, drifts = torch.ones(1, 2), iter([0, 1e-4])
    with pytest.raises(Unsupported, match="keeps state"):
        check_graph(Graph((Node(ops.Input(), (), (2,)),), None, 1e-3), lambda x: x + next(drifts), torch.nn.ReLU(), x)
