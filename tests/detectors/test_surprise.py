"""`surprise` as a stream: its protocol, its detections, its false alarms, and its NAB score."""

import numpy as np
import pandas as pd
import pytest

import distad
from benchmarks import nab
from benchmarks.series_accuracy import KINDS, generate_series
from distad.detectors.series.block_extremes import get_extreme, update_peaks
from distad.detectors.series.lags import forecast_and_update, push_value
from distad.serialization.codec import EncodedMessage, decode

DETECTOR = distad.Surprise()
MINUTE = 60_000_000


def create_noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def create_wave(n, period, height=10):
    return height * np.sin(2 * np.pi * np.arange(n) / period)


def fit_stream(values, times=None, detector=DETECTOR):
    return detector.advance(detector.start(), values, times)


def find_alarms(values, times=None, detector=DETECTOR):
    return np.flatnonzero(fit_stream(values, times, detector).scores > detector.limit).tolist()


def stack_outputs(found):
    return np.array([found.expected, found.scale, found.scores, found.kinds])


@pytest.mark.parametrize("is_timed", [False, True])
def test_batches_and_checkpoints_change_nothing(is_timed):
    values = np.delete(create_wave(5000, 48) + create_noise(5000), np.s_[700:720])
    values[[900, 910, 4500]] += 30
    times = np.delete(np.arange(5000) * MINUTE, np.s_[700:720])
    cuts = [0, 0, *range(1, 70), *np.random.default_rng(0).integers(70, 4980, 30), 905, 4980]
    state, parts, sizes = DETECTOR.start(), [], set()
    for span in map(slice, sorted(cuts), sorted(cuts)[1:], strict=False):
        parts.append(DETECTOR.advance(state, values[span], times[span] if is_timed else None))
        sizes.add(len(message := EncodedMessage(state).to_bytes()) // 1000)
        state = decode(message)
    whole = fit_stream(values, times if is_timed else None)
    np.testing.assert_array_equal(
        np.hstack([stack_outputs(part) for part in parts]), stack_outputs(whole)
    )
    assert np.flatnonzero(np.isnan(whole.scores)).tolist() == list(range(40))
    assert len(sizes) == 1


def test_a_table_gives_the_scores_of_a_stream():
    times = pd.date_range("2024", periods=900, freq="5min", unit="us").delete(range(500, 510))
    values = np.delete(create_wave(900, 36), range(500, 510)) + create_noise(890)
    table = distad.detect(pd.DataFrame({"t": times, "v": values}), "surprise", time="t")
    np.testing.assert_array_equal(table.scores()["score"], fit_stream(values, times.asi8).scores)


def test_lags_match_a_plain_history():
    values, weights = create_noise(30), create_noise(8, seed=1)
    ring, head, lag_errors, expected = np.zeros(8), 0, np.zeros(8), np.zeros(8)
    for t, value in enumerate(values):
        past = np.r_[values[:t][::-1], np.zeros(8)][:8]
        forecast = forecast_and_update(ring, head, lag_errors, weights, value, 0.1)
        assert forecast == pytest.approx(weights @ past)
        head, expected = push_value(ring, head, value), 0.9 * expected + 0.1 * np.abs(value - past)
    np.testing.assert_allclose(lag_errors, expected)


def test_an_extreme_is_the_third_highest_of_the_recent_blocks():
    blocks, peaks = create_noise(200).reshape(20, 10), np.zeros((1, 2, 8))
    for t, value in enumerate(blocks.ravel()):
        update_peaks(peaks, np.array([value]), t % 10 == 0)
    assert get_extreme(peaks[0, 0]) == np.sort(blocks[-8:].max(axis=1))[-3]
    assert -get_extreme(peaks[0, 1]) == np.sort(blocks[-8:].min(axis=1))[2]


def test_the_forecast_learns_a_season_without_times():
    truth = create_wave(6000, 288) + 0.002 * np.arange(6000)
    found = fit_stream(truth + create_noise(6000))
    assert (found.expected - truth)[4000:].std() < 0.5
    assert found.scale[-1] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_generated_anomaly_is_found(kind):
    rng = np.random.default_rng(7)
    cases = [generate_series(kind, rng) for _ in range(10)]
    assert sum(any(s.start <= t < s.stop for t in find_alarms(x)) for x, s in cases) >= 9


@pytest.mark.parametrize("height", [0, 10])
@pytest.mark.parametrize(
    ("kind", "change", "delay"),
    [("level", lambda x: 0.9 * x + 2.2, 30), ("spread", lambda x: 0 * x, 100)],
)
def test_lasting_changes_are_named_and_then_accepted(kind, change, delay, height):
    values = create_noise(9000)
    values[3000:] = change(values[3000:])
    values += create_wave(9000, 100, height)
    first, *later = (t for t in find_alarms(values) if t >= 3000)
    assert first < 3000 + delay
    assert DETECTOR.kinds[fit_stream(values).kinds[first] - 1] == kind
    assert len(later) <= 2


def test_a_value_between_two_usual_ones_is_new():
    values = np.repeat(10 * np.random.default_rng(1).integers(2, size=40), 50) + 0.1 * create_noise(
        2000
    )
    values[1525] = 5
    assert find_alarms(values)[-1] == 1525
    assert DETECTOR.kinds[fit_stream(values).kinds[1525] - 1] == "new-value"


def test_outliers_that_recur_in_gaussian_noise_are_still_found():
    values, indices = create_noise(5000), np.arange(400, 5000, 400)
    values[indices] = 9
    assert len(set(indices) & set(find_alarms(values))) >= 11


@pytest.mark.parametrize(
    ("generate", "max_alarms"),
    [
        (lambda rng: rng.normal(size=8000), 0.5),
        (lambda rng: rng.normal(size=8000) + create_wave(8000, rng.integers(10, 300)), 1.5),
        (lambda rng: rng.normal(size=8000) + 0.01 * np.arange(8000), 3),
        (lambda rng: rng.poisson(3, 8000), 2),
        (lambda rng: rng.standard_t(3, 8000), 10),
    ],
    ids=["gaussian", "seasonal", "trending", "counts", "heavy-tailed"],
)
def test_clean_series_raise_few_alarms(generate, max_alarms):
    rng = np.random.default_rng(11)
    assert np.mean([len(find_alarms(generate(rng))) for _ in range(6)]) <= max_alarms


@pytest.mark.parametrize(
    "values",
    [
        np.zeros(6000),
        np.full(6000, 0.1),
        0.1 * np.arange(6000),
        create_wave(6000, 24),
        create_wave(6000, 17.3),
    ],
    ids=["zero", "constant", "counter", "wave", "uneven-wave"],
)
def test_series_without_noise(values):
    assert [t for t in find_alarms(values) if t > 400] == []
    assert 5000 in find_alarms(values + 50 * (np.arange(6000) == 5000))


def test_an_isolated_spike_is_not_forecast_and_a_periodic_one_is():
    steps, values = np.arange(6000), create_wave(6000, 288, 100) + create_noise(6000)
    assert [t for t in find_alarms(values + 200 * (steps == 2000)) if t > 400] == [2000]
    assert max(find_alarms(values + 40 * (steps % 288 == 9))) < 2000


@pytest.mark.parametrize(("unit", "offset"), [(1e-60, 0), (1e60, 0), (-1, 0), (1, 1.7e9)])
def test_units_and_offset_change_nothing(unit, offset):
    values = create_wave(3000, 50) + create_noise(3000) + 8 * (np.arange(3000) > 2000)
    np.testing.assert_allclose(
        fit_stream(unit * values + offset).scores, fit_stream(values).scores, atol=0.01
    )


@pytest.mark.parametrize("size", [9999, -1e300])
@pytest.mark.parametrize("outliers", [np.s_[:1], np.s_[20:22], np.s_[500:501], np.s_[500:520]])
def test_gross_outliers_mask_no_later_anomaly(outliers, size):
    values = create_noise(2000)
    values[outliers], values[1500] = size, 9
    assert [t for t in find_alarms(values) if t > outliers.stop + DETECTOR.quiet] == [1500]


def test_a_huge_shift_is_one_alarm_and_hides_nothing():
    values = create_noise(3000) + 1e6 * (np.arange(3000) >= 1000) + 9 * (np.arange(3000) == 1500)
    assert find_alarms(values) == [1000, 1500]


def test_suppression_ends_on_timeout_or_a_higher_score():
    values = create_noise(2000)
    values[[1000, 1010, 1020, 1300]] = 10, -10, 60, -30
    assert find_alarms(values) == [1000, 1020, 1300]
    assert {1000, 1010, 1020, 1300} <= set(find_alarms(values, detector=distad.Surprise(quiet=0)))
    scores = fit_stream(values).scores
    assert scores[1010] > np.nanquantile(scores, 0.99)


@pytest.mark.parametrize(
    "steps",
    [
        np.r_[0:1500, 1530:3000],
        np.r_[0:1500, 96 * 10**6 + 30 : 96 * 10**6 + 1500],
        np.r_[0:1500, 1496:3000],
        np.r_[0:1500, 1499, 1499:3000],
    ],
    ids=["gap", "long-gap", "clocks-go-back", "repeats"],
)
def test_times_keep_the_phase(steps):
    values = 30 * np.sin(steps % 96 * np.pi / 48) + 0.3 * create_noise(len(steps))
    assert [t for t in find_alarms(values, steps * 15 * MINUTE) if t > 500] == []
    assert [t for t in find_alarms(values) if t > 500]


def test_uneven_times_are_ignored():
    values = create_wave(2000, 24) + create_noise(2000)
    times = np.random.default_rng(0).exponential(MINUTE, 2000).cumsum().astype(int)
    for clock in (times, np.zeros(2000, int)):
        np.testing.assert_array_equal(fit_stream(values, clock).scores, fit_stream(values).scores)


@pytest.mark.parametrize(
    ("values", "times", "message"),
    [([1, np.nan], None, "finite"), ([[1, 2]], None, "single metric"), ([1, 2], [0], "one time")],
)
def test_bad_input_leaves_the_state_unchanged(values, times, message):
    state = DETECTOR.start()
    with pytest.raises(distad.InputError, match=message):
        DETECTOR.advance(state, values, times)
    assert EncodedMessage(state).to_bytes() == EncodedMessage(DETECTOR.start()).to_bytes()


def test_nab(public_data):
    corpus, n_windows = nab.load_nab_corpus(public_data)
    series = corpus.groupby("file")["value"]
    baseline = series.transform(nab.score_windowed_gaussian)
    assert nab.compute_nab_score(corpus, n_windows, baseline >= 1) == pytest.approx(39.649523496)
    assert nab.find_best_nab_score(corpus, n_windows, baseline) == pytest.approx(39.649523496)
    flagged = series.transform(nab.score_stream, DETECTOR) > DETECTOR.limit
    assert nab.compute_nab_score(corpus, n_windows, flagged) >= 75
