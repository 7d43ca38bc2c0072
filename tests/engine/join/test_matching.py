"""Matching outcomes to predictions."""

import pytest

from calibrant.errors import Invalid
from tests.support.engine import START_TIME, MonitorDriver, build_rows


def get_nonzero_counts(driver):
    return {name: count for name, count in driver.counts.items() if count}


@pytest.mark.parametrize("key", [{"id": "a"}, {"ts": START_TIME}, {"source": "s", "id": 7}])
@pytest.mark.parametrize("is_outcome_first", [False, True])
def test_match_is_independent_of_arrival_order(key, is_outcome_first):
    driver = MonitorDriver()
    if is_outcome_first:
        assert driver.post_outcomes({**key, "outcome": 1})["unmatched"] == 1
    driver.post_rows({**key, "prob": 0.8})
    if not is_outcome_first:
        assert get_nonzero_counts(driver) == {"predictions": 1, "pending": 1}
        driver.post_outcomes({**key, "outcome": 1})
    assert get_nonzero_counts(driver) == {"predictions": 1, "scored": 1}
    assert driver.total["brier"] == pytest.approx(0.04)


def test_keys_compare_as_text_and_are_scoped_to_source():
    driver = MonitorDriver()
    driver.post_rows([{"source": "a", "id": 7, "prob": 0.8}, {"source": "b", "id": 7, "prob": 0.1}])
    assert driver.post_outcomes({"source": "a", "id": "007", "outcome": 1})["unmatched"] == 1
    driver.post_outcomes({"source": "a", "id": "7", "outcome": 1})
    assert driver.total["brier"] == pytest.approx(0.04)
    assert driver.counts["pending"] == 1


def test_time_key_matches_every_horizon_of_its_segment_including_later_predictions():
    driver = MonitorDriver()
    driver.post_rows(
        build_rows(ts=[START_TIME] * 3, segment="xxy", horizon=[1, 2, 1], point=[1.0, 2.0, 9.0])
    )
    driver.post_outcomes({"ts": START_TIME, "segment": "x", "outcome": 3.0})
    driver.post_rows({"ts": START_TIME, "segment": "x", "horizon": 3, "point": 3.0})
    assert (driver.counts["scored"], driver.counts["pending"]) == (3, 1)
    assert driver.total["bias"] == pytest.approx(1.0)


def test_shared_outcome_resumes_across_transition_batches():
    driver = MonitorDriver()
    driver.post_rows([{"ts": START_TIME, "prob": 0.5}] * 20_000)
    assert driver.post_outcomes({"ts": START_TIME, "outcome": 1})["accepted"] == 1
    assert get_nonzero_counts(driver) == {"predictions": 20_000, "scored": 20_000}


def test_inline_outcome_does_not_match_other_rows_with_same_ts():
    driver = MonitorDriver()
    driver.post_rows(
        [{"ts": START_TIME, "prob": 0.5}, {"ts": START_TIME, "prob": 0.5, "outcome": 1}]
    )
    assert (driver.counts["scored"], driver.counts["pending"]) == (1, 1)


@pytest.mark.parametrize("is_scored", [False, True])
def test_repeated_id_is_answered_but_not_scored_again(is_scored):
    driver = MonitorDriver()
    driver.post_rows({"id": "a", "prob": 0.8})
    if is_scored:
        driver.post_outcomes({"id": "a", "outcome": 1})
    receipt = driver.post_rows([{"id": "a", "prob": 0.8}, {"id": "a", "prob": 0.3}], answer=True)
    assert (receipt["accepted"], receipt["duplicates"], receipt["conflicts"]) == (0, 1, 1)
    assert len(receipt["answers"]) == 2
    driver.post_outcomes({"id": "a", "outcome": 1})
    assert driver.counts["predictions"] == 1
    assert driver.total["brier"] == pytest.approx(0.04)


def test_latest_outcome_wins_until_unit_is_scored():
    driver = MonitorDriver()
    driver.post_outcomes([{"id": "a", "outcome": 0}, {"id": "a", "outcome": 1}])
    driver.post_rows({"id": "a", "prob": 0.8})
    receipt = driver.post_outcomes([{"id": "a", "outcome": 1}, {"id": "a", "outcome": 0}])
    assert (receipt["duplicates"], receipt["conflicts"]) == (1, 1)
    assert driver.total["accuracy"] == 1


def test_early_outcome_outside_class_range_is_discarded():
    driver = MonitorDriver()
    driver.post_outcomes({"id": "a", "outcome": 5})
    driver.post_rows({"id": "a", "prob": 0.8})
    assert get_nonzero_counts(driver) == {"predictions": 1, "pending": 1, "unmatched_outcomes": 1}


