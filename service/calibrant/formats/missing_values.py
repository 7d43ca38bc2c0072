"""Recognizes the words that programs write for a missing value, such as `NA` and `NULL`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

#: Arrow's list, and what Python, pandas and SQL exports write.
MISSING_WORDS = frozenset({*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>", "NaT", r"\N"})

MAX_WORD_LENGTH = max(map(len, MISSING_WORDS))

_WORD_REGEX = re.compile("|".join(map(re.escape, sorted(MISSING_WORDS - {""}))).encode())
_MAX_REGEX_BYTES = 64
_LOOKUP_OPTIONS = pc.SetLookupOptions(pa.array(sorted(MISSING_WORDS)))


def get_text_bytes(cells: pa.Array) -> bytes:
    """Return the concatenated bytes of a string array, for a quick search of all its cells."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return bytes(data[bounds.item(0) : bounds.item(-1)]) if data else b""


def may_have_missing_words(data: bytes) -> bool:
    """A prefilter on concatenated cells, which is far cheaper than comparing each cell."""
    if len(data) <= _MAX_REGEX_BYTES:
        return bool(_WORD_REGEX.search(data))
    # Single bytes are found many times faster than a word.
    return b"N" in data or (
        b"n" in data
        and (
            (b"a" in data and b"nan" in data)
            or (b"u" in data and b"null" in data)
            or (b"/" in data and b"n/a" in data)
        )
    )


def find_missing_words(trimmed_cells: pa.Array) -> pa.Array:
    return pc.call_function("is_in", [trimmed_cells], _LOOKUP_OPTIONS)


def nullify_missing_words(cells: pa.Array) -> pa.Array:
    if not may_have_missing_words(get_text_bytes(cells)):
        return cells
    return pc.if_else(find_missing_words(pc.utf8_trim_whitespace(cells)), None, cells)
