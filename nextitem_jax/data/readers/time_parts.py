"""Combines the columns of `Columns.time` into timestamps and a key that orders tied events."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.histories import NANOSECONDS_PER_SECOND
from nextitem_jax.data.readers.column_names import has_role_name, is_order_name, is_time_offset_name
from nextitem_jax.data.text_values import compute_match_fraction, require_numbers, sample_text
from nextitem_jax.data.timestamps import UNIX_FORMAT, parse_time_column
from nextitem_jax.data.vocabulary import Column, as_text
from nextitem_jax.errors import InvalidValueError

DATE_UNITS = ("year", "month", "day")
SECONDS_PER_UNIT = {"hour": 3600, "minute": 60, "second": 1}

_CLOCK_PATTERN = r"^\d{1,2}:\d{2}"
_MIDNIGHT_SUFFIX = r"[ T]00:00(:00(\.0+)?)?Z?$"


class EventOrder(NamedTuple):
    """What orders a user's events."""

    times: np.ndarray  # [events] int64 nanoseconds
    tie_breakers: list[np.ndarray]  # each [events], most significant first
    time_format: str | None


def is_clock_column(column: Column) -> bool:
    """Returns whether `column` holds times of day as text, such as 14:05."""
    return compute_match_fraction(sample_text(column), _CLOCK_PATTERN) > 0.9


def combine_time_parts(parts: dict[str, Column], time_format: str | None) -> EventOrder:
    """Parses the time columns.

    The first column is the timestamp, unless the first three are the year, the month and the day. A later column
    that is a time of day, or whose name suggests a time, is added to it. Any other only orders tied events.

    Args:
        parts: the results of `normalize_time_column` by column name, most significant first, without nulls.
        time_format: as `Columns.time_format`.

    Returns:
        The order of the events.
    """
    names = list(parts)
    matches = [has_role_name(unit, name) for unit, name in zip(DATE_UNITS, names, strict=False)]
    if sum(matches) == len(DATE_UNITS):
        primary = _join_date([parts[name] for name in names[: len(DATE_UNITS)]])
        remaining_names = names[len(DATE_UNITS) :]
    else:
        primary = parts[names[0]]
        remaining_names = names[1:]
        if time_format is None and is_order_name(names[0]) and not pa.types.is_temporal(primary.type):
            time_format = UNIX_FORMAT  # a serial number is not a date, whatever its digits
    if remaining_names and is_clock_column(parts[remaining_names[0]]):
        dates = pc.replace_substring_regex(as_text(primary), _MIDNIGHT_SUFFIX, "")
        primary = pc.binary_join_element_wise(dates, parts[remaining_names.pop(0)], " ")
    times, time_format = parse_time_column(primary, time_format)
    tie_breakers: list[np.ndarray] = []
    for name in remaining_names:
        numbers = _parse_sort_key(parts[name])
        if is_time_offset_name(name) and not tie_breakers:
            times = times + _convert_to_offsets(name, numbers)
        else:
            tie_breakers.append(_compute_dense_ranks(numbers))
    return EventOrder(times, tie_breakers, time_format)


def _join_date(parts: list[Column]) -> Column:
    """Returns ISO 8601 dates from years, months and days."""
    numbers = [pa.chunked_array([require_numbers(part, unit)]) for part, unit in zip(parts, DATE_UNITS, strict=True)]
    return pc.binary_join_element_wise(*(pc.utf8_lpad(as_text(part), 2, "0") for part in numbers), "-")


def _parse_sort_key(column: Column) -> np.ndarray:
    if pa.types.is_temporal(column.type):
        return parse_time_column(column).values
    try:
        return require_numbers(column, "time")
    except InvalidValueError:
        return parse_time_column(column).values


def _convert_to_offsets(name: str, numbers: np.ndarray) -> np.ndarray:
    """Returns `[events]` nanoseconds. Numbers in an unknown unit become their ranks, which preserves their order."""
    largest = numbers.max()
    if numbers.dtype.kind != "i" or numbers.min() < 0 or largest > 235_959:
        return _compute_dense_ranks(numbers)
    for unit, seconds_per_unit in SECONDS_PER_UNIT.items():
        if has_role_name(unit, name) and largest < 60:
            return numbers * seconds_per_unit * NANOSECONDS_PER_SECOND
    hhmmss = numbers * 100 if largest <= 2359 else numbers
    hours, mmss = np.divmod(hhmmss, 10_000)
    minutes, seconds = np.divmod(mmss, 100)
    if max(minutes.max(), seconds.max()) >= 60:
        return _compute_dense_ranks(numbers)
    return (hours * 3600 + minutes * 60 + seconds) * NANOSECONDS_PER_SECOND


def _compute_dense_ranks(numbers: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.unique(numbers), numbers)
