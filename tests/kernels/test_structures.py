"""The hash index, queues and array growth, against Python's containers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibrant.kernels import hash_index, queues
from calibrant.kernels.arrays import grow_array
from tests.support.jit import build_python_wrapper

#: The first two always share a bucket, which only the high 32 bits select.
KEYS = [1, 2, 1 << 61, 1 << 62, -1]

enqueue_slot = build_python_wrapper(queues.enqueue_slot)
unlink_slot = build_python_wrapper(queues.unlink_slot)
get_front = build_python_wrapper(queues.get_front)


def list_slots(index, key):
    slots, slot = [], 0
    while slot := hash_index.find_slot(index, key, slot):
        slots.append(slot)
    return slots


@given(st.lists(st.tuples(st.integers(1, 12), st.sampled_from([None, *KEYS])), max_size=40))
def test_hash_index_keeps_insertion_order_through_removal_and_growth(assignments):
    index, expected = np.zeros(1, hash_index.NODE), {}
    for slot, new_key in assignments:
        hash_index.remove_slot(index, slot)
        expected.pop(slot, None)
        if new_key:
            index = hash_index.grow_index(index, slot + 1)
            hash_index.insert_slot(index, new_key, slot)
            expected[slot] = new_key
        for key in KEYS:
            assert list_slots(index, key) == [slot for slot in expected if expected[slot] == key]


@given(st.lists(st.tuples(st.integers(2, 7), st.sampled_from([None, 0, 1])), max_size=40))
def test_queues_are_fifo_with_removal_from_any_position(assignments):
    links, expected = grow_array(queues.create_queues(2), 8), {}
    for slot, new_queue in assignments:
        if expected.pop(slot, None) is not None:
            unlink_slot(links, slot)
        if new_queue is not None:
            enqueue_slot(links, new_queue, slot)
            expected[slot] = new_queue
        for queue in (0, 1):
            front = next((slot for slot in expected if expected[slot] == queue), 0)
            assert get_front(links, queue) == front


@pytest.mark.parametrize(
    ("min_rows", "max_rows", "expected_rows"),
    [(10, None, 10), (11, None, 15), (11, 12, 12), (20, 12, 20), (200_000, None, 200_000)],
)
def test_grow_array_copies_and_pads_with_zeros(min_rows, max_rows, expected_rows):
    array = grow_array(np.ones((10, 2)), min_rows, max_rows)
    assert array.shape == (expected_rows, 2)
    assert array[:10].all()
    assert not array[10:].any()
    assert array.flags.writeable
