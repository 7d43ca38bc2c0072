import pytest

from calibrant.engine.join.capacity import compute_next_length


@pytest.mark.parametrize(
    ("length", "expected"), [(100, 150), (150, 200), (200, 265), (264, 265), (265, 530)]
)
def test_array_reaches_its_limit_only_once_half_of_it_is_too_small(length, expected):
    assert compute_next_length(length, length + 1, max_length=530, usual_length=200) == expected
