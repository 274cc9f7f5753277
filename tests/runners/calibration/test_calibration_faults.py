"""Each metric of a calibration claim is its definition, and each range spends no more than its risk."""

import math
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import softmax

from robaudit.data.predictions.record import Answers, Predictions
from robaudit.result.evidence import Evidence
from robaudit.runners.calibration.assess import Assessor
from robaudit.runners.calibration.overlap import first_shared, is_distinctive
from robaudit.runners.calibration.summary import summarize
from robaudit.runners.calibration_errors import ErrorJudge
from robaudit.spec.calibration import CalibrationClaim
from robaudit.stats.calibration import bins, bounds, noise
from robaudit.stats.calibration.risk_model import observed_over_expected
from robaudit.stats.calibration.scores import Scores
from robaudit.stats.calibration.selective import risk_curve, widest_threshold

EDGES, ROWS = bins.equal_width(4), 3000
RNG = np.random.default_rng(0)
LOGITS = 2 * RNG.normal(size=(ROWS, 3))
LABELS = (LOGITS / 4 + RNG.gumbel(size=(ROWS, 3))).argmax(1)
CHANCES = softmax(LOGITS, 1)


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr(noise, "_DRAWS", 40)
    monkeypatch.setattr(noise, "_CLASS_DRAWS", 40)


def findings(output=None, labels=LABELS, positive=None, decide=None, repair=None, threshold=None, classes=3, **keys):
    repairs = {"temperature": repair} if repair else {}
    claim = CalibrationClaim(name="c", kind="calibration", bins=4, calibrators=list(repairs), **keys)
    names, stored = list("abc"[:classes]), {"label": labels}
    rows = Predictions(Path(), Scores(LOGITS, True) if output is None else output, labels, names, labels)
    for name, calibrator in ({"raw": None} | repairs).items():
        stored |= {f"{name}.{key}": one for key, one in Assessor(EDGES, positive, decide)(rows, calibrator).items()}
    facts = {"classes": names, "positive": positive, "threshold": threshold, "noise_seed": 0, "total_variation": {}}
    facts |= {"subject": "", "file": "", "fit": None, "left_out": None, "calibrators": {"temperature": {}}}
    return summarize(claim, Evidence(arrays={"rows": stored}, facts=facts)).metrics


def ece(forecasts, outcomes):
    place = np.ceil(4 * forecasts).clip(1)
    return sum(abs((forecasts - outcomes)[place == b].sum()) for b in set(place)) / len(forecasts)


def margin(values, risk):
    """The bound of Fan, Grama and Liu, at the bets and shares of the risk that are fixed beforehand."""
    costs = -np.log(risk * np.array([0.7, 0.1, 0.1, 0.1]))
    bets = 1 / (1 + np.sqrt(len(values) * np.array([0.16, 0.02, 0.0025, 0.0003]) / 2 / costs))
    return min(((-np.log(1 - bets) - bets) * (values**2).sum() + costs) / bets) / len(values)


def exact(count, of, confidence=0.95):
    return approx(tuple(stats.binomtest(int(count), int(of)).proportion_ci(confidence)))


def test_the_errors_and_their_ranges():
    found, sure, hit = findings(), CHANCES.max(1), CHANCES.argmax(1) == LABELS
    error, gap, residuals = ece(sure, hit), (sure - hit).mean(), sure - hit
    above = margin(residuals, 0.025)
    low = max(gap - margin(residuals, 0.05 / 8), error - margin(residuals, 0.05 / 64))
    assert (found["ece"].value, *found["ece"].allowed_in_population) == approx((error, low, error + above))
    assert found["debiased_ece"].allowed_in_population == approx((low, error + above))
    assert found["debiased_l2_ece"].allowed_in_population == approx((low, math.sqrt(error + above)))
    assert found["smooth_ece"].allowed_in_population == approx((low, found["smooth_ece"].value + above))
    assert found["equal_mass_ece"].allowed_in_population == approx((low, 1))
    assert (found["signed_gap"].value, *found["signed_gap"].interval) == approx((gap, gap - above, gap + above))

    parts = [residuals[np.ceil(4 * sure) == b] for b in (2, 3, 4)]
    ends = [max(part.mean() + side * margin(part, 0.025 / 3) for part in parts) for side in (0, -1, 1)]
    assert (found["mce"].value, *found["mce"].allowed_in_population) == approx(ends)

    error, sizes = np.mean([ece(CHANCES[:, k], k == LABELS) for k in range(3)]), 1 - CHANCES[range(ROWS), LABELS]
    ends = error, error - 2 / 3 * margin(sizes, 0.025 / 2**12), error + 2 / 3 * margin(sizes, 0.025)
    assert (found["classwise_ece"].value, *found["classwise_ece"].allowed_in_population) == approx(ends)

    answers = CHANCES.argmax(1)
    assert found["worst_class.ece"].value == approx(max(ece(sure[answers == k], hit[answers == k]) for k in range(3)))
    assert found["worst_class.accuracy"].value == approx(min(hit[k == LABELS].mean() for k in range(3)))
    assert found["accuracy"].allowed_in_population == exact(hit.sum(), ROWS)
    assert found["worst_class.ece"].interval is None and not any(found[name].allowed for name in ("ece", "mce"))


