"""Any dependence on the batch is refused, however slight, and rounding is not."""

import pytest
import torch
from torch import nn

import robaudit
from robaudit.errors import InputError
from robaudit.pipeline.batches import check_batch
from robaudit.pipeline.pipeline import Pipeline
from robaudit.runners.robustness.scoring import Scorer
from tests.live import Function, audit, own_labels, random_mlp

X = torch.rand(48, 12, generator=torch.Generator().manual_seed(0))
NET = random_mlp(12, 3, 0)
LINF = {"perturbation": {"norm": "linf", "eps": 0.05}, "attack": {"effort": "quick"}}


def check(model, x=X):
    scorer = Scorer(Pipeline(model if isinstance(model, nn.Module) else Function(model)), 3, len(x))
    check_batch(scorer, x, scorer(x), torch.arange(len(x)))


def quantised(x):
    step = x.abs().max() / 127
    return (x / step).round() * step


def last_row_dropped(x):
    """As by an expert that is full."""
    return NET(x) * ((x[:, 0] > 0.5).cumsum(0) < (X[:, 0] > 0.5).sum())[:, None]


def poisoned(x):
    return NET(x) + 0 * (x[:, 0] - X[:, 0].min()).log().sum()


ON_MATES = {
    "a faint batch norm": lambda x: NET(x - 3e-4 * x.mean(0)),
    "the batch's range": lambda x: NET(x / (x.max() + 100) * 101),
    "dynamic quantisation": lambda x: NET(quantised(x)),
    "a NaN that spreads": poisoned,
    "in bfloat16": lambda x: NET(x.bfloat16().float()).bfloat16().float() * (1 + 1e-3 * x.std()),
    "probabilities": lambda x: NET(x - 1e-3 * x.mean(0)).softmax(1),
}
ON_SHAPE = {
    "its size": lambda x: NET(x) * (1 + 0.01 / len(x)),
    "its place": lambda x: NET(x + 1e-3 * torch.arange(len(x))[:, None]),
    "one row only": last_row_dropped,
    "failing alone": lambda x: NET(x).squeeze().log_softmax(1),
}


@pytest.mark.parametrize("habit", ON_MATES | ON_SHAPE)
def test_a_slight_dependence_is_refused(habit):
    with pytest.raises(InputError, match="others in its batch" if habit in ON_MATES else "size of its batch"):
        check((ON_MATES | ON_SHAPE)[habit])


class InTurns(nn.Linear):
    """Like a real kernel, but on any machine: the order of a sum depends on the batch's size, and its parts round."""

    def forward(self, x):
        parts = 1 + len(x) % 5
        return sum(a @ b.T for a, b in zip(x.chunk(parts, 1), self.weight.chunk(parts, 1), strict=True)) + self.bias


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["logits", "probabilities", "one probability", "large inputs", "levels", "shifted"])
def test_rounding_is_not(dtype, kind):
    for seed in range(8):
        torch.manual_seed(seed)
        between = Function(lambda x: (x * 16).round() / 16) if kind == "levels" else nn.ReLU()
        net = nn.Sequential(InTurns(12, 64), between, InTurns(64, 64), nn.GELU(), InTurns(64, 3))
        net[4].weight.data *= 60
        ends = {"probabilities": lambda x: x.softmax(1), "one probability": lambda x: x[:, :1].sigmoid()}
        ends["shifted"] = lambda x: x.float() - x.max()
        net.append(Function(ends.get(kind, lambda x: x)))
        check(net.to(dtype), X * torch.logspace(0, 3, 12) if kind == "large inputs" else X)


def by_range(x):
    return NET(x / x.max().clamp(min=1))


def test_a_dependence_that_only_a_later_point_brings_out():
    x = torch.cat([X, 1.01 * torch.ones(1, 12)])
    with pytest.raises(InputError, match="others in its batch"):
        audit(by_range, x, own_labels(NET, x), {"input": {"range": [0, 2]}}, **LINF | {"attack": {"method": "none"}})


@pytest.mark.parametrize(
    ("pipeline", "claim"),
    [
        ({}, LINF),
        ({}, {"perturbation": {"type": "photometric", "brightness": 0.1}}),
        ({"smoothing": {"sigma": 0.25}}, {"perturbation": {"norm": "l2", "eps": 0.1}}),
    ],
)
def test_a_dependence_that_only_perturbed_inputs_bring_out(pipeline, claim):
    with pytest.raises(InputError, match="others in its batch"):
        audit(by_range, X, own_labels(NET, X), {"input": {"range": [0, 2]}} | pipeline, **claim)


def test_under_limited_access_no_answer_or_witness_has_mates():
    x, labels = torch.cat([X, 1.9 * torch.ones(1, 12)]), torch.cat([own_labels(NET, X), torch.zeros(1)])
    claim = LINF | {"access": {"level": "scores", "queries": 30}}
    found = audit(by_range, x, labels, {"input": {"range": [0, 2]}}, **claim)
    witnesses, rows = torch.from_numpy(found.witnesses["x"]), found.witnesses["index"]
    assert (by_range(x).argmax(1) != labels)[:-1].any() and (found.points["prediction"] == labels.numpy())[:-1].all()
    assert len(rows) and all(
        by_range(one[None]).argmax() != labels[row] for one, row in zip(witnesses, rows, strict=True)
    )


def test_one_at_a_time_gives_the_result_of_the_model_on_single_inputs():
    def run(function, **keys):
        claims = [{"name": "c", "kind": "robustness", "certify": {"method": "none"}, **LINF}]
        spec = {"pipeline": {"input": {"range": [0, 1]}, **keys}, "claims": claims}
        return robaudit.run(spec, model=Function(function), data=(X[:12], own_labels(NET, X[:12])))

    def mixed(x):
        return NET((x + x.mean(0)) / 2)

    declared, plain = run(mixed, one_at_a_time=True), run(lambda x: NET(x))
    assert declared.pipeline["one_at_a_time"] is True and "one_at_a_time" not in plain.pipeline
    assert declared.claims[0].details["statuses"] == plain.claims[0].details["statuses"]
    assert plain.claims[0].details["statuses"].keys() == {"broken", "undecided"}
