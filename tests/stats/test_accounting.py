import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import logsumexp
from scipy.stats import binom, norm

from robaudit.errors import InputError
from robaudit.spec.mechanism import DpSgd, Gaussian, Gep, Laplace, Minimiser
from robaudit.stats.accounting import account, least_noise, most_steps


def sgd(rate, noise, steps, sampling="poisson"):
    return DpSgd(type="dp_sgd", sampling=sampling, sample_rate=rate, noise_multiplier=noise, steps=steps)


def gep(rate, noise, steps, **keys):
    return Gep(type="gep", sampling="poisson", sample_rate=rate, noise_multiplier=noise, steps=steps, **keys)


def gaussian(noise, count=1):
    return Gaussian(type="gaussian", noise_multiplier=noise, count=count)


def laplace(noise, count=1):
    return Laplace(type="laplace", noise_multiplier=noise, count=count)


def integrated_epsilon(shifts, chances, noise, delta):
    """Of one release, from the densities themselves."""
    grid = np.linspace(-12 * noise, max(shifts) + 12 * noise, 40_001)
    without = norm.pdf(grid, 0, noise)
    within = sum(chance * norm.pdf(grid, shift, noise) for shift, chance in zip(shifts, chances, strict=True))
    return brentq(lambda eps: np.trapezoid(np.maximum(within - np.exp(eps) * without, 0), grid) - delta, 0, 50)


@pytest.mark.parametrize(
    ("mechanism", "adjacency", "field", "published", "tolerance"),
    [
        (sgd(0.0025, 1.3, 6000), "add_remove", "rdp", 0.7242234, 1e-6),  # TensorFlow Privacy's test
        (sgd(0.04, 1.5, 2250), "add_remove", "rdp", 7.32911, 3e-4),  # Opacus's test
        (sgd(0.04, 1.5, 2249), "add_remove", "upper", 6.77740, 0.011),  # Opacus's PRV test, which adds 0.01
        (sgd(0.04, 1.5, 2249), "add_remove", "upper", 6.7671, 5e-4),
        (sgd(0.04, 1.5, 2250), "add_remove", "upper", 6.769, 5e-4),
        (sgd(0.04, 1.5, 2250), "replace_one", "upper", 13.49, 5e-3),
        (sgd(1, 3.73063, 1), "add_remove", "upper", 1.0, 1e-5),
        (gep(0.02, 2.09, 10_000), "add_remove", "upper", 7.28, 5e-3),
        (gep(1000 / 604_388, 0.55, 6043), "add_remove", "upper", 17.2, 0.05),
    ],
)
def test_known_values(mechanism, adjacency, field, published, tolerance):
    found = account([mechanism], 1e-5, adjacency)
    assert getattr(found, field) == pytest.approx(published, abs=tolerance)
    assert 0.995 * found.upper < found.lower <= found.upper <= found.rdp


@settings(max_examples=5)
@given(st.floats(0.01, 1), st.floats(0.7, 4))
def test_one_step_is_bracketed(rate, noise):
    check_one_step(rate, noise, records=1)


def test_a_unit_of_several_records_is_a_mixture():
    check_one_step(0.2, 2, records=3)


def check_one_step(rate, noise, records):
    shifts = range(records + 1)
    truth = integrated_epsilon(shifts, binom.pmf(shifts, records, rate), noise, 1e-5)
    found = account([sgd(rate, noise, 1)], 1e-5, records_per_unit=records)
    assert found.lower - 1e-6 <= truth <= found.upper + 1e-6
    assert found.upper < 1.01 * truth


@pytest.mark.parametrize("steps", [300, 50_001])
def test_many_nearly_full_batches_are_bracketed(steps):
    exact = account([gaussian(200, steps)], 1e-6).upper
    found = account([sgd(1 - 1e-9, 200, steps)], 1e-6)
    assert found.lower <= exact <= found.upper + 1e-6 < 1.001 * exact


def inverted_delta(epsilon, rate, noise, steps, records, replaces):
    """δ(ε) by inverting the Laplace transform of the privacy loss, with neither a grid of losses nor an FFT."""
    shifts, x = np.arange(records + 1), np.linspace(-14 * noise, 14 * noise + 10 * records, 500)

    def log_ratio(shifts):
        return logsumexp((x[:, None] * shifts - shifts**2 / 2) / noise**2, 1, binom.pmf(abs(shifts), records, rate))

    def one_way(first, second):
        loss, weights = first - second, norm.logpdf(x, 0, noise) + first
        weights -= logsumexp(weights)

        def log_integrand(s):
            return steps * logsumexp(weights + s[:, None] * loss, 1) - s * epsilon - np.log(s * (s + 1))

        tilts = np.geomspace(0.1, 100, 50)
        saddle = tilts[log_integrand(tilts).argmin()]
        along = saddle * (1 + 1j * (np.arange(400) + 0.5) / 40)
        return np.exp(log_integrand(along)).real.sum() * saddle / 40 / np.pi

    sides = log_ratio(shifts), log_ratio(-shifts) if replaces else 0
    return max(one_way(*sides), one_way(*sides[::-1]))


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "records", "adjacency", "delta"),
    [
        (0.01, 1.05, 11_000, 1, "add_remove", 1e-6),
        (0.1, 3, 3400, 1, "replace_one", 1e-9),
        (0.01, 2, 1000, 4, "add_remove", 1e-6),
        (0.027, 44, 85_000, 1, "add_remove", 1e-11),
    ],
)
def test_many_steps_are_bracketed(rate, noise, steps, records, adjacency, delta):
    found = account([sgd(rate, noise, steps)], delta, adjacency, records)
    setting = rate, noise, steps, records, adjacency == "replace_one"
    assert 0.95 * delta < inverted_delta(found.upper, *setting) <= delta <= inverted_delta(found.lower, *setting)


