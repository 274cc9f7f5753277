"""Runs stages of gradient steps on (point, rival) pairs, and remembers how near each pair has come."""

from dataclasses import replace

import torch
from torch import Tensor

from robaudit.attack.pgd import FGSM, ascend, gradient_of
from robaudit.attack.search import Search
from robaudit.attack.slopes import Softened
from robaudit.attack.stages import Stage
from robaudit.pipeline.device import copy_where, may_look
from robaudit.threat.box import Box

JOINT = 0
"""The slot of the run against all the rivals at once. Each later slot holds one rival."""
_MAX_RIVALS = 20
_LEADERS = 3
_WIDENING = 1.5
_NOISE_DRAWS = 8


class Pairs:
    def __init__(self, search: Search, surrogate: Softened) -> None:
        assert isinstance(search.region, Box), "gradient steps need a set in the input's own space"
        self.search, self.region, self.surrogate = search, search.region, surrogate
        gaps = search.goal.gaps(search.clean)
        nearest, self.ways = gaps.topk(min(_MAX_RIVALS, gaps.shape[1]), largest=False)
        self.clean = torch.cat([nearest[:, :1], nearest], 1)
        self.ways = torch.cat([self.ways[:, :1], self.ways], 1)
        self.lowest = self.clean.clone()
        """The gap of each slot's best state."""
        self.seen = gaps.clone()
        """The lowest gap of each way, in any run."""
        self._momentum = torch.zeros_like(self.clean)
        """The share that each pair's latest long run took off. A pair that is still falling is nearer than it looks."""
        self.margin = search.clear_margin(torch.arange(len(gaps), device=gaps.device))
        # A tenth of the clean gap, so that the blend of rivals does not depend on the scale of the scores.
        self.blend = (0.1 * self.clean).maximum(100 * self.margin[:, None]).clamp(1e-30, 1e28)
        self._states = self.region.x.new_empty(*self.clean.shape, *self.region.x.shape[1:])
        self._filled = torch.zeros_like(self.clean, dtype=torch.bool)

    def shares(self) -> Tensor:
        """(points, slots); infinite for closed points and for ways that do not exist."""
        shares = torch.minimum(self.lowest, self.seen.gather(1, self.ways)) / self.clean.clamp(min=1e-30)
        return shares.nan_to_num(torch.inf, torch.inf).masked_fill(~self.search.open[:, None], torch.inf)

    def best(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's lowest gap, and the state that has it."""
        gaps, slots = self.lowest[points].min(1)
        return gaps, self._states_of(points, slots)

    def _states_of(self, points: Tensor, slots: Tensor) -> Tensor:
        states, empty = self._states[points, slots], ~self._filled[points, slots]
        if empty.any():
            states[empty] = self.region[points[empty]].origin()
        return states

    def run(self, stage: Stage, method: str) -> None:
        """Run a stage. If it breaks a pair near the edge of its band of shares, the band was too narrow, and widens."""
        stage = replace(stage, steps=stage.steps * self.region.pace, below=stage.below * self.region.pace)
        before = self.shares()
        shares = before - self._momentum
        eligible = shares.isfinite()
        if stage.rivals:
            eligible[:, JOINT] = False
            gaps = (before * self.clean).masked_fill(~eligible, torch.inf)
            ranks = gaps.argsort(dim=1, stable=True).argsort(1)
            eligible &= ranks < stage.rivals
            shares = shares.masked_fill((ranks < _LEADERS) & (shares < stage.leaders_below), 0)
        else:
            shares = shares.amin(1, keepdim=True).expand_as(shares)
            eligible[:, JOINT + 1 :] = False
        scouts = shares.masked_fill(~eligible, torch.inf).amin(1).sort().values[: stage.scouts]
        below = max([stage.below, *(scouts[scouts.isfinite()] + 1e-6).tolist()])
        while (chosen := eligible & (shares < below) & self.search.open[:, None]).any():
            eligible &= ~chosen
            if stage.sizes() == [FGSM] and stage.start == "clean":
                self._jump_from_clean(stage, chosen)
            else:
                points, slots = chosen.nonzero().unbind(1)
                order = shares[points, slots].argsort(stable=True)
                self._run_pairs(stage, points[order].repeat(stage.runs), slots[order].repeat(stage.runs))
            if stage.is_long:
                self._momentum[chosen] = (before - self.shares())[chosen].clamp(min=0)
            self.submit(method, -self.margin)
            won = chosen & (self.lowest <= 0) & ~self.search.open[:, None]
            entered_at = shares.masked_fill(~chosen, torch.inf).amin(1)[won.any(1)]
            below = max(below, _WIDENING * float(entered_at.max())) if len(entered_at) else below

    def submit(self, method: str, below: Tensor) -> None:
        """Propose the best state of each open point whose gap has come down to `below`."""
        points = (self.search.open & (self.lowest.amin(1) <= below)).nonzero()[:, 0]
        refused = points[~self.search.propose(points, self.best(points)[1], method)]
        # What only seemed a success must not hide later, real ones.
        self.lowest[refused] = self.lowest[refused].maximum(self.margin[refused, None])

    def _jump_from_clean(self, stage: Stage, chosen: Tensor) -> None:
        """One step for each chosen pair. A point's rivals all start at its clean input, and share that forward pass."""
        everyone = chosen.any(1).nonzero()[:, 0]
        for points in everyone.tensor_split(-(-len(everyone) // self.search.batch)):
            region, goal = self.region[points], self.search.goal[points]
            x = region.render(region.origin()).detach().requires_grad_()
            with torch.enable_grad():
                scores = self.surrogate(x, stage.softness_at(0))
            for slot in chosen[points].any(0).nonzero()[:, 0]:
                going_on = chosen[points, slot] & (self.lowest[points].amin(1) > -self.margin[points])
                if not len(rows := going_on.nonzero()[:, 0]):
                    continue
                with torch.enable_grad():
                    values = -goal.gaps(scores, self.blend[points, slot]).gather(1, self.ways[points, slot, None])
                states = region[rows].steepest(gradient_of(values, x, again=True)[rows])
                self._ascend(stage, points[rows], slot.expand(len(rows)), states, [])

    def _run_pairs(self, stage: Stage, points: Tensor, slots: Tensor) -> None:
        while len(points):
            size = -(-len(points) // -(-len(points) // self.search.batch))
            self._run_batch(stage, points[:size], slots[:size])
            waiting = self.lowest[points[size:]].amin(1) > -self.margin[points[size:]]
            points, slots = points[size:][waiting], slots[size:][waiting]

    def _run_batch(self, stage: Stage, points: Tensor, slots: Tensor) -> None:
        if stage.start == "best":
            start = self._states_of(points, slots)
        else:
            region = self.region[points]
            start = region.origin() if stage.start == "clean" else region.sample(self.search.generator)
        self._ascend(stage, points, slots, start, stage.sizes())

    def _ascend(self, stage: Stage, points: Tensor, slots: Tensor, start: Tensor, sizes: list[float]) -> None:
        run = _Run(self, stage, points, slots, start)
        ascend(run.objective, self.region[points], start, sizes, run.watch, stage.inertia)

        self.seen.scatter_reduce_(0, points[:, None].expand_as(run.seen), run.seen, "amin")
        cells = points * self.lowest.shape[1] + slots
        before = self.lowest.view(-1)[cells]
        self.lowest.view(-1).scatter_reduce_(0, cells, run.lowest, "amin")
        better = (run.lowest == self.lowest.view(-1)[cells]) & ((run.lowest < before) | ~self._filled.view(-1)[cells])
        self._states[points[better], slots[better]] = run.states[better]
        self._filled[points[better], slots[better]] = True


class _Run:
    """One batch of pairs on its way through `ascend`. Goal, ways, margin and blend cover the rows still going."""

    def __init__(self, pairs: Pairs, stage: Stage, points: Tensor, slots: Tensor, start: Tensor) -> None:
        self.pairs, self.stage, self.points = pairs, stage, points
        self.goal, self.ways = pairs.search.goal[points], pairs.ways[points, slots][:, None]
        self.margin, self.blend = pairs.margin[points], pairs.blend[points, slots]
        self.lowest = torch.full_like(self.margin, torch.inf)
        self.seen = pairs.seen[points]
        self.states = start.clone()
        self._gaps, self._step = self.seen, 0

    def objective(self, x: Tensor, rows: Tensor, step: int) -> Tensor:
        self._step, softness = step, self.stage.softness_at(step)
        if not (self.stage.noise and x.requires_grad):
            return self._value(self.pairs.surrogate(x, softness))
        region, generator = self.pairs.region[self.points[rows]], self.pairs.search.generator
        values = []
        for _ in range(_NOISE_DRAWS // 2):
            noise = self.stage.noise * (region.render(region.sample(generator)) - region.x)
            values += [self._value(self.pairs.surrogate(x + way * noise, softness)) for way in (1, -1)]
        with torch.no_grad():
            self._value(self.pairs.surrogate(x))
        return torch.stack(values).sum(0)

    def _value(self, scores: Tensor) -> Tensor:
        gaps = self.goal.gaps(scores, self.blend)
        self._gaps = gaps.detach().masked_fill(~scores.detach().amax(1, keepdim=True).isfinite(), -torch.inf)
        if self.stage.rivals:
            return -gaps.gather(1, self.ways)[:, 0]
        return (-gaps / self.blend[:, None]).logsumexp(1)

    def watch(self, states: Tensor, rows: Tensor) -> Tensor | None:
        nearest = self._gaps.amin(1)
        own = self._gaps.gather(1, self.ways)[:, 0] if self.stage.rivals else nearest
        gaps = torch.where(nearest <= 0, nearest, own)
        self.seen.scatter_reduce_(0, rows[:, None].expand_as(self._gaps), self._gaps, "amin")
        lowest = self.lowest.index_select(0, rows)
        copy_where(gaps < lowest, rows, (self.lowest, gaps), (self.states, states))
        if not (may_look(self._step, rows) and (won := gaps.fmin(lowest) < -self.margin).any()):
            return None
        going_on = ~torch.isin(self.points[rows], self.points[rows[won]])
        self.goal, self.ways = self.goal[going_on], self.ways[going_on]
        self.margin, self.blend = self.margin[going_on], self.blend[going_on]
        return going_on