def test_early_outcome_is_remapped_to_numeric_class_name():
    driver = MonitorDriver()
    driver.post_outcomes({"id": "a", "outcome": 1})
    driver.post_rows({"id": "a", "prob_1": 0.2, "prob_2": 0.7, "prob_3": 0.1})
    assert driver.total["class_frequencies"]["observed"] == [1, 0, 0]


def test_predictions_and_early_outcomes_expire_at_timeout():
    driver = MonitorDriver(outcomes={"timeout": "1h"})
    driver.post_rows({"id": "a", "prob": 0.8})
    driver.post_outcomes({"id": "b", "outcome": 1})
    assert driver.monitor.get_next_deadline() == pytest.approx(START_TIME + 3600, abs=0.01)
    driver.advance_clock(3599)
    assert driver.counts["pending"] == 1
    driver.advance_clock(1)
    assert driver.post_outcomes({"id": "a", "outcome": 1})["unmatched"] == 1
    driver.post_rows({"id": "b", "prob": 0.8})
    assert get_nonzero_counts(driver) == {
        "predictions": 2,
        "expired": 1,
        "pending": 1,
        "unmatched_outcomes": 2,
    }


def test_oldest_units_expire_beyond_max_pending():
    driver = MonitorDriver(outcomes={"max_pending": 3})
    driver.post_rows(build_rows(id=range(5), prob=[0.5] * 5))
    assert driver.list_firing_kinds() == ["unscored"]
    assert driver.post_outcomes(build_rows(id=range(5), outcome=[1] * 5))["unmatched"] == 2
    assert (driver.counts["scored"], driver.counts["expired"]) == (3, 2)
    assert driver.list_firing_kinds() == []


def test_default_outcome_defers_all_scoring_to_timeout():
    driver = MonitorDriver(classes=["ok", "fall"], outcomes={"timeout": "1h", "default": "ok"})
    driver.post_rows(build_rows(id="abc", prob=[0.9, 0.1, 0.9], outcome=[None, None, "fall"]))
    driver.post_outcomes([{"id": "a", "outcome": "ok"}, {"id": "a", "outcome": "fall"}])
    assert driver.counts["scored"] == 0
    driver.advance_clock(3600)
    assert (driver.total["n"], driver.total["accuracy"]) == (3, 1)


def test_default_outcome_must_be_a_class():
    with pytest.raises(Invalid, match=r"outcomes\.default"):
        MonitorDriver(classes=["ok", "fall"], outcomes={"default": "fine"})
    driver = MonitorDriver(outcomes={"default": "fine"})
    with pytest.raises(Invalid, match=r"outcomes\.default"):
        driver.post_rows({"prob": 0.5})


def test_id_history_evicts_oldest_keys():
    driver = MonitorDriver()
    for start in range(0, 600_000, 200_000):
        driver.post_rows(
            [{"id": i, "prob": 0.5, "outcome": i % 2} for i in range(start, start + 200_000)]
        )
    receipt = driver.post_rows([{"id": i, "prob": 0.5} for i in (100_000, 99_999)])
    assert (receipt["duplicates"], receipt["accepted"]) == (1, 1)


def test_segments_beyond_limit_share_overflow_index():
    driver = MonitorDriver()
    driver.post_rows([{"source": i, "prob": 0.5, "outcome": i % 2} for i in range(10_005)])
    segments = driver.monitor.join.segments
    assert len(segments) == 10_001
    assert [segments.get_label(i) for i in (9_999, 10_000)] == [
        {"source": "9999"},
        {"segment": "other"},
    ]


def test_duplicate_supplies_missing_outcome():
    driver = MonitorDriver()
    driver.post_rows(build_rows(id=[1, 2], prob=[0.7, 0.7]))
    receipt = driver.post_rows(build_rows(id=[1, 2], prob=[0.7, 0.6], outcome=[1, 1]))
    assert (receipt["duplicates"], receipt["conflicts"]) == (1, 1)
    assert [driver.counts[name] for name in ("predictions", "scored", "pending")] == [2, 1, 1]


def test_latest_outcome_wins_across_key_kinds():
    driver = MonitorDriver(outcomes={"default": 0, "timeout": "1h"})
    driver.post_rows({"id": 1, "ts": START_TIME, "prob": 0.9})
    by_time = {"ts": START_TIME, "outcome": 1}
    assert (
        driver.post_outcomes([by_time, {"id": 1, "outcome": 0}, by_time, by_time])["duplicates"]
        == 1
    )
    driver.advance_clock(3_601)
    assert driver.total["accuracy"] == 1