@pytest.mark.parametrize(("rate", "noise", "steps"), [(1e-5, 1e4, 10**6), (1e-7, 100, 10**8), (1e-6, 1e6, 100)])
def test_rounding_does_not_turn_a_small_epsilon_into_none(rate, noise, steps):
    """Such steps add up to a Gaussian shift, whose ε at this δ is more than the shift itself."""
    assert account([sgd(rate, noise, steps)], 1e-13).upper > rate * steps**0.5 / noise


def test_gaussians_compose_to_one_and_scale_with_the_unit():
    assert account([gaussian(5, 16), gaussian(5, 9)], 1e-5).upper == pytest.approx(account([gaussian(1)], 1e-5).upper)
    assert account([gaussian(6)], 1e-5, "replace_one", 3).upper == pytest.approx(account([gaussian(1)], 1e-5).upper)


def test_laplace():
    assert account([laplace(2, 3)], 0).upper == account([laplace(2, 3)], 0).lower == 1.5
    assert account([laplace(2, 3)], 0, "replace_one", 2).upper == 6
    assert account([laplace(1)], 0.01).upper == pytest.approx(1 + 2 * math.log(0.99), abs=1e-4)
    assert account([laplace(2), gaussian(1)], 0).upper == math.inf


def test_a_mixed_composition_lies_between_its_parts_and_their_sum():
    parts = [sgd(0.01, 1, 500), laplace(5, 4), gaussian(4)]
    alone, found = [account([part], 1e-6).upper for part in parts], account(parts, 3e-6)
    assert max(alone) < found.lower <= found.upper < sum(alone)


def test_shuffling_is_one_gaussian_an_epoch_and_never_tight():
    found = account([sgd(0.01, 2, 1000, "shuffle")], 1e-5)
    assert (found.lower, found.upper) == (0, account([gaussian(2, 10)], 1e-5).upper)
    # With the short last batch dropped, 7 steps of 30% reach into a third epoch.
    assert sgd(0.3, 2, 7, "shuffle").epochs == 3


def test_gep_is_one_release_of_both_parts():
    plain = account([sgd(0.02, 1.2, 100)], 1e-5).upper
    assert account([gep(0.02, 1.5, 100, residual_noise_multiplier=2)], 1e-5).upper == pytest.approx(plain)
    assert account([gep(0.02, 1.2, 100, residual="dropped")], 1e-5).upper == plain
    assert account([gep(0.02, 1.2, 100, residual_noise_multiplier=0)], 1e-5).upper == math.inf


def test_a_pure_minimiser_follows_adjacency_and_unit():
    release = Minimiser(type="output_perturbation", epsilon=0.3, adjacency="add_remove")
    assert [account([release], 0, *unit).upper for unit in [("add_remove", 1), ("replace_one", 3)]] == [0.3, 1.8]


@pytest.mark.parametrize(
    "mechanism", [sgd(0.01, 1e-9, 100), sgd(0.5, 0.06, 1000), sgd(0.9, 1, 10**8), sgd(1e-4, 1e6, 1), laplace(1e-9)]
)
@pytest.mark.parametrize("delta", [1e-5, 1e-30])
def test_extremes_stay_ordered(mechanism, delta):
    found = account([mechanism], delta)
    assert 0 <= found.lower <= found.upper <= found.rdp


def test_no_noise_is_infinite():
    assert account([sgd(0.01, 0, 100), laplace(1)], 1e-5).lower == math.inf


def test_the_least_noise_and_the_most_steps_are_just_within_budget():
    noise = least_noise(lambda noise: sgd(0.05, noise, 200), 2, 1e-5, "add_remove", 1)
    assert account([sgd(0.05, noise, 200)], 1e-5).upper <= 2 < account([sgd(0.05, noise - 0.001, 200)], 1e-5).upper
    steps = most_steps(sgd(0.05, 2, 1000), 2, 1e-5, "add_remove", 1)
    assert account([sgd(0.05, 2, steps)], 1e-5).upper <= 2 < account([sgd(0.05, 2, steps + 1)], 1e-5).upper
    with pytest.raises(InputError, match="cannot be reached"):
        least_noise(lambda noise: sgd(1, noise, 10**6), 1e-6, 1e-10, "add_remove", 1)
