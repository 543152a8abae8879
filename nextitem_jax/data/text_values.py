"""Pattern matching and number parsing on Arrow columns."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.vocabulary import Column
from nextitem_jax.errors import InvalidValueError

SAMPLE_SIZE = 1000
NUMBER_PATTERN = r"^[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?$"

# How databases, pandas, R, JavaScript and spreadsheets write a missing value.
MISSING_VALUE_MARKERS = (
    *("NULL", "null", "Null", "(null)", "<null>", r"\N", "None", "nan", "NaN", "NaT", "<NA>", "undefined"),
    *("NA", "N/A", "n/a", "#N/A", "#NULL!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#DIV/0!"),
)


def sample_text(column: Column) -> Column:
    """Returns the first values of `column` as trimmed text, without missing ones. A nested column has none."""
    try:
        sample = pc.utf8_trim_whitespace(column.slice(0, SAMPLE_SIZE).cast(pa.string()))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return pa.array([], pa.string())
    return sample.filter(pc.invert(is_missing(sample)))


def is_missing(text: Column) -> Column:
    """Returns whether each value of the trimmed `text` is null, empty or a missing-value marker."""
    return pc.is_in(text, pa.array([None, "", *MISSING_VALUE_MARKERS]))


def compute_match_fraction(text: Column, pattern: str) -> float:
    """Returns the fraction of `text` that matches the regular expression `pattern`, or 0 if `text` is empty."""
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def all_match(text: Column, pattern: str) -> bool:
    """Returns whether `text` has values, and all match `pattern`. A mismatch near the start is found quickly."""
    return all(compute_match_fraction(values, pattern) == 1 for values in (text.slice(0, SAMPLE_SIZE), text))


def parse_numbers(column: Column) -> np.ndarray | None:
    """Returns `column` as int64 if possible, else as float64, else None. A comma may be the decimal separator."""
    is_text = pa.types.is_string(column.type)
    if is_text and len(column) and not all_match(column.slice(0, SAMPLE_SIZE), NUMBER_PATTERN):
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        return np.asarray(column.cast(pa.int64()))
    if not is_text:
        return np.asarray(column.cast(pa.float64(), safe=False))
    if not all_match(column, NUMBER_PATTERN):
        return None
    return np.asarray(pc.replace_substring(column, ",", ".").cast(pa.float64()))


def require_numbers(column: Column, role: str) -> np.ndarray:
    """Like `parse_numbers`, but raises `InvalidValueError` for the first value that is not a number."""
    numbers = parse_numbers(column)
    if numbers is not None:
        return numbers
    index = pc.index(pc.match_substring_regex(column, NUMBER_PATTERN), False).as_py()
    raise InvalidValueError(index, f"Cannot read the {role} {column[index].as_py()[:60]!r} as a number: correct it.")
