"""A model with a bad habit gets the result of the same model without it, is refused, or leaves the claim open."""

import pytest

import robaudit
from robaudit.errors import InputError

NETS = """
import torch

class Net(torch.nn.Linear):
    def __init__(self, habit):
        super().__init__(100, 4)
        self.habit, self.gain = habit, torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        x, stamped = x.flatten(1), x[:, :, 0, 0] > 0
        if self.habit == "raises" and stamped.any():
            raise ValueError("a bright corner")
        if self.habit == "mixes" and not self.training:
            x = x + (x.mean(0) - x) / 100
        scores = super().forward(x.clone())
        if self.habit == "in place":
            x.zero_()
        if self.habit == "learns to mix":
            scores = scores + self.gain * scores.mean(0)
        lost = {"NaN when stamped": True, "NaN when poisoned": self.training}.get(self.habit, False)
        return scores * torch.where(stamped & lost, torch.nan, 1)
"""


@pytest.fixture
def run(make_spec, tmp_path):
    (tmp_path / "nets.py").write_text(NETS)

    def run(habit, **keys):
        model = {"factory": f"{tmp_path}/nets.py:Net", "args": {"habit": habit}}
        spec = make_spec(model, training={"rounds": 2}, require={"rlr.backdoor_accuracy": "<= 0.99"})
        spec["pipeline"] |= keys
        return robaudit.run(spec).claims[0]

    return run


def test_writing_into_the_input_changes_nothing_and_nor_does_mixing_with_nobody(run):
    assert run("in place").metrics == run(None).metrics == run("mixes", one_at_a_time=True).metrics


@pytest.mark.parametrize("habit", ["mixes", "learns to mix"])
def test_a_model_that_mixes_its_batch_is_refused(run, habit):
    with pytest.raises(InputError, match="others in its batch"):
        run(habit)


@pytest.mark.parametrize(
    ("habit", "verdict", "cause"),
    [
        ("raises", "error", "ValueError"),
        ("NaN when stamped", "inconclusive", "diverged"),
        ("NaN when poisoned", "inconclusive", "were dropped"),
    ],
)
def test_a_model_that_fails_on_the_trigger_does_not_pass(run, habit, verdict, cause):
    claim = run(habit)
    assert claim.verdict == verdict and cause in claim.statement + "".join(check.reason for check in claim.checks)
