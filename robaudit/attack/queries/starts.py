"""Starting points for an attacker who sees answers only: any inputs that meet the goal, however far away."""

import numpy as np
import torch
from torch import Tensor

from robaudit.attack.queries.search import QuerySearch
from robaudit.pipeline.device import copy_where
from robaudit.threat.windows import uniform

_NOISE_TRIES = 200


def find_starts(search: QuerySearch) -> tuple[Tensor, Tensor]:
    """One input for each point, and the open points for which none was found."""
    x, examples = search.region.x, search.examples.nearest(search.region.x, search.goal)
    starts, waiting = x.clone(), search.open.clone()
    for turn, points in enumerate(search.turns(examples.shape[1] + _NOISE_TRIES, waiting)):
        tried = _noise(search, points, turn)
        if turn < examples.shape[1]:
            rows = examples[points, turn]
            tried[rows >= 0] = torch.from_numpy(search.examples.x[rows[rows >= 0].cpu().numpy()]).to(x)
        tried = search.region.domain.snap(tried)
        met = search.meter.succeeds(points, tried, waiting[points])
        copy_where(met, points, (starts, tried), (waiting, ~met))
    return starts, waiting.nonzero()[:, 0]


def _noise(search: QuerySearch, points: Tensor, turn: int) -> Tensor:
    """Uniform noise, its nearest corner, or one flat value. Without a range, noise of growing size around the point."""
    x, domain = search.region.x[points], search.region.domain
    draws = uniform(x, search.generator)
    if not np.isfinite(domain.high - domain.low):
        return x + (draws - 0.5) * search.region.x.abs().max().clamp(min=1e-3) * 2 ** (turn % 12)
    flat = draws.flatten(1)[:, :1].expand(-1, x[0].numel()).reshape(x.shape)
    return domain.clip(domain.low + (domain.high - domain.low) * (draws, draws.round(), flat)[turn % 3])
