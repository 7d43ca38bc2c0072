"""Dictionary-encodes a monitor's segments and sources as dense indexes, in order of appearance."""

import math

import numpy as np

from calibrant.engine.rows import Rows
from calibrant.engine.state import Persistent
from calibrant.kernels.arrays import Floats, Int32s, Structs
from calibrant.kernels.hash_index import NODE, find_slot, grow_index, insert_slot
from calibrant.kernels.jit import kernel
from calibrant.settings import SegmentColumn

#: With their labels, charts and conformal windows, this many take at most 256 MiB for any task.
MAX_SEGMENTS = 10_000
MAX_SOURCES = 100_000


class _DictionaryEncoder(Persistent):
    """Assigns codes from 0 to the first `max_keys` keys. Later keys share the code `max_keys`."""

    persistent_fields = ("_index", "code_count")

    def __init__(self, max_keys: int, *, is_source: bool) -> None:
        self._max_keys, self._is_source = max_keys, is_source
        self._index: Structs = np.zeros(4, NODE)  # a key's slot is its code + 1
        self.code_count = 0

    def encode_keys(self, keys: Structs, values: Floats) -> Int32s:
        """Return the code of each row's source or segment key, or -1 if it has no prediction."""
        codes = np.empty(len(keys), np.int32)
        row = 0
        while True:
            row, self.code_count = _encode_keys(
                self._index, self.code_count, self._max_keys, keys, self._is_source, values, codes,
                row,
            )  # fmt: skip
            if row == len(keys):
                return codes
            self._index = grow_index(self._index, 4 * len(self._index))


@kernel
def _encode_keys(
    index: Structs,
    code_count: int,
    max_keys: int,
    keys: Structs,
    is_source: bool,
    values: Floats,
    codes: Int32s,
    start_row: int,
) -> tuple[int, int]:
    """Fill `codes` until `index` is full. Return the row to resume from, and the `code_count`."""
    previous_key = slot = 0
    for row in range(start_row, len(keys)):
        if not values.shape[1] or math.isnan(values[row, 0]):
            codes[row] = -1
            continue
        key = keys[row]["source"] if is_source else keys[row]["segment"]
        if key != previous_key:
            previous_key, slot = key, find_slot(index, key, 0)
        if not slot:
            if code_count + 1 >= len(index):
                return row, code_count
            slot = code_count = min(code_count + 1, max_keys + 1)
            if code_count <= max_keys:
                insert_slot(index, key, slot)
        codes[row] = slot - 1
    return len(keys), code_count


class Segments(Persistent):
    """The segments and sources seen so far. Its length is the number of segments."""

    persistent_fields = ("_segment_encoder", "_source_encoder", "_labels")

    def __init__(self) -> None:
        self._segment_encoder = _DictionaryEncoder(MAX_SEGMENTS, is_source=False)
        self._source_encoder = _DictionaryEncoder(MAX_SOURCES, is_source=True)
        self._labels: list[dict[str, str]] = []

    def __len__(self) -> int:
        return self._segment_encoder.code_count

    def get_label(self, index: int) -> dict[str, str]:
        """Return the `segment_by` values of segment `index` by column, omitting absent ones."""
        return self._labels[index] if index < MAX_SEGMENTS else {"segment": "other"}

    def encode_rows(
        self, rows: Rows, keys: Structs, segment_by: tuple[SegmentColumn, ...]
    ) -> tuple[Int32s, Int32s]:
        """Return each row's segment index and source index, and register the new ones."""
        segments = self._segment_encoder.encode_keys(keys, rows.values)
        sources = self._source_encoder.encode_keys(keys, rows.values)
        label_count = len(self._labels)
        if min(len(self), MAX_SEGMENTS) > label_count:
            indexes, first_rows = np.unique(segments, return_index=True)
            columns = [
                (name, text) for name in segment_by if (text := getattr(rows, name)) is not None
            ]
            for row in first_rows[(indexes >= label_count) & (indexes < MAX_SEGMENTS)].tolist():
                self._labels.append({name: value for name, text in columns if (value := text[row])})
        return segments, sources
