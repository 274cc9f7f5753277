"""Repetition against plain convolution, on grids whose tails and infinite losses are large enough to show."""

from functools import reduce

import numpy as np
import pytest
from dp_accounting.pld.pld_pmf import DensePLDPmf
from scipy.optimize import brentq

from robaudit.stats.loss_grid import _TAIL, _normal_between, _repeated, _window

SPACING = 0.25


def power(chances, count):
    return reduce(np.convolve, [np.array(chances)] * count)


@pytest.mark.parametrize("lowest", [-3, 0, 2])
@pytest.mark.parametrize("delta", [0.001, 0.05, 0.3, 0.9])
@pytest.mark.parametrize(("chances", "infinite"), [([0.1, 0.5, 0, 0.3, 0.09], 0.01), ([0.3, 0.2, 0.1, 0.45], 0)])
def test_epsilon_is_that_of_the_convolution(chances, infinite, lowest, delta):
    sums, lost = power(chances, 4), 1 - (1 - infinite) ** 4
    losses = (4 * lowest + np.arange(len(sums))) * SPACING

    def excess(epsilon):
        return lost + sums @ -np.expm1(np.minimum(epsilon - losses, 0)) - delta

    exact = np.inf if lost > delta else brentq(excess, 0, 99) if excess(0) > 0 else 0
    one = DensePLDPmf(SPACING, lowest, np.array(chances), infinite, True)
    assert _repeated(one, 4).get_epsilon_for_delta(delta) == pytest.approx(exact, abs=1e-9)


@pytest.mark.parametrize("chances", [[0.01, 0, 0, 0, 0.09, 0.9], [0.9, 0.09, 0, 0, 0, 0.01], [0.5, 0.5]])
@pytest.mark.parametrize("count", [2, 200])
def test_next_to_nothing_lies_outside_the_window(chances, count):
    sums, (first, last) = power(chances, count), _window(np.array(chances), count)
    assert sums[:first].sum() + sums[last + 1 :].sum() <= _TAIL


def test_an_edge_at_the_mean_splits_the_chance():
    assert _normal_between(np.array([-np.inf, 0, np.inf])).tolist() == [0.5, 0.5]
