import torch
from torch import nn

from robaudit.attack.pairs import Pairs
from robaudit.attack.pgd import ascend
from robaudit.attack.stages import PERSISTENT, TRIAL
from robaudit.threat.balls import L2
from robaudit.threat.domain import Domain
from tests.live import audit, random_mlp


def deep_mlp():
    torch.manual_seed(0)
    blocks = [layer for _ in range(10) for layer in (nn.Linear(48, 48), nn.BatchNorm1d(48, momentum=1.0), nn.ReLU())]
    net = nn.Sequential(*blocks, nn.Linear(48, 4)).requires_grad_(False)
    net(torch.rand(2000, 48))
    return net.eval()


def attacked(net, x, eps, monkeypatch):
    """The points that are broken, and the stages that ran."""
    stages, run = [], Pairs.run
    with monkeypatch.context() as patch:
        patch.setattr(Pairs, "run", lambda self, stage, method: (stages.append(stage), run(self, stage, method)))
        claim = {"perturbation": {"norm": "l2", "eps": eps}, "certify": {"method": "none"}}
        return audit(net, x, net(x).argmax(1), **claim).points["status"] == "broken", stages


def test_the_attack_persists_where_long_runs_pay(monkeypatch):
    net, x = deep_mlp(), torch.rand(150, 48)
    broken, stages = attacked(net, x, 0.04, monkeypatch)
    assert 0 < broken.sum() < 150 and stages[-len(PERSISTENT) - 1 :] == [TRIAL, *PERSISTENT]


def test_it_does_not_where_short_runs_find_all(monkeypatch):
    broken, stages = attacked(random_mlp(48, 4, seed=0, hidden=0), torch.rand(150, 48), 0.1, monkeypatch)
    assert 0 < broken.sum() < 150 and TRIAL not in stages


def test_inertia_carries_steps_along_a_narrow_valley():
    def height(x, *_):
        return x[:, 0] - 30 * (x[:, 1] - 0.01).abs()

    region = L2(torch.zeros(1, 2), Domain(-9.0, 9.0), 5.0)
    plain, carried = (ascend(height, region, region.x, [0.01] * 30, inertia=inertia) for inertia in (0, 0.6))
    assert carried[0, 0] > 2 * plain[0, 0] > 0
