"""The join's memory limit, and the work that repeated keys cause."""

import sys

import numpy as np
import pytest

from calibrant.engine.join.capacity import compute_max_lengths, compute_next_length
from calibrant.engine.join.join import Join
from calibrant.engine.join.segments import MAX_SEGMENTS
from calibrant.engine.join.shared_keys import MAX_CORRECTIONS, MAX_SMALL_GROUP
from tests.support.engine import START_TIME, MonitorDriver, build_rows

MAX_BYTES = 2**20
LOGITS = [0.0] * 100
ROW_COUNT = 2_000


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(Join, "max_bytes", MAX_BYTES)
    return MonitorDriver()


def count_bytes(driver):
    """Return the size of the join's arrays, without the key history, which has its own limit."""
    state = driver.monitor.join.dump_state()
    return sum(
        getattr(array, "nbytes", 0) for name, array in state.items() if "history" not in name
    )


def build_predictions(**keys):
    return build_rows(logits=[LOGITS] * ROW_COUNT, **keys)


def build_outcomes(ids):
    return build_rows(id=ids, outcome=[n % 100 for n in ids])


@pytest.mark.parametrize("key", ["id", "event"])
def test_oldest_units_expire_at_byte_limit_also_after_restart(driver, key):
    for start in (0, ROW_COUNT):
        driver.post_rows(build_predictions(**{key: range(start, start + ROW_COUNT)}))
        assert 0.3 * MAX_BYTES < count_bytes(driver) <= MAX_BYTES
        driver.reload_from_snapshot()
    counts = driver.counts
    assert counts["expired"] == 2 * ROW_COUNT - counts["pending"] > ROW_COUNT
    assert driver.list_firing_kinds() == ["unscored"]
    pending = range(counts["expired"], 2 * ROW_COUNT)
    driver.post_outcomes([{key: n, "outcome": n % 100, "end": True} for n in pending])
    assert (driver.counts["scored"], driver.list_firing_kinds()) == (len(pending), [])


def test_all_kinds_of_entry_share_byte_limit(driver):
    keys = np.arange(ROW_COUNT)
    driver.post_rows(build_predictions(id=keys, event=keys // 5, ts=START_TIME + keys))
    driver.post_outcomes(build_outcomes(range(ROW_COUNT, 2 * ROW_COUNT)))
    driver.post_rows(build_predictions(id=keys + 2 * ROW_COUNT))
    assert 0.9 * MAX_BYTES < count_bytes(driver) <= MAX_BYTES
    join = driver.monitor.join
    assert (len(join.entries), len(join.events)) == compute_max_lengths(MAX_BYTES, 100, 100)


def test_unpooled_event_ends_at_byte_limit(driver):
    driver.patch_settings(events={"pooling": "none"})
    rows = build_predictions(event=[7] * ROW_COUNT)
    driver.post_rows([*rows, rows[0] | {"outcome": 1, "end": True}])
    assert (driver.counts["pending"], driver.counts["scored"] > 700) == (0, True)


def count_state_bytes(state):
    if isinstance(state, dict | list):
        items = state.values() if isinstance(state, dict) else state
        return sys.getsizeof(state) + sum(map(count_state_bytes, items))
    return state.nbytes if isinstance(state, np.ndarray) else sys.getsizeof(state)


def test_costliest_segments_stay_within_stated_bytes_and_later_ones_are_scored():
    driver = MonitorDriver(coverage=0.999, alerts={"tolerance": 2})
    row = {"logits": [0] * 10, "outcome": 1, "segment": "s" * 256, "horizon": "h" * 256}
    driver.post_rows([row | {"source": f"{n:0256}"} for n in range(MAX_SEGMENTS + 2_000)])
    assert driver.counts["scored"] == MAX_SEGMENTS + 2_000
    assert count_state_bytes(driver.monitor.dump_state()) <= 256 * 2**20


def test_steps_and_early_outcomes_beyond_limit_expire_no_unit(driver):
    driver.post_rows(build_predictions(id=range(ROW_COUNT), event=[7] * ROW_COUNT))
    driver.post_outcomes(build_outcomes(range(ROW_COUNT, 2 * ROW_COUNT)))
    driver.post_outcomes({"event": 7, "outcome": 1, "end": True})
    assert count_bytes(driver) <= MAX_BYTES
    assert (driver.counts["scored"], driver.counts["expired"]) == (ROW_COUNT, 0)


def test_held_units_are_released_before_any_unit_expires(driver):
    driver.post_rows({"id": "first", "logits": LOGITS})
    driver.post_rows(
        [{"event": n, "logits": LOGITS, "outcome": n % 9, "end": True} for n in range(99)]
    )
    assert (driver.monitor.detectors.released_count, driver.counts["expired"]) == (99, 0)


def test_outcomes_before_first_wide_prediction_keep_the_latest_that_fit(driver):
    driver.post_outcomes(build_outcomes(range(ROW_COUNT)))
    driver.post_rows([{"id": n, "logits": LOGITS} for n in range(ROW_COUNT - 600, ROW_COUNT)])
    assert count_bytes(driver) <= MAX_BYTES
    assert (driver.counts["scored"], driver.counts["unmatched_outcomes"]) == (600, ROW_COUNT - 600)


@pytest.mark.parametrize("usual_length", [10, 400, 600, 5_000])
def test_array_and_its_copy_fit_in_limit_while_growing(usual_length):
    length = 5
    while length < 1_000:
        assert 2 * length <= 1_000
        length = compute_next_length(length, length + 1, 1_000, usual_length)
    assert length == 1_000


@pytest.mark.parametrize(
    ("match_count", "accepted_count"),
    [(MAX_SMALL_GROUP, 100), (MAX_SMALL_GROUP + 1, 1 + MAX_CORRECTIONS)],
)
def test_corrections_of_outcome_with_many_matches_are_limited(match_count, accepted_count):
    driver = MonitorDriver(outcomes={"default": 0, "timeout": "1h"})
    driver.post_rows([{"ts": START_TIME, "point": 0}] * match_count)
    receipt = driver.post_outcomes([{"ts": START_TIME, "outcome": n + 1} for n in range(100)])
    assert (receipt["accepted"], receipt["conflicts"]) == (accepted_count, 100 - accepted_count)
    assert driver.post_outcomes({"ts": START_TIME, "outcome": accepted_count})["duplicates"] == 1
    driver.advance_clock(3_600)
    assert (driver.total["n"], driver.total["bias"]) == (match_count, accepted_count)


def test_shared_outcome_reaches_matches_behind_those_that_have_it():
    driver = MonitorDriver(outcomes={"default": 0, "timeout": "1h"})
    driver.post_rows(build_rows(ts=[START_TIME] * 5, point=[0] * 5, outcome=[7, None, 7, 2, 7]))
    driver.post_outcomes({"ts": START_TIME, "outcome": 7})
    driver.advance_clock(3_600)
    assert driver.total["bias"] == 7


def test_shared_outcome_labels_steps_of_open_and_closed_events():
    driver, steps = MonitorDriver(), np.arange(40)
    is_end = (steps >= 20) & (steps % 2 == 0)
    driver.post_rows(build_rows(event=steps % 20, ts=[START_TIME] * 40, point=[0] * 40, end=is_end))
    driver.post_outcomes({"ts": START_TIME, "outcome": 7})
    assert driver.counts["scored"] == 20
    driver.flush()
    assert (driver.total["n"], driver.total["bias"]) == (20, 7)
