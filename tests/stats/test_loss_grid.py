import math

import dp_accounting
import pytest
from dp_accounting.pld import common
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.optimize import brentq
from scipy.stats import binom

from robaudit.stats.accounting import _rdp_epsilon, _rdp_event, _Release
from robaudit.stats.loss_grid import repeated, sampled_gaussian


@pytest.mark.parametrize(
    ("noise", "rate", "steps"), [(1.1, 0.01, 500), (0.4, 1e-5, 40), (6, 0.9, 30), (2, 1 - 1e-12, 3), (0.8, 0.3, 1)]
)
def test_a_sampled_gaussian_is_the_librarys_for_either_neighbour(noise, rate, steps):
    ours = repeated(sampled_gaussian(noise, rate, 0.01), steps)
    theirs = pld.from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=0.01)
    theirs = theirs.self_compose(steps)
    for side in ("_pmf_add", "_pmf_remove"):
        for delta in (0.9, 1e-2, 1e-6):
            found, expected = (getattr(whole, side).get_epsilon_for_delta(delta) for whole in (ours, theirs))
            assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("steps", [7, 20_000, 1_000_000])
def test_many_steps_keep_the_digits_of_a_small_delta(steps):
    """The loss of randomised response is binomial."""
    step, delta = 2**-8, 1e-11
    truthful = 1 / (1 + math.exp(-step))

    def excess(epsilon):
        most = math.floor((epsilon / step + steps) / 2)
        return binom.sf(most, steps, truthful) - math.exp(epsilon) * binom.sf(most, steps, 1 - truthful) - delta

    exact = brentq(excess, 0, 100, xtol=1e-14)
    one = pld.from_privacy_parameters(common.DifferentialPrivacyParameters(step, 0), step)
    assert exact <= repeated(one, steps).get_epsilon_for_delta(delta) <= exact * (1 + 1e-5)


@pytest.mark.parametrize("delta", [1e-2, 1e-9])
@pytest.mark.parametrize(
    "releases",
    [
        [_Release("gaussian", 0.7, 5000, 0.01)],
        [_Release("gaussian", 30, 4, 1e-4)],
        [_Release("gaussian", 3, 9, 0.02), _Release("laplace", 20, 3), _Release("pure", 9)],
    ],
)
def test_the_search_finds_the_best_renyi_order(releases, delta):
    every_order = dp_accounting.rdp.RdpAccountant()
    for release in releases:
        every_order.compose(_rdp_event(release), release.count)
    assert _rdp_epsilon(releases, delta) == pytest.approx(every_order.get_epsilon(delta), abs=1e-9)
