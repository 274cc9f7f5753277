import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robaudit.runners.federated import cohort
from robaudit.runners.federated.clients import Client
from robaudit.runners.federated.cohort import Cohorts, Member
from robaudit.runners.federated.flat import FlatModel
from robaudit.runners.federated.plan import RoundPlan
from robaudit.spec.recipe import Training
from robaudit.training.learner import Learner

SIZES = [8, 5, 7, 8, 3, 4, 1, 13]


class Net(nn.Module):
    """Layers with a shared weight, without a bias, frozen and unused; `run` says how the first is applied."""

    def __init__(self, run):
        super().__init__()
        self.first, self.second, self.again = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.unused, self.last = nn.Linear(2, 2), nn.Linear(16, 3).requires_grad_(False)
        self.again.weight, self.run = self.second.weight, run

    def forward(self, x):
        return self.last(self.again(self.second(self.run(self.first, x)).tanh()).flatten(1))


def mlp(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 6), *middle, nn.Linear(6, 3))


def together_and_alone(build, spoil=None, **training):
    torch.manual_seed(0)
    x, y = torch.rand(sum(SIZES), 1, 4, 4), torch.arange(sum(SIZES)) % 3
    members = {client: Member(rows, client) for client, rows in enumerate(torch.arange(len(y)).split(SIZES))}
    if spoil is not None:
        x[members[spoil].rows] = math.inf
    training = Training(**{"epochs": 2, "batch_size": 4, "optimizer": "sgd", "lr": 0.3, "momentum": 0.9} | training)
    model = FlatModel(Learner(build(), x, training))
    start = model.vector.clone()
    cohorts = Cohorts(model, x, y, training, max(SIZES))
    assert torch.equal(model.vector, start)
    together = cohorts.updates(start, members)
    return together, [
        Client(model, training, start, x[m.rows], y[m.rows], m.seed).honest_update() for m in members.values()
    ]


@pytest.mark.parametrize("training", [{}, {"max_grad_norm": 0.4, "weight_decay": 0.1}, {"batch_size": "all"}])
@pytest.mark.parametrize("build", [lambda: mlp(nn.ReLU(inplace=True)), lambda: Net(lambda layer, x: layer(x))])
def test_clients_side_by_side_send_what_they_would_alone(build, training):
    together, alone = together_and_alone(build, **training)
    assert together.keys() == set(range(8 if training.get("batch_size") else 7))  # The last takes more steps.
    for client, update in together.items():
        torch.testing.assert_close(update, alone[client], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: mlp(nn.Dropout(1e-6)),
        lambda: mlp(nn.LayerNorm(6)),
        lambda: mlp(nn.BatchNorm1d(6, affine=False)),
        lambda: Net(lambda layer, x: F.linear(x, layer.weight, layer.bias)),
        lambda: Net(lambda layer, x: layer(x - x.mean(0))),
        lambda: Net(lambda layer, x: layer(x.transpose(0, 2)).transpose(0, 2)),
        lambda: Net(lambda layer, x: x + layer(torch.ones(4))),
    ],
    ids=["draws", "other weights", "statistics", "reads weights", "mixes records", "records not first", "no batch"],
)
def test_any_other_net_trains_its_clients_alone(build):
    torch.manual_seed(0)
    x, training = torch.rand(8, 1, 4, 4), Training(epochs=1, batch_size=4)
    members = {client: Member(rows, client) for client, rows in enumerate(torch.arange(8).split(4))}
    model = FlatModel(Learner(build(), x, training))
    assert Cohorts(model, x, torch.arange(8) % 3, training, 4).updates(model.vector.clone(), members) == {}


def test_a_client_that_diverges_takes_no_other_with_it():
    together, alone = together_and_alone(mlp, spoil=2)
    assert together.keys() == {4, 5, 6}
    assert [bool(update.isfinite().all()) for update in alone] == [client != 2 for client in range(8)]


@pytest.mark.parametrize("waiting", [1300, 1 << 22])
def test_a_round_is_the_same_whoever_trains_together(federation, monkeypatch, waiting):
    def play():
        one = federation(clients={"count": 12, "partition": {"dirichlet": 2}})
        outcome = one.play(one.start, RoundPlan(attacker="poison", aggregate="foolsgold"), 1)
        return outcome.state.vector, list(outcome.state.histories.items())

    monkeypatch.setattr(cohort, "_WAITING_NUMBERS", waiting)
    together = play()
    monkeypatch.setattr(cohort, "_COHORT_NUMBERS", 0)
    torch.testing.assert_close(together, play(), atol=1e-5, rtol=1e-4)
