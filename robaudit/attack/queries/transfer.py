"""Transfer: attack the surrogates, and send the pipeline only the results, at one query each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from robaudit.attack.pgd import ascend, cosine
from robaudit.attack.queries.choice import by_labels
from robaudit.attack.queries.sampling import shuffled_grid
from robaudit.attack.queries.search import QuerySearch
from robaudit.attack.replica import faithful_replica
from robaudit.attack.slopes import Softened
from robaudit.attack.surrogate import Surrogate
from robaudit.pipeline.pipeline import Pipeline
from robaudit.threat.balls import unit_max
from robaudit.threat.box import Box
from robaudit.threat.region import per_row
from robaudit.threat.transforms import Transform

_METHOD = "transfer"
_STEPS = {"quick": 10, "standard": 30, "thorough": 100}
_RUNS = {"quick": 5, "standard": 20, "thorough": 100}
_GRID_SIZES = {"quick": 250, "standard": 1500, "thorough": 10_000}
_MOMENTUM = 0.8
_SOFTNESS = 0.5
"""Of the surrogates' backward pass. Which of their units are active is their own, and does not carry over."""
_BLEND = 0.1
_BLIND = ("blind_surrogates", "The surrogates give no gradient at some points, so nothing could be transferred there.")
_TOO_FEW = ("no_queries_left", "The cap is too small to try every radius that a bisection of the curve needs.")


def transfer(search: QuerySearch, surrogates: Sequence[Pipeline]) -> None:
    """What is left of the cap after the surrogates' candidates goes to the label attack."""
    ensemble = _Ensemble(search, surrogates)
    if isinstance(search.region, Transform):
        _best_cells(search, ensemble)
    else:
        _bisect_rungs(search, ensemble)
        for run in range(1, _RUNS[search.effort]):
            _try(search, ensemble, search.points, run)
    by_labels(search)


def _bisect_rungs(search: QuerySearch, ensemble: "_Ensemble") -> None:
    resisted = search.lowest.clone()
    while len(points := (search.open & (resisted < search.broken) & (search.meter.left > 0)).nonzero()[:, 0]):
        middle = (resisted[points] + search.broken[points]) // 2
        search.aim(points, middle)
        _try(search, ensemble, points, 0)
        resisted[points] = resisted[points].where(search.broken[points] <= middle, middle + 1)
    search.doubt((search.open & (resisted < search.broken)).nonzero()[:, 0], *_TOO_FEW)
    search.aim(search.points, search.broken[search.points] - 1)


def _try(search: QuerySearch, ensemble: "_Ensemble", points: Tensor, run: int) -> None:
    """The first run is against all rivals at once; each later one starts at random and takes one rival in turn."""
    for part in points.split(search.batch) if len(points) else ():
        region = search.region[part]
        assert isinstance(region, Box)
        sizes = cosine(0.5, 0.02, _STEPS[search.effort] * region.pace)
        ascent = _Ascent(ensemble, part, run, len(sizes))
        states = ascend(ascent.objective, region, region.sample(search.generator) if run else region.origin(), sizes)
        won = search.attempt(part, states, _METHOD)
        if not run:
            search.doubt(part[~won & (ascent.velocity == 0).flatten(1).all(1)], *_BLIND)
    search.collect()


def _best_cells(search: QuerySearch, ensemble: "_Ensemble") -> None:
    region, points = search.region, search.points
    assert isinstance(region, Transform)
    grid = shuffled_grid(region, _GRID_SIZES[search.effort], search.generator).unique(dim=0)
    gaps = region.x.new_zeros(len(region), len(grid))
    for pairs in torch.cartesian_prod(points, torch.arange(len(grid), device=grid.device)).split(search.batch):
        rows, cells = pairs.unbind(1)
        with torch.no_grad():
            gaps[rows, cells] = ensemble.gaps(region[rows].render(grid[cells]), rows).amin(1)
    ranked = gaps.argsort(dim=1, stable=True)
    for turn, points in enumerate(search.turns(len(grid))):
        search.attempt(points, grid[ranked[points, turn]], _METHOD)


class _Ensemble:
    def __init__(self, search: QuerySearch, surrogates: Sequence[Pipeline]) -> None:
        self.goal = search.goal
        self.models: list[Softened] = [
            faithful_replica(model, search.region) or Surrogate(model) for model in surrogates
        ]
        with torch.no_grad():
            clean = [torch.cat([model(x) for x in search.region.x.split(search.batch)]) for model in self.models]
        # The typical spread of each model's scores, so that none outvotes the others by its scale alone.
        self.scales = [float(scores.nan_to_num(0, 0, 0).std(1).median()) or 1.0 for scores in clean]
        gaps = self._mean(clean, torch.arange(len(search.region), device=clean[0].device))
        self.rivals, self.counts = gaps.argsort(dim=1, stable=True), gaps.isfinite().sum(1).clamp(min=1)

    def gaps(self, x: Tensor, points: Tensor, softness: float = 1.0) -> Tensor:
        """The mean over the surrogates of each way's gap. It falls below 0, since a deep success transfers better."""
        return self._mean([model(x, _SOFTNESS * softness) for model in self.models], points, softness)

    def _mean(self, outputs: list[Tensor], points: Tensor, softness: float = 1.0) -> Tensor:
        goal = self.goal[points]
        gaps = [
            goal.gaps(scores, torch.full_like(scores[:, 0], _BLEND * softness * scale)).float() / scale
            for scores, scale in zip(outputs, self.scales, strict=True)
        ]
        return torch.stack(gaps).mean(0)


class _Ascent:
    def __init__(self, ensemble: _Ensemble, points: Tensor, run: int, steps: int) -> None:
        self.ensemble, self.points = ensemble, points
        # Smoothing carries over to other models; every other run ends without it, for a surrogate that is a near copy.
        self.fading, self.softness = 0.02 ** (run % 2 / steps), 1.0
        ranks = ((run - 1) // 2 % ensemble.counts[points])[:, None]
        self.rivals = ensemble.rivals[points].gather(1, ranks) if run else None
        self.velocity = torch.zeros(len(points), 1, device=points.device)

    def objective(self, x: Tensor, rows: Tensor, step: int) -> Tensor:
        x = x.view_as(x)
        x.register_hook(self._with_momentum)
        self.softness = self.fading**step
        gaps = self.ensemble.gaps(x, self.points, self.softness)
        return (-gaps / _BLEND).logsumexp(1) if self.rivals is None else -gaps.gather(1, self.rivals)[:, 0]

    def _with_momentum(self, gradient: Tensor) -> Tensor:
        direction = unit_max(gradient.nan_to_num(0, 0, 0)).flatten(1)
        direction = direction / per_row(direction.abs().sum(1).clamp(min=1), direction)
        self.velocity = _MOMENTUM * self.softness * self.velocity + direction
        return self.velocity.reshape(gradient.shape)
