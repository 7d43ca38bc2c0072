"""The storage interface that the runtime depends on."""

from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, Protocol

from calibrant.errors import Unavailable

#: The version of everything stored: tables, streams, records and the engine's state.
FORMAT = 3
#: The data of the entry that marks a monitor as deleted. Positions continue after it.
TOMBSTONE = b""


class WriteConflictError(Exception):
    """Another writer has already appended at this position. Nothing was appended."""


class CorruptDataError(Unavailable):
    """Stored bytes are missing, or differ from those that were written."""


class NewerFormatError(Unavailable):
    def __init__(self, source: str, format_version: int) -> None:
        super().__init__(
            f"{source} has format {format_version}, from a newer calibrant, and this one reads up "
            f"to format {FORMAT}. Nothing was changed; upgrade calibrant"
        )


class Entry(NamedTuple):
    position: int
    data: bytes


class Journal(Protocol):
    """Numbered entries and snapshots for each monitor, and a key-value store for metadata.

    A write is durable when it returns. Any call may raise `Unavailable`, and a write that does
    may still take effect. Calls for one monitor must not overlap, except `get_head_position`.
    A write with `use_reserve` is part of a deletion, and may use the space kept for that.
    """

    #: Whether other processes also write to this journal.
    is_shared: bool

    async def mark_format(self) -> None:
        """Make versions that predate `FORMAT` refuse this store. Call it before the first write."""

    async def list_monitors(self) -> list[str]:
        """Return the names that have entries. A shared journal includes deleted monitors."""

    async def get_head_position(self, name: str) -> int:
        """Return the position of the last entry, or 0."""

    async def append_entry(
        self, name: str, position: int, data: bytes, *, use_reserve: bool = False
    ) -> None:
        """Append an entry, or raise `WriteConflictError` unless the head is `position - 1`."""

    def read_entries(self, name: str, after: int) -> AsyncIterator[Entry]:
        """Yield the entries whose positions exceed `after`, in order. Trimmed ones leave a gap."""

    async def save_snapshot(self, name: str, position: int, chunks: Iterable[bytes]) -> None:
        """Store a snapshot atomically. `position` must be the entry last appended or read."""

    async def list_snapshots(self, name: str) -> list[int]:
        """Return the positions of the snapshots, newest first."""

    def load_snapshot(self, name: str, position: int) -> AsyncIterator[bytes]:
        """Yield the chunks of the snapshot at `position`; none if it does not exist."""

    async def trim_before(self, name: str, position: int) -> None:
        """Delete what precedes `position`: a snapshot, or a tombstone that was just appended."""

    async def trim_deleted_monitors(self) -> None:
        """Complete the trims after tombstones that a crash or an error interrupted."""

    async def get_metadata(self, key: str) -> bytes | None: ...

    async def put_metadata(self, key: str, data: bytes, *, use_reserve: bool = False) -> None:
        """Replace the value of `key`. The last writer wins."""

    def read_metadata_updates(self) -> AsyncIterator[tuple[str, bytes]]:
        """Yield the keys and values put since the previous call; all of them on the first."""

    async def aclose(self) -> None: ...
