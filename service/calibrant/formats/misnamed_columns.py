"""Detects columns that have a canonical name but plainly hold something else.

Read as ours, such a column would merge or drop rows without an error.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibrant.engine.rows import Rows, Text
from calibrant.formats.keys import join_keys, text_to_arrow
from calibrant.formats.table import Column
from calibrant.kernels.arrays import Bools, Int64s
from calibrant.settings import Settings

#: An identifier has a digit that is not part of a version, as the 2 in `predict_v2` is.
_WITHOUT_DIGITS = r"^(\D|(^|[-_. /])v\d+(\.\d+)*)+$"
_is_without_digits = re.compile(_WITHOUT_DIGITS).match
#: What loggers call the line that records a prediction or an outcome.
_LOG_MESSAGE = re.compile(
    r"(?<!un)(predict|inference|scored|classifi)"
    r"|^(model.)?(score|scoring|infer|forecast|output|result|request|response|outcome|label"
    r"|feedback|log|info|message)s?$",
    re.IGNORECASE,
)
#: The class of a real event changes at most twice: at its onset and at its end.
_MIN_CLASS_CHANGES, _MIN_CLASS_CHANGES_PER_EVENT = 10, 3
#: The mean length that is implausible for events whose steps have their own ids or numbers.
_MIN_STEPS_PER_EVENT = 500
_ID_SAMPLE_SIZE, _MIN_ID_CONFLICTS = 1_000, 10
_TIME_TEXT = re.compile(r"\d{8}|\d[-/:]\d|\d\.\d+\.\d")


def describe_switching_off(name: str) -> str:
    return f"set `columns: {{{name}: null}}` to ignore the column"


def find_misnamed_column(
    rows: Rows, names: frozenset[str], settings: Settings, *, is_first_table: bool
) -> tuple[str, str] | None:
    """Return the first of the canonical `names` that holds something else, and the message.

    Statistics over several rows are used only if `is_first_table` of the monitor, so that a running
    stream is never refused because of how it was batched.
    """
    if (
        rows.event is not None
        and "event" in names
        and settings.events.pooling != "none"
        and (find_log_message(rows, [0]) or (is_first_table and _has_event_types(rows, rows.event)))
    ):
        name = "event"
        problem = (
            f"{rows.event[0][:60]!r} looks like a type of log line, "
            "but rows that share an `event` are pooled into one unit"
        )
    elif (
        is_first_table and rows.id is not None and "id" in names and _has_shared_ids(rows, rows.id)
    ):
        name = "id"
        problem = "most rows repeat the `id` of a different prediction, and would be dropped"
    else:
        return None
    confirmation = f"`columns: {{{name}: {name}}}` to read it as it is"
    return name, f"{problem}; {describe_switching_off(name)}, or {confirmation}"


def find_log_message(rows: Rows, indexes: Iterable[int]) -> str | None:
    """Return the first `event` at `indexes` that is a type of log line, and would set its unit."""
    if rows.event is None:
        return None
    offsets, data = rows.event.offsets.data, rows.event.data.data
    for index in indexes:
        event = str(data[offsets[index] : offsets[index + 1]], "utf-8")
        if _is_log_message(event) and (rows.layout or rows.id is None or not rows.id[index]):
            return event  # An outcome that has an `id` joins by that instead.
    return None


@lru_cache(256)
def _is_log_message(event: str) -> bool:
    return bool(_is_without_digits(event) and _LOG_MESSAGE.search(event))


def has_times(column: Column) -> bool:
    """Whether the first cell is a time, as in an `end` column that goes with a `start`."""
    cells = column.cells
    if isinstance(cells, pa.BooleanArray | pa.UnionArray) or cells.null_count == len(cells):
        return False
    if pa.types.is_temporal(cells.type):
        return True
    first = (cells.drop_null() if cells.null_count else cells)[0].as_py()
    return bool(_TIME_TEXT.search(str(first)[:64]))


def _has_event_types(rows: Rows, events: Text) -> bool:
    """Whether `events` are names without digits, whose rows behave like separate units."""
    if rows.layout is None or not _is_without_digits(events[0]) or rows.end.any():
        return False
    names = text_to_arrow(events).unique()
    if not pc.all(pc.match_substring_regex(names, _WITHOUT_DIGITS)).as_py():
        return False
    labelled = np.flatnonzero(~np.isnan(rows.outcome))
    indexes = labelled if len(labelled) else np.arange(len(rows))
    order, is_same_event = _group_rows(join_keys((rows.source, events), indexes))
    event_count = len(indexes) - int(np.count_nonzero(is_same_event))
    is_too_long = len(indexes) >= _MIN_STEPS_PER_EVENT * event_count
    if not len(labelled):
        return is_too_long and rows.id is not None
    change_count = int(
        np.count_nonzero(is_same_event & (np.diff(rows.outcome[indexes[order]]) != 0))
    )
    if rows.layout.class_count:
        return change_count >= max(_MIN_CLASS_CHANGES, _MIN_CLASS_CHANGES_PER_EVENT * event_count)
    return is_too_long and change_count > 0


def _has_shared_ids(rows: Rows, ids: Text) -> bool:
    """Whether the first rows all have an id and mostly conflict, as if it named a device."""
    row_count = min(len(rows), _ID_SAMPLE_SIZE)
    if row_count <= _MIN_ID_CONFLICTS or rows.layout is None:
        return False
    has_absent_id = not np.diff(ids.offsets[: row_count + 1]).all()
    if has_absent_id or len(text_to_arrow(ids)[:row_count].unique()) > row_count // 2:
        return False
    order, is_repeat = _group_rows(join_keys((rows.source, ids), np.arange(row_count)))
    values = rows.values[order]
    conflict_count = np.count_nonzero(is_repeat & (values[1:] != values[:-1]).any(axis=1))
    return bool(conflict_count >= _MIN_ID_CONFLICTS and conflict_count > row_count / 2)


def _group_rows(keys: pa.Array) -> tuple[Int64s, Bools]:
    """Return a stable order by key, and whether each later row has the key of the one before."""
    codes = keys.dictionary_encode().indices.to_numpy()
    order = np.argsort(codes, kind="stable")
    return order, np.diff(codes[order]) == 0
