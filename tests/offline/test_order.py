import json
import random

import pytest

from calibrant.formats import files
from calibrant.formats.batches import concatenate_rows
from calibrant.offline.log import LogFile
from calibrant.offline.order import OrderedLog, UnsortedLogError
from calibrant.settings import Settings
from tests.support.tables import rows_to_dict


@pytest.fixture
def write_log(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 200)

    def write(rows, kind="predictions"):
        path = tmp_path / f"{kind}.ndjson"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return LogFile(path, kind)

    return write


def read_stream(stream, **settings):
    return rows_to_dict(
        concatenate_rows(
            list(stream.read_chunks(Settings.parse_mapping({"ts_format": "s", **settings}), None))
        )
    )


def test_sort_is_stable_and_untimed_row_follows_previous_row(write_log):
    times = [None, 5, None, 3, 5, 3, 4]
    stream = OrderedLog(write_log([{"point": n, "ts": ts} for n, ts in enumerate(times)]))
    with pytest.raises(UnsortedLogError):
        read_stream(stream)
    assert read_stream(stream.enable_sorting())["values"] == [[n] for n in (0, 3, 5, 6, 1, 2, 4)]


def test_each_event_and_span_ends_on_its_last_row(write_log):
    rng = random.Random(0)
    rows = [
        {"point": 0, "ts": n, "source": rng.choice(["a", "a1"]), "event": rng.choice([1, 11, None])}
        for n in range(200)
    ]
    rows[:20] = [row | {"event": None} for row in rows[:20]]
    for every in (None, 30):
        last = {
            (row["source"], row["event"] or f"span {n // 30}"): n
            for n, row in enumerate(rows)
            if row["event"] or every
        }
        ends = read_stream(OrderedLog(write_log(rows)), events={"every": every})["end"]
        assert [n for n, end in enumerate(ends) if end] == sorted(last.values())


@pytest.mark.parametrize("delay", [1, 7, 500])
def test_outcome_follows_prediction_by_delay_rows(write_log, delay):
    rows = [{"point": n, "outcome": n if n % 5 else None} for n in range(60)]
    actual = read_stream(OrderedLog(write_log(rows), outcome_delay=delay))
    pending = {}
    for [point], outcome, id_ in zip(
        actual["values"], actual["outcome"], actual["id"], strict=True
    ):
        if point is not None:
            assert outcome is None
            pending[id_ or point] = latest = point
        else:
            assert (pending.pop(id_), latest) == (outcome, min(outcome + delay, 59))
    assert list(pending) == list(range(0, 60, 5))


def test_a_delayed_event_ends_on_its_last_outcome(write_log):
    rows = [{"prob": 0.5, "outcome": 1, "event": "e", "end": n == 2} for n in range(3)]
    assert read_stream(OrderedLog(write_log(rows), outcome_delay=2))["end"] == [False] * 5 + [True]


def test_outcome_file_is_merged_after_predictions_with_same_ts(write_log):
    predictions = write_log([{"prob_a": 0.5, "prob_b": 0.5, "ts": ts} for ts in (1, 2)])
    outcomes = write_log([{"id": 9, "outcome": "a"}, {"ts": 1, "outcome": "b"}], "outcomes")
    actual = read_stream(OrderedLog(predictions, outcomes))
    assert (actual["ts"], actual["outcome"]) == ([1, 1, 2, None], [None, 1, None, 0])


def test_delayed_event_level_outcome_joins_by_event_when_unpooled(write_log):
    outcomes = {"whole": [None] * 9 + [1], "stepwise": [0] + [None] * 8 + [1]}
    rows = [{"prob": 0.5, "event": e, "outcome": y} for e in outcomes for y in outcomes[e]]
    actual = read_stream(OrderedLog(write_log(rows), outcome_delay=2), events={"pooling": "none"})
    row_keys = zip(actual["event"], actual["id"], actual["outcome"], strict=True)
    by_id = [(event, bool(id_)) for event, id_, outcome in row_keys if outcome is not None]
    assert by_id == [("whole", False), ("stepwise", True), ("stepwise", True)]
