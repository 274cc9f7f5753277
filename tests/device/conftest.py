from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests.device.cases import write_files
from tests.device.simulated import simulated_cuda


@pytest.fixture(scope="session")
def device_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_files()
    return folder


@pytest.fixture
def files(device_files, monkeypatch):
    monkeypatch.chdir(device_files)


@contextmanager
def _strictly_simulated():
    with simulated_cuda() as cuda:
        yield
    assert cuda.calls and not cuda.in_tf32


@pytest.fixture(
    params=[
        pytest.param(_strictly_simulated, id="simulated"),
        pytest.param(nullcontext, id="real", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
    ]
)
def gpu(request):
    """Opens a block in which there is a device `cuda`."""
    return request.param


@pytest.fixture
def default_precision():
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.backends.mkldnn.conv.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = True, False