def test_gaps_of_opposite_signs_do_not_cancel():
    found = findings(Answers(np.zeros(4, int), np.array([0.3, 0.3, 0.8, 0.8])), np.array([0, 0, 0, 1]))
    assert [found[name].value for name in ("ece", "worst_class.ece", "mce")] == approx([0.5, 0.5, 0.7])
    assert findings(Answers(np.zeros(4, int), np.full(4, 0.5)), np.array([0, 0, 1, 1]))["debiased_ece"].value == 0
    assert bins.bin_of(np.array([0.999]), bins.equal_width(300)) == 299


@pytest.mark.parametrize("positive", [None, 1])
def test_the_scoring_rules(positive):
    found, truth = findings(positive=positive), np.eye(3)[LABELS]
    if positive is None:
        squares, most, chance = ((CHANCES - truth) ** 2).sum(1), 2, (CHANCES * truth).sum(1)
    else:
        squares, most, chance = (CHANCES - truth)[:, 1] ** 2, 1, abs(1 - truth - CHANCES)[:, 1]
        assert found["ece"].value == approx(ece(CHANCES[:, 1], truth[:, 1]))
        assert found["observed_over_expected"].value == approx(truth[:, 1].sum() / CHANCES[:, 1].sum())
        events, others = CHANCES[LABELS == 1, 1], CHANCES[LABELS != 1, 1]
        assert found["auc"].value == approx((events[:, None] > others).mean())
    brier, width = squares.mean(), most * margin(squares / most, 0.025)
    assert (found["brier"].value, *found["brier"].interval) == approx((brier, brier - width, brier + width))
    assert (found["nll"].value, found["nll"].allowed) == (approx(-np.log(chance).mean()), None)


def test_a_tiny_probability_keeps_its_digits_and_a_zero_has_no_upper_end():
    labels = np.array([0, 0])
    tiny = findings(Scores(np.array([[0.0, 60], [0, 0]]), True), labels, positive=1, classes=2)
    assert tiny["nll"].value == approx((60 + math.log(2)) / 2) and tiny["auc"].value is None
    zero = findings(Scores(np.array([[0.0, 1], [1, 0]]), False), labels, classes=2)
    assert zero["nll"].allowed == (approx(math.log(1e12) / 2), math.inf)


def test_a_decision_gives_the_answer_and_the_top_probability_the_rejection():
    answers = np.where(CHANCES[:, 0] > 0.2, 0, CHANCES.argmax(1))
    level = np.sort(CHANCES.max(1))[1000]
    found, hit = findings(decide=lambda _: answers, threshold=level), answers == LABELS
    assert found["ece"].value == approx(ece(CHANCES[range(ROWS), answers], hit))
    assert found["coverage"].allowed_in_population == exact(2000, ROWS)
    assert found["risk"].allowed_in_population == exact((~hit)[CHANCES.max(1) >= level].sum(), 2000)


def test_a_repair_is_judged_by_its_own_answers_and_leaves_the_raw_metrics_alone():
    repaired = softmax(LOGITS / 4 + [1, 0, 0], 1)
    found, answers = findings(repair=lambda scores: repaired), repaired.argmax(1)
    assert found["temperature.ece"].value == approx(ece(repaired.max(1), answers == LABELS))
    assert found["temperature.changed_predictions"].value == (answers != CHANCES.argmax(1)).sum()
    assert found["ece"].value == approx(ece(CHANCES.max(1), CHANCES.argmax(1) == LABELS))


def test_answers_alone_give_no_scoring_rule_but_a_safe_threshold():
    sure = np.linspace(1, 0.5, ROWS)
    saved = Answers(np.where(np.arange(ROWS) < 1500, LABELS, (LABELS + 1) % 3), sure)
    found = findings(saved, target_risk=0.01)
    assert [found[name].value for name in ("nll", "brier", "classwise_ece")] == [None] * 3
    assert found["safe_threshold"].allowed_in_population == (0, np.nextafter(sure[1500], 1))
    assert found["safe_coverage"].value == 0.5
    assert found["safe_coverage"].allowed_in_population == approx((stats.beta.ppf(0.0005, 1500, 1501), 1))
    assert findings(saved, target_risk=0.001)["safe_threshold"].value is None


@pytest.mark.parametrize(("rows", "threshold"), [(756, None), (757, 0)])
def test_a_hundred_thresholds_share_the_risk(rows, threshold):
    safe = widest_threshold(risk_curve(np.full(rows, 0.9), np.ones(rows, bool)), 0.01, 0.95)
    assert (safe and safe.threshold) == threshold


def test_the_candidates_are_the_percentiles_and_never_split_a_tie():
    sure = np.repeat(np.linspace(1, 0.5, 7), [3, 1, 1, 2, 1, 1, 1])
    curve = risk_curve(sure, sure > 0)
    assert curve.accepted[curve.at_coverages(5)].tolist() == [4, 5, 8, 10]
    assert curve.at_coverages(3).tolist() == [0, 2, 6]


