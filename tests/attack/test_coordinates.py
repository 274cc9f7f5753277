"""Searches on a table, against a model whose only failures lie in one narrow cell that brute force finds."""

import pytest
import torch

import robaudit
from robaudit.attack.coordinates import Sweep
from robaudit.spec.perturbation import Feature
from robaudit.threat.domain import Domain
from robaudit.threat.tabular import Tabular

FEATURES = [
    {"columns": 0, "eps": 1000, "integer": True, "direction": "up"},
    {"columns": 1, "eps": 1, "integer": True},
    {"columns": 2, "eps": 0.5},
    {"columns": list(range(4, 24)), "one_hot": True},
]


def rows(count):
    x = torch.zeros(count, 24)
    x[:, 0], x[:, 3], x[:, 4] = 20 * torch.arange(count), torch.arange(count) % 2, 1
    return x


class Stumps(torch.nn.Module):
    """It fails only if all four conditions hold, and then only in rows whose immutable column is 0."""

    def forward(self, x):
        met = torch.stack([(x[:, 0] - 700).abs() < 60, x[:, 1] == -1, (x[:, 2] - 0.2).abs() < 0.1, x[:, 22] == 1], 1)
        margin = 3.5 + x[:, 3] - met.sum(1)
        return torch.stack([margin, torch.zeros_like(margin)], 1) + 0 * x[:, :2]


@pytest.mark.parametrize("access", [{"level": "scores", "queries": 600}, {"level": "white_box"}], ids=str)
def test_a_narrow_cell_is_found_wherever_it_exists(access):
    claim = {"name": "c", "kind": "robustness", "access": access, "certify": {"method": "none"}}
    claim["perturbation"] = {"type": "tabular", "features": FEATURES}
    spec = {"pipeline": {"input": {"range": "unbounded"}}, "claims": [claim]}
    (result,) = robaudit.run(spec, model=Stumps(), data=(rows(12), torch.zeros(12, dtype=torch.long))).claims
    assert result.metrics["attacked_accuracy"].count == 6


def test_a_sweep_stays_in_the_set_and_meets_each_end_and_category():
    region, generator = Tabular(rows(3), Domain(), [Feature(**one) for one in FEATURES]), torch.Generator()
    sweep = Sweep.within(region, 200)
    tries = torch.cat([line.tries(region, region.x, generator) for line in sweep.run(generator)], 1)
    assert tries.shape[1] == sweep.queries <= 200
    assert all(region.contains(region.render(one), one).all() for one in tries.unbind(1))
    assert torch.equal(tries.amin(1), region.lower) and torch.equal(tries.amax(1), region.upper)
    assert Sweep.within(region, 80) is None


@pytest.mark.parametrize(("level", "features", "cap"), [("scores", 3, 2000), ("scores", 40, 4000), ("labels", 3, 2000)])
def test_a_table_gets_its_whole_cap_in_wide_rounds(level, features, cap):
    class Unbreakable(torch.nn.Module):
        def forward(self, x):
            sizes.append(len(x))
            return torch.stack([3 + x.sum(1).sin(), 0 * x[:, 0]], 1)

    sizes, x = [], torch.rand(3, features, generator=torch.Generator().manual_seed(0))
    claim = {"name": "c", "kind": "robustness", "access": {"level": level, "queries": cap}}
    claim["perturbation"] = {"type": "tabular", "features": [{"columns": list(range(features)), "eps": 0.1}]}
    spec = {"pipeline": {"input": {"range": "unbounded"}}, "claims": [claim | {"certify": {"method": "none"}}]}
    (result,) = robaudit.run(spec, model=Unbreakable(), data=(x, torch.zeros(3, dtype=torch.long))).claims
    assert result.metrics["attacked_accuracy"].count == 3
    assert result.metrics["mean_queries"].value == cap
    assert 0 <= sum(sizes) - 3 * cap < 100
    assert len(sizes) < cap / (2 if features > 32 else 8)


class TwoBasins(torch.nn.Module):
    """Sweeps from 0 end at (-1, -1), short of failure. In rows whose last column is 0, a narrow peak lies elsewhere."""

    def forward(self, x):
        peak = 2.5 - 3 * (x[:, :2] - 0.6).abs().sum(1) - 2 * x[:, 2]
        margin = 2 - torch.maximum(peak, -0.5 * x[:, :2].sum(1))
        return torch.stack([margin, torch.zeros_like(margin)], 1)


def test_restarts_side_by_side_each_climb_their_own_basin():
    x = torch.zeros(40, 3)
    x[:, 2] = torch.arange(40) % 2
    claim = {"name": "c", "kind": "robustness", "access": {"level": "scores", "queries": 600}}
    claim["perturbation"] = {"type": "tabular", "features": [{"columns": [0, 1], "eps": 1}]}
    spec = {"pipeline": {"input": {"range": "unbounded"}}, "claims": [claim | {"certify": {"method": "none"}}]}
    (result,) = robaudit.run(spec, model=TwoBasins(), data=(x, torch.zeros(40, dtype=torch.long))).claims
    assert result.metrics["attacked_accuracy"].count == 20
