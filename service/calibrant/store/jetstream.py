"""The journal on NATS JetStream, which provides the replication, ordering and write fencing.

A monitor has three subjects in one stream: `entry`, `snapshot`, and `part` for the chunks of
snapshots and of entries that exceed one message. Parts are stored before the envelope that lists
them, which makes each write atomic. One purge trims all three, including parts orphaned by a crash.
"""

import asyncio
import secrets
import zlib
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, Self

import msgspec

from calibrant.errors import Unavailable
from calibrant.store.codec import MAX_CHUNK_BYTES
from calibrant.store.contention import ContentionBackoff
from calibrant.store.journal import CorruptDataError, Entry, WriteConflictError
from calibrant.store.streams import StoredMessage, StreamClient

#: Part of the stored format: a monitor's stream is the hash of its name modulo this number.
STREAM_COUNT = 16

_METADATA_PREFIX = "calibrant.notes."


class _Envelope(msgspec.Struct, array_like=True):
    """The message for an entry or a snapshot. The field order is part of the stored format.

    Attributes:
        part_sequences: The stream sequences of its parts, if the content is not in `data`.
        entry_sequence: For a snapshot, the stream sequence of the last entry that it includes.
        nonce: Makes the message unique, as `StreamClient.publish_if_last` requires.
    """

    position: int
    part_sequences: list[int] = []
    data: bytes = b""
    entry_sequence: int = 0
    nonce: int = msgspec.field(default_factory=lambda: secrets.randbits(63))


class _Cursor(NamedTuple):
    """An entry's position in the journal, and its sequence in the stream."""

    position: int = 0
    sequence: int = 0


