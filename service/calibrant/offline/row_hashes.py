"""Hashes of rows and of runs of rows. Checkpoints store them, so they must not change."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calibrant.engine.join.keys import compute_row_keys
from calibrant.engine.rows import Rows
from calibrant.kernels.arrays import Bools, Floats
from calibrant.settings import Settings

type Hashes = NDArray[np.uint64]

ANCHOR_COUNT = 4
#: Powers of two. Only a file with keys, and too few rows for long runs, has short anchors.
_SHORT_RUN_LENGTH, _LONG_RUN_LENGTH = 4, 16
_MIN_DISTINCT_ANCHOR_ROWS = 8


class HashedRows(NamedTuple):
    """`value_hashes` cover each row's prediction, `key_hashes` its keys, and `row_hashes` both."""

    value_hashes: Hashes
    key_hashes: Hashes
    row_hashes: Hashes
    has_id: Bools
    outcomes: Floats
    times: Floats


def hash_chunks(chunks: Iterable[Rows]) -> HashedRows:
    return HashedRows(*map(np.concatenate, zip(*map(_hash_rows, chunks), strict=True)))


def _hash_rows(rows: Rows) -> HashedRows:
    column_indexes = np.arange(rows.values.shape[1], dtype=np.uint64)
    cell_hashes = combine_hashes(round_to_bits(rows.values), column_indexes)
    value_hashes: Hashes = cell_hashes.sum(axis=1, dtype=np.uint64)
    keys = compute_row_keys(rows, Settings())
    key_hashes = np.zeros(len(rows), np.uint64)
    for name in ("id", "event", "time", "segment"):
        key_hashes = combine_hashes(key_hashes, keys[name].astype(np.uint64))
    row_hashes = combine_hashes(key_hashes, value_hashes)
    return HashedRows(value_hashes, key_hashes, row_hashes, keys["id"] != 0, rows.outcome, rows.ts)


def hash_runs(rows: HashedRows, mask: Bools, has_key: bool) -> tuple[Hashes, Hashes]:
    """Return the hashes of all runs of the `rows` in `mask`, in time order, and their anchors.

    An *anchor* is a run that no other file has by chance. They are evenly spaced from the first
    run to the last. One that is too uniform, or that repeats within the file, is 0. A row that
    repeats the previous prediction is in no run, so constant predictions give no anchor.
    """
    order = np.flatnonzero(mask)
    if not np.isnan(rows.times).any():  # an export may list the sources of one `ts` in any order
        order = order[np.lexsort((rows.key_hashes[order], rows.times[order]))]
    value_hashes = rows.value_hashes[order]
    order = order[np.diff(value_hashes, prepend=~value_hashes[:1]) != 0]
    changes = rows.row_hashes[order]
    runs, length, runs_by_length = changes, 1, {}
    while length < _LONG_RUN_LENGTH:
        runs, length = combine_hashes(runs[:-length], runs[length:]), 2 * length
        if length == _LONG_RUN_LENGTH or (has_key and length == _SHORT_RUN_LENGTH):
            runs_by_length[length] = runs
    if has_key and len(changes) < 2 * _LONG_RUN_LENGTH:
        runs, length = runs_by_length[_SHORT_RUN_LENGTH], _SHORT_RUN_LENGTH
    anchors = np.zeros(ANCHOR_COUNT, np.uint64)
    for i in range(ANCHOR_COUNT if len(runs) else 0):
        start = i * (len(runs) - 1) // (ANCHOR_COUNT - 1)
        run = order[start : start + length]
        is_varied = len(set(rows.row_hashes[run])) >= min(length, _MIN_DISTINCT_ANCHOR_ROWS)
        if length == _SHORT_RUN_LENGTH:
            is_varied &= len(set(rows.key_hashes[run])) > 1
        if is_varied and np.count_nonzero(runs == runs[start]) == 1:
            anchors[i] = runs[start]
    return np.concatenate(list(runs_by_length.values())), anchors


def round_to_bits(numbers: NDArray[np.float64]) -> Hashes:
    """Keep 9 significant digits, so that a rewrite that changes the last ones changes no hash."""
    bits = np.where(np.isnan(numbers), np.nan, numbers + 0.0).view(np.uint64)  # one NaN, one zero
    return (bits + np.uint64(1 << 22)) >> np.uint64(23)


def combine_hashes(keys: Hashes, values: Hashes) -> Hashes:
    """The SplitMix64 step of the join's `combine_hashes`, on arrays."""
    x = (keys + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + values
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogateescape")).digest()[:8])
