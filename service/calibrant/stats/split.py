"""Split conformal prediction: the threshold is an order statistic of past nonconformity scores."""

import math

from calibrant.kernels.arrays import Floats
from calibrant.kernels.jit import kernel


@kernel
def compute_conformal_rank(n: int, numerator: int, denominator: int) -> int:
    """Return ``ceil((n + 1) * coverage)`` for the coverage ``numerator / denominator``.

    The arithmetic is in integers because in floating point ``ceil(100 * 0.55)`` is 56.
    """
    return max(-(-(n + 1) * numerator // denominator), 1)


@kernel
def select_absolute_score(sorted_scores: Floats, rank: int) -> float:
    """Return the `rank`-th smallest absolute score, from 1, or infinity if there are fewer."""
    if rank > len(sorted_scores):
        return math.inf
    low, high = 0, len(sorted_scores) - 1
    for _ in range(len(sorted_scores) - rank):
        if -sorted_scores[low] > sorted_scores[high]:
            low += 1
        else:
            high -= 1
    return float(max(-sorted_scores[low], sorted_scores[high]))


@kernel
def insert_into_window(window: Floats, inserted_count: int, value: float) -> None:
    """Insert `value` into a sliding window, and evict the oldest value if the window is full.

    Args:
        window: Shape (2, capacity). Row 0 is a ring buffer in insertion order, and row 1 holds
            the same values in ascending order.
        inserted_count: The number of earlier insertions, including the evicted ones.
    """
    ring, ascending, capacity = window[0], window[1], window.shape[1]
    ring_index, last_index = inserted_count % capacity, min(inserted_count, capacity - 1)
    free_index = last_index
    while inserted_count >= capacity and ascending[free_index] > ring[ring_index]:
        free_index -= 1
    ring[ring_index] = value
    while free_index > 0 and ascending[free_index - 1] > value:
        ascending[free_index] = ascending[free_index - 1]
        free_index -= 1
    while free_index < last_index and ascending[free_index + 1] < value:
        ascending[free_index] = ascending[free_index + 1]
        free_index += 1
    ascending[free_index] = value
