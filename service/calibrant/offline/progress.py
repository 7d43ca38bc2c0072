"""Tracks which rows of a log's files a monitor has, as the counts of their checkpoints."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np

from calibrant.engine.join.checkpoints import MAX_CHECKPOINTS
from calibrant.errors import Invalid
from calibrant.kernels.arrays import Int64s
from calibrant.offline.fingerprints import FileFingerprint, SentVersions
from calibrant.offline.order import compute_time_order
from calibrant.offline.spool import SpooledLog


class SendProgress:
    """An index counts the rows of all files of `log` together, in the order of reading.

    Attributes:
        is_sent, is_current, row_ids: As in `FileFingerprint`, before this send.
        starts: The index of each file's first row, and then the number of rows.
        time_order: The indexes in the order in which `OrderedLog` yields their rows.
    """

    def __init__(self, log: SpooledLog, checkpoints: Mapping[str, int]) -> None:
        sent = SentVersions(checkpoints)
        self.files = [
            FileFingerprint(file.name, (rows for _, rows in chunks), sent)
            for file, chunks in groupby(log.read_chunks_by_file(), lambda chunk: chunk[0])
        ]
        if len(self.files) > MAX_CHECKPOINTS:
            raise Invalid(f"{len(self.files):,} files exceed the limit of {MAX_CHECKPOINTS:,}")
        self.is_sent = np.concatenate([file.is_sent for file in self.files])
        self.is_current = np.concatenate([file.is_current for file in self.files])
        self.row_ids = np.concatenate([file.row_ids for file in self.files])
        self.time_order = compute_time_order(np.concatenate([file.times for file in self.files]))
        self.is_sorted = bool((np.diff(self.time_order) > 0).all())

        self.starts = np.cumsum([0, *(len(file.times) for file in self.files)])
        #: For each index, its file's start plus the row's rank in that file's own time order.
        self._ranks = np.empty(len(self.row_ids), np.int64)
        for start, file in zip(self.starts, self.files, strict=False):
            order = compute_time_order(file.times)
            self._ranks[start + order] = start + np.arange(len(order))
        self._is_done_by_rank = np.zeros(len(self._ranks), bool)
        self._changed_file_indexes: set[int] = set()

    def mark_done(self, indexes: Int64s) -> None:
        """Record that the monitor has these rows, with their present outcomes."""
        self._is_done_by_rank[self._ranks[indexes]] = True
        file_indexes = np.searchsorted(self.starts, indexes, "right") - 1
        self._changed_file_indexes.update(np.unique(file_indexes).tolist())

    def pop_changed_counts(self) -> dict[str, int]:
        """Return the checkpoints of the files with rows that were marked since the last call."""
        counts = {}
        for i in sorted(self._changed_file_indexes):
            is_done = self._is_done_by_rank[self.starts[i] : self.starts[i + 1]]
            first_missing = int(is_done.argmin())
            if count := len(is_done) if is_done[first_missing] else first_missing:
                counts[self.files[i].checkpoint_name] = count
        self._changed_file_indexes.clear()
        return counts

    def build_final_counts(self) -> dict[str, int]:
        """Return the checkpoints of a complete send, which also delete the obsolete ones."""
        obsolete = {name: 0 for file in self.files for name in file.obsolete_names}
        return obsolete | {file.checkpoint_name: len(file.times) for file in self.files}
