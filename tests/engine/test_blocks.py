"""The window, the total and the history."""

import numpy as np
import pytest
from sklearn.calibration import _TemperatureScaling

from calibrant.engine.report import history, queries
from calibrant.engine.score import sample
from calibrant.engine.score.blocks import HISTORY_CAPACITY
from calibrant.report import format_rfc3339
from tests.support.engine import START_TIME, MonitorDriver, build_rows, restore_snapshot

HOUR = 3_600


def build_hourly_rows(*hours, outcome=1):
    """Return one labelled row at each of `hours` after `START_TIME`."""
    return [{"ts": START_TIME + hour * HOUR, "prob": 0.8, "outcome": outcome} for hour in hours]


def test_window_holds_latest_blocks_including_partial_block():
    driver = MonitorDriver(window={"blocks": 3, "size": 10})
    driver.post_rows(
        build_hourly_rows(*range(-45, -25), outcome=0) + build_hourly_rows(*range(-25, 0))
    )
    report = driver.report
    assert (report["window"]["n"], report["window"]["accuracy"]) == (25, 1)
    assert report["total"]["n"] == 45
    assert report["span"] == {
        "from": format_rfc3339(START_TIME - 25 * HOUR),
        "to": format_rfc3339(START_TIME - HOUR),
    }


def test_late_unit_joins_its_time_block():
    driver = MonitorDriver(window={"blocks": 3, "every": "1h"})
    driver.post_rows(build_hourly_rows(-10, -1, -3, -1, -2, -4))
    assert (driver.report["window"]["n"], driver.total["n"]) == (4, 6)
    assert [block["scores"]["n"] for block in history.build_history(driver.monitor)] == [
        1,
        1,
        1,
        1,
        2,
    ]


@pytest.mark.parametrize("index", [0, 1, 3])
@pytest.mark.parametrize("hours_ahead", [72, 50_000])
def test_future_timestamp_neither_stalls_nor_empties_window(index, hours_ahead):
    driver, hours = MonitorDriver(window={"blocks": 3, "every": "1h"}), [-3, -2, -1]
    driver.post_rows(build_hourly_rows(*hours[:index], hours_ahead, *hours[index:]))
    assert driver.report["span"]["to"] == format_rfc3339(START_TIME - HOUR)
    assert (driver.report["window"]["n"], driver.total["n"]) == (3, 4)


@pytest.mark.parametrize("index", [0, 500, 1_000])
def test_missing_timestamp_does_not_move_window_during_backfill(index):
    driver = MonitorDriver(window={"blocks": 3, "every": "1h"})
    rows = build_hourly_rows(*np.linspace(-110, -100, 1_000, endpoint=False).tolist())
    driver.post_rows([*rows[:index], {"prob": 0.8, "outcome": 1}, *rows[index:]])
    assert (driver.report["window"]["n"], driver.total["n"]) == (300, 1_001)


def compute_expected_count(hours, block_count):
    return int((np.floor(hours) > np.floor(max(hours)) - block_count).sum())


@pytest.mark.parametrize("has_clock", [True, False])
@pytest.mark.parametrize("wrong_hour", [-200_000, -5_000, -880, -800, -1, 5, 50_000])
def test_wrong_timestamps_do_not_empty_window(wrong_hour, has_clock):
    driver = MonitorDriver(window={"blocks": 24, "every": "1h"})
    if not has_clock:
        driver.now = driver.monitor.time = 0.0
    hours = np.linspace(-940, -900, 400, endpoint=False)
    for start, stop, wrong_count in ((0, 5, 1), (5, 300, 1), (300, 350, 20), (350, 400, 1)):
        driver.post_rows(build_hourly_rows(*hours[start:stop].tolist()))
        assert driver.report["window"]["n"] == compute_expected_count(hours[:stop], 24)
        driver.post_rows(build_hourly_rows(wrong_hour))
        assert driver.report["window"]["n"] == compute_expected_count(hours[:stop], 24)
        if wrong_count > 1:
            driver.post_rows(build_hourly_rows(*[wrong_hour] * (wrong_count - 1)))
    assert driver.total["n"] == 423
    driver.deploy_calibration(temperature=2)
    assert driver.total["n"] == 0
    assert history.build_history(driver.monitor)[-1]["span"]["to"] == format_rfc3339(
        START_TIME + hours[-1] * HOUR
    )


@pytest.mark.parametrize("gap", [10, 500])
@pytest.mark.parametrize("count_after_gap", [2, 30, 300])
def test_window_advances_across_genuine_time_gap(gap, count_after_gap):
    driver = MonitorDriver(window={"blocks": 24, "every": "1h"})
    hours = np.r_[np.arange(-9_000, -8_570), np.arange(count_after_gap) - 8_570 + 10 * gap] / 10
    driver.post_rows(build_hourly_rows(*hours.tolist()))
    assert driver.report["window"]["n"] == compute_expected_count(hours, 24)


def test_one_unit_moves_window_if_record_time_confirms_gap():
    driver = MonitorDriver(window={"blocks": 3, "every": "1h"})
    driver.post_rows([{"prob": 0.8, "outcome": 1}] * 150)
    driver.advance_clock(100 * HOUR)
    driver.post_rows({"prob": 0.8, "outcome": 1})
    assert driver.report["window"]["n"] == 1


@pytest.mark.parametrize("order", ["weekly", "by_source", "descending", "shuffled"])
def test_window_of_backlog_ends_at_newest_unit(order):
    hours = np.arange(-900.0, -300)
    hours = {
        "weekly": hours * 168,
        "by_source": np.r_[hours[300:], hours],
        "descending": hours[::-1],
        "shuffled": np.random.default_rng(0).permutation(hours.repeat(3)),
    }[order]
    driver = MonitorDriver(window={"blocks": 24, "every": "1h"})
    driver.post_rows(build_hourly_rows(*hours.tolist()))
    assert driver.report["window"]["n"] == compute_expected_count(hours, 24)
    assert driver.total["n"] == len(hours)


