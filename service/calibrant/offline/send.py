"""Posts a log to a running service, in the same row order as a replay, and each row only once."""

import base64
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from calibrant.client.batches import RequestBody, encode_bodies
from calibrant.client.connection import Connection
from calibrant.engine.join.keys import compute_row_keys
from calibrant.engine.rows import Rows
from calibrant.errors import Invalid, NotFound
from calibrant.formats.batches import select_rows
from calibrant.formats.header import COLUMN_NAMES_BY_TASK, RESERVED_PREFIX
from calibrant.formats.keys import KEY_COLUMNS, text_to_arrow
from calibrant.kernels.arrays import Bools, Int64s
from calibrant.offline.log import Log, adopt_classes
from calibrant.offline.order import (
    OrderedLog,
    assign_missing_ids,
    compute_time_order,
    get_outcome_keys,
)
from calibrant.offline.progress import SendProgress
from calibrant.offline.row_hashes import Hashes
from calibrant.offline.spool import SpooledLog
from calibrant.settings import Settings

#: For how many seconds a request is retried, which is enough for a restart of the service.
RETRY_TIMEOUT = 120.0
#: Scoring a row can add its id, its event and its time to the join's history.
_KEYS_PER_ROW = 3
_MAX_LOOKUP_KEYS = 500_000
#: How many of an overlapping file's oldest ids are looked up.
_PROBE_COUNT = 100


def send_logs(
    connection: Connection,
    settings: Settings,
    predictions: Log | None,
    outcomes: Log | None,
    configure: Callable[[dict[str, Any]], None],
    on_progress: Callable[[float], object],
) -> Counter[str]:
    """Validate both logs in full, post the rows that the monitor lacks, and sum the receipts.

    The sums also count the `crossed` predictions, and the `outcome_rows` that were posted.

    Args:
        configure: Called before any row is posted, with the settings that the columns imply.
    """
    with TemporaryDirectory(prefix="calibrant-") as directory:
        spooled_predictions = spooled_outcomes = layout = None
        implied_settings = {}
        if predictions:
            spooled_predictions = SpooledLog(predictions, settings, None, Path(directory, "1"))
            first = spooled_predictions.first_chunk
            layout, settings = first.layout, adopt_classes(settings, first)
            implied_settings = {"classes": first.classes} if first.classes else {}
        if outcomes:
            spooled_outcomes = SpooledLog(outcomes, settings, layout, Path(directory, "2"))
        configure(implied_settings)
        sender = _LogSender(connection, settings)
        if spooled_predictions:
            sender.send_log(spooled_predictions, spooled_outcomes, on_progress)
        elif spooled_outcomes:
            for rows in spooled_outcomes.read_chunks(settings, layout):
                sender.post_outcomes(rows)
        return sender.counts


