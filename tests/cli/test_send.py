"""`calibrant send` counts each row of a file once, however often the file is sent."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from calibrant.client.connection import Connection
from calibrant.engine.join.slots import MAX_HISTORY_KEYS
from calibrant.errors import Unavailable
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as server:
        yield server


class RemoteMonitor:
    def __init__(self, server, run_cli):
        self.name, self._server, self._run_cli = uuid.uuid4().hex, server, run_cli

    def send_files(self, arguments, frame=None, **options):
        """Run `send`, after writing any `frame` to the first of `arguments`."""
        if frame is not None:
            path = Path(arguments.split()[0])
            path.parent.mkdir(exist_ok=True)
            if path.suffix == ".parquet":
                frame.to_parquet(path, index=False)
            else:
                frame.to_csv(path, index=False)
        command = f"send {arguments} --monitor {self.name} --url {self._server.url}"
        return self._run_cli(command, **options)

    def get_report(self):
        return self._server.http.get(f"/v1/monitors/{self.name}").json()

    def get_counts(self):
        counts = self.get_report()["counts"]
        return {name: count for name, count in counts.items() if count and name != "duplicates"}


@pytest.fixture
def monitor(server, run_cli):
    return RemoteMonitor(server, run_cli)


def build_frame(row_count, has_ts=True, seed=0):
    """Many rows are identical, and those with a `ts` are out of order."""
    rng = np.random.default_rng(seed)
    prob = rng.integers(1, 20, row_count) / 20
    frame = pd.DataFrame({"prob": prob, "outcome": (rng.random(row_count) < prob) * 1.0})
    ts = 1_700_000_000 + np.arange(row_count) // 50 + rng.integers(0, 3, row_count)
    return frame.assign(ts=ts) if has_ts else frame


def assert_counted_once(monitor, frame):
    assert monitor.get_counts() == {"predictions": len(frame), "scored": len(frame)}
    brier = ((frame.prob - frame.outcome) ** 2).mean()
    assert monitor.get_report()["total"]["brier"] == pytest.approx(brier, rel=1e-9)


@pytest.mark.parametrize("has_ts", [True, False])
def test_repeated_copied_and_grown_file_counts_once(monitor, has_ts):
    frame = build_frame(900, has_ts)
    assert monitor.send_files("log.csv", frame[:500]).out.endswith(": 500 accepted.\n")
    assert monitor.send_files("log.csv").out.endswith(": 500 duplicates.\n")
    monitor.send_files("-", stdin=Path("log.csv").read_bytes())
    assert monitor.send_files("copy/log.csv", frame[:700]).out.endswith(
        "200 accepted, 500 duplicates.\n"
    )
    monitor.send_files("log.csv")  # a stale copy
    monitor.send_files("renamed.parquet", frame[frame.columns[::-1]])
    assert_counted_once(monitor, frame)


def test_file_that_grows_at_the_top_or_is_sorted_again_counts_once(monitor):
    frame = build_frame(900)
    monitor.send_files("log.csv", frame[400:])
    monitor.send_files("log.csv", frame)
    monitor.send_files("log.csv", frame.sort_values(["prob", "ts"]))
    assert_counted_once(monitor, frame)


@pytest.mark.parametrize("options", ["", " --set columns.id=null"])
@pytest.mark.parametrize("has_ts", [True, False])
def test_outcomes_that_are_filled_in_later_are_scored(monitor, has_ts, options):
    frame = build_frame(900, has_ts)
    partial = frame.assign(outcome=frame.outcome.where(frame.index % 3 == 0))
    monitor.send_files(f"log.csv{options}", partial[:600])
    monitor.send_files("log.csv", frame)
    assert_counted_once(monitor, frame)


def test_edited_file_adds_only_its_new_rows(monitor):
    frame = build_frame(900)
    monitor.send_files("log.csv", frame[:600].drop(index=300))
    monitor.send_files("log.csv", frame.drop(index=400))
    assert monitor.get_counts() == {"predictions": 900, "scored": 900}


def test_corrected_outcome_is_a_conflict(monitor):
    frame = build_frame(100)
    monitor.send_files("log.csv", frame)
    output = monitor.send_files(
        "log.csv", frame.assign(outcome=frame.outcome.mask(frame.index == 5, 1 - frame.outcome))
    )
    assert output.out.endswith("99 duplicates, 1 conflicts.\n")
    assert monitor.get_counts()["predictions"] == 100


def test_identical_rows_of_different_files_all_count(monitor):
    frames = {
        "short.csv": pd.DataFrame({"prob": [0.5] * 3, "outcome": 1}),
        "long.csv": pd.DataFrame({"prob": [0.5] * 5, "outcome": 1}),
        "other_outcomes.csv": pd.DataFrame({"prob": [0.5] * 3, "outcome": 0}),
        "a.csv": build_frame(200),
        "keyless.csv": build_frame(200, False),
        "same_start.csv": pd.concat([build_frame(200, False)[:100], build_frame(100, False, 1)]),
        "other/a.csv": pd.concat([build_frame(200)[:2], build_frame(100, seed=2)]),
    }
    for _ in range(2):
        for name, frame in frames.items():
            monitor.send_files(name, frame)
    assert_counted_once(monitor, pd.concat(frames.values()))


@pytest.mark.parametrize("probs", [[0.5], [0.2, 0.7], np.arange(1, 20) / 20])
def test_rotated_log_with_the_same_predictions_counts_in_full(monitor, probs):
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame({"prob": np.resize(probs, n), "outcome": rng.integers(0, 2, n)})
        for n in (100, 100, 150)
    ]
    for frame in frames:
        monitor.send_files("log.csv", frame)
    assert_counted_once(monitor, pd.concat(frames))


def test_files_that_match_by_chance_count_in_full(monitor):
    frame = build_frame(200, has_ts=False)
    monitor.send_files("first_row.csv", frame[:1])
    monitor.send_files("log.csv", frame)
    for name, outcomes in (("a.csv", [1, None, 0]), ("b.csv", [0, None, 0])):
        monitor.send_files(name, pd.DataFrame({"prob": 0.5, "outcome": outcomes}))
    for name, seed in (("c.csv", 0), ("d.csv", 1)):  # two sensors on one time grid
        sensor = build_frame(300, seed=seed).assign(ts=1_700_000_000 + np.arange(300))
        monitor.send_files(name, sensor)
    assert monitor.get_counts() == {"predictions": 807, "scored": 805, "pending": 2}


@pytest.mark.parametrize(
    ("name", "rows_per_day", "step"),
    [("export.csv", 50, 1), ("day{}.csv", 50, -1), ("export.csv", 1, 1)],
)
@pytest.mark.parametrize("has_time_of_day", [True, False])
def test_overlapping_exports_count_once(monitor, name, rows_per_day, step, has_time_of_day):
    frame = build_frame(10 * rows_per_day, has_ts=False)
    days = frame.index / rows_per_day if has_time_of_day else frame.index // rows_per_day
    frame["ts"] = 1_700_000_000 + 86_400 * days
    for day in (7, 8, 10):
        export = frame[(days >= day - 7) & (days < day)]
        is_known = (export.ts < 1_700_000_000 + 86_400 * (day - 1)) | (day == 10)
        monitor.send_files(
            name.format(day), export.assign(outcome=export.outcome[is_known])[::step]
        )
    assert_counted_once(monitor, frame)


def test_overlapping_exports_may_order_the_sources_of_one_ts_differently(monitor):
    frame = build_frame(300).assign(ts=1_700_000_000 + np.arange(300) // 3, source=[*"abc"] * 100)
    for start in (0, 90):
        monitor.send_files(
            "export.csv", frame[start : start + 210].sample(frac=1, random_state=start)
        )
    assert_counted_once(monitor, frame)


def test_small_batches_of_one_date_count_in_full(monitor):
    frames = [build_frame(n, seed=n).assign(ts="2024-03-01") for n in (4, 5, 6)]
    frames.append(pd.concat([frames[0].assign(outcome=1 - frames[0].outcome), frames[2][1:]]))
    for frame in frames:
        monitor.send_files("batch.csv", frame)
    assert_counted_once(monitor, pd.concat(frames))


def test_directory_of_overlapping_exports_counts_once(monitor):
    frame = build_frame(500).assign(ts=1_700_000_000 + np.arange(500))
    Path("exports").mkdir()
    for start in (0, 100, 200):
        frame[start : start + 300].to_csv(f"exports/{start}.csv", index=False)
        monitor.send_files("exports")
    assert_counted_once(monitor, frame)


def test_overlap_that_cannot_be_resolved_is_refused(monitor):
    first, second = build_frame(200, has_ts=False), build_frame(200, has_ts=False, seed=1)
    monitor.send_files("log.csv", first)
    rotated = pd.concat([first[:30], second])
    assert "rename it" in monitor.send_files("log.csv", rotated, expected_status=2).err
    monitor.send_files("renamed.csv", rotated)

    days = build_frame(400, seed=2).assign(ts=1_700_000_000 + np.arange(400))
    for day in range(3):
        monitor.send_files(f"{day}.csv", days[100 * day :][:100])
    for export in (days, days[:200], days[50:]):
        assert "several files" in monitor.send_files("all.csv", export, expected_status=2).err
    assert_counted_once(monitor, pd.concat([first, rotated, days[:300]]))


def test_concurrent_sends_of_one_file_count_once(monitor, monkeypatch):
    """The second send runs between the first one's read of the checkpoints and its first post."""
    frame, send_request = build_frame(300), Connection.send_request

    def send_again_first(self, method, path, **arguments):
        if method == "PATCH":
            monkeypatch.setattr(Connection, "send_request", send_request)
            monitor.send_files("log.csv")
        return send_request(self, method, path, **arguments)

    monkeypatch.setattr(Connection, "send_request", send_again_first)
    monitor.send_files("log.csv", frame)
    assert_counted_once(monitor, frame)


