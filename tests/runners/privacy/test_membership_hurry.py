from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import robaudit
from robaudit.data.dataset import Dataset
from robaudit.pipeline.pipeline import Pipeline
from robaudit.runners.privacy.membership import hurry
from robaudit.runners.privacy.membership.queries import Queries
from robaudit.spec.recipe import Augment

X, Y = np.random.default_rng(0).random((40, 1, 6, 6), np.float32), np.arange(40) % 3
CHANGES = {"flip": True, "crop": 1}


@pytest.fixture(autouse=True)
def bfloat16_for_few_copies(monkeypatch):
    monkeypatch.setattr(hurry, "_LEAST_COPIES", 100)
    monkeypatch.setattr(hurry, "has_bfloat16", lambda device: True)


class Net(nn.Module):
    def __init__(self, between=lambda x: x, offset=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.between, self.offset = nn.Conv2d(1, 4, 3), nn.Linear(64, 3), between, offset
        self.first.bias.data += offset

    def forward(self, x):
        return self.last(self.between(self.first(x)).view(len(x), -1).float() - self.offset)


def queries(copies=4):
    return Queries(Dataset(Path(), X, Y, np.arange(40)), (0, 1), Augment(**CHANGES), copies, 0, "cpu")


@pytest.mark.parametrize(
    ("net", "way"),
    [
        ({}, "bfloat16"),
        ({"offset": 50.0}, "float32"),
        ({"between": lambda x: torch.einsum("nchw,wv->nchv", x, torch.eye(4))}, "float32"),
        ({"between": lambda x: x.as_strided(x.shape, (64, 16, 4, 1))}, None),
    ],
    ids=["plain", "rounding drowns the signal", "refuses bfloat16", "depends on the layout"],
)
def test_copies_are_hurried_only_as_far_as_their_scores_stay(net, way):
    pipeline = Pipeline(Net(**net))
    assert hurry.choose_hurry(pipeline, queries()) == way
    exact = queries().margins(pipeline)
    assert np.abs(queries().margins(hurry.hurried(pipeline, way)) - exact).mean() <= 0.05 * exact.std(1).mean()


def test_a_few_copies_are_not_worth_a_trial():
    assert hurry.choose_hurry(Pipeline(Net()), queries(copies=2)) is None


def test_only_the_real_pipeline_makes_a_copy_invalid():
    pipeline, x = Pipeline(Net(lambda x: x / (x.dtype == torch.float32))), torch.from_numpy(X)
    assert torch.equal(hurry.hurried(pipeline, "bfloat16")(x), pipeline(x))


def test_records_and_a_labels_only_attacker_get_the_real_pipeline(tmp_path):
    def audit(*attacks):
        x, sides = np.random.default_rng(1).random((2, 120, 1, 6, 6), np.float32), ("members", "non_members")
        for name, images in zip(sides, x, strict=True):
            np.savez(tmp_path / name, x=images, y=np.arange(120) % 3)
        claim = {"name": "mia", "kind": "membership", "attacks": ["threshold", *attacks], "augment": CHANGES}
        claim |= {name: {"path": tmp_path / f"{name}.npz"} for name in sides}
        net = {"type": "cnn", "input_shape": [1, 6, 6], "classes": 3, "channels": [8], "hidden": []}
        spec = {"pipeline": {"model": {"architecture": net}, "input": {"range": [0, 1]}}, "claims": [claim]}
        details = robaudit.run(spec, out=tmp_path / attacks[0]).claims[0].details
        return details["augmentation"].get("convolutions"), np.load(tmp_path / attacks[0] / "mia/scores.npz")["loss"]

    (fast, fast_losses), (real, real_losses) = audit("augmentation"), audit("label_only")
    assert (fast, real) == ("bfloat16", None)
    assert np.array_equal(fast_losses, real_losses)
