"""Pooling steps into events."""

import pytest

from calibrant.engine.records import Resume
from calibrant.errors import Invalid
from tests.support.engine import START_TIME, MonitorDriver, build_rows


def build_steps(probs, event="e", **columns):
    return build_rows(event=[event] * len(probs), prob=probs, **columns)


def get_expected_frequencies(driver):
    return driver.total["class_frequencies"]["expected"]


@pytest.mark.parametrize(("pooling", "prob"), [("mean", 0.4), ("max", 0.7), ("last", 0.2)])
def test_steps_pool_to_mean_max_or_latest_ts(pooling, prob):
    driver = MonitorDriver(events={"pooling": pooling})
    driver.post_rows(build_steps([0.2, 0.7, 0.3], ts=[START_TIME + 2, START_TIME, START_TIME + 1]))
    driver.post_outcomes({"event": "e", "outcome": 1, "end": True})
    assert (driver.total["n"], driver.counts["scored"]) == (1, 3)
    assert get_expected_frequencies(driver)[1] == pytest.approx(prob)


def test_max_pooling_renormalises_classes():
    driver = MonitorDriver(events={"pooling": "max"})
    driver.post_rows(
        build_rows(event="ee", probs=[[0.8, 0.1, 0.1], [0.2, 0.6, 0.2]], outcome=[0, 0])
    )
    driver.flush()
    assert get_expected_frequencies(driver) == pytest.approx([0.5, 0.375, 0.125])


@pytest.mark.parametrize(
    ("logits", "temperature", "prob"), [([-2, 6], 2, 0.529), ([40, 40], 20, 0.8808)]
)
def test_temperature_applies_after_pooling(logits, temperature, prob):
    answers = MonitorDriver(temperature=temperature).request_answers(
        build_rows(event="ee", logit=logits)
    )
    assert answers[1]["prob"] == pytest.approx(prob, abs=5e-4)


@pytest.mark.parametrize(
    ("pooling", "outcomes", "outcome"),
    [
        ("max", [0, 1, 0], 1),
        ("last", [1, 1, 0], 0),
        ("mean", [1, 1, 0], 1),
        ("mean", [1, 0, None], 0),
        ("mean", [0, 1, None], 1),
    ],
)
def test_step_labels_pool_to_event_outcome(pooling, outcomes, outcome):
    driver = MonitorDriver(events={"pooling": pooling})
    driver.post_rows(build_steps([0.5] * 3, outcome=outcomes, end=[False, False, True]))
    assert driver.total["class_frequencies"]["observed"][outcome] == 1


def test_event_is_scored_only_when_closed_and_labelled():
    driver = MonitorDriver()
    driver.post_rows(
        build_steps([0.2], "open", outcome=[1]) + build_steps([0.2], "closed", end=[True])
    )
    assert (driver.counts["scored"], driver.counts["open_events"]) == (0, 1)
    driver.post_rows(build_steps([0.4], "closed"))
    driver.post_outcomes({"event": "closed", "outcome": 1})
    assert get_expected_frequencies(driver)[1] == pytest.approx(0.3)
    assert driver.post_rows(build_steps([0.9], "closed"))["late"] == 1
    assert driver.post_outcomes({"event": "closed", "outcome": 0})["conflicts"] == 1


def test_early_outcome_matches_event():
    driver = MonitorDriver()
    driver.post_outcomes({"event": "e", "outcome": 1})
    driver.post_rows(build_steps([0.2, 0.4], end=[False, True]))
    assert (driver.counts["scored"], driver.counts["unmatched_outcomes"]) == (2, 0)


@pytest.mark.parametrize(
    "key", [{"id": "abc"}, {"ts": [START_TIME, START_TIME + 1, START_TIME + 2]}]
)
def test_closed_event_waits_for_remaining_step_labels(key):
    driver = MonitorDriver()
    driver.post_rows(build_steps([0.9] * 3, end=[False, False, True], **key))
    driver.post_outcomes(build_rows(outcome=[0, 1, 1], **key))
    assert (driver.total["n"], driver.total["accuracy"], driver.counts["conflicts"]) == (1, 1, 0)


def test_partly_labelled_event_is_scored_at_event_timeout():
    driver = MonitorDriver()
    driver.post_rows(build_steps([0.2, 0.4], id="ab", end=[False, True]))
    driver.post_outcomes({"id": "a", "outcome": 1})
    driver.advance_clock(300)
    assert driver.counts["scored"] == 2
    assert driver.post_rows(build_steps([0.4], id="b"))["duplicates"] == 1


def test_event_timeout_excludes_downtime():
    driver = MonitorDriver(events={"timeout": "5m"})
    driver.post_rows(build_steps([0.2], outcome=[1]))
    driver.advance_clock(200)
    driver.post_rows(build_steps([0.2]))
    driver.now += 86_400
    driver.apply_record(Resume(time=driver.now))
    driver.advance_clock(299)
    assert driver.counts["open_events"] == 1
    driver.advance_clock(1)
    assert (driver.counts["open_events"], driver.counts["scored"]) == (0, 2)


