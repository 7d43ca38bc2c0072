"""Selection and concatenation of validated `Rows`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from calibrant.engine.rows import Rows
from calibrant.formats.keys import KEY_COLUMNS, arrow_to_text, text_to_arrow

_ARRAY_FIELDS = ("values", "is_logit", "outcome", "ts", "end")


def get_key_cells(rows: Rows, name: str) -> pa.Array:
    """Return the key column `name` as Arrow strings, which are empty where the key is absent."""
    text = getattr(rows, name)
    return pa.repeat("", len(rows)) if text is None else text_to_arrow(text)


def select_rows(rows: Rows, selection: NDArray[Any]) -> Rows:
    """Select rows by a boolean mask or by an array of indexes."""
    indexes = np.flatnonzero(selection) if selection.dtype == bool else selection
    arrays = {name: getattr(rows, name).take(indexes, axis=0) for name in _ARRAY_FIELDS}
    keys = {
        name: arrow_to_text(text_to_arrow(text).take(indexes))
        for name in KEY_COLUMNS
        if (text := getattr(rows, name)) is not None
    }
    return replace(rows, **arrays, **keys)


def concatenate_rows(batches: Sequence[Rows]) -> Rows:
    """Concatenate batches of one layout. Those that hold only outcomes get NaN `values`."""
    widest = max(batches, key=lambda rows: rows.values.shape[1])
    width = widest.values.shape[1]
    batches = [
        rows if rows.layout else replace(rows, values=np.full((len(rows), width), np.nan))
        for rows in batches
    ]
    arrays = {
        name: np.concatenate([getattr(rows, name) for rows in batches]) for name in _ARRAY_FIELDS
    }
    keys = {
        name: arrow_to_text(pa.concat_arrays([get_key_cells(rows, name) for rows in batches]))
        for name in KEY_COLUMNS
        if any(getattr(rows, name) is not None for rows in batches)
    }
    return replace(widest, **arrays, **keys)
