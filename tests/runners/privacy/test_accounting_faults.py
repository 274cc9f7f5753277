"""What reaches the accountant from a claim and a run, and what comes back, against the Gaussian's closed form."""

import math
from types import SimpleNamespace

import dp_accounting
import pytest
from dp_accounting import GaussianDpEvent
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from robaudit.errors import InputError
from robaudit.result.evidence import Evidence
from robaudit.runners.privacy.differential import findings
from robaudit.runners.privacy.differential.releases import Run, gather
from robaudit.spec.differential_privacy import DifferentialPrivacyClaim
from robaudit.spec.mechanism import Minimiser
from robaudit.stats import accounting
from robaudit.stats.accounting import Accounting, _Release, account, most_steps
from robaudit.stats.canary_bound import CanaryBound
from tests.stats.test_accounting import gaussian, gep, integrated_epsilon, laplace, sgd

DELTA = 1e-5


def epsilon_of(shift, delta=DELTA):
    """Of unit Gaussian noise on a sum that moves by `shift` (Balle and Wang 2018)."""

    def excess(epsilon):
        return ndtr(shift / 2 - epsilon / shift) - math.exp(epsilon + log_ndtr(-shift / 2 - epsilon / shift)) - delta

    return brentq(excess, 0, shift**2 + 20 * shift, xtol=1e-12)


def minimiser(**keys):
    return Minimiser(type="output_perturbation", **keys)


@pytest.mark.parametrize(
    ("mechanism", "adjacency", "records", "shift", "tight"),
    [
        (sgd(1, 8, 4), "add_remove", 3, 3 * 2 / 8, True),
        (sgd(1, 8, 4), "replace_one", 1, 2 * 2 / 8, True),
        (sgd(0.25, 8, 16, "shuffle"), "replace_one", 3, 6 * 2 / 8, False),
        (sgd(0.25, 8, 17, "shuffle"), "add_remove", 1, 5**0.5 / 8, False),
        (sgd(0.25, 8, 4), "replace_one", 3, 6 * 2 / 8, False),
        (sgd(0.25, 0.12, 4), "add_remove", 3, 3 * 2 / 0.12, False),
        (gep(1, 8, 4, residual="dropped"), "add_remove", 1, 2 / 8, True),
        (gep(1, 5, 4, residual_noise_multiplier=12), "add_remove", 1, 2 * 13 / 60, True),
        (minimiser(noise_multiplier=8), "replace_one", 3, 6 / 8, False),
    ],
)
def test_how_far_a_unit_moves_each_gaussian_release(mechanism, adjacency, records, shift, tight):
    found = account([mechanism], DELTA, adjacency, records)
    assert found.upper == pytest.approx(epsilon_of(shift)) and found.lower == found.upper * tight
    assert found.upper < found.rdp < 1.2 * found.upper


def test_a_pure_release_that_is_proved_for_replacement_scales_with_the_unit_alone():
    found = account([minimiser(epsilon=0.25)], 0, "replace_one", 3)
    assert (found.lower, found.upper) == (0, 0.75)
    assert account([minimiser(epsilon=0.25)], 0.01).upper == pytest.approx(
        math.log(0.99 * math.e**0.25 - 0.01), abs=1e-3
    )


def test_only_tight_releases_give_a_lower_end():
    found = account([gaussian(4), minimiser(noise_multiplier=3)], DELTA)
    assert (found.lower, found.upper) == pytest.approx((epsilon_of(1 / 4), epsilon_of(5 / 12)))
    assert account([], DELTA) == Accounting(0, 0, 0)


@pytest.mark.parametrize(("steps", "lower"), [(5, 0), (20, math.inf)])
def test_without_noise_epsilon_is_infinite_but_shown_so_only_if_a_record_is_likely_enough_to_be_sampled(steps, lower):
    assert account([sgd(1e-6, 0, steps), gaussian(1)], DELTA) == Accounting(lower, math.inf, math.inf)


