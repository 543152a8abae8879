"""Infers the format of dates in text, and parses them with pandas.

pandas is imported on first use: it takes half a second, and Unix times and ISO 8601 dates do not need it.
"""

import itertools
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.text_values import SAMPLE_SIZE, all_match
from nextitem_jax.data.vocabulary import Column
from nextitem_jax.errors import InvalidValueError, UserError

# The years that int64 nanoseconds cover completely.
MIN_YEAR = 1678
MAX_YEAR = 2261

_ISO_FORMAT = "ISO8601"
_GUESS_SAMPLE_SIZE = 20
_MAX_DATE_LENGTH = 100

_YEAR = r"(19\d\d|20\d\d)"
_MONTH = r"(0[1-9]|1[0-2])"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
_SIXTY = r"[0-5]\d"
# A numeric column has lost the leading zero.
_DAY_AND_MONTH = rf"((0?[1-9]|[12]\d|3[01]){_MONTH}|(0?[1-9]|1[0-2]){_DAY})"

# Dates without separators: a pattern that all values must match, and the formats that it permits.
_COMPACT_FORMATS = {
    _YEAR + _MONTH + _DAY: ["%Y%m%d"],
    _YEAR + _MONTH + _DAY + _HOUR: ["%Y%m%d%H"],
    _YEAR + _MONTH + _DAY + _HOUR + _SIXTY: ["%Y%m%d%H%M"],
    _YEAR + _MONTH + _DAY + _HOUR + _SIXTY + _SIXTY: ["%Y%m%d%H%M%S"],
    _DAY_AND_MONTH + _YEAR: ["%d%m%Y", "%m%d%Y"],
    _DAY_AND_MONTH + _YEAR + _HOUR + _SIXTY: ["%d%m%Y%H%M", "%m%d%Y%H%M"],
    _DAY_AND_MONTH + r"[0-3]\d": ["%d%m%y", "%m%d%y", "%y%m%d"],
    rf"(0[1-9]|[12]\d|3[01])[0-3]\d{_YEAR}{_HOUR}{_SIXTY}{_SIXTY}": ["%d%m%Y%H%M%S", "%m%d%Y%H%M%S"],
}


def find_compact_formats(column: Column) -> list[str]:
    """Returns the possible formats of `column` if it holds dates without separators, such as 20240131."""
    sample = column.slice(0, SAMPLE_SIZE).cast(pa.string())
    for pattern, formats in _COMPACT_FORMATS.items():
        if not all_match(sample, f"^{pattern}$"):
            continue
        # Year-first digits are distinctive. Other numbers can match by chance, so every value is checked.
        if formats[0].startswith("%Y") or all_match(pc.unique(column).cast(pa.string()), f"^{pattern}$"):
            return formats
    return []


def parse_dates(texts: pa.Array, formats: list[str] | None) -> tuple[np.ndarray, str | None]:
    """Parses dates that all have one format.

    Args:
        texts: `[dates]`, trimmed text.
        formats: the candidate `strptime` formats; None to infer them.

    Returns:
        `[dates]` int64 nanoseconds, and the format that was used, which is None for ISO 8601.

    Raises:
        InvalidValueError: if no format fits every date, or if two fit and disagree.
    """
    import pandas as pd

    if formats is None:
        formats = [_ISO_FORMAT, *_guess_formats(texts)]
    try:
        results = {
            time_format: pd.to_datetime(_prepare(texts, time_format), format=time_format, utc=True, errors="coerce")
            for time_format in formats
        }
    except (ValueError, re.error) as error:
        raise UserError(f"`Columns.time_format={formats[0]!r}` is invalid ({error}): follow '%d/%m/%Y'.") from None
    complete_formats = [time_format for time_format, times in results.items() if not times.hasnans]
    if not complete_formats:
        index = int(min((times.isna() for times in results.values()), key=np.sum).argmax())
        raise InvalidValueError(
            index,
            f"Cannot read the time {texts[index].as_py()[:60]!r}: write all times in one format, "
            "and name an unusual one, as in `Columns.time_format='%d/%m/%Y %H:%M'`.",
        )
    chosen_format, *other_formats = complete_formats
    times = results[chosen_format]
    for other_format in other_formats:
        differs = times != results[other_format]
        if differs.any():
            index = int(differs.argmax())
            raise InvalidValueError(
                index,
                f"Dates such as {texts[index].as_py()!r} can be read day first or month first: "
                f"set `Columns.time_format='{chosen_format}'` or `Columns.time_format='{other_format}'`.",
            )
    if times.min().year < MIN_YEAR or times.max().year > MAX_YEAR:
        raise UserError(f"Times must be in the years {MIN_YEAR} to {MAX_YEAR}, got {times.min()} to {times.max()}.")
    nanoseconds = times.as_unit("ns").tz_convert(None).to_numpy().view(np.int64)
    return nanoseconds, None if chosen_format == _ISO_FORMAT else chosen_format


def _prepare(texts: pa.Array, time_format: str) -> list[str]:
    """Rewrites the variants of `time_format` that pandas does not accept."""
    if time_format == _ISO_FORMAT:
        texts = pc.replace_substring_regex(texts, " ?(UTC|GMT)$", "Z")
    elif re.fullmatch(r"(%[dmYyHMS])+", time_format):
        digit_count = len(time_format) + 2 * time_format.count("%Y")
        texts = pc.utf8_lpad(texts, digit_count, "0")
    return texts.to_pylist()


def _guess_formats(texts: pa.Array) -> list[str]:
    """Returns the formats that fit the most of a sample of `texts`, both day first and month first."""
    import pandas as pd

    stride = len(texts) // _GUESS_SAMPLE_SIZE + 1
    sample = [text[:_MAX_DATE_LENGTH] for text in texts[::stride].to_pylist()]
    candidates = set(_list_common_formats(sample[0]))
    match_counts = {}
    with warnings.catch_warnings(action="ignore"):
        for text, is_day_first in itertools.product(sample, (True, False)):
            try:
                guess = pd.tseries.api.guess_datetime_format(text, dayfirst=is_day_first)
            except ValueError, ArithmeticError:
                continue
            # Nobody writes year, day, month.
            if guess and not re.match(r"%Y.?%d", guess):
                candidates.add(guess)
        for candidate in candidates:
            try:
                times = pd.to_datetime(sample, format=candidate, utc=True, errors="coerce")
            except ValueError, re.error:
                continue
            match_counts[candidate] = times.notna().sum()
    best_count = max(match_counts.values(), default=0)
    return sorted(candidate for candidate, count in match_counts.items() if count == best_count > 0)


def _list_common_formats(example: str) -> list[str]:
    """Returns formats that pandas does not guess: two-digit years, 12-hour clocks, `ctime` and server logs."""
    separators = [separator for separator in "/.- " if separator in example[:4]]
    orders = [("%d", "%m"), ("%m", "%d"), ("%d", "%b")]
    clocks = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
    formats = [
        separator.join((*order, year)) + clock
        for separator, order, year, clock in itertools.product(separators, orders, ("%y", "%Y"), clocks)
    ]
    return [*formats, "%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S %z %Y", "%d/%b/%Y:%H:%M:%S %z"]
