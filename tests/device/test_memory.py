"""A lack of memory costs time or ends the audit. It never becomes a finding."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import robaudit
from robaudit.errors import AuditError
from robaudit.pipeline.memory import halving, room
from tests.device.cases import LINF, OTHER_CLAIMS, PLAIN, RECIPES, ROBUSTNESS, recipe, robustness
from tests.device.simulated import simulated_cuda

pytestmark = pytest.mark.usefixtures("files")
ON_MORE = ["data.path=others.npz", "data.limit=60"]
LITTLE = 1 << 12


def roomy_and_tight(work, most_rows):
    results = []
    for limit in (float("inf"), most_rows):
        with simulated_cuda(1 << 21, limit) as cuda:
            results.append(work(str(limit)))
    assert cuda.exhausted
    return results


@pytest.mark.parametrize(
    ("spec", "overrides", "most_rows"),
    [
        (ROBUSTNESS["linear"], ON_MORE, 8),
        (ROBUSTNESS["classic"], [*ON_MORE, "claims.0.certify.method=crown"], 20),
        (ROBUSTNESS["labels linf"], [*ON_MORE, "claims.0.access.queries=20"], 20),
        (ROBUSTNESS["smoothed"], ["claims.0.attack.method=none", "claims.0.perturbation.eps=0.2"], 100),
        (OTHER_CLAIMS["calibration"], [], 20),
        (OTHER_CLAIMS["membership"], [], 20),
    ],
)
def test_halved_batches_give_the_same_findings(spec, overrides, most_rows):
    def metrics(_):
        claim = robaudit.run(spec, overrides=overrides, device="cuda").claims[0]
        assert claim.verdict == "measured" and "attack_crashed" not in {note.code for note in claim.diagnostics}
        return {name: metric.value for name, metric in claim.metrics.items() if "confidence" not in name}

    roomy, tight = roomy_and_tight(metrics, most_rows)
    assert tight == pytest.approx(roomy, abs=0.03)


def test_a_language_model_is_given_fewer_rows():
    def leaks(_):
        metrics = robaudit.run(OTHER_CLAIMS["extraction"], device="cuda").claims[0].metrics
        return {name: metric.value for name, metric in metrics.items()}

    roomy, tight = roomy_and_tight(leaks, 3)
    assert tight == roomy


@pytest.mark.parametrize("name", ["plain", "dp_sgd", "gep"])
def test_a_step_in_halves_gives_the_same_weights(name, tmp_path):
    def weights(out):
        overrides = ["training.optimizer=sgd"]
        trained = robaudit.train(RECIPES[name], out=tmp_path / out, overrides=overrides, device="cuda")
        return load_file(tmp_path / out / trained.manifest.weights.file)

    if name == "plain":
        torch.testing.assert_close(*roomy_and_tight(weights, 5))
    else:  # A step that is taken anew draws its directions and its noise anew.
        roomy, tight = roomy_and_tight(weights, 10)
        torch.testing.assert_close(roomy, tight, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", ["plain", "dp_sgd", "gradient perturbation"])
def test_data_that_would_crowd_the_gpu_stay_on_the_host(name, tmp_path):
    found = []
    for free in (1 << 30, LITTLE):
        with simulated_cuda(free) as cuda:
            manifest = robaudit.train(RECIPES[name], out=tmp_path / str(free), device="cuda").manifest
        found.append((load_file(tmp_path / str(free) / manifest.weights.file), manifest.validation, cuda.largest_sent))
    (weights, validation, whole), (weights_by_batch, validation_by_batch, batch) = found
    torch.testing.assert_close(weights_by_batch, weights, atol=1e-4, rtol=1e-3)
    assert validation_by_batch == validation and whole == 96 * 36
    assert batch < whole or name == "dp_sgd"  # Its public points are as many, and are on the GPU.


def test_a_federation_sends_one_client_at_a_time():
    found = []
    for free in (1 << 30, LITTLE):
        with simulated_cuda(free) as cuda:
            metrics = robaudit.run(OTHER_CLAIMS["federated"], device="cuda").claims[0].metrics
        found.append((metrics, cuda.largest_sent))
    assert found[0][0] == found[1][0] and found[1][1] < found[0][1] == 96 * 36


def test_a_batch_norm_is_never_trained_on_part_of_a_batch(tmp_path):
    net = {"type": "mlp", "input_shape": [1, 6, 6], "classes": 3, "norm": "batch"}
    with simulated_cuda(most_rows=10), pytest.raises(AuditError, match="lower batch_size"):
        robaudit.train(recipe(net), out=tmp_path, device="cuda")


def test_where_nothing_fits_the_audit_fails():
    with simulated_cuda(most_rows=0):
        report = robaudit.run(robustness(LINF, PLAIN), device="cuda")
    assert report.verdict == "error" and not report.claims[0].bad_input and "memory" in report.claims[0].statement


class Starved(nn.Module):
    """Right on the clean points, which are all 0.5. Any other input takes more than the machine has."""

    def __init__(self, fail):
        super().__init__()
        self.fail = fail

    def forward(self, x):
        if (x != 0.5).any():
            self.fail()
        return torch.cat([10 + x[:, :1], x[:, :1]], 1)


def raising(error):
    def fail():
        raise error

    return fail


def wrapped():
    try:
        raise torch.OutOfMemoryError
    except RuntimeError as error:
        raise ValueError("the backbone failed") from error


@pytest.mark.parametrize("access", [{}, {"level": "scores", "queries": 10}])
@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.empty(1 << 60, dtype=torch.uint8),
        raising(MemoryError()),
        raising(torch.OutOfMemoryError()),
        raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
        raising(RuntimeError("CUDA error: unspecified launch failure")),
        raising(RuntimeError("FIND was unable to find an engine to execute this computation")),
        wrapped,
    ],
)
def test_the_machines_failure_is_no_witness_and_no_robustness(fail, access):
    claim = {"name": "claim", "kind": "robustness", "perturbation": LINF, "access": access}
    spec = {"pipeline": {"input": {"range": [0, 1]}}, "claims": [claim | {"certify": {"method": "none"}}]}
    data = np.full((3, 2), 0.5, np.float32), np.zeros(3, int)
    assert robaudit.run(spec, model=Starved(fail), data=data).verdict == "error"


def test_batches_follow_free_memory():
    widest = []
    for free in (1 << 18, 1 << 19, 3 << 18):
        with simulated_cuda(free=free) as cuda:
            robaudit.run(ROBUSTNESS["smoothed"], overrides=["claims.0.attack.method=none"], device="cuda")
        widest.append(cuda.widest)
    assert widest == [2048 // 36, 4096 // 36, 4096 // 36]


def test_room_is_halved_with_the_batch_and_only_meanwhile():
    device, seen = torch.device("cuda:0"), []

    def work(size):
        seen.append((size, room(device, 0)))
        if size > 2:
            raise torch.OutOfMemoryError

    with simulated_cuda(free=1 << 17):
        halving(work, 8)
        assert [*seen, room(device, 0)] == [(8, 1024), (4, 512), (2, 256), 1024]
