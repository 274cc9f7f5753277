"""Linf, L2 and L1 balls, cut by the input range."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Generator, Tensor

from robaudit.threat.box import LEVEL_SLACK, Box
from robaudit.threat.domain import Domain, round_towards
from robaudit.threat.hull import Reach
from robaudit.threat.lattice import Moves
from robaudit.threat.projections import fill_l1, project_l1, reach_l1, reach_l2, stretch_l2
from robaudit.threat.region import per_row
from robaudit.threat.windows import random_signs, uniform


class Ball(Box):
    """Each point has a radius of its own, so that one batch can search along a curve."""

    per_point: ClassVar[tuple[str, ...]] = (*Box.per_point, "eps")
    order: ClassVar[float]

    def __init__(self, x: Tensor, domain: Domain, eps: float | Tensor) -> None:
        self.eps = torch.as_tensor(eps, dtype=torch.float64).to(x.device, non_blocking=True).expand(len(x))
        extent = self._extent(x, domain)
        super().__init__(x, domain, extent, extent)

    def _extent(self, x: Tensor, domain: Domain) -> Tensor:
        """How far a single coordinate can move."""
        return per_row(self.eps, x)

    def distance(self, x: Tensor) -> Tensor:
        """The norm of each perturbation in float64; between 8-bit images it is counted in whole levels."""
        if self.domain.quantized:
            levels = (self.domain.to_levels(x) - self.domain.to_levels(self.x)).double()
            return self._norm(levels * (self.domain.level / LEVEL_SLACK))
        return self._norm(x.double() - self.x.double())

    def _norm(self, move: Tensor) -> Tensor:
        return torch.linalg.vector_norm(move.flatten(1), self.order, dim=1)

    def contains(self, x: Tensor, state: Tensor) -> Tensor:
        return (self.distance(x) <= self.eps) & self.domain.contains(x, self.x)


class Linf(Ball):
    order = torch.inf

    def step(self, state: Tensor, gradient: Tensor, size: float) -> Tensor:
        moved = torch.addcmul(state, gradient.sign(), per_row(self.eps.float(), state), value=size)
        return moved.clamp_(self.lower, self.upper)


class _SharedBudget(Ball):
    """A ball in which the coordinates share one budget."""

    @abstractmethod
    def _nearest(self, size: Tensor, room: Tensor, eps: Tensor) -> Tensor:
        """The projection, in sizes of moves: (points, coordinates)."""

    @abstractmethod
    def _furthest(self, weight: Tensor, room: Tensor, eps: Tensor) -> Tensor:
        """The sizes of the moves that maximise weight · move."""

    def project(self, x: Tensor) -> Tensor:
        move = x - self.x
        size = self._nearest(move.abs().flatten(1), self.room(move).flatten(1), self.eps.to(move.dtype)[:, None])
        return self.x + size.reshape(move.shape).copysign(move)

    def steepest(self, gradient: Tensor) -> Tensor:
        weight = unit_max(gradient).abs().flatten(1)
        size = self._furthest(weight, self.room(gradient).flatten(1), self.eps.to(weight.dtype)[:, None])
        return self.x + size.reshape(gradient.shape).copysign(gradient)

    def render(self, state: Tensor) -> Tensor:
        if not self.domain.quantized:
            return state
        # Round towards the clean input, then spend what that saves on the largest remainders.
        move = (state - self.x).flatten(1) / self.domain.level
        whole = move.abs().floor()
        remainder, ranked = (move.abs() - whole).sort(1, descending=True)
        price = ((whole + 1) ** self.order - whole**self.order).gather(1, ranked).double()
        left = self._budget_in_levels() - (whole.double() ** self.order).sum(1)
        bought = (price.cumsum(1) <= left[:, None]) & (remainder > 1e-3)
        move = whole.scatter_add(1, ranked, bought.to(whole.dtype)).copysign(move)
        return self.domain.from_levels(self.domain.to_levels(self.x) + move.reshape(state.shape))

    def _budget_in_levels(self) -> Tensor:
        return (self.eps / self.domain.level * LEVEL_SLACK) ** self.order

    def settle(self, x: Tensor) -> Tensor:
        x = super().settle(x)
        if self.domain.quantized:
            return x
        shrink = (self.eps * (1 - 1e-12) / self.distance(x)).nan_to_num(1.0).clamp(max=1)
        return round_towards(self.x, (x.double() - self.x.double()) * per_row(shrink, x))

    def moves(self, limit: int) -> Moves | None:
        moves = super().moves(limit)
        return moves and replace(moves, cost=moves.cost**self.order, budget=float(self._budget_in_levels()))

    def _radius(self) -> float:
        # Stored in float32, two 8-bit values can be a rounding error further apart than their levels are.
        domain = self.domain
        stretch = 2**-22 * max(abs(domain.low), abs(domain.high)) / domain.level if domain.quantized else 0
        return float(self.eps.max()) * (1 + stretch)

    def unblocked(self, gradient: Tensor, state: Tensor) -> Tensor:
        """The gradient without the coordinates that the box blocks, which would only use up the step's length."""
        return unit_max(gradient * (self.corner(gradient, state) - state).sign_().abs_())


