"""The figures of a membership audit are their definitions, and weak evidence gives them no upper end."""

from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats
from scipy.special import expit, logit

from robaudit.errors import InputError
from robaudit.result.evidence import Evidence
from robaudit.runners.privacy.membership import figures
from robaudit.runners.privacy.membership.measurement import _describe_references
from robaudit.runners.privacy.membership.summary import summarize
from robaudit.spec.membership import MembershipClaim
from robaudit.stats import roc

SIZE = 3200
ROW = np.arange(SIZE)
RECORDS = {"index": ROW, "member": ROW % 2 == 0, "fit": ROW % 4 < 2, "label": ROW // 4 % 2, "tie_break": ROW * 7 % SIZE}
MEMBER, FIT, LABEL = (RECORDS[name] for name in ("member", "fit", "label"))
NOISE = np.random.default_rng(0).normal(size=SIZE)
LEAK = NOISE + MEMBER * (1 + LABEL)
SPLIT = figures.Split.of(RECORDS, ROW)


def claim_of(**keys):
    sides = {"members": {"path": "in.npz"}, "non_members": {"path": "out.npz"}}
    return MembershipClaim(name="m", kind="membership", **sides, **keys)


def findings(scores=None, attacks=("threshold",), blind=NOISE, labels=LABEL, **facts):
    given = {"classes": ["a", "b"], "references": None, "saved": True, "has_inputs": True} | facts
    arrays = {"records": RECORDS | {"label": labels}, "scores": scores or {"loss": LEAK}}
    arrays["shift"] = {"nothing": 0 * NOISE, "inputs": blind}
    evidence = Evidence(arrays=arrays, facts=given | {"on_both_sides": 0, "repeated": 0})
    return summarize(claim_of(attacks=attacks and list(attacks)), evidence)


def scoring(scores, rows=True):
    return scores[~FIT & MEMBER & rows], scores[~FIT & ~MEMBER & rows]


def wins(positives, negatives):
    return (np.sign(positives[:, None] - negatives) + 1) / 2


@pytest.mark.parametrize(
    ("positives", "negatives"),
    [
        (5 * NOISE[:12] + 2, NOISE[20:220]),
        (NOISE[:200] + 1, 5 * NOISE[200:210]),
        (NOISE[:9].round(), NOISE[:14].round()),
        *((NOISE[:size] + shift, NOISE[20:50]) for size, shift in ((1, 0), (2, 0), (30, 1), (9, 20), (9, -20))),
    ],
)
def test_the_auc_interval_is_the_union_of_delong_and_newcombe(positives, negatives):
    table, z = wins(positives, negatives), stats.norm.isf(0.05)
    area, (m, n) = table.mean(), table.shape

    def excess(true):
        variance = true * (1 - true) * (1 + ((m + n) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))) / m / n
        return (area - true) ** 2 - z**2 * variance

    inner = np.clip(area, 1e-9, 1 - 1e-9)
    ends = [optimize.brentq(excess, end, inner) if area != end else end for end in (0, 1)]
    if 0 < area < 1 and m > 1:
        width = z * np.hypot(stats.sem(table.mean(1)), stats.sem(table.mean(0))) / area / (1 - area)
        ends += [expit(logit(area) - width), expit(logit(area) + width)]
    assert roc.auc_interval(positives, negatives, 0.9) == approx((min(ends), max(ends)))


@pytest.mark.parametrize(("others", "fpr"), [(3000, 0.1), (400, 0.01), (100, 0.01), (3, 0.5)])
def test_the_tpr_interval_takes_a_quarter_of_the_risk_four_times(others, fpr):
    """The positives tie with the negatives, which must widen it."""
    ranked, positives = -np.arange(others), -np.arange(500)
    surely_above, surely_below = (int(stats.binom.ppf(level, others, fpr)) for level in (0.025, 0.975))
    low = stats.beta.ppf(0.025, surely_above - 1, 502 - surely_above) if surely_above > 1 else 0
    high = stats.beta.isf(0.025, surely_below + 2, 499 - surely_below) if surely_below < others else 1
    assert roc.tpr_interval(positives, ranked, fpr, 0.9) == approx((low, high))


def test_thresholds_and_rates_on_ties():
    positives, negatives = np.array([1.0, 2, 2, 3, 4, 5]), np.array([0.0, 1, 1, 3])
    assert roc.balanced_threshold(positives, negatives) == approx((1, (5 / 6 + 3 / 4) / 2))
    assert roc.tpr_at(positives, negatives, np.array([0, 0.2, 0.25, 0.75, 1])) == approx([1 / 3, 1 / 3, 5 / 6, 1, 1])
    assert roc.threshold_at(np.arange(100.0), 0.29) == 70 and roc.negatives_needed(0.01, 0.95) == 299
    rates = np.array([5 / 6, 3 / 4])
    ends = np.array([stats.binomtest(*side).proportion_ci(0.9) for side in ((5, 6), (3, 4))])
    below, above = np.hypot(*(ends - rates[:, None])) / 2
    value, interval = roc.balanced_accuracy(positives, negatives, 1, 0.9)
    assert (value, *interval) == approx(rates.mean() + np.array([0, -below, above]))


def test_each_figure_takes_the_attack_that_does_best_for_it_on_the_fit_records():
    tail = NOISE + 9 * MEMBER * (ROW % 40 < 16)
    lopsided = np.where(MEMBER, 0.01 * NOISE, np.where(ROW % 40 < 28, -1, 1))
    broad = np.where(FIT, 1.3, 0.5) * MEMBER + NOISE
    found = findings({"noise": NOISE, "tail": tail, "broad": -broad, "lopsided": lopsided, "lucky": ~FIT * LEAK})
    assert list(found.details["chosen"].values()) == ["broad", "lopsided", "tail", "tail"]
    assert found.metrics["auc"].allowed == approx((wins(*scoring(broad)).mean(),) * 2)
    assert found.metrics["balanced_accuracy"].value == approx(0.85)
    assert found.metrics["tpr@0.001"].value is None


