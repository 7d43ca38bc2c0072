"""Decodes HTTP request bodies to validated rows."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from email.message import Message
from functools import lru_cache
from itertools import accumulate, chain

import msgspec

from calibrant.engine.records import Request
from calibrant.engine.rows import Layout, Rows
from calibrant.errors import Invalid, Refusal, Unsupported
from calibrant.formats import limits
from calibrant.formats.arrow_rows import decode_arrow, translate_arrow_errors
from calibrant.formats.arrow_size import ARROW_STREAM_MARKER, compute_decompressed_size
from calibrant.formats.batches import concatenate_rows
from calibrant.formats.containers import identify_format, open_compressed
from calibrant.formats.decoders import Decoder
from calibrant.formats.derived_columns import may_derive_columns
from calibrant.formats.header import RowKind
from calibrant.formats.json_rows import build_table_from_rows, decode_json
from calibrant.formats.misnamed_columns import find_log_message
from calibrant.formats.table import InferredLocale, Table
from calibrant.formats.text import DEFAULT_CHARSET
from calibrant.formats.validation import ParsedRequest, TableValidator
from calibrant.settings import Settings

#: Lowest size estimate for an Arrow message, whose encodings can hold many rows in few bytes.
_MIN_MESSAGE_ESTIMATE = 32 * 1024
_JSON_START = re.compile(rb"\s*[\[{][^\0]")

#: The format that each media type declares, which the content overrides except that `json` excludes
#: CSV: `curl -d` strips newlines, and sends application/x-www-form-urlencoded.
MEDIA_TYPES = {
    "application/json": "json",
    "application/x-www-form-urlencoded": "json",
    "": "json",
    "application/x-ndjson": "json",
    "application/ndjson": "json",
    "application/jsonl": "json",
    "text/csv": "csv",
    "application/csv": "csv",
    "text/tab-separated-values": "csv",
    "application/vnd.apache.parquet": "parquet",
    "application/x-parquet": "parquet",
    "application/parquet": "parquet",
    "application/vnd.apache.arrow.stream": "arrow",
    "application/vnd.apache.arrow.file": "arrow",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "any",
    "application/vnd.ms-excel": "any",  # what browsers on Windows declare for CSV
    "application/octet-stream": "any",
    "application/zip": "any",
    "application/x-zip-compressed": "any",
    "application/x-tar": "any",
    "application/gzip": "any",
    "application/x-gzip": "any",
    "application/x-bzip2": "any",
    "application/x-xz": "any",
    "application/zstd": "any",
}

_EMPTY_LOCALE = InferredLocale()
_decode_json_rows = msgspec.json.Decoder(dict | list[dict]).decode  # type: ignore[type-arg]


@lru_cache(64)
def get_format_name(content_type: str | None) -> str | None:
    """Return the format name for a Content-Type header, or None if it is unsupported."""
    return MEDIA_TYPES.get((content_type or "").partition(";")[0].strip().lower())


def estimate_decompressed_size(body: bytes, format_name: str | None) -> int:
    """Estimate the decompressed size of `body` in bytes, cheaply and erring on the high side."""
    if format_name == "json" and _JSON_START.match(body):
        return len(body)
    match identify_format(body):
        case "text":
            return len(body)
        case "arrow":
            with suppress(Invalid), translate_arrow_errors("Arrow IPC"):
                size = compute_decompressed_size(body, _MIN_MESSAGE_ESTIMATE)
                return min(max(len(body), size), limits.MAX_BODY_BYTES)
    return limits.MAX_BODY_BYTES


def decode_request(
    body: bytes,
    *,
    content_type: str | None,
    encoding: str | None = None,
    kind: RowKind,
    settings: Settings,
    layout: Layout | None,
    skip_invalid: bool = False,
) -> ParsedRequest:
    """Decode and validate `body` for a monitor with `settings` and `layout`, or raise a `Refusal`.

    `content_type` and `encoding` are the Content-Type and Content-Encoding headers.
    """
    validator = TableValidator(
        kind, settings, layout, skip_invalid=skip_invalid, enforce_limits=True
    )
    body = decompress_body(body, encoding) if encoding else body
    limits.enforce_byte_limit(len(body))
    tables = _decode_tables(body, content_type, settings)
    if isinstance(tables, Table):
        return validator.validate_table(tables)
    parts: list[ParsedRequest] = []
    row_count = number_count = 0
    for table in tables:
        limits.enforce_row_limit(row_count := row_count + table.row_count)
        parts.append(validator.validate_table(table))
        limits.enforce_number_limit(number_count := number_count + parts[-1].rows.values.size)
    if not parts:
        raise Invalid("the body is empty")
    return parts[0] if len(parts) == 1 else _merge_parts(parts)


def _decode_tables(
    body: bytes, content_type: str | None, settings: Settings
) -> Table | Iterator[Table]:
    format_name = get_format_name(content_type)
    if format_name is None:
        raise Unsupported(
            f"Content-Type {content_type!r:.80} must be application/json, application/x-ndjson, "
            "text/csv, application/vnd.apache.parquet, application/vnd.apache.arrow.stream, "
            "or application/octet-stream for any file"
        )
    # The usual bodies need no detection, which would double the cost of a small one.
    if format_name == "json" and _JSON_START.match(body) and (b"\r" not in body or b"\n" in body):
        try:
            return decode_json(body, settings, enforce_limits=True)
        except UnicodeError:
            pass
    if body.startswith(ARROW_STREAM_MARKER):
        return decode_arrow(body, limits.Budget())
    headers = Message()
    headers["content-type"] = content_type or ""
    charset = headers.get_content_charset() or DEFAULT_CHARSET
    if charset.startswith("utf"):  # Many clients declare UTF-8 whatever the file holds.
        charset = DEFAULT_CHARSET
    decoder = Decoder(
        settings, limits.Budget(), charset=charset, requires_json=format_name == "json"
    )
    return decoder.iter_tables(io.BytesIO(body))


def _merge_parts(parts: list[ParsedRequest]) -> ParsedRequest:
    """Merge the results for the files of an archive."""
    requests = [request for _, request in parts]
    skipped: list[int] = []
    row_offset = 0
    for request in requests:
        skipped += (row_offset + row for row in request.skipped)
        row_offset += request.row_count + len(request.skipped)
    rows = concatenate_rows([rows for rows, _ in parts if len(rows)] or [parts[0].rows])
    request = Request(
        row_count=len(rows),
        as_list=any(request.as_list for request in requests),
        ignored_columns=tuple(dict.fromkeys([*request.ignored_columns for request in requests])),
        skipped=tuple(skipped),
        errors=tuple([*request.errors for request in requests]),
    )
    return ParsedRequest(rows, request)


def decompress_body(body: bytes, encoding: str | None) -> bytes:
    """Undo the compression of `body`, which need not be declared in its Content-Encoding."""
    encoding = (encoding or "identity").strip().lower()
    if encoding not in ("identity", "gzip", "x-gzip", "zstd"):
        raise Unsupported(f"Content-Encoding {encoding!r:.80} must be gzip, zstd or identity")
    if not _JSON_START.match(body) and identify_format(body) == "compressed":
        return open_compressed(io.BytesIO(body), limits.Budget()).read()
    if encoding != "identity":
        raise Invalid(f"the body is not valid {encoding}")
    limits.enforce_byte_limit(len(body))
    return body


def decode_requests(
    bodies: list[bytes], *, kind: RowKind, settings: Settings, layout: Layout | None
) -> tuple[Rows, list[Request]] | None:
    """Decode and validate several small JSON bodies as one table.

    Returns:
        All rows and one `Request` for each body, equal to the results of decoding each separately.
        None if that cannot be guaranteed: a body is invalid, or could affect how another is parsed.
    """
    if layout is None:
        return None
    validator = TableValidator(kind, settings, layout, enforce_limits=True)
    try:
        documents = map(_decode_json_rows, bodies)
        rows_by_body = [[rows] if isinstance(rows, dict) else rows for rows in documents]
        table = build_table_from_rows(list(chain.from_iterable(rows_by_body)))
        rows, combined = validator.validate_table(table)
    except Refusal, ValueError, RecursionError:
        return None
    if may_derive_columns(table.column_names, settings):
        return None
    header = validator.resolve_header(table.column_names)
    if validator.locale != _EMPTY_LOCALE or len(header.prediction_groups) > 1:
        return None
    if rows.event is not None and "event" in header.unmapped_names:
        starts = accumulate(map(len, rows_by_body), initial=0)
        if find_log_message(rows, [start for start in starts if start < len(rows)]):
            return None
    # A column mapped by `settings.columns` shadows one with the canonical name, which would be
    # read in a body that lacks the mapped column.
    if not settings.columns.keys().isdisjoint(map(str.lower, combined.ignored_columns)):
        return None

    def list_ignored_columns(body_rows: list[dict[str, object]]) -> tuple[str, ...]:
        names = dict.fromkeys(chain.from_iterable(body_rows))
        return tuple(name for name in names if name in combined.ignored_columns)

    return rows, [
        Request(
            row_count=len(body_rows),
            as_list=combined.as_list,
            ignored_columns=combined.ignored_columns and list_ignored_columns(body_rows),
        )
        for body_rows in rows_by_body
    ]