@pytest.mark.parametrize("failure", ["a tiny delta", "little noise", "an overflow"])
def test_where_the_numerical_accountant_cannot_serve_the_bounds_are_one_step_and_all_unsampled(monkeypatch, failure):
    delta, noise = 1e-13 if failure == "a tiny delta" else DELTA, 0.04 if failure == "little noise" else 2
    monkeypatch.setattr(accounting, "_pld_epsilon", lambda *_: math.inf if failure == "an overflow" else 0.0)
    monkeypatch.setattr(accounting, "_rdp_epsilon", lambda *_: math.inf)
    accounting._bounds.cache_clear()
    found = account([sgd(0.25, noise, 9), laplace(8, 2)], delta)
    accounting._bounds.cache_clear()
    one_step = math.log1p(0.25 * math.expm1(epsilon_of(1 / noise, delta / 0.25)))
    assert (found.lower, found.upper) == pytest.approx((one_step, epsilon_of(3 / noise, delta) + 0.25), rel=1e-4)


@pytest.mark.parametrize(
    ("fine", "coarse", "lower", "upper"),
    [(90, 91, 90 - 3 - 0.009, 90), (800, 800, 760, 800), (90, math.inf, None, None), (1e9, 1e9, None, None)],
)
def test_the_lower_end_gives_way_by_the_error_of_the_grid(monkeypatch, fine, coarse, lower, upper):
    found, unsampled = iter([fine, coarse]), epsilon_of(100)
    monkeypatch.setattr(accounting, "_pld_epsilon", lambda *_: next(found))
    bounds = accounting._composed((_Release("gaussian", 1, 9999, 0.5), _Release("gaussian", 1)), DELTA)
    expected = (lower, upper) if lower else (epsilon_of(1) if coarse == math.inf else unsampled, unsampled)
    assert bounds == pytest.approx(expected)


def test_a_sampled_unit_moves_the_sum_by_as_many_records_as_are_drawn():
    (release,) = accounting._releases([sgd(0.5, 3, 1)], "add_remove", 2)
    truth = integrated_epsilon([0, 1, 2], [0.25, 0.5, 0.25], 3, DELTA)
    assert truth <= accounting._pld_epsilon([release], DELTA, 0.05) < truth + 0.05 and release.tight


@pytest.mark.parametrize(
    ("release", "event"),
    [
        (_Release("pure", 4), dp_accounting.ZCDpEvent(1 / 32)),
        (_Release("laplace", 4), dp_accounting.LaplaceDpEvent(4)),
        *(
            (_Release("gaussian", 6, 9, 0.5, *unit), dp_accounting.PoissonSampledDpEvent(rate, GaussianDpEvent(noise)))
            for unit, rate, noise in [((1, False), 0.5, 6), ((3, False), 1, 2), ((1, True), 1, 3)]
        ),
    ],
)
def test_the_renyi_accountant_amplifies_only_for_one_added_record(release, event):
    assert accounting._rdp_event(release) == event


def test_a_divergence_that_rounding_made_negative_counts_as_the_rounding_of_all_the_steps(monkeypatch):
    accountant = SimpleNamespace(compose=lambda *_: None, orders=[64], rdp=[-1e-6])
    monkeypatch.setattr(dp_accounting.rdp, "RdpAccountant", lambda *_: accountant)
    expected = 1e-9 + math.log1p(-1 / 64) - math.log(1e-13 * 64) / 63  # Canonne, Kamath and Steinke 2020
    assert accounting._epsilon_at_order([_Release("gaussian", 1, 10**6)], 1e-13, 64) == pytest.approx(
        expected, abs=1e-12
    )


def test_a_rate_that_rounding_puts_just_above_a_whole_share_costs_no_epoch():
    assert 1 / (1 / 93) < 93 and sgd(1 / 93, 1, 93, "shuffle").epochs == 1


def test_one_laplace_release_bounds_a_composition_from_below():
    found = account([laplace(0.04, 2)], 0.1)
    assert found.lower == pytest.approx(25 + 2 * math.log(0.9)) and 49 < found.upper <= 50


def test_a_shift_too_large_for_the_library_has_its_tail_added():
    assert 5e13 + 4.2e7 < account([gaussian(1e-7)], DELTA).upper < 5e13 + 5e7


def test_a_renyi_bound_below_the_tight_one_leaves_nothing_tight(monkeypatch):
    monkeypatch.setattr(accounting, "_rdp_epsilon", lambda *_: 0.1)
    found = account([gaussian(1)], DELTA)
    assert (found.lower, found.upper) == (0, pytest.approx(epsilon_of(1)))


