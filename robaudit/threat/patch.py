"""A patch: any content in one rectangle of an image."""

import copy
import itertools
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from robaudit.threat.box import Box
from robaudit.threat.domain import Domain
from robaudit.threat.hull import Reach
from robaudit.threat.region import per_row
from robaudit.threat.windows import random_signs, uniform, window_mask

_SHARE_OF_SHIFTS = 0.2


class Patch(Box):
    """The state is the input itself: the pixels that differ from the clean image show where the patch is."""

    rugged = True

    def __init__(self, x: Tensor, domain: Domain, size: tuple[int, int], position: tuple[int, int] | None) -> None:
        self.size = size
        extent = x.new_full((1, 1, *x.shape[2:]), domain.high - domain.low, dtype=torch.float64)
        self.places = torch.ones_like(_window_sums(extent, size), dtype=torch.bool)
        if position is not None:
            top, left = torch.tensor(position, device=x.device)[:, None]
            extent = extent * window_mask(top, left, size, x)
            self.places = _window_sums(extent.sign(), size) == size[0] * size[1]
        super().__init__(x, domain, extent, extent)

    def _place(self, merit: Tensor) -> Tensor:
        """The mask of the allowed place with the highest merit."""
        best = merit.masked_fill(~self.places, -torch.inf).flatten(1).argmax(1)
        return window_mask(best // merit.shape[2], best % merit.shape[2], self.size, self.x)

    def _covering(self, x: Tensor) -> Tensor:
        """The places that hold every changed pixel."""
        changed = (x != self.x).float()
        return (_window_sums(changed, self.size) == changed.sum((1, 2, 3))[:, None, None]) & self.places

    def _gains(self, gradient: Tensor) -> Tensor:
        return _window_sums(gradient.abs() * self.room(gradient), self.size)

    def _random_place(self, generator: Generator) -> Tensor:
        return self._place(uniform(self.x, generator, len(self), *self.places.shape[1:]) + 1)

    def step(self, state: Tensor, gradient: Tensor, size: float) -> Tensor:
        mask = self._place(self._gains(gradient).masked_fill(~self._covering(state), -1))
        moved = state + size * (self.domain.high - self.domain.low) * gradient.sign()
        return torch.where(mask, moved.clamp(self.lower, self.upper), self.x)

    def steepest(self, gradient: Tensor) -> Tensor:
        return self.corner(gradient * self._place(self._gains(gradient)), self.x)

    def project(self, x: Tensor) -> Tensor:
        clipped = x.clamp(self.lower, self.upper)
        gain = (x - self.x) ** 2 - (x - clipped) ** 2
        return torch.where(self._place(_window_sums(gain, self.size)), clipped, self.x)

    def sample(self, generator: Generator) -> Tensor:
        content = self.lower.lerp(self.upper, uniform(self.x, generator))
        return torch.where(self._random_place(generator), content, self.x)

    def mutate(self, state: Tensor, share: float, generator: Generator) -> Tensor:
        """Either redraw a part of the content, or move all of it: far at a large share, by a pixel at a small one."""
        draws = uniform(state, generator, len(self), 3)
        places = (uniform(state, generator, len(self), *self.places.shape[1:]) + 1) * self._covering(state)
        place = places.flatten(1).argmax(1)
        here = torch.stack([place // places.shape[2], place % places.shape[2]], 1)
        shifts = (draws[:, :1] < _SHARE_OF_SHIFTS) & self.places.all()
        distance = max(1, round(share**0.5 * max(state.shape[2:])))
        offset = ((2 * distance + 1) * draws[:, 1:]).long() - distance
        last = torch.tensor(places.shape[1:]).to(here, non_blocking=True) - 1
        there = (here + offset * shifts).clamp(min=0).minimum(last)
        content = state.flatten(1).gather(1, self._coordinates(here)).reshape(len(self), -1, *self.size)
        signs = random_signs(content, share, generator) * per_row(~shifts, content)
        content = content.add(signs, alpha=self.domain.high - self.domain.low).flatten(1)
        mutated = self.x.flatten(1).scatter(1, self._coordinates(there), content)
        return mutated.reshape(state.shape).clamp_(self.lower, self.upper)

    def _coordinates(self, corners: Tensor) -> Tensor:
        """The flat coordinates of the patch at each top left corner."""
        flat = torch.arange(self.x[0].numel(), device=corners.device).reshape(self.x.shape[1:])
        return flat[:, : self.size[0], : self.size[1]].flatten() + corners[:, :1] * self.x.shape[3] + corners[:, 1:]

    def contains(self, x: Tensor, state: Tensor) -> Tensor:
        return self._covering(x).flatten(1).any(1) & self.domain.contains(x, self.x)

    def reach(self) -> Reach:
        def best_place(weight: Tensor, room: Tensor, tight: bool) -> Tensor:
            size = min(self.size[0], weight.shape[2]), min(self.size[1], weight.shape[3])
            return _window_sums(weight * room, size).flatten(1).amax(1)

        return best_place

    def members(self, limit: int, batch: int) -> Iterator[Tensor] | None:
        values = self.x.shape[1] * self.size[0] * self.size[1]
        if not self.domain.quantized or int(self.places.sum()) * 256**values > limit:
            return None
        return itertools.chain.from_iterable(
            self._members_at(place[1:2], place[2:3], limit, batch) for place in self.places.nonzero()
        )

    def _members_at(self, top: Tensor, left: Tensor, limit: int, batch: int) -> Iterator[Tensor]:
        fixed, mask = copy.copy(self), window_mask(top, left, self.size, self.x)
        fixed.lower, fixed.upper = torch.where(mask, self.lower, self.x), torch.where(mask, self.upper, self.x)
        members = Box.members(fixed, limit, batch)
        assert members is not None, "the whole patch was counted"
        return members


def _window_sums(values: Tensor, size: tuple[int, int]) -> Tensor:
    """(points, places down, places across): the sum over each place's pixels and channels."""
    return values.sum(1).unfold(1, size[0], 1).sum(3).unfold(2, size[1], 1).sum(3)
