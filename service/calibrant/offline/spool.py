"""A validated copy of a log, which stays the same while a logger appends to the original."""

import pickle
from collections.abc import Iterator
from pathlib import Path

from calibrant.engine.rows import Layout, Rows
from calibrant.offline.log import Log, LogFile
from calibrant.settings import Settings


class SpooledLog:
    """Reads and validates all of `log` on construction, and writes its chunks to a new `path`.

    Attributes:
        first_chunk: It has the log's layout, and any classes that its columns name.
    """

    def __init__(self, log: Log, settings: Settings, layout: Layout | None, path: Path) -> None:
        self._path = path
        self._chunk_files: list[LogFile] = []
        with path.open("xb") as spool:
            for file, rows in log.read_chunks_by_file(settings, layout):
                if not self._chunk_files:
                    self.first_chunk = rows
                self._chunk_files.append(file)
                pickle.dump(rows, spool)

    def read_chunks(self, settings: Settings, layout: Layout | None) -> Iterator[Rows]:
        """The arguments are unused: those of the constructor apply."""
        return (rows for _, rows in self.read_chunks_by_file())

    def read_chunks_by_file(self) -> Iterator[tuple[LogFile, Rows]]:
        with self._path.open("rb") as spool:
            for file in self._chunk_files:
                yield file, pickle.load(spool)
