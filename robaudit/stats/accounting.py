"""The ε that a composition of noisy releases spends, from Google's dp-accounting.

Noise is given in units of the most that one record can contribute (the clipping norm). Replacing a record can move a
sum twice as far as adding one, and a unit of k records k times as far.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from functools import cache, lru_cache, partial, reduce
from typing import Any

import dp_accounting
import numpy as np
from dp_accounting.pld import common
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.optimize import brentq
from scipy.stats import binom

from robaudit.errors import InputError
from robaudit.spec.mechanism import MAX_NOISE, Adjacency, DpSgd, Gep, Laplace, Mechanism, Minimiser
from robaudit.stats.loss_grid import repeated, sampled_gaussian

_LEAST_NOISE = 0.05
"""Below this, one release has a privacy loss in the hundreds, whose exponential overflows in the accountant."""
_LEAST_PLD_DELTA = 1e-11
"""Below this, the rounding errors of the Fourier transform rival δ."""
_ROUNDING_A_STEP = 1e-15
_ROUGH_GRID, _CORRECTIONS = 40, 4

# The RDP accountant warns of every fractional order that it leaves out; the bound holds without them.
logging.getLogger("absl").addFilter(lambda record: "Excluding this order" not in record.getMessage())


@dataclass(frozen=True)
class Accounting:
    lower: float
    """The mechanism's worst case is at least this. 0 where only a loose bound is known."""
    upper: float
    rdp: float
    """The looser bound from Rényi DP, which shares no numerical method with `upper`."""


@dataclass(frozen=True)
class _Release:
    """`count` equal releases of a sum to which the protected unit contributes at most 1."""

    noise: str
    scale: float
    count: int = 1
    rate: float = 1.0
    """Below 1, each of the unit's `records` is sampled on its own, and `scale` is for one record."""
    records: int = 1
    replaces: bool = False
    tight: bool = True


def account(
    mechanisms: Sequence[Mechanism], delta: float, adjacency: Adjacency = "add_remove", records_per_unit: int = 1
) -> Accounting:
    """Bounds on the ε at `delta` of all the mechanisms run on the same data."""
    releases = _releases(mechanisms, adjacency, records_per_unit)
    if not releases:
        return Accounting(0.0, 0.0, 0.0)
    if any(release.scale == 0 for release in releases):
        return _without_noise(releases, delta)
    lower, upper = _bounds(releases, delta)
    rdp = _rdp_epsilon(releases, delta)
    if rdp < lower:  # The cross-check: an upper bound below the tight value means that one of them has failed.
        return Accounting(0.0, upper, upper)
    return Accounting(lower, min(upper, rdp), rdp)


def least_noise(
    mechanism: Callable[[float], Mechanism], epsilon: float, delta: float, adjacency: Adjacency, records_per_unit: int
) -> float:
    """The least noise multiplier, rounded up to four digits, with which `mechanism(noise)` keeps to the budget."""

    @cache
    def excess(noise: float, rough: bool = False) -> float:
        releases = _releases([mechanism(noise)], adjacency, records_per_unit)
        spent = (_composed(releases, delta, _ROUGH_GRID) if rough else _bounds(releases, delta))[1]
        return math.log(min(max(spent, 1e-300), 1e300) / epsilon) + 1e-9

    # A rough grid is many times cheaper, and its error changes slowly with the noise, so a fine one can correct it.
    def corrected(error: float, start: float, stride: float) -> float:
        return _root(lambda tried: excess(tried, True) - error, start, stride)

    noise = corrected(0, 1.0, 0.5)
    for _ in range(_CORRECTIONS):
        noise, before = corrected(excess(noise, True) - excess(noise), noise, 0.01), noise
        if noise == before:
            break
    else:
        noise = _root(excess, noise, 0.01)
    while excess(noise) > 0:
        if noise >= MAX_NOISE / 2:
            raise InputError(
                f"training.privacy.epsilon: {epsilon:g} cannot be reached at delta {delta:g} with any noise "
                f"multiplier up to {MAX_NOISE / 2:g}; raise epsilon or delta, or train for fewer steps"
            )
        noise = _rounded_up(noise * (1 + 1e-9))
    return noise


def _root(excess: Callable[[float], float], start: float, stride: float) -> float:
    """Where a falling function of the noise passes 0, or the end of the range that is nearest to that."""
    low = high = math.log(start)
    least, most = math.log(_LEAST_NOISE), math.log(MAX_NOISE / 2)
    while excess(math.exp(high)) > 0:
        if high >= most:
            return MAX_NOISE / 2
        low, high, stride = high, min(high + stride, most), 2 * stride
    while excess(math.exp(low)) <= 0:
        if low <= least:
            return _LEAST_NOISE
        low, high, stride = max(low - stride, least), low, min(2 * stride, 0.5)
    return _rounded_up(math.exp(brentq(lambda log_noise: excess(math.exp(log_noise)), low, high, xtol=2e-5)))


def _rounded_up(noise: float) -> float:
    return float(Context(4, ROUND_CEILING).create_decimal(repr(noise)))