@pytest.mark.parametrize(("metric", "widest"), [("tpr@0.01", 0.02), ("tpr@0.001", 10 / 800)])
def test_an_attack_is_chosen_by_its_tpr_up_to_twice_the_fpr_or_ten_false_positives(metric, widest):
    heights = roc.tpr_at(LEAK[FIT & MEMBER], LEAK[FIT & ~MEMBER], np.linspace(0, widest, 20))
    split = figures.Split.of(RECORDS, ROW)
    assert figures.strength(metric, figures.oriented("", LEAK, split, ROW), split) == approx(heights.mean())


@pytest.mark.parametrize("drift", [-0.5, 0.5])
def test_a_tpr_lies_between_that_of_the_fitted_threshold_and_that_of_the_exact_fpr(drift):
    scores = LEAK + drift * FIT
    (members, others), fitted = scoring(scores), np.sort(scores[FIT & ~MEMBER])[-9]
    reached, exact = (members > fitted).mean(), (members > np.sort(others)[-9]).mean()
    low, high = roc.tpr_interval(members, others, 0.01, 0.95)
    metric = findings({"loss": scores}).metrics["tpr@0.01"]
    assert (metric.value, metric.count, metric.of) == approx((reached, 800 * reached, 800))
    assert metric.allowed == approx(sorted([reached, exact]))
    assert metric.interval == approx((min(low, reached), max(high, reached)))
    assert findings({"loss": scores}, attacks=None).metrics["tpr@0.01"].allowed == approx((min(reached, exact), 1))


@pytest.mark.parametrize(("others", "defined"), [(298, False), (299, True)])
def test_a_low_fpr_is_undefined_on_too_few_non_members(others, defined):
    split = figures.Split(SPLIT.fit, (SPLIT.scoring[0], SPLIT.scoring[1][:others]))
    attack = figures.oriented("", LEAK, split, ROW)
    assert (figures.figure("tpr@0.01", attack, split, 0.95).value is not None) == defined


def test_guessing_is_always_allowed_and_luck_refutes_nothing():
    for lead in (-0.1, 0.1):
        metric = findings({"loss": MEMBER * ~FIT * lead + ROW // 4 / 800 * 8}).metrics["auc"]
        assert abs(metric.value - 0.5) > 0.01 and metric.allowed == tuple(sorted([0.5, metric.value]))


def test_the_worst_class_is_the_highest_with_an_interval_for_all_classes_at_once():
    found = findings().metrics["worst_class.auc"]
    assert found.allowed == approx((wins(*scoring(LEAK, LABEL == 1)).mean(),) * 2)
    assert found.interval == approx(roc.auc_interval(*scoring(LEAK, LABEL == 1), 0.975))
    unseen = findings(classes=["a", "b", "c"]).metrics["worst_class.auc"]
    assert (unseen.allowed, unseen.interval) == (found.allowed, (found.interval[0], 1))
    rare = findings(classes=["a", "b", "c"], labels=np.where(ROW < 7, 2, LABEL)).metrics["worst_class.auc"]
    assert rare.allowed == (rare.value, 1) and rare.interval[1] == 1


ALIKE, UNLIKE = ({"count": 2, "accuracy": accuracy, "model_accuracy": 0.8} for accuracy in (0.66, 0.64))


@pytest.mark.parametrize(
    ("keys", "weak"),
    [
        ({}, False),
        ({"attacks": None}, True),
        ({"attacks": None, "references": ALIKE}, False),
        ({"attacks": None, "references": ALIKE, "failed_shadows": ["lost"]}, True),
        ({"attacks": ["lira"], "references": UNLIKE}, True),
        ({"attacks": ["rmia"], "references": UNLIKE}, True),
        ({"references": UNLIKE}, False),
    ],
)
def test_a_weak_attack_gives_only_a_lower_end(keys, weak):
    metrics = findings(**keys).metrics
    for metric in (metrics["auc"], metrics["worst_class.balanced_accuracy"]):
        assert metric.allowed == (metric.value, 1 if weak else metric.value)
        assert metric.allowed_in_population == ((metric.interval[0], 1) if weak else None)


@pytest.mark.parametrize(("shift", "noticed"), [(0.045, False), (0.048, True)])
def test_sides_that_differ_without_the_model_show_nothing(shift, noticed):
    """Each of the two scores may raise a false alarm in 0.1%, which takes an AUC of 0.5446."""
    metric = findings(blind=ROW / SIZE + shift * MEMBER).metrics["auc"]
    assert (metric.allowed == metric.allowed_in_population == (0, 1)) == noticed


def test_references_are_judged_on_what_they_never_saw_and_must_have_seen_both_sides_alike():
    def described(seen):
        references = np.where(seen | (ROW % 8 < 2)[:, None], 1.0, -1.0)[..., None]
        margins = np.where(MEMBER | (ROW % 8 < 6), 1.0, -1.0)[:, None]
        pool = SimpleNamespace(member=MEMBER)
        observed = SimpleNamespace(references=references, seen=seen, margins=margins, pool=pool)
        return _describe_references(claim_of(), observed)

    assert described(np.column_stack([FIT, ~FIT])) == {"count": 2, "accuracy": 0.25, "model_accuracy": 0.75}
    for seen in (MEMBER, ~MEMBER, ROW >= 0):
        with pytest.raises(InputError, match="unequally"):
            described(seen[:, None])