def test_file_is_sent_in_full_to_a_monitor_that_was_deleted(monitor, server):
    frame = build_frame(100)
    monitor.send_files("log.csv", frame)
    server.http.delete(f"/v1/monitors/{monitor.name}")
    monitor.send_files("log.csv")
    assert_counted_once(monitor, frame)


def test_keys_can_be_looked_up_but_not_listed(monitor, server):
    monitor.send_files("log.csv", build_frame(10))
    url = f"/v1/monitors/{monitor.name}/keys"
    assert server.http.get(url).status_code == 404
    reply = server.http.post(f"{url}/lookup", json={"keys": "AAAAAAAAAAA="}).json()
    assert reply == {"is_remembered": "AA==", "has_evicted": False}
    for keys in ("AAAA", "A", 5):
        assert server.http.post(f"{url}/lookup", json={"keys": keys}).status_code == 422


def test_parts_grow_separately(monitor):
    first, second = build_frame(300), build_frame(300, seed=1)
    monitor.send_files("parts/b.csv", second[:100])
    for name in "ac":  # equal parts
        first[:200].to_csv(f"parts/{name}.csv", index=False)
    monitor.send_files("parts")
    first.to_csv("parts/a.csv", index=False)
    second.to_csv("parts/b.csv", index=False)
    monitor.send_files("parts/c.csv parts/b.csv parts/a.csv")
    monitor.send_files("parts")
    assert_counted_once(monitor, pd.concat([first, second, first[:200]]))