def most_steps(
    mechanism: DpSgd | Gep, epsilon: float, delta: float, adjacency: Adjacency, records_per_unit: int
) -> int:
    """How many of the mechanism's steps the budget pays for."""

    def affordable(steps: int) -> bool:
        releases = _releases([mechanism.model_copy(update={"steps": steps})], adjacency, records_per_unit)
        return releases[0].scale > 0 and _bounds(releases, delta)[1] <= epsilon

    if affordable(mechanism.steps):
        return mechanism.steps
    enough, too_many = 0, mechanism.steps
    while too_many - enough > 1:
        middle = (enough + too_many) // 2
        enough, too_many = (middle, too_many) if affordable(middle) else (enough, middle)
    return enough


def _releases(mechanisms: Sequence[Mechanism], adjacency: Adjacency, records: int) -> tuple[_Release, ...]:
    return tuple(_release(mechanism, adjacency == "replace_one", records) for mechanism in mechanisms)


def _release(mechanism: Mechanism, replaces: bool, records: int) -> _Release:
    reach = records * (2 if replaces else 1)
    if isinstance(mechanism, Minimiser):
        # Its sensitivity is a bound that no data set need attain. Objective perturbation is proved for replacement.
        if mechanism.noise_multiplier is not None:
            return _Release("gaussian", mechanism.noise_multiplier / reach, tight=False)
        assert mechanism.epsilon is not None
        steps = reach if mechanism.adjacency == "add_remove" else records
        return _Release("pure", 1 / (mechanism.epsilon * steps), tight=False)
    if not isinstance(mechanism, DpSgd | Gep):
        noise = "laplace" if isinstance(mechanism, Laplace) else "gaussian"
        return _Release(noise, mechanism.noise_multiplier / reach, mechanism.count)
    sampled = _Release("gaussian", mechanism.joint_noise, mechanism.steps, mechanism.sample_rate, records, replaces)
    if mechanism.sample_rate == 1:
        return replace(_unsampled(sampled), tight=True)
    if mechanism.sampling == "shuffle":
        # No amplification is known: each epoch is one Gaussian release.
        return replace(_unsampled(sampled), count=mechanism.epochs)
    if sampled.scale < _LEAST_NOISE * records or (replaces and records > 1):
        return sampled if sampled.scale < _LEAST_NOISE and records == 1 else _unsampled(sampled)
    return sampled


def _unsampled(release: _Release) -> _Release:
    """A bound that gives up the amplification by sampling."""
    if release.rate == 1 and release.records == 1 and not release.replaces:
        return release
    reach = release.records * (2 if release.replaces else 1)
    return _Release(release.noise, release.scale / reach, release.count, tight=False)


def _without_noise(releases: Sequence[_Release], delta: float) -> Accounting:
    """The record is exposed whenever it is sampled. If that is rarer than δ, the infinite bound is not tight."""
    exposed = any(release.scale == 0 and 1 - (1 - release.rate) ** release.count > delta for release in releases)
    return Accounting(math.inf if exposed else 0.0, math.inf, math.inf)


@lru_cache(maxsize=256)
def _bounds(releases: tuple[_Release, ...], delta: float) -> tuple[float, float]:
    tight = tuple(release for release in releases if release.tight)
    lower, upper = _composed(releases, delta)
    if tight != releases:
        lower = _composed(tight, delta)[0] if tight else 0.0
    return lower, upper


def _composed(releases: tuple[_Release, ...], delta: float, coarser: int = 1) -> tuple[float, float]:
    gaussian = [release for release in releases if release.noise == "gaussian"]
    pure_sum = math.fsum(release.count / release.scale for release in releases if release.noise != "gaussian")
    pure_sum = float(f"{pure_sum:.14g}")  # So that 1 / (1 / ε) is ε again.
    if delta == 0:
        return (math.inf, math.inf) if gaussian else (pure_sum, pure_sum)
    exact = _gaussian_epsilon([_unsampled(release) for release in gaussian], delta)
    if len(gaussian) == len(releases) and all(release.rate == 1 for release in releases):
        return exact, exact
    lower, upper = max(_one_release(release, delta) for release in releases), exact + pure_sum
    if delta < _LEAST_PLD_DELTA or min(release.scale for release in releases) < _LEAST_NOISE:
        return lower, upper
    spacing = coarser * _spacing(releases)
    fine = _pld_epsilon(releases, delta, spacing)
    if coarser > 1:  # Only to guide a search, which needs no lower bound.
        return 0.0, min(upper, fine)
    coarse = _pld_epsilon(releases, delta, 2 * spacing)
    if not math.isfinite(fine + coarse):
        return lower, upper
    # The grid only ever adds to ε, and doubling it adds at least a third of that error again. Past 700 the
    # accountant's exponentials underflow, and it answers with a quantile of the loss, a little above ε.
    error = 3 * abs(coarse - fine) + fine * (0.05 if fine > 700 else 1e-4)
    upper = min(upper, fine)
    return min(max(lower, fine - error), upper), upper