def test_unpooled_steps_share_event_outcome():
    driver = MonitorDriver(events={"pooling": "none"})
    driver.post_rows(build_steps([0.2, 0.4]))
    driver.post_outcomes({"event": "e", "outcome": 1})
    driver.post_rows(build_steps([0.6]))
    driver.post_rows(build_steps([0.5, 0.5], "f", outcome=[None, 1], end=[False, True]))
    assert (driver.total["n"], driver.counts["late"]) == (5, 0)


def test_unpooled_steps_with_own_outcomes_do_not_share_last_outcome():
    driver = MonitorDriver(events={"pooling": "none"})
    driver.post_rows(build_steps([0.5] * 3, outcome=[0, None, 1], end=[False, False, True]))
    assert (driver.counts["scored"], driver.counts["pending"]) == (2, 1)


def test_numeric_span_waits_for_all_step_labels():
    driver = MonitorDriver(events={"every": "1m"})
    times = [START_TIME + second for second in (0, 30, 60)]
    driver.post_rows(build_rows(ts=times, point=[1.0, 3.0, 50.0]))
    driver.flush()
    driver.post_outcomes({"ts": times[0], "outcome": 2.0})
    driver.advance_clock(3_600)
    assert driver.total["n"] == 0
    driver.post_outcomes({"ts": times[1], "outcome": 6.0})
    assert (driver.total["n"], driver.total["bias"], driver.counts["pending"]) == (1, 2.0, 1)


def test_span_pools_steps_without_ts_across_event_timeouts():
    driver = MonitorDriver(events={"every": "1h"})
    for _ in range(12):
        driver.post_rows({"prob": 0.7, "outcome": 1})
        driver.advance_clock(600)
    driver.flush()
    assert (driver.total["n"], driver.counts["scored"]) == (2, 12)


def test_max_pooling_is_rejected_for_numeric_task():
    with pytest.raises(Invalid, match="mean or last"):
        MonitorDriver(events={"pooling": "max"}).post_rows({"point": 1.0})


@pytest.mark.parametrize("pooling", ["mean", "last"])
@pytest.mark.parametrize("is_inline", [True, False])
def test_unlabelled_steps_are_excluded_from_pooled_forecast(pooling, is_inline):
    driver = MonitorDriver(events={"pooling": pooling})
    rows = build_rows(
        event="eeee", ts=[START_TIME + n for n in range(4)], mean=[0, 10, 20, 30], std=[1] * 4
    )
    labels = [{"ts": START_TIME + n, "outcome": 10 * n + 0.5} for n in range(2)]
    if is_inline:
        rows[:2] = [row | label for row, label in zip(rows, labels, strict=False)]
    driver.post_rows(rows)
    if not is_inline:
        driver.post_outcomes(labels)
    driver.flush()
    assert (driver.total["bias"], driver.counts["scored"]) == (pytest.approx(0.5), 4)


def test_single_numeric_label_applies_to_whole_event():
    driver = MonitorDriver()
    driver.post_rows(
        build_rows(event="ee", mean=[0, 10], std=[1, 1], outcome=[None, 6], end=[False, True])
    )
    assert driver.total["bias"] == pytest.approx(1)


def test_unmatched_outcome_does_not_affect_pooling():
    driver = MonitorDriver()
    driver.post_outcomes({"source": "other", "ts": START_TIME, "outcome": 3})
    driver.post_rows(
        build_rows(event="ee", mean=[0, 10], std=[1, 1], outcome=[None, 6], end=[False, True])
    )
    assert driver.total["bias"] == pytest.approx(1)


def test_unpooled_outcome_by_id_with_end_matches_only_its_step():
    driver = MonitorDriver(events={"pooling": "none"})
    driver.post_rows(build_steps([0.9] * 3, id=range(3)))
    driver.post_outcomes(
        build_rows(id=[2, 1, 0], event="eee", outcome=[1, 0, 0], end=[True, False, False])
    )
    assert (driver.total["accuracy"], driver.counts["conflicts"]) == (pytest.approx(1 / 3), 0)


@pytest.mark.parametrize(("labelled_steps", "scored_count"), [([39_999], 40_000), ([0, 39_999], 2)])
def test_unpooled_log_resent_with_outcomes_scores_like_single_submission(
    labelled_steps, scored_count
):
    driver = MonitorDriver(events={"pooling": "none"})
    rows = build_steps([0.5] * 40_000, id=range(40_000))
    rows[-1]["end"] = True
    driver.post_rows(rows)
    for step in labelled_steps:
        rows[step]["outcome"] = 1
    driver.post_rows(rows)
    assert (driver.counts["scored"], driver.counts["duplicates"]) == (scored_count, 40_000)
