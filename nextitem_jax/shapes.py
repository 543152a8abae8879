"""Integer arithmetic for array shapes."""

from typing import Any


def ceil_divide(dividend: Any, divisor: Any) -> Any:
    """Returns the quotient rounded up, for integers or integer arrays.

    >>> ceil_divide(7, 2)
    4
    """
    return -(-dividend // divisor)


def round_up_to_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`.

    >>> round_up_to_power_of_two(5), round_up_to_power_of_two(8)
    (8, 8)
    """
    return 1 << max(int(value) - 1, 0).bit_length()
