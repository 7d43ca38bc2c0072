"""Converts a request's body, headers and query string to an `Upload`."""

from functools import lru_cache
from urllib.parse import parse_qsl

from calibrant.errors import Invalid
from calibrant.formats.header import RowKind
from calibrant.runtime.service import Upload
from calibrant.server.access import Headers
from calibrant.settings import MAX_TEXT_BYTES

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def build_upload(kind: RowKind, body: bytes, headers: Headers, query: bytes) -> Upload:
    answer, skip_invalid = _parse_options(query) if query else (False, False)
    idempotency_key, encoding = headers.get(b"idempotency-key"), headers.get(b"content-encoding")
    if idempotency_key is not None and not 0 < len(idempotency_key) <= MAX_TEXT_BYTES:
        raise Invalid(
            f"Idempotency-Key must have 1 to {MAX_TEXT_BYTES} bytes, got {len(idempotency_key)}"
        )
    return Upload(
        body=body,
        content_type=headers.get(b"content-type", b"application/json").decode("latin-1"),
        encoding=encoding.decode("latin-1") if encoding else None,
        kind=kind,
        answer=answer,
        skip_invalid=skip_invalid,
        idempotency_key=idempotency_key.decode("latin-1") if idempotency_key else None,
    )


@lru_cache(maxsize=16)
def _parse_options(query: bytes) -> tuple[bool, bool]:
    """Return the boolean query parameters `answer` and `skip_invalid`."""
    parameters = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))

    def parse_flag(name: str) -> bool:
        value = parameters.get(name, "false")
        if value.lower() not in _BOOLEANS:
            raise Invalid(f"{name}: expected true or false, got {value[:40]!r}")
        return _BOOLEANS[value.lower()]

    return parse_flag("answer"), parse_flag("skip_invalid")
