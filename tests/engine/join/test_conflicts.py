"""Keys that contradict each other, and outcomes that match nothing."""

import numpy as np
import pytest

from tests.support.engine import START_TIME, MonitorDriver, build_rows

LAST_YEAR = START_TIME - 365 * 86_400 + 60
HOURS = LAST_YEAR + 3_600 * np.arange(200)


def post_both(predictions, outcomes, *, is_outcome_first=False):
    driver = MonitorDriver()
    posts = [(predictions, "predictions"), (outcomes, "outcomes")]
    for rows, kind in reversed(posts) if is_outcome_first else posts:
        driver.post_rows(rows, kind)
    return driver


def build_forecasts(ts, **keys):
    return build_rows(ts=ts, point=range(len(ts)), **keys)


def build_readings(ts, **keys):
    return build_rows(ts=ts, outcome=range(len(ts)), **keys)


def get_summary(driver):
    (alert,) = (alert for alert in driver.report["alerts"] if alert["status"] == "firing")
    assert (alert["kind"], driver.report["state"]) == ("unscored", "firing")
    return alert["summary"]


@pytest.mark.parametrize(
    ("columns", "conflict_count"),
    [
        ({"horizon": [1, 2], "outcome": [5, 8]}, 1),
        ({"horizon": [1, 2], "outcome": [5, 8], "id": "ab"}, 1),
        ({"horizon": [1, 2, 3], "outcome": [5, 5, 5]}, 0),
        ({"outcome": [5, 8]}, 0),
        ({"horizon": [1, 2], "outcome": [5, 8], "source": "ab"}, 0),
        ({"horizon": [1, 2, 1, 2], "outcome": [5, 5, 8, 8]}, 0),
    ],
)
def test_inline_outcomes_conflict_only_between_horizons(columns, conflict_count):
    driver, outcomes = MonitorDriver(), columns["outcome"]
    rows = build_rows(ts=[START_TIME] * len(outcomes), point=[0] * len(outcomes), **columns)
    receipt = driver.post_rows(rows)
    assert receipt["conflicts"] == driver.counts["conflicts"] == conflict_count
    assert receipt["accepted"] == driver.counts["scored"] == len(outcomes)
    assert driver.total["bias"] == pytest.approx(np.mean(outcomes))


def test_inline_outcome_conflicts_with_reading_at_its_ts():
    forecast = {"ts": START_TIME, "horizon": 1, "point": 0}
    driver = post_both([forecast], [{"ts": START_TIME, "outcome": 5}])
    assert driver.post_rows(forecast | {"horizon": 2, "outcome": 8})["conflicts"] == 1


@pytest.mark.parametrize("is_outcome_first", [False, True])
@pytest.mark.parametrize("offset", [-70, -1, 1, 70])
def test_misnumbered_files_are_not_joined(offset, is_outcome_first):
    driver = post_both(
        build_forecasts(HOURS[:100], id=range(100)),
        build_readings(HOURS[:100] + 3_600 * offset, id=range(100)),
        is_outcome_first=is_outcome_first,
    )
    counts = driver.counts
    assert (counts["scored"], counts["conflicts"], counts["unmatched_outcomes"]) == (0, 100, 0)
    assert "leave out id" in get_summary(driver)
    assert "match no prediction" not in get_summary(driver)
    driver.post_outcomes(build_readings(HOURS[:100]))
    assert (driver.total["n"], driver.total["mae"], driver.list_firing_kinds()) == (100, 0, [])


@pytest.mark.parametrize("is_outcome_first", [False, True])
def test_numbered_files_join_only_up_to_a_missing_row(is_outcome_first):
    driver = post_both(
        build_forecasts(HOURS[:9], id=range(9)),
        build_readings(np.delete(HOURS[:9], 4), id=range(8)),
        is_outcome_first=is_outcome_first,
    )
    assert (driver.counts["scored"], driver.counts["conflicts"]) == (4, 4)


def test_numbered_forecasts_at_two_horizons_conflict_with_numbered_readings():
    forecasts = build_forecasts(HOURS[:10].repeat(2), id=range(20), horizon=[1, 2] * 10)
    driver = post_both(forecasts, build_readings(HOURS[:10], id=range(10)))
    assert (driver.counts["scored"], driver.counts["conflicts"]) == (1, 9)


@pytest.mark.parametrize(
    ("ids", "prediction_ts", "outcome_ts", "is_outcome_first"),
    [
        pytest.param(range(200), HOURS, HOURS + 95, False, id="soon after"),
        pytest.param(range(200), HOURS[:20].repeat(10), HOURS[2:22].repeat(10), False, id="coarse"),
        pytest.param(range(200), HOURS + 0.25, HOURS, True, id="rounded"),
        pytest.param([f"order-{n}" for n in range(200)], HOURS, HOURS + 7_200, False, id="named"),
        pytest.param([f"order-{n}" for n in range(200)], HOURS, HOURS + 7_200, True, id="early"),
        pytest.param([f"c{n}" for n in range(200)], HOURS, HOURS - HOURS % 86_400, True, id="date"),
    ],
)
def test_time_of_confirmation_is_no_conflict(ids, prediction_ts, outcome_ts, is_outcome_first):
    driver = post_both(
        build_forecasts(prediction_ts, id=ids),
        build_readings(outcome_ts, id=ids),
        is_outcome_first=is_outcome_first,
    )
    assert (driver.total["n"], driver.total["mae"], driver.counts["conflicts"]) == (200, 0, 0)