def _gaussian_epsilon(releases: Sequence[_Release], delta: float) -> float:
    """Exact: Gaussian releases without sampling compose to one."""
    if not releases:
        return 0.0
    precision = math.fsum(release.count / release.scale**2 for release in releases)
    if precision > 1e12:  # The privacy loss is normal with mean precision / 2, far beyond its spread.
        return precision / 2 + math.sqrt(2 * precision * math.log(1 / delta))
    with np.errstate(all="ignore"):
        return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta))


def _one_release(release: _Release, delta: float) -> float:
    """The exact ε of a single release for one record, below which no composition can lie."""
    if release.noise != "gaussian":
        return max(0.0, 1 / release.scale + 2 * math.log1p(-delta))
    if delta >= release.rate:
        return 0.0
    epsilon = _gaussian_epsilon([replace(release, count=1)], delta / release.rate)
    return max(0.0, epsilon + math.log(release.rate + (1 - release.rate) * math.exp(-epsilon)))


def _spacing(releases: Sequence[_Release]) -> float:
    """A grid of privacy losses that is fine beside one release's typical loss, but of bounded size."""
    variance = widest = 0.0
    for release in releases:
        rate, shift = min(1.0, release.rate * release.records), (2 if release.replaces else 1) / release.scale
        variance += release.count * min(rate**2 * math.expm1(min(shift**2, 100)), rate * (shift**2 + shift**4 / 4))
        widest = max(widest, min(shift**2 / 2 + 10 * shift, rate * math.expm1(min(10 * shift, 100))))
    typical = math.sqrt(variance / sum(release.count for release in releases))
    # A group's distribution is far dearer to build, point for point.
    points = 2e3 if any(release.records > 1 for release in releases) else 1e5
    return max(min(typical / 40, 1e-3), widest / points, (variance + 10 * math.sqrt(variance)) / 1e6, 1e-9)


def _pld_epsilon(releases: Sequence[_Release], delta: float, spacing: float) -> float:
    try:
        with np.errstate(all="ignore"):
            parts = [repeated(_loss_distribution(release, spacing), release.count) for release in releases]
            return float(reduce(lambda one, other: one.compose(other), parts).get_epsilon_for_delta(delta))
    except (ValueError, OverflowError):  # Losses too large for its arithmetic; the caller has other bounds.
        return math.inf


def _loss_distribution(release: _Release, spacing: float) -> Any:
    if release.noise == "pure":
        return pld.from_privacy_parameters(common.DifferentialPrivacyParameters(1 / release.scale, 0), spacing)
    if release.noise == "laplace":
        return pld.from_laplace_mechanism(release.scale, value_discretization_interval=spacing)
    if release.records > 1:
        # Each of the unit's records is sampled on its own, so a binomial number of them moves the sum.
        counts = np.arange(release.records + 1)
        chances = binom.pmf(counts, release.records, release.rate)
        kept = chances > 1e-30  # Over the most steps allowed, the rest is far below the rounding of δ.
        return pld.from_mixture_gaussian_mechanism(
            release.scale, counts[kept], chances[kept], value_discretization_interval=spacing
        )
    if release.rate < 1 and not release.replaces:
        return sampled_gaussian(release.scale, release.rate, spacing)
    relations = dp_accounting.NeighboringRelation
    return pld.from_gaussian_mechanism(
        release.scale,
        sampling_prob=release.rate,
        value_discretization_interval=spacing,
        neighboring_relation=relations.REPLACE_ONE if release.replaces else relations.ADD_OR_REMOVE_ONE,
    )


def _rdp_epsilon(releases: Sequence[_Release], delta: float) -> float:
    """The best of the library's orders. ε falls and then rises with the order, so few of them need computing."""
    orders = dp_accounting.rdp.RdpAccountant().orders
    whole, at = orders[orders % 1 == 0], cache(partial(_epsilon_at_order, releases, delta))
    best = whole[bisect_left(range(len(whole) - 1), True, key=lambda place: at(whole[place]) <= at(whole[place + 1]))]
    # The library's fractional orders are a little loose, and its lowest ones show where ε is 0.
    return min(map(at, [orders[0], whole[0], *orders[abs(orders - best) < 1]]))


def _epsilon_at_order(releases: Sequence[_Release], delta: float, order: float) -> float:
    accountant = dp_accounting.rdp.RdpAccountant([order])
    with np.errstate(all="ignore"):
        for release in releases:
            accountant.compose(_rdp_event(release), release.count)
        # The library answers 0 for a divergence that rounding has made negative, or too small.
        divergences = np.maximum(accountant.rdp, 0) + _ROUNDING_A_STEP * sum(release.count for release in releases)
        return float(dp_accounting.rdp.compute_epsilon(accountant.orders, divergences, delta)[0])


def _rdp_event(release: _Release) -> Any:
    if release.noise == "pure":
        return dp_accounting.ZCDpEvent(rho=0.5 / release.scale**2)
    if release.noise == "laplace":
        return dp_accounting.LaplaceDpEvent(release.scale)
    if release.replaces or release.records > 1:  # This accountant amplifies only for one added or removed record.
        release = _unsampled(release)
    return dp_accounting.PoissonSampledDpEvent(release.rate, dp_accounting.GaussianDpEvent(release.scale))