@pytest.mark.parametrize(("noise", "paid_for", "steps"), [(10, 36.5, 36), (10, 37.5, 37), (10, 200, 100), (0, 9, 0)])
def test_the_budget_pays_for_whole_steps(noise, paid_for, steps):
    assert most_steps(sgd(1, noise, 100), epsilon_of(paid_for**0.5 / 10), DELTA, "add_remove", 1) == steps


RECORD = {"private": True, "mechanisms": [gaussian(12)], "earlier": [], "records": 100, "delta": DELTA, "epsilon": 0}
RECORD |= {"adjacency": "replace_one", "records_per_unit": 2}


def metrics_of(record=RECORD, trained=True, scores=(0, 1), **keys):
    claim = {"name": "dp", "kind": "differential_privacy", "delta": DELTA, "manifest": "manifest.json"}
    claim = DifferentialPrivacyClaim.model_validate(claim | keys)
    releases = gather(claim, Run(origin="manifest", record=record, weights="sha256:0") if trained else None)
    evidence = Evidence(tables={"canaries": {"score": scores}}, facts={"releases": releases.model_dump(mode="json")})
    return findings.summarize(claim, evidence).metrics


@pytest.mark.parametrize(
    ("record", "keys", "shifts"),
    [
        ({}, {}, (4 / 12, 4 / 12)),
        ({}, {"adjacency": "add_remove", "records_per_unit": 3}, (3 / 12, 3 / 12)),
        ({}, {"mechanism": [gaussian(9)]}, (20 / 36, 20 / 36)),
        ({"earlier": [minimiser(noise_multiplier=9)]}, {}, (4 / 12, 20 / 36)),
    ],
)
def test_a_claim_counts_the_run_its_own_mechanisms_and_earlier_runs(record, keys, shifts):
    metrics = metrics_of(RECORD | record, **keys)
    assert metrics["epsilon"].allowed == pytest.approx(tuple(map(epsilon_of, shifts)))
    assert metrics["epsilon_rdp"].allowed[1] > metrics["epsilon"].allowed[1]


def test_a_loose_bound_stays_loose_beside_an_earlier_run():
    record = RECORD | {"mechanisms": [minimiser(noise_multiplier=12)], "earlier": [gaussian(9)]}
    assert metrics_of(record)["epsilon"].allowed[0] == 0


def test_a_claim_without_a_run():
    assert metrics_of(trained=False)["epsilon"].allowed == (0, math.inf)
    assert metrics_of(trained=False, mechanism=[gaussian(2)])["epsilon"].value == pytest.approx(epsilon_of(1 / 2))
    # The pure release is proved for replacement, which costs the Laplace release double.
    assert metrics_of(trained=False, delta=0, mechanism=[minimiser(epsilon=1), laplace(4)])["epsilon"].value == 1.5


def test_delta_is_held_against_the_runs_records():
    with pytest.raises(InputError, match="not below 1/n for n = 100"):
        metrics_of(delta=0.01)


@pytest.mark.parametrize("record", [None, RECORD | {"private": False}], ids=["plain", "seeded"])
def test_a_run_that_is_not_private_has_no_finite_epsilon(record):
    assert metrics_of(record, mechanism=[gaussian(9)])["epsilon"].allowed == (math.inf, math.inf)


@pytest.mark.parametrize("shown", [0.5, 9])
def test_canaries_that_show_more_than_was_accounted_void_every_upper_bound(monkeypatch, shown):
    monkeypatch.setattr(findings, "_canary_bound", lambda *_: CanaryBound(shown, 90, 100, 10))
    audit = {"recipe": "recipe.yaml", "data": {"path": "stand_in.npz", "public": True}}
    metrics = metrics_of(audit=audit)
    least, most = (epsilon_of(1 / 3),) * 2 if shown < 1 else (shown, math.inf)
    assert metrics["epsilon"].allowed == pytest.approx((least, most)) and metrics["epsilon_rdp"].allowed[1] >= most
    assert metrics["epsilon_lower_bound"].allowed == pytest.approx((shown, most))
    assert metrics_of(audit=audit, scores=(0, math.nan))["epsilon"].allowed == pytest.approx((least, math.inf))
