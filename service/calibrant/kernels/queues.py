"""FIFO queues of integer slots, as circular doubly linked lists that share one `LINK` array.

The first elements of the array are sentinels: queue q is the list through element q. A slot is in
at most one queue. Every operation is O(1) and allocates nothing.
"""

import numpy as np

from calibrant.kernels.arrays import Structs
from calibrant.kernels.jit import inline

LINK = np.dtype([("next", "i4"), ("prev", "i4")])


def create_queues(queue_count: int) -> Structs:
    """Return the sentinels of `queue_count` empty queues. Extend the array to add slots."""
    links = np.zeros(queue_count, LINK)
    links["next"] = links["prev"] = np.arange(queue_count)
    return links


@inline
def enqueue_slot(links: Structs, queue: int, slot: int) -> None:
    """Append `slot`, which must not be in any queue, to `queue`."""
    last = links[queue]["prev"]
    links[slot]["prev"], links[slot]["next"] = last, queue
    links[last]["next"] = links[queue]["prev"] = slot


@inline
def unlink_slot(links: Structs, slot: int) -> None:
    """Remove `slot` from the queue that it is in."""
    previous_slot, next_slot = links[slot]["prev"], links[slot]["next"]
    links[previous_slot]["next"], links[next_slot]["prev"] = next_slot, previous_slot


@inline
def get_front(links: Structs, queue: int) -> int:
    """Return the oldest slot in `queue`, or 0 if it is empty."""
    slot = links[queue]["next"]
    return 0 if slot == queue else int(slot)
