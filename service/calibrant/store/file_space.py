"""Keeps a SQLite file usable on a full disk.

A commit only appends to the write-ahead log. If the database file then has no room for those pages,
no checkpoint can empty the log, and every later write fails, including those that delete. So the
file is extended before the commit, and holds a reserve for the few writes of a deletion.
"""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO

_RESERVE_BYTES = 256 * 1024
#: The most that inserting a row adds beyond its blob: a page for the table, and one for its index.
_ROW_OVERHEAD_BYTES = 32 * 1024
#: The file grows in steps of this size, so most writes skip the query of the page count. Reusing
#: one buffer avoids the page faults of a new one, which cost more than the write.
_ZERO_BLOCK = bytes(1024 * 1024)


class FileSpace:
    """Its methods must be called on the connection's thread, outside a transaction."""

    def __init__(self, connection: sqlite3.Connection, file: FileIO) -> None:
        """`file` is the database, open for appending. Closing it releases SQLite's file locks."""
        self._connection = connection
        self._file = file
        (self._page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
        self._file_bytes = self._get_file_size()
        #: An upper bound on the bytes in pages that are not free.
        self._used_bytes = self._query_used_bytes()

    def allocate_blobs(self, blob_sizes: Sequence[int], *, use_reserve: bool) -> None:
        """Make room in the file for rows with blobs of `blob_sizes`, or raise `OSError`."""
        if not blob_sizes:
            return
        # Overflow pages and pointer maps add less than 1%.
        added_bytes = sum(blob_sizes) * 101 // 100 + len(blob_sizes) * _ROW_OVERHEAD_BYTES
        required_bytes = added_bytes + (0 if use_reserve else _RESERVE_BYTES)
        if self._used_bytes + required_bytes > self._file_bytes:
            self._used_bytes = self._query_used_bytes()
            self._extend_file(self._used_bytes + required_bytes)
        self._used_bytes += added_bytes

    def restore_reserve(self) -> None:
        """Call this after a commit, whose checkpoint may have truncated the file to its pages."""
        if self._get_file_size() < self._file_bytes:
            with suppress(OSError, sqlite3.Error):
                self._used_bytes = self._query_used_bytes()
                self._extend_file(self._used_bytes + _RESERVE_BYTES)

    def _extend_file(self, min_bytes: int) -> None:
        """Append zeros. SQLite takes the page count from its header, and ignores later bytes."""
        size = self._get_file_size()
        try:
            # On a nearly full disk a write is short, and the next one raises.
            while size - size % self._page_bytes < min_bytes:
                size += self._file.write(_ZERO_BLOCK)
        finally:
            self._file_bytes = size - size % self._page_bytes
            if self._file_bytes < size:
                self._file.truncate(self._file_bytes)

    def _get_file_size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def _query_used_bytes(self) -> int:
        (byte_count,) = self._connection.execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
        return int(byte_count)
