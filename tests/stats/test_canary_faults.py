"""Which guesses about the canaries are counted, and the risk that each way of guessing gets."""

import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import beta

from robaudit.stats.canary_bound import audit_scores


def bound(correct, guesses, ways):
    return logit(beta.ppf(0.05 / ways, correct, guesses - correct + 1))


@pytest.mark.parametrize(("top", "bottom", "correct"), [(64, 64, 128), (64, 0, 64), (16, 16, 32)])
def test_the_best_of_ten_ways_of_guessing_at_a_tenth_of_the_risk(top, bottom, correct):
    """The highest scores are all included and the lowest all left out; in between the coins alternate."""
    included = np.arange(256) % 2 == 1
    included[256 - top :], included[:bottom] = True, False
    found = audit_scores(np.arange(256.0), included, [np.arange(256)], 0, 0.05)
    assert (found.correct, found.guesses) == (correct, correct)
    assert (found.epsilon, found.refutable) == pytest.approx((bound(correct, correct, 10), bound(256, 256, 10)), 1e-5)


def test_a_group_is_guessed_on_its_own_and_shares_the_risk():
    included, scores = np.arange(256) % 2 == 1, np.arange(256.0)
    scores[100:132] += 0.5 + 40 * included[100:132]
    found = audit_scores(scores, included, [np.arange(256), np.arange(100, 132)], 0, 0.05)
    assert found.epsilon == pytest.approx(bound(32, 32, 10 + 10), 1e-5)
