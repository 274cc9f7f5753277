"""Rows of a table: a budget for each column, with whole-number and one-hot columns."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from robaudit.spec.perturbation import Feature
from robaudit.threat.box import Box
from robaudit.threat.domain import Domain
from robaudit.threat.lattice import Moves
from robaudit.threat.windows import random_signs, uniform

_MAX_WHOLE = 2**24  # float32 holds every whole number up to here


class Tabular(Box):
    """The state is a continuous shadow, so that small steps add up; the input is its rounding."""

    per_point: ClassVar[tuple[str, ...]] = (*Box.per_point, "down", "up")
    rugged = True

    def __init__(self, x: Tensor, domain: Domain, features: Sequence[Feature]) -> None:
        exact = x.double()
        self.down, self.up = torch.zeros_like(exact), torch.zeros_like(exact)
        self.whole = torch.zeros(x.shape[1], dtype=torch.bool, device=x.device)
        self.groups: list[Tensor] = []
        for feature in features:
            if not feature.immutable:
                columns = feature.positions
                self.down[:, columns], self.up[:, columns] = _budgets(feature, exact[:, columns], domain)
                self.whole[columns] = feature.integer or feature.one_hot
                self.groups += [torch.tensor(columns, device=x.device)] if feature.one_hot else []
        super().__init__(x, domain, self.down, self.up)
        self._movable_at_first = self._movable_columns()
        """On a GPU these serve any part of the points too, since to list a part's own would mean waiting."""

    def _movable_columns(self) -> Tensor:
        return (self.lower < self.upper).any(0).nonzero()[:, 0]

    def step(self, state: Tensor, gradient: Tensor, size: float) -> Tensor:
        moved = self.project(state + size * torch.maximum(self.upper - self.x, self.x - self.lower) * gradient.sign())
        for group in self.groups:
            # A category's shadow grows by how much better it is than the present one.
            lead = gradient[:, group] - gradient[:, group].gather(1, state[:, group].argmax(1, keepdim=True))
            lead = (lead / lead.amax(1, keepdim=True)).nan_to_num(0.0).clamp(min=-1)
            shadow = state[:, group] + 1.5 * size * lead
            moved[:, group] = (shadow + 1 - shadow.amax(1, keepdim=True)).clamp(min=0)
        return moved

    def steepest(self, gradient: Tensor) -> Tensor:
        return self._choose(super().steepest(gradient), gradient)

    def mutate(self, state: Tensor, share: float, generator: Generator) -> Tensor:
        """Some columns jump to an end of their budget, or anywhere within it; immutable ones are never drawn."""
        movable = self._movable_columns() if state.is_cpu else self._movable_at_first
        signs = torch.zeros_like(state)
        if len(movable):
            signs[:, movable] = random_signs(state[:, movable], share, generator)
        fresh = torch.where(uniform(state, generator) < 0.5, self.corner(signs, state), self.sample(generator))
        mutated = torch.where(signs != 0, fresh, state)
        for group in self.groups:
            drawn = signs[:, group].abs()
            mutated[:, group] = torch.where(drawn.amax(1, keepdim=True) > 0, drawn, state[:, group])
        return mutated

    def render(self, state: Tensor) -> Tensor:
        return self._choose(torch.where(self.whole, state.round(), state), state)

    def _choose(self, x: Tensor, merit: Tensor) -> Tensor:
        for group in self.groups:
            x[:, group] = F.one_hot(merit[:, group].argmax(1), len(group)).to(x.dtype)
        return x

    def contains(self, x: Tensor, state: Tensor) -> Tensor:
        move = x.double() - self.x.double()
        allowed = ((move <= self.up) & (-move <= self.down) & (~self.whole | (x == x.round()))).all(1)
        for group in self.groups:
            allowed &= x[:, group].sum(1) == 1
        return allowed & self.domain.contains(x, self.x)

    def moves(self, limit: int) -> Moves | None:
        movable = (self.lower < self.upper)[0]
        if (movable & (~self.whole | (torch.maximum(self.upper, -self.lower)[0] > _MAX_WHOLE))).any():
            return None
        for group in self.groups:
            movable[group] = False
        first, last, own = (torch.where(movable, row[0], 0).long() for row in (self.lower, self.upper, self.x))
        if (single := Moves.whole_numbers(first, last, own, limit)) is None:
            return None
        # A change of category writes two columns, so the other moves write theirs twice.
        units, columns, values = [single.unit], [single.columns.expand(-1, 2)], [single.values.expand(-1, 2)]
        for group in self.groups:
            present, others = group[self.x[0, group] == 1], group[self.x[0, group] == 0]
            units.append(present.expand_as(others))
            columns.append(torch.stack([units[-1], others], 1))
            values.append(self.x.new_tensor([0.0, 1.0]).expand(len(others), 2))
        unit = torch.cat(units)
        return Moves(unit, torch.cat(columns), torch.cat(values), torch.zeros_like(unit, dtype=torch.float64))


def _budgets(feature: Feature, x: Tensor, domain: Domain) -> tuple[Tensor, Tensor]:
    low, high = (0, 1) if feature.one_hot else feature.range or (-torch.inf, torch.inf)
    budget = torch.full_like(x, torch.inf if feature.eps is None else feature.eps)
    budget = budget if feature.relative is None else feature.relative * x.abs()
    down = budget.minimum(x - max(low, domain.low)).clamp(min=0) * (feature.direction != "up")
    up = budget.minimum(min(high, domain.high) - x).clamp(min=0) * (feature.direction != "down")
    # 0.29 * 100 comes out just below 29.
    return ((down + 1e-9).floor(), (up + 1e-9).floor()) if feature.integer else (down, up)
