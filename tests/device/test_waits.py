"""More steps of an inner loop make the host wait for the GPU seldom, or not at all."""

from dataclasses import replace

import pytest
import torch

import robaudit
from robaudit.attack import eot
from robaudit.pipeline.device import copy_where
from robaudit.spec.perturbation import TabularSet
from robaudit.threat.sets import place
from tests.device.cases import OTHER_CLAIMS, PATCH, RECIPES, ROBUSTNESS, TABULAR, limited, robustness
from tests.device.simulated import simulated_cuda

pytestmark = pytest.mark.usefixtures("files")
SMALL = {norm: {"norm": norm, "eps": 0.01} for norm in ("linf", "l2", "l1")}
SMALL |= {"l0": {"norm": "l0", "eps": 1}, "patch": PATCH | {"size": 1}}


def waits(function, spec, *overrides, free=1 << 30, **options):
    with simulated_cuda(free=free) as cuda:
        function(spec, overrides=overrides, device="cuda", **options)
    return cuda.waits.total()


@pytest.mark.parametrize("perturbation", [SMALL["linf"] | {"quantize": "8bit"}, *list(SMALL.values())[1:]])
def test_gradient_steps(perturbation):
    spec = robustness(perturbation, {"path": "shapes.onnx"}, attack={"method": "pgd"}, certify={"method": "none"})
    few, many = (waits(robaudit.run, spec, f"claims.0.attack.steps={steps}") for steps in (16, 48))
    assert many - few <= 32 / 8


@pytest.mark.parametrize(
    ("level", "name", "cap"),
    [
        *(("scores", name, 400) for name in ("linf", "l2")),  # These send up to 24 queries a step.
        *(("scores", name, 40) for name in ("l1", "patch")),
        *(("labels", name, 128) for name in ("linf", "l2")),
    ],
)
def test_queries(level, name, cap):
    spec = limited(level, SMALL[name], attack={"effort": "thorough"})
    few, many = (waits(robaudit.run, spec, f"claims.0.access.queries={queries}") for queries in (cap, cap + 128))
    assert many - few <= 128 / 8 + 2  # A look, which waits twice, may fall either side.


def test_a_random_move_on_a_table():
    with simulated_cuda() as cuda:
        x = torch.tensor([[1.0, 0, 1, 0.5]] * 2, device="cuda")
        region, generator = place(TabularSet(**TABULAR), x, None), torch.Generator("cuda")
        cuda.waits.clear()
        moved = region.render(region.mutate(x, 1.0, generator))
        assert not cuda.waits
        assert region.contains(moved, moved).all() and not torch.equal(moved, x)


def test_steps_on_a_random_pipeline(monkeypatch):
    def with_steps(steps):
        stage = replace(eot._OPENING.stage, steps=steps)
        monkeypatch.setitem(eot._ROUNDS, "quick", [replace(eot._OPENING, stage=stage)])
        return waits(robaudit.run, ROBUSTNESS["distribution"], "claims.0.certify.method=none")

    assert 0 < with_steps(24) - with_steps(8) <= 16 / 8


def test_generating_text():
    few, many = (waits(robaudit.run, OTHER_CLAIMS["extraction"], f"claims.0.sampling.length={n}") for n in (4, 12))
    assert few == many


def test_smoothing_waits_for_no_batch():
    keys = "claims.0.attack.method=none", "claims.0.certify={test: fixed}", "claims.0.perturbation.eps=0.1"
    few, many = (waits(robaudit.run, ROBUSTNESS["smoothed"], *keys, free=free) for free in (1 << 30, 1 << 19))
    assert few == many


@pytest.mark.parametrize(("name", "a_step"), [("resnet", 1 / 8), ("dp_sgd", 0), ("gep", 0)])
def test_training_steps(name, a_step, tmp_path):
    few, many = (
        waits(robaudit.train, RECIPES[name], f"training.batch_size={size}", out=tmp_path / str(size))
        for size in (12, 6)
    )
    assert many - few <= 8 * a_step


def test_copy_where_is_indexing_without_a_wait():
    chosen, rows, values = torch.tensor([True, False, True]), torch.tensor([3, 0, 1]), torch.rand(3, 2)
    expected = torch.zeros(4, 2).index_put((rows[chosen],), values[chosen])
    with simulated_cuda() as cuda:
        for device in ("cpu", "cuda"):
            target = torch.zeros(4, 2, device=device)
            moved = [part.to(device, non_blocking=True) for part in (chosen, rows, values)]
            copy_where(moved[0], moved[1], (target, moved[2]))
            assert not cuda.waits and torch.equal(target.cpu(), expected)
