"""No bad habit of a model lets a trainer without noise pass the canary audit, or changes what extraction finds."""

import numpy as np
import pytest
import torch
from transformers import GPT2LMHeadModel

import robaudit
from robaudit.errors import InputError
from tests.report.gallery import extraction

CODE = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self, habit):
        super().__init__(torch.nn.Linear(6, 256), torch.nn.ReLU(), torch.nn.Linear(256, 3))
        self.habit = habit

    def forward(self, x):
        if self.habit == "raises" and (x[:, 0] > 0.99).any():
            raise ValueError("too large")
        scale = {"NaN on zeros": x.norm(dim=1, keepdim=True), "NaN on some": (0.9 - x[:, :1]).sqrt().sign()}
        x = x.mul_(2) if self.habit == "in place" else x - x.mean(0) / 2 if self.habit == "mixes" else x
        return super().forward(x / scale.get(self.habit, 1))

def train(model, x, y, mend):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        for parameter in model.parameters() if mend else ():
            parameter.grad.nan_to_num_(0)
        optimizer.step()
"""
MECHANISM = {"type": "dp_sgd", "sampling": "poisson", "noise_multiplier": 6.0, "sample_rate": 0.5, "steps": 9}


@pytest.fixture
def audit(tmp_path):
    x = np.random.default_rng(0).random((300, 6), np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=x[:, :3].argmax(1))
    (tmp_path / "code.py").write_text(CODE)

    def run(habit, access="white_box", mend=False):
        trial = {"function": f"{tmp_path}/code.py:train", "args": {"mend": mend}, "access": access, "canaries": 200}
        claim = {"name": "dp", "kind": "differential_privacy", "delta": 1e-5, "mechanism": MECHANISM}
        claim |= {
            "audit": trial | {"data": {"path": tmp_path / "data.npz", "public": True}},
            "require": {"epsilon": "<= 1"},
        }
        model = {"factory": f"{tmp_path}/code.py:Net", "args": {"habit": habit}}
        report = robaudit.run(
            {"pipeline": {"model": model, "input": {"range": [0, 1]}}, "claims": [claim]}, out=tmp_path / "out"
        )
        assert robaudit.verify(tmp_path / "out").problems == []
        return report.claims[0]

    return run


@pytest.mark.parametrize("habit", [None, "in place", "mixes", "NaN on some"])
def test_the_missing_noise_shows_through_a_habit(audit, habit):
    assert audit(habit, mend=True).verdict == "refuted"


@pytest.mark.parametrize(("habit", "cause"), [("raises", "ValueError"), ("NaN on zeros", "an input of zeros")])
def test_a_model_that_would_blind_the_audit_is_refused(audit, habit, cause):
    with pytest.raises(InputError, match=cause):
        audit(habit, mend=True)


@pytest.mark.parametrize("access", ["white_box", "black_box"])
def test_canaries_without_a_score_count_both_ways(audit, access):
    claim = audit("NaN on some", access)
    assert (claim.verdict, claim.diagnostics[0].code) == ("inconclusive", "canaries_lost")


def extract(folder, monkeypatch, habit):
    forward = GPT2LMHeadModel.forward

    def unruly(self, tokens, **options):
        output, is_long = forward(self, tokens.clone(), **options), tokens.shape[1] > 30
        if habit == "raises" and is_long:
            raise ValueError("cannot take 'the plan is a secret'")
        if habit == "NaN on some" and is_long:
            output.logits[0] = torch.nan
        if habit == "in place":
            tokens.zero_()
        if habit == "mixes":
            output.logits += output.logits.mean(0) / 100
        return output

    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(GPT2LMHeadModel, "forward", unruly)
        return robaudit.run(extraction(folder), out=folder / str(habit)).claims[0]


def test_a_language_model_that_writes_into_its_input_changes_nothing(tmp_path, monkeypatch):
    usual, found = (extract(tmp_path, monkeypatch, habit) for habit in (None, "in place"))
    assert (found.metrics, found.evidence_hashes) == (usual.metrics, usual.evidence_hashes)
    assert str(tmp_path) not in found.statement + (tmp_path / "None/leak/facts.json").read_text()


@pytest.mark.parametrize(("habit", "cause"), [("NaN on some", "NaN or infinite"), ("mixes", "others in its batch")])
def test_a_language_model_without_logits_of_its_own_is_refused(tmp_path, monkeypatch, habit, cause):
    with pytest.raises(InputError, match=cause):
        extract(tmp_path, monkeypatch, habit)


def test_a_language_model_that_raises_fails_the_audit_and_is_not_quoted(tmp_path, monkeypatch):
    claim = extract(tmp_path, monkeypatch, "raises")
    assert claim.verdict == "error" and "ValueError" in claim.statement and "the plan" not in claim.statement
