"""Whoever asks torch for fewer bits, the judge and the proofs get all of float32's."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import robaudit
from robaudit.pipeline.pipeline import Pipeline
from robaudit.pipeline.precision import full_precision
from tests.device.cases import LINF, ROBUSTNESS, robustness

pytestmark = pytest.mark.usefixtures("default_precision")
BACKENDS = torch.backends
SETTINGS = {
    "cpu": [BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv, BACKENDS.mkldnn.rnn],
    "cuda": [BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn],
}
OLDER = [torch.get_float32_matmul_precision, lambda: BACKENDS.cuda.matmul.allow_tf32, lambda: BACKENDS.cudnn.allow_tf32]
WISHES = {
    "default": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older flag": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "everywhere": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "mixed": lambda: [setattr(BACKENDS.cudnn, "allow_tf32", False), setattr(BACKENDS, "fp32_precision", "tf32")],
    "bfloat16": lambda: setattr(BACKENDS.mkldnn.conv, "fp32_precision", "bf16"),
    "timed kernels": lambda: [setattr(BACKENDS.cudnn, "allow_tf32", False), setattr(BACKENDS.cudnn, "benchmark", True)],
}


def state():
    found = [setting.fp32_precision for settings in SETTINGS.values() for setting in settings]
    for read in OLDER:
        try:
            found.append(read())
        except RuntimeError:
            found.append("disagrees with the newer setting")
    return [*found, BACKENDS.cudnn.benchmark, BACKENDS.cudnn.deterministic]


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("wish", WISHES)
def test_settings_are_full_inside_and_the_callers_afterwards(kind, wish):
    WISHES[wish]()
    before = state()
    with pytest.raises(KeyError), full_precision(torch.device(kind)):
        assert {setting.fp32_precision for setting in SETTINGS[kind]} <= {"none", "ieee"}
        assert kind == "cpu" or [read() for read in OLDER] == ["highest", False, False]
        assert kind == "cpu" or state()[-2:] == [False, True]
        raise KeyError
    assert state() == before


def test_an_audit_uses_no_tf32_and_leaves_the_settings(gpu, files):
    torch.set_float32_matmul_precision("medium")
    before = state()
    with gpu():
        for spec in (
            ROBUSTNESS["top two"],
            robustness(LINF, attack={"method": "none", "function": "own.py:eager_attack"}),
        ):
            assert robaudit.run(spec, device="cuda").verdict == "measured"
    assert state() == before


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_pipeline_sees_a_lead_in_the_twentieth_bit(gpu, on_gpu):
    """TF32 and bfloat16 would round it away. The layers are wide enough for tensor cores."""
    net = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.Flatten(), nn.Linear(64, 64, bias=False))
    for weight in net.parameters():
        weight.data = torch.eye(64).reshape(weight.shape)
    x = torch.full((64, 64, 1, 1), 0.5)
    x[:, 5] += 2**-20
    torch.set_float32_matmul_precision("medium")
    device = "cuda" if on_gpu else "cpu"
    with gpu() if on_gpu else nullcontext(), torch.autocast(device, torch.bfloat16):
        assert Pipeline(net, device=device)(x.to(device)).argmax(1).tolist() == [5] * 64
