import math
from types import SimpleNamespace

import pytest
from scipy.stats import binomtest

from robaudit.result.findings import Findings, Metric
from robaudit.result.report import ClaimReport, Report
from robaudit.result.verdict import decide, worst
from robaudit.runners.metrics import proportion


def verdict(metric, bar, scope="sample"):
    claim = SimpleNamespace(require=bar and {"m": bar}, scope=scope, key_of=str)
    return decide(claim, Findings(1, "", {"m": metric} if metric else {}))[0]


@pytest.mark.parametrize(
    ("bar", "expected"),
    [
        *((bar, "pass") for bar in (">= 0.3", "> 0.29", "<= 50%", "< 0.51")),
        *((bar, "inconclusive") for bar in ("> 0.3", ">= 0.5", "<= 0.3", "< 0.5", "== 0.4")),
        *((bar, "refuted") for bar in ("> 0.5", ">= 0.51", "< 0.3", "== 0.6")),
        (None, "measured"),
    ],
)
def test_the_whole_allowed_range_decides(bar, expected):
    assert verdict(proportion(60, 200, 0.95, allowed=(60, 100)), bar) == expected


def test_a_count_exactly_at_its_bar_meets_it():
    assert all(verdict(proportion(count, 100, 0.95), f"== {count}%") == "pass" for count in range(101))


@pytest.mark.parametrize("count", [0, 1, 156, 200])
def test_intervals_are_clopper_pearsons(count):
    assert proportion(count, 200, 0.9).interval == pytest.approx(tuple(binomtest(count, 200).proportion_ci(0.9)))


def test_a_population_needs_the_whole_interval():
    metric = proportion(100, 200, 0.95)
    assert [verdict(metric, f">= {bar}", "population") for bar in (0.42, 0.45, 0.58)] == [
        "pass",
        "inconclusive",
        "refuted",
    ]
    assert verdict(Metric(value=0.5), ">= 0.1", "population") == "inconclusive"


@pytest.mark.parametrize(
    "metric", [None, proportion(0, 0, 0.95), Metric(value=math.nan), Metric(value=0, allowed=(math.nan, 0))]
)
def test_an_undefined_metric_never_passes(metric):
    assert verdict(metric, "<= 1") == "inconclusive"


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [
        ("measured", 0),
        ("measured pass", 0),
        ("pass inconclusive", 3),
        ("inconclusive error", 4),
        ("error bad", 2),
        ("bad refuted", 1),
    ],
)
def test_the_exit_code_is_the_first_that_applies(verdicts, code):
    claims = [
        ClaimReport(name="c", kind="k", statement="", verdict=word.replace("bad", "error"), bad_input=word == "bad")
        for word in verdicts.split()
    ]
    assert Report.model_construct(verdict=worst(claim.verdict for claim in claims), claims=claims).exit_code == code


@pytest.mark.parametrize("interval", [(float("nan"), 0.6), (0.4, float("nan"))])
def test_an_interval_that_is_not_a_number_settles_nothing_for_the_population(interval):
    assert verdict(Metric(value=0.5, interval=interval), "<= 1", "population") == "inconclusive"
