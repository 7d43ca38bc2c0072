"""Files of rows that are decoded and validated in chunks, and can be read repeatedly."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from calibrant.engine.records import Request
from calibrant.engine.rows import Layout, Rows
from calibrant.errors import Invalid, Refusal
from calibrant.formats.files import list_part_paths, read_file
from calibrant.formats.header import RowKind
from calibrant.formats.table import Table
from calibrant.formats.validation import TableValidator
from calibrant.report import SkippedRow
from calibrant.settings import Settings


class ChunkSource(Protocol):
    def read_chunks(self, settings: Settings, layout: Layout | None) -> Iterator[Rows]:
        """Start a new pass over non-empty chunks of rows."""


class NoRowsError(Invalid):
    """A file has no valid row, which is allowed if another file of its log has one."""


@dataclass
class ReadSummary:
    """Totals over the chunks of one pass through a file."""

    row_count: int = 0
    skipped_count: int = 0
    first_error: SkippedRow | None = None
    ignored_columns: tuple[str, ...] = ()

    def add_chunk(self, request: Request) -> None:
        self.row_count += request.row_count
        self.skipped_count += len(request.skipped)
        self.first_error = self.first_error or next(iter(request.errors), None)
        self.ignored_columns = tuple(dict.fromkeys(self.ignored_columns + request.ignored_columns))


@dataclass
class _Context:
    """The files of a log. After one scan of all, only those that decided something are kept."""

    files: list[LogFile]
    is_scanned: bool = False


@dataclass(eq=False)
class LogFile:
    """A file of predictions or outcomes.

    Attributes:
        on_progress: Called after each chunk with the fraction of the file read so far.
        name: How messages refer to the file. The default is `path`.
        directory: The directory of which the file is a part, if it was given that way.
        summary: That of the last complete pass.
    """

    path: Path
    kind: RowKind = "predictions"
    skip_invalid: bool = False
    on_progress: Callable[[float], object] = lambda fraction: None
    name: str = ""
    directory: Path | None = None
    summary: ReadSummary = field(default_factory=ReadSummary)

    def __post_init__(self) -> None:
        self.name = self.name or str(self.path)

    def list_parts(self) -> list[LogFile]:
        """Return the parts of a directory, or else this file."""
        paths = list_part_paths(self.path) if self.path.is_dir() else []
        return [replace(self, path=path, name="", directory=self.path) for path in paths] or [self]

    def read_tables(self, settings: Settings) -> Iterator[tuple[Table, float]]:
        if self.directory:
            return read_file(self.directory, settings, part_paths=[self.path])
        return read_file(self.path, settings)

    def read_chunks(
        self, settings: Settings, layout: Layout | None, context: _Context | None = None
    ) -> Iterator[Rows]:
        """Yield non-empty chunks in file order.

        `context` decides what this file leaves ambiguous, such as the order of day and month.
        """

        def read_all_tables() -> Iterator[Table]:
            informative_files = []
            for file in dict.fromkeys([self, *(context.files if context else ())]):
                locale = deepcopy(validator.locale)
                yield from (table for table, _ in file.read_tables(settings))
                if file is self or validator.locale != locale:
                    informative_files.append(file)
            if context and not context.is_scanned:
                context.files, context.is_scanned = informative_files, True

        validator = TableValidator(
            self.kind, settings, layout, skip_invalid=self.skip_invalid, read_tables=read_all_tables
        )
        summary = ReadSummary()
        try:
            for table, fraction_read in self.read_tables(settings):
                rows, request = validator.validate_table(table)
                summary.add_chunk(request)
                self.on_progress(fraction_read)
                if len(rows):
                    yield rows
        except Refusal as refusal:
            raise Invalid(f"{self.name}: {refusal}") from None
        self.summary = summary
        if not summary.row_count:
            reason = "the file has no rows"
            if summary.first_error:
                reason = f"every row is invalid, starting with {_format_error(summary.first_error)}"
            raise NoRowsError(f"{self.name}: {reason}")


class Log:
    """Files that together hold one log. The first prediction sets the layout and classes of all.

    Files with a `ts` are read in the order of their first one, and others in the order given.
    """

    def __init__(self, files: Sequence[LogFile]) -> None:
        self.name = ", ".join(file.name for file in files[:3]) + (", .." if files[3:] else "")
        parts = [part for file in files for part in file.list_parts()]
        self._parts = list({part.path.resolve(): part for part in parts}.values())
        self._context = _Context(self._parts)
        self._is_ordered = len(self._parts) == 1

    def read_chunks(self, settings: Settings, layout: Layout | None) -> Iterator[Rows]:
        return (rows for _, rows in self.read_chunks_by_file(settings, layout))

    def read_chunks_by_file(
        self, settings: Settings, layout: Layout | None
    ) -> Iterator[tuple[LogFile, Rows]]:
        """Yield each non-empty chunk with its file, while another thread decodes the next one."""
        return _prefetch_items(self._decode_chunks(settings, layout))

    def iter_warnings(self) -> Iterator[str]:
        """Yield a warning about the ignored columns, and one for each file with skipped rows."""
        ignored = (name for part in self._parts for name in part.summary.ignored_columns)
        if names := list(dict.fromkeys(ignored)):
            yield f"{self.name}: ignored the columns {names}"
        for part in self._parts:
            if error := part.summary.first_error:
                count = part.summary.skipped_count
                yield f"{part.name}: skipped {count:,}, starting with {_format_error(error)}"

    def _decode_chunks(
        self, settings: Settings, layout: Layout | None
    ) -> Iterator[tuple[LogFile, Rows]]:
        if not self._is_ordered:
            self._parts = sorted(
                self._parts, key=lambda part: self._read_time_range(part, settings, layout)
            )
            self._is_ordered = True
        errors = []
        for part in self._parts:
            try:
                for rows in part.read_chunks(settings, layout, self._context):
                    layout, settings = layout or rows.layout, adopt_classes(settings, rows)
                    yield part, rows
            except NoRowsError as error:
                errors.append(error)
        if len(errors) == len(self._parts):
            raise errors[0]

    def _read_time_range(
        self, part: LogFile, settings: Settings, layout: Layout | None
    ) -> tuple[float, float]:
        """Return the range of `ts` in the first chunk of `part`, or infinities if there is none."""
        with suppress(Invalid):  # the full pass, which knows the classes, reports a real error
            times = next(part.read_chunks(settings, layout, self._context)).ts
            if not np.isnan(times).all():
                return np.nanmin(times), np.nanmax(times)
        return math.inf, math.inf


def adopt_classes(settings: Settings, rows: Rows) -> Settings:
    """Return `settings` with the classes that the columns of `rows` named, if they named any."""
    return settings.model_copy(update={"classes": rows.classes}) if rows.classes else settings


def _format_error(error: SkippedRow) -> str:
    return str(Invalid(error["detail"], row=error["row"], column=error["column"]))


def _prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing each next one in a background thread."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item