class JetStreamJournal:
    """Implements `Journal` for several processes. The stream `notes` holds the metadata."""

    is_shared = True

    def __init__(self, client: StreamClient) -> None:
        self._client = client
        #: By monitor, the entry that was last appended or read.
        self._cursors: dict[str, _Cursor] = {}
        self._backoff = ContentionBackoff(client)
        self._last_metadata_sequence = 0

    @classmethod
    async def open(cls, client: StreamClient) -> Self:
        journal = cls(client)
        try:
            await client.ensure_stream("notes", max_msgs_per_subject=1)
            await asyncio.gather(
                *(client.ensure_stream(str(index)) for index in range(STREAM_COUNT))
            )
            await journal._backoff.subscribe_to_requests()
        except BaseException:
            await client.close()
            raise
        return journal

    async def mark_format(self) -> None:
        await self._client.mark_format()

    async def list_monitors(self) -> list[str]:
        return await self._list_names("entry")

    async def get_head_position(self, name: str) -> int:
        return (await self._fetch_head(name)).position

    async def append_entry(
        self, name: str, position: int, data: bytes, *, use_reserve: bool = False
    ) -> None:
        cursor = self._cursors.get(name)
        if cursor is None or cursor.position != position - 1:
            cursor = await self._fetch_head(name)
            if cursor.position != position - 1:
                raise WriteConflictError
        await self._backoff.wait_for_contenders(name)
        if len(data) <= MAX_CHUNK_BYTES:
            envelope = _Envelope(position, data=data)
        else:
            offsets = range(0, len(data), MAX_CHUNK_BYTES)
            parts = (data[offset : offset + MAX_CHUNK_BYTES] for offset in offsets)
            envelope = _Envelope(position, await self._publish_parts(name, parts))
        try:
            sequence = await self._client.publish_if_last(
                cursor.sequence, _build_subject(name, "entry"), msgspec.msgpack.encode(envelope)
            )
        except WriteConflictError:
            await self._backoff.report_conflict(name)
            raise
        self._cursors[name] = _Cursor(position, sequence)
        await self._backoff.report_success(name)

    async def read_entries(self, name: str, after: int) -> AsyncIterator[Entry]:
        cursor = self._cursors.get(name, _Cursor())
        after_sequence = cursor.sequence if cursor.position <= after else 0
        async for message in self._client.read_messages(
            _build_subject(name, "entry"), after_sequence
        ):
            envelope = _decode_jetstream_envelope(message)
            self._cursors[name] = _Cursor(envelope.position, message.sequence)
            if envelope.position > after:
                parts = [part async for part in self._fetch_parts(name, envelope)]
                yield Entry(envelope.position, envelope.data or b"".join(parts))

    async def save_snapshot(self, name: str, position: int, chunks: Iterable[bytes]) -> None:
        if (cursor := self._cursors[name]).position != position:
            raise Unavailable(
                f"cannot save snapshot {position}: the journal was last read at {cursor.position}"
            )
        envelope = _Envelope(
            position, await self._publish_parts(name, chunks), entry_sequence=cursor.sequence
        )
        await self._client.publish_message(
            _build_subject(name, "snapshot"), msgspec.msgpack.encode(envelope)
        )

    async def list_snapshots(self, name: str) -> list[int]:
        return sorted(await self._fetch_snapshots(name), reverse=True)

    async def load_snapshot(self, name: str, position: int) -> AsyncIterator[bytes]:
        if snapshot := (await self._fetch_snapshots(name)).get(position):
            self._cursors[name] = _Cursor(position, snapshot.entry_sequence)
            async for part in self._fetch_parts(name, snapshot):
                yield part

    async def trim_before(self, name: str, position: int) -> None:
        # Keep the entry at `position`: an empty subject's last sequence is 0, which would let a
        # stale writer append position 1 again.
        cursor = self._cursors.get(name, _Cursor())
        if cursor.position == position:
            await self._client.purge_before(_build_subject(name, "*"), cursor.sequence)
        elif snapshot := (await self._fetch_snapshots(name)).get(position):
            await self._client.purge_before(_build_subject(name, "*"), snapshot.entry_sequence)

    async def trim_deleted_monitors(self) -> None:
        """A snapshot's subject outlives only a tombstone whose purge did not run."""
        for name in await self._list_names("snapshot"):
            if message := await self._client.get_last_message(_build_subject(name, "entry")):
                envelope = _decode_jetstream_envelope(message)
                if not (envelope.data or envelope.part_sequences):
                    await self._client.purge_before(_build_subject(name, "*"), message.sequence)

    async def get_metadata(self, key: str) -> bytes | None:
        message = await self._client.get_last_message(_METADATA_PREFIX + _escape_token(key))
        return message.data if message else None

    async def put_metadata(self, key: str, data: bytes, *, use_reserve: bool = False) -> None:
        await self._client.publish_message(_METADATA_PREFIX + _escape_token(key), data)

    async def read_metadata_updates(self) -> AsyncIterator[tuple[str, bytes]]:
        async for message in self._client.read_messages(
            _METADATA_PREFIX + "*", self._last_metadata_sequence
        ):
            self._last_metadata_sequence = message.sequence
            yield _unescape_token(message.subject.removeprefix(_METADATA_PREFIX)), message.data

    async def aclose(self) -> None:
        await self._client.close()

    async def _list_names(self, kind: str) -> list[str]:
        subjects_by_stream = await asyncio.gather(
            *(
                self._client.list_subjects(f"calibrant.{index}.*.{kind}")
                for index in range(STREAM_COUNT)
            )
        )
        return [
            _unescape_token(subject.split(".")[2])
            for subjects in subjects_by_stream
            for subject in subjects
        ]

    async def _fetch_head(self, name: str) -> _Cursor:
        message = await self._client.get_last_message(_build_subject(name, "entry"))
        return (
            _Cursor(_decode_jetstream_envelope(message).position, message.sequence)
            if message
            else _Cursor()
        )

    async def _fetch_snapshots(self, name: str) -> dict[int, _Envelope]:
        snapshots = [
            _decode_jetstream_envelope(message)
            async for message in self._client.read_messages(_build_subject(name, "snapshot"))
        ]
        return {snapshot.position: snapshot for snapshot in snapshots}

    async def _publish_parts(self, name: str, parts: Iterable[bytes]) -> list[int]:
        return [
            await self._client.publish_message(_build_subject(name, "part"), part) for part in parts
        ]

    async def _fetch_parts(self, name: str, envelope: _Envelope) -> AsyncIterator[bytes]:
        for sequence in envelope.part_sequences:
            if not (part := await self._client.get_message(_build_subject(name, "part"), sequence)):
                raise CorruptDataError(
                    f"part {sequence} of position {envelope.position} is missing"
                )
            yield part.data


def _decode_jetstream_envelope(message: StoredMessage) -> _Envelope:
    try:
        return msgspec.msgpack.decode(message.data, type=_Envelope)
    except msgspec.DecodeError:
        raise CorruptDataError(
            f"message {message.sequence} on {message.subject} is not a valid envelope"
        ) from None


def _build_subject(name: str, kind: str) -> str:
    return f"calibrant.{zlib.crc32(name.encode()) % STREAM_COUNT}.{_escape_token(name)}.{kind}"


def _escape_token(text: str) -> str:
    """Return `text` as a single subject token. A dot would separate two tokens."""
    return text.replace(".", "~")


def _unescape_token(token: str) -> str:
    return token.replace("~", ".")
