"""Gradient attacks on what a pipeline does on average: EOT (Athalye et al. 2018) and SmoothAdv (Salman et al. 2019).

No draw that is seen here decides anything. The judge keeps each point's best proposal, and tests it afresh.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from robaudit.attack import masking
from robaudit.attack.pgd import FGSM, ascend, gradient_of
from robaudit.attack.search import Search
from robaudit.attack.stages import ALL, Stage
from robaudit.attack.surrogate import Surrogate
from robaudit.pipeline.device import may_look
from robaudit.pipeline.draws import Draws
from robaudit.threat.balls import unit_max
from robaudit.threat.box import Box
from robaudit.threat.region import per_row

Loss = Callable[[Tensor, Tensor], Tensor]
"""(each draw's gaps, its row) -> one value a draw, whose mean is to be raised."""

_PLAIN_DRAWS = 32
_MOMENTUM = 0.5
_DISAGREEING, _AGREEING = 0.05, 0.8
"""Cosines between the gradients of two halves of the draws."""
_MOST_SAVED = 4
_MOST_DOUBLINGS = 2
_NOISE_TRIES = 3


@dataclass(frozen=True)
class Round:
    stage: Stage
    """Its `rivals` is the rank of the one way to succeed that is aimed at; 0 is whichever is nearest in each draw."""
    draws: int

    def with_fewer_draws(self) -> "Round":
        """For draws that agree: further steps then gain more than further draws."""
        saved = min(_MOST_SAVED, self.draws // 2)
        return Round(replace(self.stage, steps=self.stage.steps * saved), self.draws // saved)


_OPENING = Round(Stage(ALL, 0, 1, 6, "clean", (0.5, 0.1), (1, 0.25)), 4)
_NEAREST = Round(Stage(0.6, 1, 1, 12, "best", (0.5, 0.02), (0.75, 0.05)), 8)
_OTHERS = [Round(Stage(0.3, rank, 1, 8, "clean", (0.5, 0.02), (1, 0.05)), 8) for rank in range(2, 10)]
_POLISH = Round(Stage(0.15, 1, 1, 12, "best", (0.05, 0.01), (0.25, 0.02)), 32)
_LEAP = Round(Stage(0.15, 1, 1, 1, "best", (0, 0), (FGSM, FGSM)), 64)
_FURTHER = [
    Round(Stage(ALL, 0, 1, 20, "random", (0, 0), (1, 0.05)), 8),
    Round(Stage(0.5, 1, 1, 30, "random", (0.3, 0.01), (1, 0.02)), 16),
    Round(Stage(0.15, 0, 1, 20, "best", (0, 0), (0.15, 0.01)), 128),
]
_ROUNDS = {
    "quick": [_OPENING, _NEAREST],
    "standard": [_OPENING, _NEAREST, *_OTHERS[:2], _POLISH, _LEAP],
    "thorough": [_OPENING, _NEAREST, *_OTHERS, _POLISH, _LEAP, *_FURTHER],
}


class Eot:
    def __init__(self, search: Search, draws: Draws, best: Tensor, survey_draws: int) -> None:
        """`best` holds each point's best input so far; the judge keeps it up to date.

        A point at which one of `survey_draws` succeeds is a near miss, however large its mean gap.
        """
        assert isinstance(search.region, Box)
        self.search, self.region, self.draws, self.best = search, search.region, draws, best
        self.survey_draws = survey_draws
        self.method = "smoothadv" if draws.sigma else "eot"
        self.surrogate = Surrogate(search.model)
        self.agreements: list[Tensor] = []
        self._followed = torch.zeros_like(search.open)
        """The points that have had a gradient."""

    def auto(self, effort: str, substitutions: Sequence[str]) -> None:
        search, stand_ins = self.search, masking.stand_ins_for(self.search)
        if signs := [*substitutions, *sorted(stand_ins.used)]:
            self.surrogate = stand_ins
        for sign in signs:
            search.note("masked_gradients", masking.sentence(sign))
        clean = search.clean.new_zeros(len(search.clean), dtype=torch.float64)
        clean[search.points] = self._survey(search.points, self.region.x[search.points])[0].amin(1)
        for round_ in _ROUNDS[effort]:
            if search.open.any():
                opening = self.agreements[: _OPENING.stage.steps]
                calm = bool(opening) and median(torch.stack(opening).tolist()) > _AGREEING
                self._round(round_.with_fewer_draws() if calm else round_, clean)
        self._check_gradients()

    def plain(self, sizes: list[float], *, from_random: bool) -> None:
        """As papers run it, with no remedy: the mean cross-entropy or, under smoothing, the mean softmax."""

        def loss(gaps: Tensor, rows: Tensor) -> Tensor:
            entropy = F.pad(-gaps.double(), (1, 0)).logsumexp(1)
            return -torch.expm1(-entropy) if self.draws.sigma else entropy

        def objective(x: Tensor, rows: Tensor, step: int) -> Tensor:
            return _along(x, self.gradient(points, x, _PLAIN_DRAWS, loss, 0.0))

        search, points = self.search, self.search.points
        region = self.region[points]
        start = region.sample(search.generator) if from_random else region.origin()
        search.propose(points, ascend(objective, region, start, sizes), self.method)
        if search.open.any() and (masking.saturates(search) or masking.stand_ins_for(search).used):
            self._distrust("The model hides its gradient, and only attack.method auto has a remedy for that.")
        self._check_gradients()

    def _round(self, round_: Round, clean: Tensor) -> None:
        """`clean` is each point's mean gap at its clean input."""
        points, stage = self.search.points, round_.stage
        gaps, scale, votes = self._survey(points, self.best[points])
        near = (gaps.amin(1) < stage.below * clean[points].abs()) | (votes.sum(1) > 0)
        near |= stage.below == ALL
        # A majority vote turns on how often a rival wins, and only then on how near it comes.
        distance, ways = (gaps - votes * scale[:, None]).sort(1)
        if stage.rivals > ways.shape[1]:
            return
        rank = max(stage.rivals - 1, 0)
        near &= distance[:, rank].isfinite()
        if not len(points := points[near]):
            return
        region = self.region[points]
        start = self.best[points] if stage.start == "best" else region.origin()
        start = region.sample(self.search.generator) if stage.start == "random" else start
        run = _Run(self, round_, points, ways[near, rank], scale[near])
        self.search.propose(points, ascend(run.objective, region, start, stage.sizes()), self.method)

    @torch.no_grad()
    def _survey(self, points: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each way's mean gap, the typical size of the nearest gap, and how many draws succeeded by each way."""
        total = x.new_zeros(len(x), self.search.clean.shape[1], dtype=torch.float64)
        size, votes = total.new_zeros(len(x)), torch.zeros_like(total)
        for rows, inputs in self.draws.batches(x, self.survey_draws):
            gaps = self.search.goal[points[rows]].gaps(self.surrogate(inputs)).double().nan_to_num(0, math.inf, 0)
            nearest, way = gaps.min(1)
            total.index_add_(0, rows, gaps)
            size.index_add_(0, rows, nearest.abs())
            votes.index_put_((rows, way), (nearest <= 0).double(), accumulate=True)
        return total / self.survey_draws, size / self.survey_draws, votes

    def gradient(self, points: Tensor, x: Tensor, draws: int, loss: Loss, softness: float) -> Tensor:
        """Summed batch by batch, so that memory does not grow with the draws."""
        total = torch.zeros_like(x)
        for rows, inputs in self.draws.batches(x.detach(), draws):
            scores = self.surrogate(inputs.requires_grad_(), softness)
            total.index_add_(0, rows, gradient_of(loss(self.search.goal[points[rows]].gaps(scores), rows), inputs))
        self._followed[points] |= total.flatten(1).any(1)
        return total

    def _check_gradients(self) -> None:
        """Gradients are no use if they are missing, or if random moves do better on the same draws."""
        search = self.search
        if not search.open.any():
            return
        if self._followed[search.points].float().mean() < 0.5:
            self._distrust("The gradient is zero or missing.")
            return
        points = search.points[: masking.PROBES]
        region, seed = self.region[points], search.generator.initial_seed()

        def gap(x: Tensor) -> tuple[Tensor, Tensor]:
            with self.draws.generators.seeded(seed):
                return self._survey(points, x)[0].min(1)

        def loss(gaps: Tensor, rows: Tensor) -> Tensor:
            return -gaps.gather(1, way[rows, None])[:, 0]

        clean, way = gap(region.x)
        with self.draws.generators.seeded(seed):
            slope = self.gradient(points, region.x, _PLAIN_DRAWS, loss, 0.0)
        signs = torch.randn(_NOISE_TRIES, *region.x.shape, generator=search.generator, device=region.x.device)
        leap, *by_noise = (clean - gap(region.render(region.steepest(move)))[0] for move in (slope, *signs))
        gain = leap.maximum(clean - gap(self.best[points])[0]).clamp(min=0)
        if (torch.stack(by_noise).amax(0) > 1.25 * gain + 10 * search.clear_margin(points)).float().mean() > 1 / 3:
            self._distrust("Random moves do better than steps along the averaged gradient.")

    def _distrust(self, sign: str) -> None:
        self.search.note("masked_gradients", sign)
        self.search.unreliable = True


class _Run:
    """Raises a soft count of the draws that succeed. Its scale follows the gaps, so large logits cannot saturate it."""

    def __init__(self, attack: Eot, round_: Round, points: Tensor, ways: Tensor, scale: Tensor) -> None:
        self.attack, self.round, self.points, self.ways, self.scale = attack, round_, points, ways, scale
        self.direction: Tensor | float = 0.0
        self.doublings = 0
        self.disagreements: Tensor | int = 0

    def objective(self, x: Tensor, rows: Tensor, step: int) -> Tensor:
        half, sizes = self.round.draws // 2 << self.doublings, torch.zeros_like(self.scale)
        loss = partial(self._loss, sizes)
        first, second = (
            self.attack.gradient(self.points, x, half, loss, self.round.stage.softness_at(step)) for _ in range(2)
        )
        agreement = F.cosine_similarity(unit_max(first).flatten(1), unit_max(second).flatten(1)).median()
        self.attack.agreements.append(agreement)
        self.disagreements += agreement < _DISAGREEING
        # Most runs are short, so they cannot wait for the usual look to learn that they need more draws.
        if self.doublings < _MOST_DOUBLINGS and (step < _MOST_DOUBLINGS or may_look(step, x)):
            self.doublings = min(int(self.disagreements), _MOST_DOUBLINGS)
        self.scale = (self.scale + sizes / (2 * half)) / 2
        gradient = unit_max(first + second)
        length = gradient.flatten(1).norm(dim=1).clamp(min=1)
        self.direction = _MOMENTUM * self.direction + gradient / per_row(length, gradient)
        return _along(x, self.direction)

    def _loss(self, sizes: Tensor, gaps: Tensor, rows: Tensor) -> Tensor:
        way, nearest = self.ways[rows, None], gaps.amin(1)
        aimed = gaps.gather(1, way)[:, 0] if self.round.stage.rivals else nearest
        sizes.index_add_(0, rows, aimed.detach().double().abs().nan_to_num(0, 0))
        width = (self.scale[rows] / 2).clamp(min=1e-30).to(gaps)
        if not (self.round.stage.rivals and self.attack.draws.sigma):
            return (-aimed / width).sigmoid()
        # A vote changes hands when the rival gains draws or the label loses them, to whichever class.
        lead = gaps.scatter(1, way, 0.0).amin(1) - aimed
        return (lead / width).sigmoid() - (nearest / width).sigmoid()


def _along(x: Tensor, direction: Tensor) -> Tensor:
    """An objective whose gradient is this direction."""
    return (x * direction).flatten(1).sum(1)
