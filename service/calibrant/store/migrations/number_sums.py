"""The migration of the sums over forecasts of a number, which are in the part `scores`."""

import numpy as np

from calibrant.engine.state import State
from calibrant.kernels.arrays import Floats


def upgrade_number_sums_2(state: State) -> State:
    """Return version 2 of `scores` with the columns of `engine.tasks.number_sums`."""
    blocks = dict(state["blocks"])
    if blocks["total_history"]["sums"].shape[1] < blocks["sums"].shape[1]:
        return state  # only classes have sums beyond the core
    for name in ("sums", "evicted_sums"):
        blocks[name] = _insert_count_columns(blocks[name])
    for name in ("total_history", "lifetime_history"):
        blocks[name] = blocks[name] | {"sums": _insert_count_columns(blocks[name]["sums"])}
    return state | {"blocks": blocks}


def _insert_count_columns(sums: Floats) -> Floats:
    """Version 2 had a count, 3 error sums, 3 Gaussian sums and 2 sums a level, all finite."""
    count_indexes = [0, 4, *range(8, sums.shape[-1], 2)]
    with_counts = np.insert(sums, count_indexes, sums[..., :1], axis=-1)
    return np.ascontiguousarray(np.insert(with_counts, [1] * 4, 0.0, axis=-1))