def test_window_returns_from_a_confirmed_wrong_time():
    driver = MonitorDriver(window={"blocks": 3, "every": "1h"})
    driver.post_rows(build_hourly_rows(*[-500] * 140, *[-1] * 60, *[-499] * 6_100))
    assert driver.report["span"]["to"] == format_rfc3339(START_TIME - 499 * HOUR)
    assert (driver.report["window"]["n"], driver.total["n"]) == (100, 6_300)


def test_scattered_wrong_timestamps_take_bounded_space():
    hours = np.linspace(-90_000, -89_990, 8_000, endpoint=False)
    hours[2::4] = np.random.default_rng(0).uniform(-80_000, 0, 2_000)
    drivers = [MonitorDriver(window={"blocks": 24, "every": "1h"}) for _ in range(2)]
    for driver, batch_count in zip(drivers, (1, 37), strict=True):
        for batch in np.array_split(hours, batch_count):
            driver.post_rows(build_hourly_rows(*batch.tolist()))
        assert driver.monitor.dump_state()["scores"]["blocks"]["state"]["row_count"] < 320
    assert drivers[0].report == drivers[1].report
    assert (driver.report["window"]["n"], driver.total["n"]) == (6_000, 8_000)


def test_history_covers_all_units_in_bounded_space():
    driver = MonitorDriver(window={"blocks": 2, "size": 1})
    driver.post_rows(build_hourly_rows(*range(-5_000, 0)))
    blocks = history.build_history(driver.monitor)
    sizes = [block["scores"]["n"] for block in blocks]
    assert len(blocks) <= HISTORY_CAPACITY + 2
    assert [block["first_unit"] for block in blocks] == np.cumsum([0, *sizes[:-1]]).tolist()
    assert sum(sizes) == 5_000
    assert history.build_history(driver.monitor, 2) == blocks[-2:]


def test_deploy_resets_window_and_total_but_keeps_history():
    driver = MonitorDriver()
    driver.post_rows(build_hourly_rows(*range(-150, -10)))
    driver.deploy_calibration(temperature=2)
    driver.post_rows(build_hourly_rows(-1))
    assert (driver.report["window"]["n"], driver.total["n"]) == (1, 1)
    assert driver.report["settings"]["temperature"] == 2
    blocks = history.build_history(driver.monitor)
    assert [(b["scores"]["n"], b["deployed"]) for b in blocks] == [(100, 1), (40, 1), (1, 2)]


def test_changing_window_settings_keeps_total():
    driver = MonitorDriver()
    driver.post_rows(build_hourly_rows(-3, -2))
    driver.patch_settings(window={"every": "1h"})
    driver.post_rows(build_hourly_rows(-1))
    assert (driver.report["window"]["n"], driver.total["n"]) == (1, 3)


@pytest.mark.parametrize("window", [{"blocks": 2, "size": 300}, {"blocks": 2, "every": "1h"}])
def test_each_period_has_its_own_best_factor(window):
    rng, factors = np.random.default_rng(0), np.repeat([3.35, 0.86, 1.02, 2.43], 300)
    ts = START_TIME - 4 * HOUR + 12 * np.arange(1_200)
    z, x = rng.normal(0, factors), rng.normal(0, 3, 1_200)
    y = (rng.logistic(size=1_200) < x / factors).astype(int)
    periods = np.arange(1_200).reshape(4, 300)
    scales = [np.sqrt(np.mean(z[i] ** 2)) for i in periods]
    temperatures = [1 / _TemperatureScaling().fit(np.c_[0 * x, x][i], y[i]).beta_ for i in periods]
    for name, columns, expected in (
        ("best_scale", {"mean": 0 * z, "std": 0 * z + 1, "outcome": z}, scales),
        ("best_temperature", {"logit": x, "outcome": y}, temperatures),
    ):
        driver = MonitorDriver(window=window)
        driver.post_rows(build_rows(ts=ts, **columns))
        for blocks in (history.build_history(driver.monitor), history.build_trend(driver.monitor)):
            assert [block["scores"][name] for block in blocks] == pytest.approx(expected, abs=1e-4)


def test_thinned_history_samples_every_source_or_gives_null(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_UNIT_COUNT", 2_000)
    scale = np.repeat([1.0, 3.0], 6_000) * np.tile([1, 3], 6_000)
    y = np.random.default_rng(0).normal(0, scale)
    driver = MonitorDriver(window={"blocks": 2})
    driver.post_rows(build_rows(mean=0 * y, std=0 * y + 1, outcome=y))
    trend = [block["scores"]["best_scale"] for block in history.build_trend(driver.monitor, 4)]
    assert trend == pytest.approx(np.sqrt(np.mean(y.reshape(4, -1) ** 2, axis=1)), rel=0.12)
    blocks = [block["scores"]["best_scale"] for block in history.build_history(driver.monitor, 3)]
    assert blocks == [
        None,
        *(pytest.approx(np.sqrt(np.mean(z**2))) for z in y.reshape(-1, 100)[-2:]),
    ]


def test_query_during_snapshot_write_loses_no_block():
    driver = MonitorDriver(window={"blocks": 2, "size": 10})
    driver.post_rows(build_hourly_rows(*range(-200, 0)))
    state = driver.monitor.dump_state()
    queries.build_summary(driver.monitor)
    restored = restore_snapshot(state)
    assert sum(block["scores"]["n"] for block in history.build_history(restored)) == 200
    assert queries.build_report(restored) == driver.report