@pytest.mark.parametrize("key", ["ts", "event"])
def test_separate_outcomes_join_and_match_the_replay(monitor, run_cli, key):
    frame = build_frame(600, has_ts=False).assign(**{key: 1_700_000_000 + np.arange(600) // 3})
    frame[[key, "outcome"]][::3].to_csv("labels.csv", index=False)
    for _ in range(2):
        monitor.send_files("log.csv --outcomes labels.csv", frame.drop(columns="outcome"))
    assert monitor.get_counts() == {"predictions": 600, "scored": 600}
    expected = run_cli("replay log.csv --outcomes labels.csv --json")
    assert monitor.get_report()["total"] == expected["total"]


def test_event_labelled_on_its_last_step_is_scored_as_in_the_replay(monitor, run_cli):
    frame = build_frame(600, has_ts=False).assign(event=np.arange(600) // 3)
    frame["outcome"] = frame.outcome.where(frame.index % 3 == 2)
    monitor.send_files("log.csv", frame.assign(outcome=frame.outcome.where(frame.index < 300)))
    monitor.send_files("log.csv", frame)
    assert monitor.get_counts() == {"predictions": 600, "scored": 600}
    assert monitor.get_report()["total"] == run_cli("replay log.csv --json")["total"]


def interrupt_request(patch, request_number, is_applied):
    """Fail the `request_number`th post of predictions, before or after the server applies it."""
    send_request, numbers = Connection.send_request, iter(range(1, 100))

    def fail_once(self, method, path, **arguments):
        if path != "/predictions" or next(numbers) != request_number:
            return send_request(self, method, path, **arguments)
        if is_applied:
            send_request(self, method, path, **arguments)
        raise Unavailable("interrupted")

    patch.setattr(Connection, "send_request", fail_once)


@pytest.mark.parametrize("is_applied", [True, False])
def test_interrupted_send_resumes_exactly(monitor, monkeypatch, is_applied):
    monkeypatch.setattr("calibrant.client.batches.MAX_REQUEST_ROWS", 100)
    frame, other = build_frame(900), build_frame(300, seed=1)
    other.to_csv("other.csv", index=False)
    for row_count in (500, 700):
        with monkeypatch.context() as patch:
            interrupt_request(patch, 3, is_applied)
            monitor.send_files("log.csv other.csv", frame[:row_count], expected_status=2)
    monitor.send_files("log.csv other.csv", frame)
    assert_counted_once(monitor, pd.concat([frame, other]))
    assert monitor.get_report()["counts"]["duplicates"] == 0  # no row was posted twice


def test_file_counts_once_after_a_restart_and_after_its_ids_are_forgotten(monitor, server):
    frame = build_frame(MAX_HISTORY_KEYS + 50_000)
    with_ids = build_frame(100, seed=1).assign(id=range(100))
    readings = pd.DataFrame({"ts": 1_600_000_000 + np.arange(100), "prob": 0.5, "outcome": 1})
    readings[["ts", "outcome"]].to_csv("labels.csv", index=False)
    monitor.send_files("ids.csv", with_ids)
    monitor.send_files("forecasts.csv --outcomes labels.csv", readings[["ts", "prob"]])
    partial = frame.assign(outcome=frame.outcome.where(frame.index >= 30_000))
    monitor.send_files("log.parquet", partial[:-1_000])
    server.stop()
    server.start()
    monitor.send_files("log.parquet", frame)
    monitor.send_files("ids.csv")
    monitor.send_files("forecasts.csv --outcomes labels.csv")
    error = monitor.send_files("ids.csv", with_ids.drop(index=50), expected_status=2).err
    assert "would count twice" in error
    export = build_frame(500, seed=2).assign(ts=1_800_000_000 + np.arange(500))
    for start, stop in ((0, 200), (50, 350), (50, 400), (50, 300), (50, 500)):
        monitor.send_files("export.csv", export[start:stop][::-1])
    assert_counted_once(monitor, pd.concat([frame, with_ids, readings, export]))


def test_rows_that_were_not_scored_as_written_are_printed(monitor):
    Path("labels.csv").write_text("ts,outcome\n2024-01-01,1\n2024-02-01,2\n")
    Path("log.csv").write_text("ts,q_0.1,q_0.9\n2024-01-31,1,2\n2024-02-29,3,2\n2024-03-31,1,2\n")
    error = monitor.send_files("log.csv --outcomes labels.csv --set outcomes.max_pending=2").err
    assert "no `id`, `event` or `ts` in --outcomes matched a prediction" in error
    assert "expired without an outcome: 1\n" in error
    assert "crossed, and were sorted: 1\n" in error
