"""The only way from an attacker with limited access to the pipeline."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from robaudit.threat.goal import Goal


class OutOfQueries(Exception):
    """A call would take some point past its limit. Nothing was charged, and the pipeline was not called."""


class Meter:
    """One counter for each point, which every attack, set and radius of a claim draws on.

    Row i of a call is charged to points[i], before the pipeline runs. No output carries a gradient.
    """

    def __init__(
        self, model: Callable[[Tensor], Tensor], goal: Goal, cap: int, *, shows_scores: bool, runs_ahead: bool = False
    ) -> None:
        self._model, self._goal, self._cap = model, goal, cap
        self.shows_scores = shows_scores
        self.runs_ahead = runs_ahead
        """The model is on a GPU, which is not waited for to drop a row. It runs the row, and the output is withheld."""
        self.spent = torch.zeros_like(goal.labels)
        self._limit = torch.full_like(self.spent, cap)

    @property
    def left(self) -> Tensor:
        """What the present attack may still spend on each point."""
        return self._limit - self.spent

    def allot(self, attacks: int) -> None:
        """Give the next attack an equal part of what remains for `attacks` of them. What it leaves goes to the rest."""
        self._limit = self.spent + (self._cap - self.spent + attacks - 1) // attacks

    @contextmanager
    def at_most(self, queries: Tensor | int) -> Iterator[None]:
        """Within the block no point may spend more than this."""
        limit = self._limit
        self._limit = limit.minimum(self.spent + queries)
        try:
            yield
        finally:
            self._limit = limit

    def scores(self, points: Tensor, x: Tensor) -> Tensor:
        self._check_shows_scores()
        return self._charged(points, x)

    def scores_among(self, points: Tensor, x: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
        """For a meter that runs ahead: the scores, and which rows were charged. The others hold NaN."""
        self._check_shows_scores()
        return self._charged_among(points, x, among)

    def _check_shows_scores(self) -> None:
        if not self.shows_scores:
            raise PermissionError("this attacker sees answers only, not scores")

    def ask(self, points: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The declared output, and which rows meet the goal.

        An answer is a class, ABSTAINED or INVALID. Under top-k it is a row of k: the best classes, or that code.
        """
        scores, goal = self._charged(points, x), self._goal[points]
        if self.shows_scores:
            return scores, goal.met(scores)
        answers = goal.decision(scores)
        if goal.top_k > 1:
            best = scores.argsort(dim=1, descending=True, stable=True)[:, : goal.top_k]
            answers = best.where(answers[:, None] >= 0, answers[:, None])
        return answers, goal.met(scores)

    def succeeds(self, points: Tensor, x: Tensor, among: Tensor | None = None) -> Tensor:
        """Whether each answer meets the attacker's goal, which the answer alone decides.

        The rows outside the mask `among` are not charged, and are false.
        """
        if among is not None and self.runs_ahead:
            scores, answered = self._charged_among(points, x, among)
            return self._goal[points].met(scores) & answered
        if among is None or among.all():
            return self._goal[points].met(self._charged(points, x))
        met = torch.zeros_like(among)
        if among.any():
            met[among] = self.succeeds(points[among], x[among])
        return met

    @torch.no_grad()
    def _charged_among(self, points: Tensor, x: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
        """To raise OutOfQueries would mean waiting, so a point that would pass its limit gets no answer at all."""
        spent = self.spent.index_add(0, points, among.long())
        within = spent <= self._limit
        self.spent, answered = spent.where(within, self.spent), among & within[points]
        return self._model(x.detach()).where(answered[:, None], torch.nan), answered

    @torch.no_grad()
    def _charged(self, points: Tensor, x: Tensor) -> Tensor:
        if len(points) != len(x):
            raise ValueError(f"{len(x)} inputs were to be charged to {len(points)} points")
        spent = self.spent.index_add(0, points, torch.ones_like(points))
        if (spent > self._limit).any():
            raise OutOfQueries
        self.spent = spent
        return self._model(x.detach())
