"""The one projected gradient loop. Every gradient attack, and adversarial training, is an objective and step sizes."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.threat.balls import unit_max
from robaudit.threat.box import Box

Objective = Callable[[Tensor, Tensor, int], Tensor]
"""(inputs, their rows in the region, the step's number) -> one value a row, to be raised."""
Watch = Callable[[Tensor, Tensor], Tensor | None]
"""(states, their rows), called after each evaluation of the objective -> the rows that go on, or None for all."""

FGSM = math.inf
"""As a step size: jump to the best point of the set for the linearised objective."""


def ascend(
    objective: Objective,
    region: Box,
    start: Tensor,
    sizes: Sequence[float],
    watch: Watch | None = None,
    inertia: float = 0.0,
) -> Tensor:
    """Take one step of each size, in units of the set's radius, and return the last states.

    With a `watch`, the last states are evaluated too, so that it sees every iterate. With `inertia`, a step
    follows the unit gradient plus that share of the direction before it.
    """
    state, rows, gradient = start, torch.arange(len(start), device=start.device), None
    for number, size in enumerate(sizes):
        x = region.render(state).detach().requires_grad_()
        with torch.enable_grad():
            values = objective(x, rows, number)
        going_on = watch(state, rows) if watch else None
        if going_on is not None and not going_on.any():
            return state
        before, gradient = gradient, gradient_of(values, x)
        if inertia:
            gradient = F.normalize(unit_max(gradient).flatten(1)).view_as(gradient)
            gradient = gradient if before is None else gradient.add_(before, alpha=inertia)
        if going_on is not None:
            kept = going_on.nonzero()[:, 0]
            state, rows, gradient = (values.index_select(0, kept) for values in (state, rows, gradient))
            region = region[kept]
        state = region.steepest(gradient) if size == FGSM else region.step(state, gradient, size)
    if watch:
        with torch.no_grad():
            objective(region.render(state), rows, len(sizes))
        watch(state, rows)
    return state


def gradient_of(values: Tensor, x: Tensor, *, again: bool = False) -> Tensor:
    """Each row's gradient; zero where there is none or it is not finite, since one NaN would spread through a norm.

    `again` keeps the forward pass for another gradient.
    """
    if not values.requires_grad:
        return torch.zeros_like(x)
    with torch.enable_grad():  # A sum, because passing output gradients makes torch import sympy.
        (gradient,) = torch.autograd.grad(values.sum(), x, retain_graph=again, materialize_grads=True)
    return gradient.contiguous().nan_to_num(0.0, 0.0, 0.0)


def cosine(first: float, last: float, steps: int) -> list[float]:
    return [last + (first - last) * (1 + math.cos(math.pi * step / max(1, steps - 1))) / 2 for step in range(steps)]
