"""Converts a column to timestamps: int64 nanoseconds since 1970, in UTC."""

import contextlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.date_formats import MAX_YEAR, MIN_YEAR, find_compact_formats, parse_dates
from nextitem_jax.data.histories import NANOSECONDS_PER_SECOND
from nextitem_jax.data.text_values import (
    MISSING_VALUE_MARKERS,
    NUMBER_PATTERN,
    SAMPLE_SIZE,
    compute_match_fraction,
    is_missing,
    require_numbers,
    sample_text,
)
from nextitem_jax.data.vocabulary import Column, as_text
from nextitem_jax.errors import InvalidValueError, UserError

SECONDS_PER_DAY = 86_400
NANOSECONDS_PER_DAY = SECONDS_PER_DAY * NANOSECONDS_PER_SECOND

# The values of `Columns.time_format` that are not `strptime` formats.
UNIX_FORMAT = "unix"
EXCEL_FORMAT = "excel"

_DATE_PATTERN = (
    r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
    r"|^(\w+,? )?(\d{1,2}[- .]+[A-Za-z]{3,9}|[A-Za-z]{3,9}\.? \d{1,2})[-, .]+\d{2}"
)
_GROUP_SEPARATOR = r"[,.'\pZ]"
_GROUPED_DIGITS_PATTERN = rf"^\d({_GROUP_SEPARATOR}\d{{3}}){{3,}}$"
_UNIT_SCALES = (10**9, 10**6, 10**3, 1)  # nanoseconds per second, millisecond, microsecond and nanosecond
_MIN_UNIX_TIME = 1e7  # smaller numbers are more likely counts, prices or steps
_PLAUSIBLE_SECONDS = (631_152_000, 4_102_444_800)  # the years 1990 to 2100
_PLAUSIBLE_EXCEL_DAYS = (32_874, 54_789)  # the years 1990 to 2050
_EXCEL_EPOCH_DAYS = 25_569  # the serial date of 1970-01-01
_MAX_MARKER_LENGTH = max(map(len, MISSING_VALUE_MARKERS))


class ParsedTimes(NamedTuple):
    """Timestamps, and how they were parsed."""

    values: np.ndarray  # [events] int64
    time_format: str | None  # None for the formats that need no inference: ISO 8601, Unix times and typed columns


def is_date_column(column: Column) -> bool:
    """Returns whether most of the first values of `column` are dates."""
    # Most, not all: one invalid value must be reported, and must not change the role of its column.
    return compute_match_fraction(sample_text(column), _DATE_PATTERN) > 0.5


def is_timestamp_column(column: Column) -> bool:
    """Returns whether most of the first values of `column` are dates, or numbers as large as Unix times."""
    sample = _remove_digit_grouping(sample_text(column))
    if compute_match_fraction(sample, NUMBER_PATTERN) <= 0.5:
        return is_date_column(column)
    numbers = require_numbers(sample.filter(pc.match_substring_regex(sample, NUMBER_PATTERN)), "time")
    return bool(np.median(numbers) >= _MIN_UNIX_TIME)


def are_excel_dates(numbers: np.ndarray) -> bool:
    """Returns whether all of `numbers`, apart from NaNs, are in the range of recent Excel serial dates."""
    first_day, last_day = _PLAUSIBLE_EXCEL_DAYS
    return bool(np.nanmax(numbers) <= last_day and np.nanmin(numbers) >= first_day)


def normalize_time_column(column: Column) -> Column:
    """Returns `column` as numbers, dates or trimmed text, with nulls for missing values."""
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column
    # Chunk by chunk, so that a clean column is not copied.
    return pa.chunked_array(map(_normalize_text, pa.chunked_array(column).chunks), pa.string())


def _normalize_text(chunk: pa.Array) -> pa.Array:
    if pa.types.is_string(chunk.type) and pc.all(pc.ascii_is_decimal(chunk)).as_py():
        return chunk
    text = as_text(chunk)
    if len(text) and text.equals(chunk) and pc.min(pc.binary_length(text)).as_py() > _MAX_MARKER_LENGTH:
        return chunk
    return pc.if_else(is_missing(text), None, text)


def parse_timestamps(column: Column, time_format: str | None = None) -> np.ndarray:
    """Returns `[events]` int64: the timestamps of `parse_time_column`."""
    return parse_time_column(column, time_format).values


def parse_time_column(column: Column, time_format: str | None = None) -> ParsedTimes:
    """Parses dates in one format, Unix times in any unit from seconds to nanoseconds, or Excel serial dates.

    Args:
        column: the result of `normalize_time_column`.
        time_format: as `Columns.time_format`; by default it is inferred.

    Returns:
        The timestamps, and the format that parses more data of the same source in the same way.

    Raises:
        InvalidValueError: for the first value that is missing, invalid, ambiguous or implausible.
    """
    if column.null_count:
        raise InvalidValueError(pc.index(column.is_null(), True).as_py(), "An event has no time: remove it.")
    if pa.types.is_temporal(column.type):
        return ParsedTimes(_convert_temporal(column), None)
    column = _remove_digit_grouping(column)
    if time_format == UNIX_FORMAT:
        return ParsedTimes(_convert_unix_times(require_numbers(column, "time")), time_format)
    if time_format == EXCEL_FORMAT:
        return ParsedTimes(_convert_excel_dates(require_numbers(column, "time")), time_format)
    if time_format is not None:
        return _parse_text(column, [time_format])
    sample = column.slice(0, SAMPLE_SIZE).cast(pa.string())
    if compute_match_fraction(sample, NUMBER_PATTERN) > 0.5:
        return _parse_numeric(column)
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            sample.cast(pa.timestamp("ns", zone))  # fails quickly, where the whole column would fail slowly
            return ParsedTimes(_convert_temporal(column.cast(pa.timestamp("ns", zone))), None)
    return _parse_text(column, None)


