"""The inner attack of adversarial training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robaudit.attack.convolution import Kernel, convolve
from robaudit.attack.pgd import ascend
from robaudit.execution.cost import count_passes
from robaudit.pipeline.kernels import channels_last, linear
from robaudit.spec.recipe import Adversarial
from robaudit.threat.box import Box
from robaudit.threat.sets import place
from robaudit.training.learner import Learner

# With more input channels than these, the stock gradient of a convolution is the faster one.
_MOST_CHANNELS, _MOST_CHANNELS_UNSTRIDED = 16, 3

Forward = Callable[[Tensor], Tensor]


def worst_case(learner: Learner, spec: Adversarial, x: Tensor, y: Tensor, noise: Tensor | None, eps: float) -> Tensor:
    """Where PGD on the cross-entropy ends, for each input. With `noise` it attacks the model under that one draw."""
    generator = torch.Generator(x.device).manual_seed(int(torch.randint(2**62, ())))
    with learner.fixed(), _fast_input_gradients(learner):
        return torch.cat(
            [
                _attack(learner, spec, x[part], y[part], None if noise is None else noise[part], eps, generator)
                for part in learner.chunks(x)
            ]
        )


def _attack(
    learner: Learner,
    spec: Adversarial,
    x: Tensor,
    y: Tensor,
    noise: Tensor | None,
    eps: float,
    generator: torch.Generator,
) -> Tensor:
    def loss(inputs: Tensor, rows: Tensor, step: int) -> Tensor:
        count_passes(backward=len(inputs))
        return F.cross_entropy(learner(inputs if noise is None else inputs + noise), y, reduction="none")

    region = place(spec.perturbation, x, learner.bounds, eps)
    assert isinstance(region, Box)
    return region.render(ascend(loss, region, region.sample(generator), [_step_size(spec)] * spec.steps))


def _step_size(spec: Adversarial) -> float:
    """In the units of the set's own step, which for L2 is the ball's diameter."""
    radii = spec.step_size / spec.perturbation.eps[0] if spec.step_size else min(2.5 / spec.steps, 1.25)
    return radii / 2 if spec.perturbation.norm == "l2" else radii


@contextmanager
def _fast_input_gradients(learner: Learner) -> Iterator[None]:
    """Within the block the weights must not change, since the layers that gain from it work on prepared copies."""
    modules = learner.model.modules() if learner.device.type == "cpu" else ()
    faster: dict[Any, Forward] = {layer: forward for layer in modules if (forward := _faster(layer, learner))}
    for layer, forward in faster.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in faster:
            del layer.forward


def _faster(layer: Any, learner: Learner) -> Forward | None:
    if "forward" in vars(layer):
        return None
    if isinstance(layer, nn.MaxPool2d) and learner.channels_last:
        return partial(_pool, layer.forward)
    if not isinstance(getattr(layer, "weight", None), nn.Parameter):  # A hook, such as spectral_norm, computes it anew.
        return None
    convolves = type(layer) is nn.Conv2d and learner.channels_last and _gains(layer)
    if not convolves and type(layer) is not nn.Linear:
        return None
    weight, bias = layer.weight, layer.bias
    if learner.bfloat16 and weight.dtype == torch.float32:  # Autocast would round them anew in each pass.
        weight, bias = weight.bfloat16(), None if bias is None else bias.bfloat16()
    if convolves:
        top, left = map(int, layer.padding)
        return partial(convolve, kernel=Kernel.of(weight, layer.stride[0]), bias=bias, padding=(top, left))
    return lambda x: (linear if x.ndim == 2 else F.linear)(x, weight, bias)


def _pool(forward: Forward, x: Tensor) -> Tensor:
    """A gradient in the other layout, as flattening gives it, would cost two copies of the larger image."""
    pooled = forward(x)
    if isinstance(pooled, Tensor) and pooled.ndim == 4 and pooled.requires_grad:
        pooled.register_hook(channels_last)
    return pooled


def _gains(layer: nn.Conv2d) -> bool:
    return (
        layer.in_channels <= (_MOST_CHANNELS if layer.stride[0] > 1 else _MOST_CHANNELS_UNSTRIDED)
        and layer.stride[0] == layer.stride[1]
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
    )
