"""Journal records: every input that changes a monitor.

Tags and field names are part of the stored format. `time` is the server's clock in Unix seconds.
"""

from typing import Any

import msgspec

from calibrant.engine.rows import Rows
from calibrant.report import SkippedRow


class _BaseRecord(msgspec.Struct, frozen=True, kw_only=True):
    time: float


class Configure(_BaseRecord, frozen=True, kw_only=True, tag="Configure"):
    """Replaces the settings. It is the first record of every monitor.

    Attributes:
        settings: Every setting, with defaults resolved.
        drift_unit_count: As in `Deploy`; a new temperature or scale is a deploy.
    """

    settings: dict[str, Any]
    drift_unit_count: int | None = None


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One request within an `Ingest`, with what its receipt needs.

    Attributes:
        row_count: How many consecutive rows of the record belong to this request.
        answer: Whether the receipt includes an answer for each row.
        as_list: Whether a binary task was posted as two columns, and is answered with `probs`.
        skipped: Indexes, in the request as posted, of the invalid rows that were omitted.
        digest: A hash of the request, to detect the reuse of `idempotency_key`.
    """

    row_count: int = msgspec.field(name="rows")
    answer: bool = False
    as_list: bool = False
    ignored_columns: tuple[str, ...] = ()
    skipped: tuple[int, ...] = ()
    errors: tuple[SkippedRow, ...] = ()
    idempotency_key: str | None = None
    digest: str = ""


class Ingest(_BaseRecord, frozen=True, kw_only=True, tag="Ingest"):
    """Adds the rows of one or more requests."""

    rows: Rows
    requests: tuple[Request, ...]


class Deploy(_BaseRecord, frozen=True, kw_only=True, tag="Deploy"):
    """Replaces the calibration, and seeds the conformal and abstention thresholds.

    Attributes:
        rows: Labelled rows to seed them from. Without any, recent units are used.
        drift_unit_count: How many recent units to use, or None for all. The detector decides this
            when the record is built, so that a replay does not depend on the detector.
        thresholds_only: Whether `calibration` gives the same forecasts as the deployed one, so
            that the scores, the detectors and the alerts continue.
    """

    calibration: dict[str, Any]
    rows: Rows | None = None
    drift_unit_count: int | None = None
    thresholds_only: bool = False


class Flush(_BaseRecord, frozen=True, kw_only=True, tag="Flush"):
    """Closes every open event."""


class Silence(_BaseRecord, frozen=True, kw_only=True, tag="Silence"):
    """Suppresses webhooks until the time `until`. None ends the silence."""

    until: float | None


class Checkpoint(_BaseRecord, frozen=True, kw_only=True, tag="Checkpoint"):
    """Sets a sender's `counts`: now, or with the rows whose idempotency key is `after_key`."""

    counts: dict[str, int]
    after_key: str | None = None


class Tick(_BaseRecord, frozen=True, kw_only=True, tag="Tick"):
    """Only processes the deadlines that are due, as every record does."""


class Resume(_BaseRecord, frozen=True, kw_only=True, tag="Resume"):
    """Marks the time since the previous record as downtime, which counts toward no timeout."""


class Delivery(_BaseRecord, frozen=True, kw_only=True, tag="Delivery"):
    """Records progress in sending notices. `change` is an encoded `alert.delivery.Change`."""

    receiver: str
    change: dict[str, Any]


class KeyedReply(_BaseRecord, frozen=True, kw_only=True, tag="KeyedReply"):
    """Stores the idempotency key of a command. It follows the command's records in their entry.

    Attributes:
        digest: As in `Request`.
        reply: The JSON of what a repeat must return, or "" if the command returns nothing.
    """

    idempotency_key: str
    digest: str
    reply: str


type Record = (
    Configure
    | Ingest
    | Deploy
    | Flush
    | Silence
    | Checkpoint
    | Tick
    | Resume
    | Delivery
    | KeyedReply
)