@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_for_either_sign_and_at_the_ends_of_the_scale(sign):
    residuals, place = sign * np.tile([0.9, -0.5, 0.7, -0.3], 500), np.tile([0.1, 0.9], 1000)
    widths = [margin(residuals, 0.1 / share) for share in (2, 8, 64)]
    assert bounds.error_interval(0.6, residuals, 0.9) == approx((0.2 - widths[1], 0.6 + widths[0]))
    assert bounds.error_interval(0.6, residuals, 0.9, 4) == approx((0.6 - widths[2], 0.6 + widths[0]))
    assert bounds.error_interval(0.01, residuals, 0.9)[0] == 0.01
    width = margin(residuals[::2], 0.1 / 4)
    assert bounds.mce_interval(place, residuals, EDGES, 0.9) == approx((0.8 - width, 0.8 + width))
    few = residuals[:2]
    assert bounds.mean_interval(few, 0.9) == (-1, 1) and bounds.error_interval(0.2, few, 0.9, 4) == (0, 1)
    assert bounds.mce_interval(place[:2], few, EDGES, 0.9) == bounds.classwise_interval(0.2, place[:2], 2, 4, 0.9)
    assert bounds.classwise_interval(0.2, place[:2], 2, 4, 0.9) == (0, 1)


def test_events_and_forecasts_each_take_half_of_the_risk():
    forecasts, events = np.full(ROWS, 0.2), np.arange(ROWS) < 900
    (low, high), width = stats.binomtest(900, ROWS).proportion_ci(0.95), margin(forecasts, 0.025)
    assert observed_over_expected(forecasts, events, 0.9)[1] == approx((low / (0.2 + width), high / (0.2 - width)))
    assert observed_over_expected(np.array([0, 0.2]), events[:2], 0.9)[1][1] == math.inf


def test_an_error_within_the_noise_may_be_anything_down_to_nothing():
    judge, draws = ErrorJudge(4, 0.9, 0), np.linspace(0, 0.1, 11)
    within, beyond = (judge._error(value, draws, (0.01, 0.3)) for value in (0.09, 0.091))
    assert (within.allowed, within.allowed_in_population) == ((0, 0.09), (0, 0.3))
    assert (beyond.allowed, beyond.allowed_in_population) == (None, (0.01, 0.3))
    assert judge._error(0.05, draws, None).allowed_in_population is None


def test_the_noise_is_that_of_fair_coins(monkeypatch):
    monkeypatch.setattr(noise, "_DRAWS", 400)
    monkeypatch.setattr(noise, "_CLASS_DRAWS", 400)
    rng, spread = np.random.default_rng(0), 0.5 / math.sqrt(900)
    mean, deviation = stats.halfnorm.mean(scale=spread), stats.halfnorm.std(scale=spread)
    perfect = noise.PerfectModel(np.full(900, 0.5), EDGES, rng)
    assert perfect.smoothed_error(0.1) == approx(bins.ece(perfect.bins(EDGES)))
    assert perfect.smoothed_error(0.1).mean() == approx(mean, rel=0.1)

    def judged(figure, gap):
        count = np.array([[900.0, 0]] * 2)
        return figure(bins.Bins(count, count / 2, count * (0.5 + gap))).allowed is not None

    judge = ErrorJudge(2, 0.95, 0)
    for figure, floor in (
        (judge.worst_class, stats.halfnorm.ppf(math.sqrt(0.95), scale=spread)),
        (lambda sums: judge.classwise(sums, np.full(900, 0.5)), mean + 1.85 * deviation),
    ):
        assert judged(figure, 0.93 * floor) and not judged(figure, 1.1 * floor)


def test_shared_rows_are_told_from_rows_that_are_equal_by_chance():
    own, other = np.arange(1000), np.arange(5000, 8000)
    one_shared = np.append(other, 7)
    assert first_shared(own, other, True) is None and first_shared(own, one_shared, False) is None
    assert first_shared(own, one_shared, True) == (7, 3000, 1)
    assert first_shared(own, np.append(one_shared, other[:9]), True) is None
    assert first_shared(np.append(own, own[10:19]), one_shared, True) is None
    # Chance puts 3/8 of the pairs across files of these sizes.
    for across, found in ((150, False), (200, True)):
        judged = np.concatenate([own[-across:], np.tile(other[: 400 - across], 2), other[800 : 3000 + across]])
        assert bool(first_shared(own, judged, False)) == bool(first_shared(judged, own, False)) == found
    for levels, rows in ((3, 1000), (3, 50), (2, 1000)):
        assert bool(first_shared(own[:rows] % levels, np.append(own[:200] % levels, other), False)) == (levels > 2)
        assert bool(first_shared(np.append(own[:200] % levels, other), own[:rows] % levels, False)) == (levels > 2)
    assert is_distinctive(LOGITS) and not is_distinctive(LOGITS[:, :2]) and not is_distinctive(LOGITS.round(3))