class _LogSender:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.counts: Counter[str] = Counter()
        self._connection = connection
        self._settings = settings

    def send_log(
        self, log: SpooledLog, outcomes: SpooledLog | None, on_progress: Callable[[float], object]
    ) -> None:
        try:
            checkpoints = self._send_request("GET", "/checkpoints")["counts"]
        except NotFound:
            checkpoints = {}
        progress = SendProgress(log, checkpoints)
        self._validate_overlapping_files(log, progress)
        # A prediction that the monitor has forgotten was scored, or has expired.
        is_updatable = progress.is_sent & ~progress.is_current
        id_keys = self._compute_id_keys(log, progress, is_updatable)
        is_updatable[is_updatable] = self._look_up_keys(id_keys, len(is_updatable))
        forgotten_keys = (
            self._find_forgotten_keys(log, progress) if outcomes else np.empty(0, np.int64)
        )
        start = 0
        # An outcome may refer to a prediction that is not in `log`, but is in the monitor.
        stream = OrderedLog(
            log, outcomes, sort_in_memory=not progress.is_sorted, require_match=False
        )
        for rows in stream.read_chunks(self._settings, None):
            has_prediction = ~np.isnan(rows.values).all(axis=1)
            indexes = progress.time_order[start : start + np.count_nonzero(has_prediction)]
            start += len(indexes)
            self._send_predictions(
                select_rows(rows, has_prediction), indexes, is_updatable[indexes], progress
            )
            outcome_rows = select_rows(rows, ~has_prediction)
            is_forgotten = _is_in_sorted_keys(
                forgotten_keys, get_outcome_keys(outcome_rows, self._settings)
            )
            self.counts["duplicates"] += int(is_forgotten.sum())
            self.post_outcomes(select_rows(outcome_rows, ~is_forgotten))
            on_progress(start / len(progress.time_order))
        self._send_request("PATCH", "/checkpoints", json={"counts": progress.build_final_counts()})

    def post_outcomes(self, rows: Rows) -> None:
        self.counts["outcome_rows"] += len(rows)
        for body in encode_bodies(
            "/outcomes", _encode_rows(rows, self._settings, include_predictions=False)
        ):
            self._post_body(body)

    def _send_predictions(
        self, rows: Rows, indexes: Int64s, is_updatable: Bools, progress: SendProgress
    ) -> None:
        """Post the new `rows`, and the outcomes of those that are `is_updatable`."""
        is_sent = progress.is_sent[indexes]
        rows = _assign_row_ids(rows, progress.row_ids[indexes])
        has_new_outcome = is_updatable & ~np.isnan(rows.outcome)
        self.post_outcomes(select_rows(rows, has_new_outcome))
        self.counts["duplicates"] += int(np.count_nonzero(is_sent & ~has_new_outcome))
        progress.mark_done(indexes[is_sent])

        rows, indexes = select_rows(rows, ~is_sent), indexes[~is_sent]
        if rows.layout and rows.layout.task == "quantile":
            is_crossed = (rows.values[:, 1:] < rows.values[:, :-1]).any(axis=1)
            self.counts["crossed"] += int(is_crossed.sum())
        for body in encode_bodies("/predictions", _encode_rows(rows, self._settings)):
            progress.mark_done(indexes[: body.row_count])
            indexes, key = indexes[body.row_count :], uuid.uuid4().hex
            change = {"counts": progress.pop_changed_counts(), "after_key": key}
            self._send_request("PATCH", "/checkpoints", json=change)
            self._post_body(body, key)

    def _validate_overlapping_files(self, log: SpooledLog, progress: SendProgress) -> None:
        """Only ids deduplicate an overlapping file, so the monitor must remember its oldest."""
        is_probe = np.zeros(len(progress.is_sent), bool)
        probe_counts = {}
        for start, file in zip(progress.starts, progress.files, strict=False):
            if file.is_overlapping and not file.is_sent.all():
                order = compute_time_order(file.times)
                probes = order[~file.is_sent[order]][:_PROBE_COUNT]
                is_probe[start + probes], probe_counts[file] = True, len(probes)
        keys = self._compute_id_keys(log, progress, is_probe)
        is_remembered = self._look_up_keys(keys, 0, default_until_eviction=True)
        start = 0
        for file, count in probe_counts.items():
            if not is_remembered[start : (start := start + count)].any():
                raise Invalid(
                    f"{file.name}: it overlaps a file that was sent before, and the monitor no "
                    "longer remembers the ids of those rows, so they would count twice; "
                    "put the new rows in a file of their own"
                )

    def _compute_id_keys(self, log: SpooledLog, progress: SendProgress, mask: Bools) -> Int64s:
        """Return the key of the id of each row in `mask`."""
        keys = [np.empty(0, np.int64)]
        for chunk, rows in _iter_identified_chunks(log, progress) if mask.any() else ():
            keys.append(compute_row_keys(rows, self._settings)["id"][mask[chunk]])
        return np.concatenate(keys)

    def _find_forgotten_keys(self, log: SpooledLog, progress: SendProgress) -> Int64s:
        """Return the sorted keys of earlier sends that no longer match or deduplicate outcomes."""
        sent_keys, new_keys = [np.empty(0, np.int64)], [np.zeros(1, np.int64)]
        for chunk, rows in _iter_identified_chunks(log, progress) if progress.is_sent.any() else ():
            keys, is_sent = compute_row_keys(rows, self._settings), progress.is_sent[chunk]
            for name in ("id", "event", "time"):
                sent_keys.append(keys[name][is_sent])
                new_keys.append(keys[name][~is_sent])
        keys = np.sort(np.setdiff1d(np.concatenate(sent_keys), np.concatenate(new_keys)))
        forgotten_keys: Int64s = keys[~self._look_up_keys(keys, len(progress.is_sent))]
        return forgotten_keys

    def _look_up_keys(
        self, keys: Int64s, row_count: int, *, default_until_eviction: bool = False
    ) -> Bools:
        """Return which `keys` the monitor is sure to remember after it scores `row_count` rows.

        With `default_until_eviction`, all count as remembered if it has never forgotten a key.
        """
        is_remembered = np.empty(len(keys), bool)
        for start in range(0, len(keys), _MAX_LOOKUP_KEYS):
            batch = slice(start, start + _MAX_LOOKUP_KEYS)
            text = base64.b64encode(keys[batch].astype("<i8").tobytes()).decode()
            lookup = {"keys": text, "insert_count": _KEYS_PER_ROW * row_count}
            reply = self._send_request("POST", "/keys/lookup", json=lookup)
            is_remembered[batch] = np.frombuffer(base64.b64decode(reply["is_remembered"]), bool)
            is_remembered[batch] |= default_until_eviction and not reply["has_evicted"]
        return is_remembered

    def _post_body(self, body: RequestBody, idempotency_key: str | None = None) -> None:
        receipt = self._send_request(
            "POST",
            body.path,
            content=body.content,
            content_type=body.content_type,
            idempotency_key=idempotency_key,
        )
        self.counts.update({name: n for name, n in receipt.items() if isinstance(n, int)})

    def _send_request(self, method: str, path: str, **arguments: Any) -> Any:
        return self._connection.send_request(method, path, retry_timeout=RETRY_TIMEOUT, **arguments)


