"""dp-accounting's privacy loss distributions where it is slow or rounds too much: DP-SGD's step, and repetition.

The library builds a grid point by point, and over many steps its rounding can understate ε at a small δ.
"""

import math

import numpy as np
from dp_accounting.pld.pld_pmf import DensePLDPmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from scipy import fft
from scipy.special import log1p, ndtr

_REACH = 9.75
"""In standard deviations of the noise. The chance of more, 1e-22, counts as an infinite loss."""
_TAIL = 1e-15


def repeated(distribution: PrivacyLossDistribution, count: int) -> PrivacyLossDistribution:
    """The composition of `count` releases."""
    sides = dict.fromkeys([distribution._pmf_remove, distribution._pmf_add])  # One, if they are the same.
    return PrivacyLossDistribution(*(_repeated(side.to_dense_pmf(), count) for side in sides))


def sampled_gaussian(noise: float, rate: float, spacing: float) -> PrivacyLossDistribution:
    """For 0 < rate < 1, by "connect the dots" (Doroshenko et al. 2022), as in the library.

    Removing and adding a record are the same two distributions, in the other order.
    """
    shift = 1 / noise
    exponents = np.array([-1, 1]) * (shift * _REACH + shift**2 / 2)
    least, most = np.logaddexp(math.log1p(-rate), math.log(rate) + exponents) / spacing
    steps = np.arange(math.floor(least), math.ceil(most) + 1)
    # The noise at which the loss passes each point of the grid. Either form would cancel on the other's side.
    excess = np.exp(steps * spacing) - (1 - rate) if rate > 0.5 else np.expm1(steps * spacing) + rate
    with np.errstate(divide="ignore"):
        edges = np.r_[-np.inf, np.log(np.maximum(excess, 0) / rate) / shift + shift / 2, np.inf]
    absent = _normal_between(edges)
    present = (1 - rate) * absent + rate * _normal_between(edges - shift)
    return PrivacyLossDistribution(
        _on_grid(present, absent, steps, spacing), _on_grid(absent[::-1], present[::-1], -steps[::-1], spacing)
    )


def _normal_between(edges: np.ndarray) -> np.ndarray:
    """From the nearer tail, which keeps the digits of small chances."""
    return np.diff(np.copysign(ndtr(-np.abs(edges)), np.where(edges > 0, -1, 1))) + np.diff(edges > 0)


def _on_grid(chances: np.ndarray, others: np.ndarray, steps: np.ndarray, spacing: float) -> DensePLDPmf:
    """Both distributions' chances of a loss below the grid, between each two points of it, and above it.

    Each is shared between the two ends so that both totals stay, which can only make the two easier to tell apart.
    """
    raised = chances[1:] - others[1:] * np.exp(steps * spacing)
    raised[:-1] /= -math.expm1(-spacing)
    raised = raised.clip(0, chances[1:])
    on_points = chances[1:] - raised + np.r_[chances[0], raised[:-1]]
    return DensePLDPmf(spacing, int(steps[0]), on_points, raised[-1], True)


class _Losses(DensePLDPmf):  # type: ignore[misc]
    def to_dense_pmf(self) -> DensePLDPmf:
        """The library composes only distributions of one class."""
        return DensePLDPmf(self._discretization, self._lower_loss, self._probs, self._infinity_mass, True)

    def get_epsilon_for_delta(self, delta: float) -> float:
        """The largest ε that any event "the loss is at least this" demands."""
        if self._infinity_mass > delta:
            return math.inf
        positive = max(0, 1 - self._lower_loss)
        losses = (self._lower_loss + np.arange(positive, self.size)[::-1]) * self._discretization
        chances = self._probs[positive:][::-1]
        excess = self._infinity_mass + chances.cumsum() - delta
        if not (excess > 0).any():
            return 0.0
        first = (excess > 0).argmax()
        # In units of exp(-losses[first]), so that nothing underflows. Events far below that decide nothing.
        others = (chances * np.exp(np.minimum(losses[first] - losses, 700))).cumsum()
        return max(0.0, losses[first] + math.log((excess[first:] / others[first:]).max()))


def _repeated(one: DensePLDPmf, count: int) -> _Losses:
    """What lies outside the window counts as infinite, and also wraps around into it, which only adds to δ."""
    total = one._probs.sum()  # The library's may be a little above 1, which errs on the safe side.
    chances = one._probs / total
    first, last = _window(chances, count)
    sums = _circular_power(chances, count, fft.next_fast_len(max(last - first + 1, one.size), real=True))
    finite = float(total) ** count * np.roll(sums, -first)[: last - first + 1]
    infinite = _TAIL - math.expm1(count * math.log1p(-one._infinity_mass))
    return _Losses(one._discretization, one._lower_loss * count + first, finite, infinite, True)


def _window(chances: np.ndarray, count: int) -> tuple[int, int]:
    """The sum of `count` drawn positions lies outside these two with a chance of at most _TAIL."""
    places, surprise = np.arange(len(chances)), math.log(2 / _TAIL)
    mean = chances @ places
    # Chernoff's bound holds at any order. The best lies near that of a normal sum, or lower where a tail is heavy.
    normal = math.sqrt(2 * surprise / (count * (chances @ (places - mean) ** 2) + 1))
    orders = np.geomspace(min(normal, 4 / len(chances)) / 2, 2 * normal, 16)
    offsets, log_chances = places[chances > 0] - mean, np.log(chances[chances > 0])

    def reach(order: float) -> float:
        terms = log_chances + order * offsets
        largest = terms.max()
        return (count * (largest + math.log(np.exp((terms - largest).clip(-100)).sum())) + surprise) / abs(order)

    first, last = count * mean - min(map(reach, -orders)), count * mean + min(map(reach, orders))
    return max(0, math.floor(first)), min(count * (len(chances) - 1), math.ceil(last))


def _circular_power(chances: np.ndarray, count: int, size: int) -> np.ndarray:
    """The distribution, modulo `size`, of the sum of `count` positions drawn with these chances.

    A power would multiply the rounding of a transform near 1 by `count`. So it is the distance from 1 that is
    transformed: summed by parts about the mean, it is (exp(-iω) - 1) times the transform of the two tails.
    """
    centre = round(chances @ np.arange(len(chances)))
    above, below = chances[:centre:-1].cumsum()[::-1], chances[:centre].cumsum()
    tails = fft.rfft(np.r_[above, np.zeros(size - len(chances) + 1), -below])
    less_one = np.expm1(-2j * np.pi / size * np.arange(len(tails))) * tails
    felt = np.abs(1 + less_one) > math.exp(-100 / count)
    spectrum = np.zeros_like(tails)
    spectrum[felt] = np.exp(count * log1p(less_one[felt]))
    return np.roll(fft.irfft(spectrum, size), centre * count)
