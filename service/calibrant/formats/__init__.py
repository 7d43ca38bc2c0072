"""Decodes bodies and files to validated `Rows`.

Each format's decoder produces a `Table` of Arrow columns, and `TableValidator` converts any
`Table` to `Rows`, so the same rules hold for every format.
"""

from calibrant.formats import limits
from calibrant.formats.bodies import (
    MEDIA_TYPES,
    decode_request,
    decode_requests,
    decompress_body,
    estimate_decompressed_size,
    get_format_name,
)
from calibrant.formats.validation import ParsedRequest
from calibrant.settings import Settings

__all__ = [
    "MEDIA_TYPES",
    "ParsedRequest",
    "decode_request",
    "decode_requests",
    "decompress_body",
    "estimate_decompressed_size",
    "get_format_name",
    "limits",
    "warm_up",
]


def warm_up() -> None:
    """Trigger Arrow's and chardet's lazy setup, which would otherwise delay the first request."""
    body = b'{"ts": "2024-03-14T10:00:00Z", "id": 1, "prob": 0.5, "outcome": true}'
    decode_request(body, content_type=None, kind="predictions", settings=Settings(), layout=None)
    estimate_decompressed_size(b"prob\n0.5\n", "csv")