class L2(_SharedBudget):
    order = 2

    def _nearest(self, size: Tensor, room: Tensor, eps: Tensor) -> Tensor:
        return (size * stretch_l2(size, room, eps, most=1.0)).minimum(room)

    def _furthest(self, weight: Tensor, room: Tensor, eps: Tensor) -> Tensor:
        return (weight * stretch_l2(weight, room, eps)).minimum(room)

    def step(self, state: Tensor, gradient: Tensor, size: float) -> Tensor:
        free = self.unblocked(gradient, state)
        length = 2 * size * self.eps.float() / self._norm(free).clamp(min=1)
        return self.project(torch.addcmul(state, free, per_row(length, free)))

    def mutate(self, state: Tensor, share: float, generator: Generator) -> Tensor:
        signs = random_signs(state, share, generator)
        length = self.eps.float() * min(1.0, 4 * share**0.5) / self._norm(signs).clamp(min=1)
        return self.project(torch.addcmul(state, signs, per_row(length, signs)))

    def stretch(self, x: Tensor) -> Tensor:
        """A member in the direction of x, at the surface unless the box is in the way. Cheaper than a projection."""
        move = x.clamp(self.lower, self.upper).sub_(self.x)
        scale = self.eps.float() / self._norm(move).clamp(min=1e-18)
        return torch.addcmul(self.x, move, per_row(scale, move)).clamp_(self.lower, self.upper)

    def sample(self, generator: Generator) -> Tensor:
        noise = torch.randn(self.x.shape, generator=generator, device=self.x.device)
        return self.project(self.x + noise * per_row(self.eps.float() / self._norm(noise), noise))

    def reach(self) -> Reach:
        eps = self._radius()
        return lambda weight, room, tight: reach_l2(weight.flatten(1), room.flatten(1), eps, tight)


class L1(_SharedBudget):
    order = 1
    pace = 2

    def _nearest(self, size: Tensor, room: Tensor, eps: Tensor) -> Tensor:
        return project_l1(size, room, eps)

    def _furthest(self, weight: Tensor, room: Tensor, eps: Tensor) -> Tensor:
        return fill_l1(weight, room, eps)

    def step(self, state: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Equal steps on the steepest coordinates, fewer than have moved so far: a run starts broad and narrows."""
        free = self.unblocked(gradient, state).flatten(1)
        leaps = self.eps.max() / self._width()
        broadest = (2 * leaps.ceil()).clamp(free.shape[1] // 10, free.shape[1]).float()
        moved = (state - self.x).flatten(1).count_nonzero(1)
        count = torch.where(moved > 0, moved / 1.5, broadest / 2).ceil().clamp(min=1).minimum(broadest)[:, None]
        most = int(count.max()) if count.is_cpu else free.shape[1]  # A GPU is not waited for.
        steepest = free.abs().topk(most).indices
        signs = free.gather(1, steepest).sign() * (torch.arange(steepest.shape[1], device=free.device) < count)
        length = size * self.eps.float()[:, None] / count
        return self.project(state.flatten(1).scatter_add(1, steepest, signs * length).reshape(state.shape))

    def sample(self, generator: Generator) -> Tensor:
        """A sparse point of the surface; noise spread over all the coordinates would be next to no change."""
        noise = torch.randn(self.x.shape, generator=generator, device=self.x.device)
        return self.project(self.x + noise * self._width())

    def mutate(self, state: Tensor, share: float, generator: Generator) -> Tensor:
        """A few coordinates leap across the box, at the cost of all the others: the best members are sparse."""
        width = self._width()
        affordable = self.eps.max() / width / state[0].numel()
        window = random_signs(state, (share * affordable).clamp(max=1), generator)
        if state.ndim == 4:  # One channel only.
            draws = uniform(state, generator, len(state), state.shape[1], 1, 1)
            window *= draws == draws.amax(1, keepdim=True)
        way = self.lower.lerp(self.upper, per_row(uniform(state, generator, len(state)), state)) - self.x
        return self.project(state.addcmul(window.copysign(way), width))

    def _width(self) -> Tensor:
        return (self.upper - self.lower).max().clamp(min=1e-30)

    def reach(self) -> Reach:
        eps = self._radius()
        return lambda weight, room, tight: reach_l1(weight.flatten(1), room.flatten(1), eps, tight)


def unit_max(gradient: Tensor) -> Tensor:
    """Scaled so that its largest entry is 1, since the squares of a tiny gradient would underflow."""
    largest = gradient.flatten(1).abs().amax(1)
    return gradient / per_row(torch.where(largest > 0, largest, 1), gradient)