def test_established_confirmations_may_coincide_with_a_prediction_or_come_first():
    outcome_ts = HOURS[:4] + np.array([95, 95, 3_600, 95])
    driver = post_both(
        build_forecasts(HOURS[:4], id=range(4)), build_readings(outcome_ts, id=range(4))
    )
    driver.post_outcomes({"id": 4, "ts": START_TIME + 95, "outcome": 4})
    driver.post_rows({"id": 4, "ts": START_TIME, "point": 4})
    assert (driver.counts["scored"], driver.counts["conflicts"]) == (5, 0)


def test_outcome_ts_is_not_compared_with_arrival_time():
    driver = post_both([{"id": 1, "point": 0}], [{"id": 1, "ts": LAST_YEAR, "outcome": 1}])
    assert driver.counts["scored"] == 1


@pytest.mark.parametrize("is_outcome_first", [False, True])
def test_outcomes_dated_before_every_forecast_raise_unscored(is_outcome_first):
    driver = post_both(
        build_forecasts(HOURS), build_readings(HOURS - 1e7), is_outcome_first=is_outcome_first
    )
    if is_outcome_first:
        driver.advance_clock(driver.monitor.get_next_deadline() - driver.now)
    assert driver.now < START_TIME + 60
    assert "no ts matched" in get_summary(driver)


@pytest.mark.parametrize(("month_count", "is_flushed"), [(2, True), (12, False)])
def test_month_ends_against_month_starts_raise_unscored(month_count, is_flushed):
    starts = np.arange(month_count + 1) + np.datetime64("2024-01")
    starts = starts.astype("datetime64[D]")
    driver = post_both(
        build_forecasts((starts[1:] - np.timedelta64(1, "D")).astype(str)),
        build_readings(starts[:-1].astype(str)),
    )
    driver.flush() if is_flushed else driver.advance_clock(30)
    assert "no ts matched" in get_summary(driver)


def test_current_readings_before_first_forecast_raise_no_alert():
    readings = build_readings(START_TIME - np.arange(200))
    driver = post_both(build_forecasts(START_TIME + 86_400 + np.arange(200)), readings)
    driver.advance_clock(3_600)
    assert driver.report["alerts"] == []


@pytest.mark.parametrize("is_outcome_first", [False, True])
@pytest.mark.parametrize("delays", [(5, 60), (-3, 0)], ids=["confirmed later", "clock skew"])
def test_live_confirmations_of_numbered_rows_at_one_hertz_are_joined(delays, is_outcome_first):
    ts = START_TIME - 200 + np.arange(200)
    outcome_ts = ts + np.random.default_rng(0).integers(*delays, 200)
    driver = post_both(
        build_forecasts(ts, id=range(200)),
        build_readings(outcome_ts, id=range(200)),
        is_outcome_first=is_outcome_first,
    )
    assert (driver.total["n"], driver.total["mae"], driver.counts["conflicts"]) == (200, 0, 0)


def test_live_confirmations_before_the_target_time_are_joined():
    driver = MonitorDriver()
    driver.post_rows(build_forecasts(START_TIME + 86_400 + 60 * np.arange(50), id=range(50)))
    driver.advance_clock(7_200)
    driver.post_outcomes(build_readings(driver.now - 7 * np.arange(50), id=range(50)))
    assert (driver.total["n"], driver.counts["conflicts"]) == (50, 0)


def test_live_readings_that_are_numbered_like_the_forecasts_conflict():
    driver, ts = MonitorDriver(), START_TIME + 3_600 * np.arange(1, 26)
    driver.post_rows(build_forecasts(ts[:-1], id=range(24)))
    driver.advance_clock(25 * 3_600)
    driver.post_outcomes(build_readings(ts[1:], id=range(24)))
    assert (driver.counts["scored"], driver.counts["conflicts"]) == (0, 24)


@pytest.mark.parametrize("is_outcome_first", [False, True])
def test_named_outcomes_before_the_target_time_are_joined(is_outcome_first):
    ids = [f"parcel-{n}" for n in range(200)]
    driver = post_both(
        build_forecasts(HOURS, id=ids),
        build_readings(HOURS + np.random.default_rng(0).normal(0, 9_000, 200).round(), id=ids),
        is_outcome_first=is_outcome_first,
    )
    assert (driver.total["n"], driver.total["mae"], driver.counts["conflicts"]) == (200, 0, 0)


def test_named_outcomes_with_the_ts_of_an_earlier_prediction_conflict():
    ids = [f"row-{n}" for n in range(50)]
    driver = post_both(build_forecasts(HOURS[:50], id=ids), build_readings(HOURS[:49], id=ids[1:]))
    assert (driver.counts["scored"], driver.counts["conflicts"]) == (0, 49)


def test_readings_each_minute_between_hourly_forecasts_raise_no_alert():
    driver = MonitorDriver()
    driver.post_rows(build_forecasts(START_TIME + 3_600 * np.arange(48)))
    for _ in range(130):
        driver.advance_clock(60)
        driver.post_outcomes({"ts": driver.now, "outcome": 1})
    assert (driver.counts["scored"], driver.report["alerts"]) == (2, [])


@pytest.mark.parametrize("is_outcome_first", [False, True])
@pytest.mark.parametrize(("last_age_days", "alert_count"), [(0, 0), (365, 1)])
def test_history_of_readings_raises_unscored_unless_it_reaches_the_present(
    last_age_days, alert_count, is_outcome_first
):
    driver = post_both(
        build_forecasts(START_TIME + 3_600 * np.arange(1, 200)),
        build_readings(START_TIME - 86_400 * last_age_days + 3_600 * np.arange(-2_000, 0)),
        is_outcome_first=is_outcome_first,
    )
    driver.advance_clock(60)
    assert len(driver.report["alerts"]) == alert_count
