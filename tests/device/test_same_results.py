"""Each path gives on a GPU what it gives on the CPU: on a simulated one always, and on a real one if there is one."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import robaudit
from robaudit.execution.executor import Executor
from robaudit.execution.link import dumps, loads
from tests.conftest import ROOT
from tests.device.cases import LINF, OTHER_CLAIMS, PLAIN, RECIPES, ROBUSTNESS, robustness

pytestmark = pytest.mark.usefixtures("files")
DRAWN_ON_THE_DEVICE = {"adversarial", "recurrent", "gcn", "gat", "cagcn", "extraction", "federated"}


def statuses(out):
    return np.genfromtxt(out / "claim/points.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")["status"]


@pytest.fixture
def as_by_workers(monkeypatch):
    """Work and results make the journey to a worker and back."""

    def run(self, work, tasks):
        sent = loads(dumps(work))
        for position, task in enumerate(tasks):
            yield position, loads(dumps(sent(loads(dumps(task)))))

    monkeypatch.setattr(Executor, "_run", run)


@pytest.mark.parametrize("name", ROBUSTNESS)
def test_ledgers_agree_and_witnesses_replay_on_the_cpu(gpu, name, tmp_path):
    expected = robaudit.run(ROBUSTNESS[name], out=tmp_path / "cpu").claims[0]
    with gpu():
        report = robaudit.run(ROBUSTNESS[name], out=tmp_path / "gpu", device="cuda")
    ours, theirs = statuses(tmp_path / "gpu"), statuses(tmp_path / "cpu")
    assert (report.device, report.verdict) == ("cuda:0", expected.verdict)
    assert "attack_crashed" not in {note.code for note in report.claims[0].diagnostics}
    by_draws = "monte_carlo" in ROBUSTNESS[name]["claims"][0]
    for status in ("error", "misclassified") if by_draws else ("error", "misclassified", "certified"):
        assert list(ours == status) == list(theirs == status)
    assert (ours != theirs).sum() <= 2  # The attacks draw other random numbers.
    verification = robaudit.verify(tmp_path / "gpu", allow_code=True)
    assert not verification.problems and (by_draws or not verification.skipped)


@pytest.mark.parametrize(("extra", "verdict"), [(0, "pass"), (1, "refuted")])
def test_a_linear_model_gets_its_exact_verdict(gpu, as_by_workers, extra, verdict):
    data = np.load("test.npz")
    sums = data["x"].reshape(9, 3, 12) / 255
    own = np.eye(3, dtype=bool)[data["y"]]
    lowest, highest = ((sums + way * LINF["eps"]).clip(0, 1).sum(2) for way in (-1, 1))
    robust = (lowest[own] > np.where(own, 0, highest).max(1)).sum()
    bars = dict.fromkeys(["attacked_accuracy", "certified_accuracy"], f">= {(robust + extra - 0.5) / 9}")
    with gpu():
        report = robaudit.run(robustness(LINF, PLAIN, require=bars), device="auto")
    assert 0 < robust < 9 and [check.verdict for check in report.claims[0].checks] == [verdict] * 2


@pytest.mark.parametrize("name", RECIPES)
def test_training_gives_the_same_weights(gpu, name, tmp_path):
    overrides = [] if name == "adversarial" else ["training.precision=float32", "training.optimizer=sgd"]
    expected = robaudit.train(RECIPES[name], out=tmp_path / "cpu", overrides=overrides).manifest
    with gpu():
        manifest = robaudit.train(RECIPES[name], out=tmp_path / "gpu", overrides=overrides, device="cuda").manifest
    assert manifest.environment["device"] == "cuda:0"
    assert manifest.losses == pytest.approx(expected.losses, rel=0.5)
    if name not in DRAWN_ON_THE_DEVICE:
        ours, theirs = (load_file(tmp_path / side / manifest.weights.file) for side in ("gpu", "cpu"))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", OTHER_CLAIMS)
def test_other_claims_measure_the_same(gpu, as_by_workers, name):
    expected = robaudit.run(OTHER_CLAIMS[name]).claims[0]
    with gpu():
        claim = robaudit.run(OTHER_CLAIMS[name], device="cuda").claims[0]
    assert (claim.verdict, claim.n, claim.metrics.keys()) == ("measured", expected.n, expected.metrics.keys())
    if name not in DRAWN_ON_THE_DEVICE:
        values = [{key: metric.value for key, metric in one.metrics.items()} for one in (claim, expected)]
        assert values[0] == pytest.approx(values[1], abs=0.12)


def test_properties_get_the_same_answers(gpu, as_by_workers, tmp_path):
    with gpu():
        report = robaudit.run(ROOT / "specs/vnnlib.yaml", out=tmp_path, device="cuda")
    assert [claim.verdict for claim in report.claims] == ["pass", "refuted"]
    assert robaudit.verify(tmp_path, allow_code=True).exit_code == 0


def test_a_cpus_baseline_gates_a_run_on_a_gpu(gpu, tmp_path):
    spec = robustness(
        LINF, attack={"method": "none"}, certify={"method": "none"}, require={"attacked_accuracy": ">= 0.5"}
    )
    robaudit.run(ROBUSTNESS["linf"], out=tmp_path)
    Path("gated.yaml").write_text(yaml.safe_dump(spec))
    with gpu():
        assert robaudit.validate("gated.yaml", device="cuda")[0].problem is None
        assert robaudit.run(spec, baseline=tmp_path, gate=True, device="cuda").verdict == "refuted"


def test_a_run_repeats_and_leaves_the_callers_generator_alone(gpu, tmp_path):
    found = []
    with gpu():
        for seed in (1, 2):
            torch.cuda.init()
            before = torch.cuda.default_generators[0].manual_seed(seed).get_state()
            claim = robaudit.run(ROBUSTNESS["smoothed curve"], device="cuda").claims[0]
            robaudit.run(OTHER_CLAIMS["calibration"], device="cuda")
            robaudit.train(RECIPES["gat"], out=tmp_path / str(seed), device="cuda")
            assert torch.equal(torch.cuda.default_generators[0].get_state(), before)
            found.append((claim.metrics, claim.cost.forward_passes))
    assert found[0] == found[1]
