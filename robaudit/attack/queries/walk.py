"""The state of a search by scores: each point's best state, which a tried one replaces if it is nearer to success."""

from collections.abc import Callable

import torch
from torch import Tensor

from robaudit.attack.queries.search import QuerySearch
from robaudit.attack.search import clear_margin
from robaudit.pipeline.device import copy_where
from robaudit.threat.box import Box
from robaudit.threat.goal import Goal
from robaudit.threat.region import Region
from robaudit.threat.sparse import L0

METHOD = "square"
_BLEND = 0.3
_FAR = 1e20
_MEMORY = 200

Mend = Callable[[Region, Tensor], Tensor] | None
"""(region, states) -> members of the set."""


class Walk:
    """Its tensors have one row for each point that is still walking; `shed` drops the others.

    Tries have the shape (points, width, ...): several for each point, all from the same state, make one batch.
    """

    _per_point = ("points", "states", "ways", "sway", "nearest", "ties", "notes")

    def __init__(self, search: QuerySearch, states: Tensor) -> None:
        """Spends a query on `states`, which has a row for each of `search.points`."""
        self.search, self.points, self.states = search, search.points, states.contiguous()
        self.region, self.goal = search.region[self.points], search.goal[self.points]
        self.queries = 1
        x = self.region.render(states)
        scores = search.meter.scores(self.points, x)
        self.ways = _ways(self.goal, scores)
        """The gap of each way to succeed, at each state."""
        self.sway = torch.zeros_like(self.ways)
        """How much a move changes each gap, beside the others. A rival that moves easily is nearer than it looks."""
        self.nearest = self.ways.amin(1)
        self.tried = self.nearest[:, None]
        """The nearest gap of each try of the latest step, until `shed`."""
        self.ties = torch.zeros_like(self.points)
        self.notes = self.nearest
        """For the mover: whatever it keeps here follows the points."""
        self._wide: dict[int, Region] = {}
        self.left = 0
        """Queries that every walking point still has; 1 if some may have none, whom the meter then does not answer."""
        self._steps_to_look = 0
        self._claim(torch.arange(len(x), device=x.device), x, states, scores)
        self.shed()

    def shed(self) -> None:
        """If it is time to look, drop the points that are closed or have no queries left."""
        search, self._steps_to_look = self.search, self._steps_to_look - 1
        if self._steps_to_look > 0:
            return
        search.collect()
        left = (search.meter.left * search.open)[self.points]
        self.left, self._steps_to_look = int(left.min()), search.stride()
        if self.left:
            return
        going_on = left.nonzero()[:, 0]
        for name in self._per_point:
            setattr(self, name, getattr(self, name).index_select(0, going_on))
        self._place()
        self.left = int(left[going_on].min()) if len(going_on) else 0

    def _place(self) -> None:
        self.region, self.goal, self._wide = self.search.region[self.points], self.search.goal[self.points], {}

    def probe(self, x: Tensor) -> Tensor:
        """The gain of each input over its point's state. The inputs may lie outside the set."""
        self.queries += x.shape[1]
        return self._measure(None, x.flatten(0, 1), x.shape[1], self.search.mask(self.points))[2]

    def step(self, tries: Tensor, mend: Mend = None) -> Tensor:
        """Take each point's best try, unless it is worse than the state. Returns the gains."""
        self.queries += tries.shape[1]
        return self._step(None, self.wide(tries.shape[1]), tries, mend, self.search.mask(self.points))

    def wide(self, width: int) -> Region:
        """The set, with `width` rows for each point."""
        if width > 1 and width not in self._wide:
            self._wide = {width: self.search.region[self.points.repeat_interleave(width)]}
        return self._wide.get(width, self.region)

    def step_some(self, chosen: Tensor, states: Callable[[Tensor], Tensor], mend: Mend = None) -> None:
        """One try, `states(rows)`, for each row of a mask, as far as they are still going on."""
        chosen = chosen & self.search.going_on(self.points)
        if self.search.meter.runs_ahead:
            rows = torch.arange(len(chosen), device=chosen.device)
            self._step(rows, self.region, states(rows)[:, None], mend, chosen)
        elif len(rows := chosen.nonzero()[:, 0]):
            self._step(rows, self.region[rows], states(rows)[:, None], mend, None)

    def forget(self, chosen: Tensor) -> None:
        """Make the rows of a mask take their next step, however bad: a restart."""
        self.ways.masked_fill_(chosen[:, None], _FAR)

    def _step(self, some: Tensor | None, region: Region, tries: Tensor, mend: Mend, asked: Tensor | None) -> Tensor:
        count, width = tries.shape[:2]
        states = mend(region, tries.flatten(0, 1)) if mend else tries.flatten(0, 1)
        x = region.render(states)
        scores, ways, gains, answered = self._measure(some, x, width, asked)
        everyone = torch.arange(count, device=x.device)
        rows = everyone if some is None else some
        gain, best = gains.max(1)
        self.tried = ways.amin(1).reshape(count, width)
        reached, nearest = self.tried.min(1)
        self.nearest = self.nearest.scatter_reduce(0, rows, reached, "amin")
        firsts, is_better = everyone * width, gain >= 0  # Equal gaps too, to wander over plateaus.
        if answered is not None:
            best, nearest = firsts + best, firsts + nearest
            copy_where(is_better & answered, rows, (self.states, states[best]), (self.ways, ways[best]))
            scores = scores[nearest]
            met = self.goal.met(scores) & answered
            won = met & _is_clear(reached, scores)
            self.search.hold(self._claim, met, won, self.points, rows, x[nearest], states[nearest], scores)
            return gains
        better = is_better.nonzero()[:, 0]
        taken = (firsts + best)[better]
        self.states.index_copy_(0, rows[better], states.index_select(0, taken))
        self.ways.index_copy_(0, rows[better], ways.index_select(0, taken))
        if len(near := (reached <= 0).nonzero()[:, 0]):
            taken = (firsts + nearest)[near]
            self._claim(rows[near], x[taken], states[taken], scores[taken])
        return gains

    def _measure(
        self, some: Tensor | None, x: Tensor, width: int, asked: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The scores, gaps and gains; and, if a mask says which points are `asked`, those that got an answer."""
        rows = slice(None) if some is None else some
        points = self.points[rows].repeat_interleave(width)
        goal = self.goal if some is None and width == 1 else self.search.goal[points]
        if asked is None:
            scores, answered = self.search.meter.scores(points, x), None
            ways = _ways(goal, scores)
        else:
            scores, charged = self.search.meter.scores_among(points, x, asked.repeat_interleave(width))
            ways = _ways(goal, scores).where(charged[:, None], self.ways.repeat_interleave(width, 0))
            answered, self.left = charged[::width], max(1, self.left - width)
        before, after = self.ways[rows, None], ways.unflatten(0, (-1, width))
        if some is None:
            change = (after - before).abs_()
            typical = change.mean(2, keepdim=True)
            self.ties += (typical == 0).sum((1, 2))
            self.sway.lerp_((change / typical.clamp_(min=1e-30)).mean(1), width / min(self.queries, _MEMORY))
        # A soft minimum, so that a move gets credit for every rival that is nearly as near as the nearest.
        both = torch.cat([before, after], 1).div_(self.sway[rows, None] + 0.1)
        softness = (_BLEND * both[:, :1].amin(2)).clamp_(min=1e-12)
        nearness = both.div_(-softness[:, :, None]).logsumexp(2)
        return scores, ways, (nearness[:, 1:] - nearness[:, :1]) * softness, answered

    def _claim(self, rows: Tensor, x: Tensor, states: Tensor, scores: Tensor) -> None:
        """Keep the successes. On a curve each then goes on from its projection into the next smaller set."""
        search = self.search
        while True:
            points = self.points[rows]
            goal = search.goal[points]
            met = goal.met(scores)
            won = met & _is_clear(_ways(goal, scores).amin(1), scores)
            search.keep(points[met & ~won], x[met & ~won], METHOD, states[met & ~won])
            search.win(points[won], x[won], METHOD, states[won])
            rows, states = (values[won & search.going_on(points)] for values in (rows, states))
            if not len(rows):
                return
            self._place()
            region = self.region[rows]
            assert isinstance(region, Box), "only balls have curves"
            states = states if isinstance(region, L0) else region.project(states)  # L0 projects as it renders.
            x = region.render(states)
            scores = search.meter.scores(self.points[rows], x)
            self.states[rows], self.ways[rows] = states, _ways(self.goal[rows], scores)
            self.nearest = self.nearest.index_copy(0, rows, self.ways[rows].amin(1))


def _is_clear(gaps: Tensor, scores: Tensor) -> Tensor:
    return gaps <= -clear_margin(scores).nan_to_num(0, 0)


def _ways(goal: Goal, scores: Tensor) -> Tensor:
    """An invalid output is a success."""
    invalid = ~scores.amax(1, keepdim=True).isfinite()
    return goal.gaps(scores).float().clamp_(-_FAR, _FAR).masked_fill_(invalid, -_FAR)
