"""What `--device` accepts, and that the stand-in for a GPU can fail."""

import pytest
import torch

from robaudit.errors import InputError
from robaudit.pipeline.device import resolve_device
from robaudit.pipeline.pipeline import Pipeline
from tests import line
from tests.device.simulated import Refused, simulated_cuda


def test_names_become_one_device():
    with simulated_cuda():
        assert list(map(resolve_device, ["auto", "cuda", "cuda:1", "cpu"])) == ["cuda:0", "cuda:0", "cuda:1", "cpu"]
        assert torch.cuda.default_generators  # Even if a model has no weights to move there.
        for name in ("cuda:2", "gpu", "cuda:", "cuda:-1", ""):
            with pytest.raises(InputError, match="choose from auto, cpu, cuda:0, cuda:1"):
                resolve_device(name)


@pytest.mark.parametrize(("built", "cause"), [(False, "built without CUDA"), (True, "finds no GPU")])
def test_a_missing_gpu_is_bad_input(built, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.chdir(tmp_path)
    line.write_audit()
    result = line.run("--device", "cuda")
    assert result.exit_code == 2 and cause in " ".join(result.output.split())
    assert line.run("--device", "auto").exit_code == 0 and line.report()["device"] == "cpu"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x[1:].numpy(),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: torch.ones(3)[x > 0],
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: torch.rand(3, generator=torch.Generator(x.device)),
        lambda x: x * x.to("cuda:1"),
        lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0].numpy(),
    ],
)
def test_the_simulation_refuses_what_cuda_does(mistake):
    with simulated_cuda(), pytest.raises(Refused):
        mistake(torch.ones(3).to("cuda"))


def test_a_model_that_cannot_run_on_a_gpu_is_told_so():
    class OnTheHost(torch.nn.Module):
        def forward(self, x):
            raise NotImplementedError("Could not run 'quantized::linear' with arguments from the 'CUDA' backend")

    with simulated_cuda(), pytest.raises(InputError, match=r"does not run on a GPU.*--device cpu"):
        Pipeline(OnTheHost(), device="cuda:0").check_fits(torch.zeros(2, 3))
