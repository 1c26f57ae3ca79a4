from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.runtime.family import power_of_two_at_least, reciprocal


@given(st.integers(1, 2**31 - 1) | st.integers(1, 100))
def test_reciprocal_divides_exactly(divisor):
    multiplier, shift = reciprocal(divisor)
    assert multiplier < 2**32
    last_multiple = (2**31 - 1) // divisor * divisor
    for n in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, 2**31 - 1):
        assert n * multiplier >> shift == n // divisor


def test_buckets():
    assert [power_of_two_at_least(n) for n in (0, 1, 2, 3, 4, 5, 1025)] == [1, 1, 2, 4, 4, 8, 2048]
