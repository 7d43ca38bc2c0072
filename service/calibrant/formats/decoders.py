"""Selects the decoder for each part of a file or a body."""

import re
from collections.abc import Iterator
from itertools import chain, takewhile
from pathlib import PurePath, PurePosixPath
from typing import IO, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from calibrant.errors import Invalid
from calibrant.formats import limits
from calibrant.formats.arrow_rows import decode_arrow, iter_arrow_tables
from calibrant.formats.containers import Part, iter_parts
from calibrant.formats.csv_rows import iter_csv_tables
from calibrant.formats.json_rows import decode_json, decode_ndjson, is_ndjson
from calibrant.formats.table import Table
from calibrant.formats.text import DEFAULT_CHARSET, align_blocks, iter_text_blocks
from calibrant.formats.workbooks import iter_csv_chunks
from calibrant.settings import MAX_TEXT_BYTES, Settings
lazy from calibrant.formats.parquet_rows import decode_parquet, iter_parquet_tables

_JSON_START = re.compile(r"\s*(?:\{|\[\s*[\[{\]])")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Decoder(NamedTuple):
    """Decodes an input in any format, compression and encoding.

    Attributes:
        budget: For a body, which is decoded to one table a part. A file has none, and is chunked.
        chunk_size: The target size of a table's text.
        charset: The encoding of text that is not Unicode.
        requires_json: Refuse CSV that is in no archive, because the Content-Type declared JSON.
    """

    settings: Settings
    budget: limits.Budget | None = None
    chunk_size: int = limits.MAX_BODY_BYTES
    charset: str = DEFAULT_CHARSET
    requires_json: bool = False

    def iter_tables(self, file: IO[bytes], part_name: str = "") -> Iterator[Table]:
        """Yield the tables of `file`, which has the path `part_name` if it is in a directory."""
        for part in iter_parts(file, PurePosixPath(part_name), self.budget):
            if not part.path.name:
                yield from self._decode_part(part)
                continue
            name = repr(str(part.path)[-120:])
            try:
                for table in self._decode_part(part):
                    yield add_partition_columns(table, part.path.parent)._replace(part_name=name)
            except Invalid as error:
                raise Invalid(f"{name}: {error}") from None

    def _decode_part(self, part: Part) -> Iterator[Table]:
        file, budget, chunk_size = part.file, self.budget, self.chunk_size
        match part.format_name:
            case "parquet" if budget:
                yield decode_parquet(file.read(), budget)
            case "parquet":
                yield from iter_parquet_tables(file)
            case "arrow" if budget:
                yield decode_arrow(file.read(), budget)
            case "arrow":
                yield from iter_arrow_tables(file)
            case "workbook":
                chunks = iter_csv_chunks(file, self.settings, chunk_size, budget)
                yield from iter_csv_tables(chunks, self.settings, enforce_limits=bool(budget))
            case _:
                blocks = iter_text_blocks(file, chunk_size, self.charset)
                yield from self._decode_text(blocks, self.requires_json and not part.path.name)

    def _decode_text(self, blocks: Iterator[str], requires_json: bool) -> Iterator[Table]:
        first_block = next(blocks, "")
        blocks, enforce_limits = chain([first_block], blocks), bool(self.budget)
        if not _JSON_START.match(first_block):
            if requires_json:
                raise Invalid(
                    "the body is not a JSON object or a list of objects; "
                    "for CSV, send Content-Type: text/csv"
                )
            chunks = align_blocks(blocks, has_quoted_newlines=True)
            yield from iter_csv_tables(chunks, self.settings, enforce_limits=enforce_limits)
        elif enforce_limits or not is_ndjson(first_block.encode()):
            document = b"".join(map(str.encode, blocks))
            yield decode_json(document, self.settings, enforce_limits=enforce_limits)
        else:
            line_offset = 0
            for chunk in map(str.encode, align_blocks(blocks)):
                yield decode_ndjson(chunk, line_offset)
                line_offset += chunk.count(b"\n")


def add_partition_columns(table: Table, directory: PurePath) -> Table:
    """Add a column for each trailing `name=value` of `directory`, unless `table` has it."""
    names = set(map(str.casefold, table.column_names))
    columns = {}
    for component in takewhile(lambda component: "=" in component, reversed(directory.parts)):
        name, value = map(unquote, component.split("=", 1))
        if len(value) > MAX_TEXT_BYTES:
            raise Invalid(f"partition {name[:40]!r} exceeds {MAX_TEXT_BYTES} characters")
        if name.casefold() not in names:
            names.add(name.casefold())
            cell = None if value == _HIVE_NULL else value.encode(errors="replace")
            columns[name] = pa.scalar(cell, pa.string())
    return table.append_columns(columns) if columns else table
