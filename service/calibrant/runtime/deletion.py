"""Deletes a monitor without loading it, from what the journal's metadata holds about it.

Under `HANDOFF_KEY_PREFIX` is the record that resolves the monitor's announced alerts. Under
`DELETION_KEY_PREFIX` are the idempotency keys of the name's latest deletions.
"""

import logging
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from calibrant.engine.alert.delivery import Handoff, build_delivery_record, decode_change
from calibrant.engine.monitor import Monitor
from calibrant.engine.records import Delivery
from calibrant.errors import NotFound, Unavailable
from calibrant.report import format_rfc3339
from calibrant.runtime.memory import MemoryBudgetError
from calibrant.runtime.replica import MonitorReplica
from calibrant.store import codec
from calibrant.store.journal import TOMBSTONE, CorruptDataError, Journal

log = logging.getLogger(__name__)

HANDOFF_KEY_PREFIX = "handoff/"
DELETION_KEY_PREFIX = "deletions/"

_MAX_DELETION_KEYS = 100
#: The time in a stored handoff. It is constant, so the bytes change only when the outbox does.
_PLACEHOLDER_TIME = 0.0
#: Replaces the position of a deletion's tombstone once that is known to be stored.
_COMPLETED = 0


async def store_handoff(journal: Journal, name: str, monitor: Monitor | None) -> None:
    """Store the handoff of `monitor`, unless the stored one is equal."""
    record = monitor.alerts.outbox.build_handoff_record(_PLACEHOLDER_TIME) if monitor else None
    # Compressed, since the queues of several receivers could exceed one NATS message.
    data = zlib.compress(codec.encode_entry([record] if record else []))
    if data != await journal.get_metadata(HANDOFF_KEY_PREFIX + name):
        await journal.put_metadata(HANDOFF_KEY_PREFIX + name, data)


async def fetch_handoff(journal: Journal, name: str, now: float) -> Handoff | None:
    """Return the stored handoff with `now` as the time of its resolutions, if it has messages."""
    if (data := await journal.get_metadata(HANDOFF_KEY_PREFIX + name)) is None:
        return None
    try:
        _, records = codec.decode_entry(zlib.decompress(data))
    except zlib.error, CorruptDataError:
        log.error("The record of the open alerts of %s is corrupt; close them by hand", name)
        return None
    if not (records and isinstance(records[0], Delivery)):
        return None
    handoff = decode_change(records[0])
    assert isinstance(handoff, Handoff)
    for queue in handoff.queues.values():
        for notice in (message["notice"] for message in queue["messages"]):
            if notice["timestamp"] == format_rfc3339(_PLACEHOLDER_TIME):
                notice["timestamp"] = notice["data"]["resolved_at"] = format_rfc3339(now)
    return handoff


async def delete_monitor(
    journal: Journal,
    replica: MonitorReplica,
    idempotency_key: str | None,
    now: float,
    submit_handoff: Callable[[Delivery], Awaitable[None]],
) -> None:
    """Hand over the monitor's last notices, append a tombstone, and free its space."""
    name = replica.name
    stored_keys = await journal.get_metadata(DELETION_KEY_PREFIX + name)
    positions = msgspec.json.decode(stored_keys or b"{}", type=dict[str, int])

    async def store_key(position: int) -> None:
        if idempotency_key is not None:
            latest = [*positions.items(), (idempotency_key, position)][-_MAX_DELETION_KEYS:]
            data = msgspec.json.encode(dict(latest))
            await journal.put_metadata(DELETION_KEY_PREFIX + name, data, use_reserve=True)

    if (position := positions.get(idempotency_key or "")) is not None and (
        position == _COMPLETED or await _fetch_entry(journal, name, position) == TOMBSTONE
    ):
        return
    if not replica.is_loaded and await journal.get_metadata(HANDOFF_KEY_PREFIX + name) is None:
        with suppress(MemoryBudgetError):  # formats 1 and 2 stored the outbox only in the monitor
            await replica.catch_up()
    position = await _find_head(journal, replica) + 1
    if replica.monitor:
        record = replica.monitor.alerts.outbox.build_handoff_record(now)
    else:
        handoff = await fetch_handoff(journal, name, now)
        record = build_delivery_record(handoff, now) if handoff else None
    if record:
        await submit_handoff(record)
    await store_key(position)
    await replica.append_tombstone(position)
    with suppress(Unavailable):  # the next start trims it
        await journal.trim_before(name, position)
    with suppress(Unavailable):
        await store_key(_COMPLETED)
        await store_handoff(journal, name, None)


async def _find_head(journal: Journal, replica: MonitorReplica) -> int:
    """Return the monitor's last position. Raise if it is absent, or a later version is using it."""
    if replica.is_loaded:
        if replica.has_newer_format or not replica.exists:
            replica.require_monitor()
        return replica.position
    position = await journal.get_head_position(replica.name)
    with suppress(CorruptDataError):
        if not (data := await _fetch_entry(journal, replica.name, position)):
            raise NotFound(f"there is no monitor named {replica.name!r}")
        codec.verify_frame(data)
    return position


async def _fetch_entry(journal: Journal, name: str, position: int) -> bytes | None:
    async for entry in journal.read_entries(name, position - 1):
        return entry.data if entry.position == position else None
    return None
