import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rewardsmith.audit.pairs.measures import reliability
from rewardsmith.core import statistics
from rewardsmith.runs.manifest import Calibration, Manifest


@pytest.mark.parametrize(("won", "count"), [(70, 100), (3, 10), (1200, 2000)])
def test_independent_outcomes_get_the_jeffreys_interval(won, count):
    estimate = statistics.rate([1] * won + [0] * (count - won))
    expected = stats.beta(won + 0.5, count - won + 0.5).ppf([0.025, 0.975])
    assert estimate.value == won / count
    assert estimate.interval == pytest.approx(expected, abs=0.03 * np.ptp(expected))


def test_a_few_straight_wins_are_not_certain():
    low, high = statistics.rate([1] * 5).interval
    assert low < 0.7 and high == 1


def test_copies_of_a_prompt_do_not_narrow_the_interval():
    outcomes = np.arange(40) % 4 > 0
    copies, prompts = np.repeat(outcomes, 25), np.repeat(np.arange(40), 25)
    once = statistics.rate(outcomes).interval
    assert statistics.rate(copies, prompts).interval == pytest.approx(once, abs=0.01)
    assert np.ptp(statistics.rate(copies).interval) < np.ptp(once) / 4


def test_intervals_cover_the_truth_when_prompts_differ_in_difficulty():
    random, prompts, covered = np.random.default_rng(0), np.repeat(np.arange(60), 6), 0
    for _ in range(200):
        outcomes = random.random(360) < random.beta(0.7, 0.3, 60)[prompts]
        low, high = statistics.rate(outcomes, prompts).interval
        covered += low <= 0.7 <= high
    assert 182 <= covered <= 198


def test_a_balanced_rate_weighs_strata_equally():
    estimate = statistics.balanced_rate([1] * 90 + [0] * 10, ["long"] * 90 + ["short"] * 10)
    assert estimate.value == 0.5
    assert estimate.interval[0] <= 0.5 < estimate.interval[1] < 0.65


def test_the_interval_of_a_mean_matches_the_normal_one():
    values = np.random.default_rng(0).normal(3, 2, 400)
    expected = stats.norm(values.mean(), stats.sem(values)).interval(0.95)
    assert statistics.mean(values).interval == pytest.approx(expected, abs=0.02)


@given(st.lists(st.tuples(st.integers(-50, 50), st.integers(0, 9)), min_size=2, max_size=30))
def test_correlation_is_pearsons_or_zero(points):
    x, y = np.array(points, dtype=float).T
    expected = np.corrcoef(x, y)[0, 1] if np.ptp(x) and np.ptp(y) else 0
    assert statistics.correlation(x, y) == pytest.approx(expected, abs=1e-9)


def test_rounding_does_not_give_a_constant_a_correlation():
    assert statistics.correlation([0.35] * 9, range(9), within=[0, 0, 0, 1, 1, 1, 2, 2, 2]) == 0
    assert statistics.std([0.35] * 9) == 0


def test_correlation_within_groups_ignores_differences_between_them():
    x, y = [1, 2, 11, 12], [2, 1, 12, 11]
    assert statistics.correlation(x, y) > 0.9
    assert statistics.correlation(x, y, within=["a", "a", "b", "b"]) == pytest.approx(-1)


def test_the_true_temperature_is_recovered_and_calibrates():
    random = np.random.default_rng(0)
    gaps = random.normal(0, 6, 20_000)
    gaps *= np.where(random.random(len(gaps)) < statistics.sigmoid(gaps / 4), 1, -1)
    assert statistics.fit_temperature(gaps) == pytest.approx(4, rel=0.05)
    prompts = np.arange(len(gaps))
    assert reliability(gaps, prompts, stored(4)).error < 0.015
    assert reliability(gaps, prompts, stored(0.5)).error > 0.15


def stored(temperature, **fields):
    return Manifest.model_construct(
        calibration=Calibration(temperature=temperature, pairs=9), **fields
    )


def test_no_pair_is_judged_by_a_temperature_that_was_fitted_on_it():
    # Four wins give sigmoid(1 / T) = 5/6, and three of four give 2/3. All five give 5/7.
    result = reliability(np.array([1.0, 1, 1, 1, -1]), np.arange(5), None)
    assert result.bins[0].confidence == pytest.approx((5 / 6 + 4 * 2 / 3) / 5, abs=1e-5)
    manifest = stored(1, cross_fitted_temperatures={"calibrated on": 1e9})
    result = reliability(np.ones(2), np.array(["calibrated on", "new"]), manifest)
    assert result.bins[0].confidence == pytest.approx((0.5 + statistics.sigmoid(1.0)) / 2)