def _is_in_sorted_keys(sorted_keys: Int64s, keys: Int64s) -> Bools:
    """Unlike `np.isin`, this takes no time in proportion to `sorted_keys`."""
    return np.searchsorted(sorted_keys, keys, "right") > np.searchsorted(sorted_keys, keys)


def _assign_row_ids(rows: Rows, row_ids: Hashes) -> Rows:
    return assign_missing_ids(rows, np.ones(len(rows), bool), "row-", row_ids)


def _iter_identified_chunks(
    log: SpooledLog, progress: SendProgress
) -> Iterator[tuple[slice, Rows]]:
    """Yield the indexes of each chunk, and its rows with their ids."""
    start = 0
    for _, rows in log.read_chunks_by_file():
        chunk = slice(start, start := start + len(rows))
        yield chunk, _assign_row_ids(rows, progress.row_ids[chunk])


def _encode_rows(rows: Rows, settings: Settings, *, include_predictions: bool = True) -> pa.Table:
    """Build a table that a monitor decodes to the same `rows`, whatever its `columns` setting."""
    columns = dict(_encode_predictions(rows) if include_predictions else ())
    columns["outcome"] = pa.array(rows.outcome, from_pandas=True)
    if settings.classes:
        columns["outcome"] = pa.array(settings.classes).take(columns["outcome"].cast(pa.int32()))
    microseconds = pa.array(np.rint(rows.ts * 1e6), from_pandas=True).cast(pa.int64())
    columns["ts"] = microseconds.cast(pa.timestamp("us", "UTC"))
    columns["end"] = pa.array(rows.end)
    columns |= {name: text_to_arrow(text) for name in KEY_COLUMNS if (text := getattr(rows, name))}
    return pa.table({RESERVED_PREFIX + name: cells for name, cells in columns.items()})


def _encode_predictions(rows: Rows) -> Iterator[tuple[str, pa.Array]]:
    layout = rows.layout
    if layout is None:
        return
    if layout.task not in ("binary", "multiclass"):
        names = COLUMN_NAMES_BY_TASK.get(layout.task) or [
            f"q_{level:.13f}" for level in layout.levels
        ]
        yield from zip(names, map(pa.array, rows.values.T), strict=True)
        return
    for name, is_present in (("prob", ~rows.is_logit), ("logit", rows.is_logit)):
        if not is_present.any():
            continue
        if layout.task == "binary":
            yield name, pa.array(rows.values[:, 0], mask=~is_present)
        else:
            flat = rows.values.ravel()
            lists = pa.FixedSizeListArray.from_arrays(
                flat, layout.width, mask=pa.array(~is_present)
            )
            yield f"{name}s", lists
