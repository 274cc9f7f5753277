"""When a search may leave a point before its cap: the queries that remain could not close the distance."""

import math

from torch import Tensor

from robaudit.attack.queries.search import QuerySearch
from robaudit.threat.balls import L2, Linf

_EARLY_REVIEW, _LATE_REVIEW = 128, 512
"""No point is left before a tenth of its queries, which is kept within these bounds."""
_CAUTION = {"quick": 0.5, "standard": 1.0}


class Patience:
    """A point is hopeless if it would fail even with a gain that grows as the square root of the queries.

    A search gains that much on a linear model whose weights are noise; on trained nets its gain levels off. Where
    progress comes in leaps a point's own past says little, so each is granted at least the median point's. On sets
    other than Linf and L2 the past says too little, and no point is left.
    """

    def __init__(self, search: QuerySearch, *, erratic: bool = False) -> None:
        self._search = search
        self._caution = _CAUTION.get(search.effort) if isinstance(search.region, Linf | L2) else None
        self._earliest = _LATE_REVIEW if erratic else _EARLY_REVIEW
        self._history: list[tuple[int, Tensor, Tensor]] = []

    def review(self, points: Tensor, spent: int, distance: Tensor, telling: Tensor | bool = True) -> bool:
        """Leave the hopeless of these points, which are at this `distance` from success after `spent` queries.

        Returns False if it was not yet time to leave any.
        """
        if not self._caution or not len(points) or (self._history and spent < 1.2 * self._history[-1][0]):
            return False
        search, left = self._search, self._search.meter.left[points]
        distances = distance.new_zeros(len(search.open)).index_copy_(0, points, distance)
        self._history.append((spent, distances, search.broken.clone()))
        earlier = [entry for entry in self._history if 0 < entry[0] <= spent / 4]
        if not earlier or spent < min(max((spent + int(left.max())) // 10, self._earliest), _LATE_REVIEW):
            return False
        then, before, rungs = earlier[-1]
        # Distances to different rungs of a curve do not compare.
        gain = (before[points] - distance).masked_fill(rungs[points] != search.broken[points], math.nan)
        so_far = gain.maximum(gain.nanmedian()) / (1 - math.sqrt(then / spent))
        # The half more than the law allows is a margin that stays as the queries run out.
        to_come = self._caution * so_far * ((1 + left / spent).sqrt() - 0.5)
        search.leave(points[(gain > 0) & (distance > to_come) & telling])
        return True
