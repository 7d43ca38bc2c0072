"""A multimap from 64-bit keys to integer slots: a chained hash table in one `NODE` array.

Keys must already be hashes, since their high bits select the bucket. Key 0 and slot 0 mean "none".
A slot has at most one key, and slots with equal keys stay in insertion order. Only `grow_index`
allocates.
"""

import numpy as np

from calibrant.kernels.arrays import Structs, allocate_zeros
from calibrant.kernels.jit import inline, kernel

#: Element i serves both slot i (its `key`, and its neighbours in its bucket's circular list) and
#: bucket i (`bucket_head`, the first slot of that list).
NODE = np.dtype([("key", "i8"), ("next", "i4"), ("prev", "i4"), ("bucket_head", "i4")])


@inline
def _get_bucket(index: Structs, key: int) -> int:
    """Map 31 high bits of `key` to [0, len(index)) by multiply-shift range reduction."""
    return ((key >> 32 & 0x7FFFFFFF) * len(index)) >> 31


@kernel
def insert_slot(index: Structs, key: int, slot: int) -> None:
    """Add `slot`, which must not be in the index, after any other slots with `key`."""
    node, bucket = index[slot], index[_get_bucket(index, key)]
    node["key"] = key
    head = bucket["bucket_head"]
    if head:
        tail = index[head]["prev"]
        node["prev"], node["next"] = tail, head
        index[tail]["next"] = index[head]["prev"] = slot
    else:
        bucket["bucket_head"] = node["prev"] = node["next"] = slot


@inline
def get_key(index: Structs, slot: int) -> int:
    """Return the key of `slot`, or 0. `slot` may be out of range: an unused index is not grown."""
    return int(index[slot]["key"]) if slot < len(index) else 0


@kernel
def remove_slot(index: Structs, slot: int) -> None:
    """Remove `slot` if it is in the index."""
    key = get_key(index, slot)
    if not key:
        return
    node, bucket = index[slot], index[_get_bucket(index, key)]
    if bucket["bucket_head"] == slot:
        bucket["bucket_head"] = 0 if node["next"] == slot else node["next"]
    index[node["prev"]]["next"], index[node["next"]]["prev"] = node["next"], node["prev"]
    node["key"] = 0


@kernel
def find_slot(index: Structs, key: int, after_slot: int) -> int:
    """Return the next slot with `key` after `after_slot` (0 for the first), or 0 if none."""
    head = index[_get_bucket(index, key)]["bucket_head"]
    slot = index[after_slot]["next"] if after_slot else head
    if not head or (after_slot and slot == head):
        return 0
    while index[slot]["key"] != key:
        slot = index[slot]["next"]
        if slot == head:
            return 0
    return int(slot)


def grow_index(index: Structs, min_slots: int) -> Structs:
    """Return `index` if it has `min_slots` slots, else a rehashed copy with exactly that many."""
    if len(index) >= min_slots:
        return index
    larger = allocate_zeros((min_slots,), NODE)
    _rehash_slots(index, larger)
    return larger


@kernel
def _rehash_slots(source: Structs, target: Structs) -> None:
    for bucket in range(len(source)):
        head = slot = source[bucket]["bucket_head"]
        while slot:
            insert_slot(target, source[slot]["key"], slot)
            slot = source[slot]["next"]
            if slot == head:
                break