def parse_timestamp(text: str, parameter_name: str) -> int:
    """Parses the date or Unix time `text`, which is the value of the parameter `parameter_name`, to nanoseconds."""
    is_year = len(text) == len("2024")  # would be read as seconds in 1970
    is_small_number = text.isdecimal() and len(text) < len("20240131")
    if not is_year:
        with contextlib.suppress(UserError):
            column = normalize_time_column(pa.array([text]))
            return int(parse_timestamps(column, UNIX_FORMAT if is_small_number else None)[0])
    raise UserError(f"`{parameter_name}` must be a date such as 2024-01-31 or a Unix time, got {text!r}.")


def _remove_digit_grouping(column: Column) -> Column:
    """Undoes a spreadsheet's formatting of Unix times as 1,700,000,000."""
    if compute_match_fraction(sample_text(column), _GROUPED_DIGITS_PATTERN) <= 0.5:
        return column
    return pc.replace_substring_regex(column, _GROUP_SEPARATOR, "")


def _convert_temporal(column: Column) -> np.ndarray:
    try:
        return np.asarray(column.cast(pa.timestamp("ns", getattr(column.type, "tz", None))).cast(pa.int64()))
    except pa.ArrowInvalid:
        raise UserError(f"Some times are outside the years {MIN_YEAR} to {MAX_YEAR}: correct them.") from None


def _parse_text(column: Column, formats: list[str] | None) -> ParsedTimes:
    """Parses each distinct value once."""
    encoded = pa.chunked_array(column).cast(pa.string()).dictionary_encode().combine_chunks()
    try:
        times, time_format = parse_dates(encoded.dictionary, formats)
    except InvalidValueError as error:
        raise InvalidValueError(pc.index(encoded.indices, error.index).as_py(), str(error)) from None
    return ParsedTimes(times[encoded.indices.to_numpy()], time_format)


def _parse_numeric(column: Column) -> ParsedTimes:
    numbers = require_numbers(column, "time")
    if are_excel_dates(numbers):
        return ParsedTimes(_convert_excel_dates(numbers), EXCEL_FORMAT)
    if compact_formats := find_compact_formats(column):
        return _parse_text(column, compact_formats)
    first_second, _ = _PLAUSIBLE_SECONDS
    largest = numbers.max()
    if largest >= first_second and numbers.min() < largest / 100:
        return ParsedTimes(_convert_mixed_units(numbers), None)
    return ParsedTimes(_convert_unix_times(numbers), None)


def _convert_unix_times(numbers: np.ndarray) -> np.ndarray:
    """Assumes the coarsest unit that fits in 64 bits, which is correct for any date from 1971 to 2262."""
    magnitude = max(abs(numbers.min().item()), abs(numbers.max().item()))
    for scale in _UNIT_SCALES:
        if magnitude * scale < 2**63:
            return (numbers * scale).astype(np.int64, copy=False)
    index = int(np.abs(numbers).argmax())
    raise InvalidValueError(index, f"The time {numbers[index]} is too large: use Unix times or dates.")


def _convert_mixed_units(numbers: np.ndarray) -> np.ndarray:
    """Converts numbers of very different magnitudes: Unix times in several units, or offsets from some start."""
    first_second, last_second = _PLAUSIBLE_SECONDS
    scales = np.zeros(len(numbers), np.int32)
    for scale in _UNIT_SCALES:
        units_per_second = NANOSECONDS_PER_SECOND // scale
        scales[(numbers >= first_second * units_per_second) & (numbers <= last_second * units_per_second)] = scale
    if scales.all():
        return (numbers * scales).astype(np.int64, copy=False)
    if np.mean(scales > 0) < 0.9:
        return _convert_unix_times(numbers)
    index = int(np.argmin(scales))
    raise InvalidValueError(
        index,
        f"The time {numbers[index]} is implausible beside Unix times such as {numbers[scales.argmax()]}: "
        f"correct it, or accept it with `Columns.time_format='{UNIX_FORMAT}'`.",
    )


def _convert_excel_dates(days: np.ndarray) -> np.ndarray:
    """Rounds to milliseconds, which is Excel's resolution."""
    milliseconds = np.round((days.astype(np.float64) - _EXCEL_EPOCH_DAYS) * SECONDS_PER_DAY * 1000)
    is_valid = np.abs(milliseconds) < 2**63 / 10**6
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise InvalidValueError(index, f"The time {days[index]} is not an Excel date: check `Columns.time_format`.")
    return milliseconds.astype(np.int64) * 10**6
