"""The default white-box attack: the schedule, a gradient-free check, and remedies where gradients are masked."""

from dataclasses import replace

import torch

from robaudit.attack import masking
from robaudit.attack.coordinates import Sweep, coordinate_search
from robaudit.attack.pairs import Pairs
from robaudit.attack.random_search import random_search, search_from_scratch
from robaudit.attack.replica import faithful_replica
from robaudit.attack.search import Search
from robaudit.attack.slopes import Softened
from robaudit.attack.stages import AVERAGED, PERSISTENT, SCHEDULES, STANDARD, THOROUGH, TRIAL, Schedule
from robaudit.attack.surrogate import Surrogate
from robaudit.pipeline.pipeline import Pipeline

_WIDTH = 16
_NARROW_TABLE_WIDTH = 64
"""With few features to move, few rounds reach any state."""
_LOCAL_SIDES = (1, 2, 3, 4)
_LATE_SHARE, _GIVES_WAY = 0.1, 0.02
_TRUST_QUERIES = 1000
_RESCUE_QUERIES = 5000


class WhiteBox:
    """`open` is short, so that proofs can prune the points before `finish` spends on them."""

    def __init__(self, search: Search, effort: str, pipeline: Pipeline) -> None:
        self.search, self.schedule = search, SCHEDULES[effort]
        self.signs = list(pipeline.substitutions)
        """The evidence of masked gradients."""
        self.stand_ins = masking.stand_ins_for(search)
        self.signs += sorted(self.stand_ins.used)
        self.pairs = self._pairs(self.stand_ins if self.signs else self._softened(pipeline))
        self._opened = False

    def _softened(self, pipeline: Pipeline) -> Softened:
        search = self.search
        if search.clean.dtype != torch.float32:  # A replica's gaps could not be kept beside the clean ones.
            return Surrogate(search.model)
        return faithful_replica(pipeline, search.region[search.points[:2]]) or Surrogate(search.model)

    def _pairs(self, surrogate: Softened) -> Pairs:
        if surrogate is not self.stand_ins:
            return Pairs(self.search, surrogate)
        # A stand-in may score on another scale, and shares compare its gaps with its own clean ones.
        with torch.no_grad():
            points = self.search.points
            clean = torch.cat([surrogate(self.search.region.x[part]) for part in points.split(self.search.batch)])
        self.search.model, self.search.clean = surrogate, self.search.clean.index_copy(0, points, clean)
        return Pairs(self.search, surrogate)

    def open(self) -> None:
        if not self._opened:
            self._opened = True
            self.pairs.run(self.schedule.opening, "pgd")

    def finish(self) -> None:
        self.open()
        if self.search.open.any():
            self._attack_survivors()
        for sign in dict.fromkeys([*self.signs, *sorted(self.stand_ins.used)]):
            self.search.note("masked_gradients", masking.sentence(sign))

    def _attack_survivors(self) -> None:
        search = self.search
        if masking.saturates(search):
            search.note("masked_gradients", "The softmax saturates, so the attack follows margins, not cross-entropy.")
        if not self.signs and (fault := masking.gradient_fault(search, self.pairs.surrogate)):
            self.signs.append(fault)
        if not self.signs:
            self._follow(self.schedule)
        if self.signs and search.open.any():
            self._remedy()

    def _follow(self, schedule: Schedule) -> None:
        search, pairs = self.search, self.pairs
        schedule = schedule.for_rugged_set() if search.region.rugged else schedule
        resisted = 0
        for stage in schedule.stages:
            resisted = resisted or stage.is_long * len(search.points)
            pairs.run(stage, "pgd")
            # At the same place for each effort, so that `thorough` first does all that `standard` does.
            may_persist = stage == STANDARD.stages[-1] and not search.region.rugged
            if may_persist and resisted - len(search.points) >= max(2, _LATE_SHARE * resisted):
                self._persist()
        pairs.submit("pgd", torch.zeros_like(pairs.margin))
        if not search.open.any():
            return
        if search.region.rugged:
            self._search_locally(schedule)
            blind = replace(search, model=pairs.surrogate)
            if sweep := Sweep.within(search.region, schedule.queries):
                coordinate_search(blind, sweep, schedule.queries)
            else:
                search_from_scratch(blind, search.points, schedule.queries, width=2)
            return
        if masking.noise_does_better(search, pairs):
            self.signs.append("random noise does better than gradient steps")
        standing = len(search.points)
        self._search_locally(schedule)
        if standing - len(search.points) > max(1, 0.04 * standing):
            self.signs.append("a gradient-free search breaks points that gradient steps leave standing")

    def _persist(self) -> None:
        """Where long runs broke many points that short ones left, the others may only need longer ones."""
        before = self.pairs.shares().amin(1)
        self.pairs.run(TRIAL, "pgd")
        gains = before - self.pairs.shares().amin(1).nan_to_num(posinf=-1)
        if (before.isfinite() & (gains > _GIVES_WAY)).any():
            for stage in PERSISTENT:
                self.pairs.run(stage, "pgd")

    def _search_locally(self, schedule: Schedule) -> None:
        search = self.search
        points = (self.pairs.shares().amin(1) < schedule.search_below).nonzero()[:, 0]
        gaps, states = self.pairs.best(points)
        x = search.region.x
        if search.region.rugged or x.ndim != 4:
            shares = [0.02, 0.1, 0.3] if search.region.rugged else [side / x[0].numel() for side in _LOCAL_SIDES]
        else:
            shares = [side**2 / x[0, 0].numel() for side in _LOCAL_SIDES]
        search = replace(search, model=self.pairs.surrogate)
        sweep = Sweep.within(search.region, schedule.queries)
        width = _NARROW_TABLE_WIDTH if sweep and len(sweep.lines) <= _WIDTH else _WIDTH
        random_search(
            search,
            points,
            states,
            gaps,
            share=lambda spent: shares[spent // width % len(shares)],
            queries=schedule.queries,
            patience=schedule.patience,
            width=width,
        )

    def _remedy(self) -> None:
        """Attack again with stand-ins and averaged gradients, then test whether a blind search still does better."""
        search = self.search
        if self.pairs.surrogate is not self.stand_ins:
            self.pairs = self._pairs(self.stand_ins)
        self._follow(replace(THOROUGH, stages=(THOROUGH.opening, *THOROUGH.stages[:3], AVERAGED, *THOROUGH.stages[3:])))
        if search.open.any():
            blind = masking.gradient_fault(search, self.stand_ins) == masking.NO_GRADIENT
            search.unreliable = blind or masking.search_does_better(search, self.pairs, _TRUST_QUERIES)
        if search.unreliable:
            search_from_scratch(search, search.points, _RESCUE_QUERIES, width=4)
