"""Finds the IDs that stand for missing values, and those that a spreadsheet or a stray quote has corrupted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.text_values import MISSING_VALUE_MARKERS
from nextitem_jax.data.vocabulary import EncodedIds, rename_ids
from nextitem_jax.errors import InvalidValueError

_ANONYMOUS_WORDS = ("guest", "anonymous", "anon", "unknown", "(not set)", "none")
MISSING_USER_MARKERS = (
    *MISSING_VALUE_MARKERS,
    *(convert(word) for word in _ANONYMOUS_WORDS for convert in (str.lower, str.capitalize, str.upper)),
    *("-", "?", "00000000-0000-0000-0000-000000000000"),
)
# `NA` is also a valid code, such as a country's or a ticker.
MISSING_ITEM_MARKERS = tuple(marker for marker in MISSING_VALUE_MARKERS if marker != "NA")

# These are ordinary user IDs in many datasets, so they count as missing only if they have far too many events.
_SENTINEL_USER_IDS = ("0", "-1", "0.0", "-1.0")
_SENTINEL_EVENT_FACTOR = 3
_MIN_SENTINEL_EVENT_COUNT = 20
_MIN_COMPARED_USER_COUNT = 5

_SCIENTIFIC_NOTATION_PATTERN = r"^\d([.,]\d+)?[eE]\+\d+$"
_STRAY_QUOTE_PATTERN = r'\n|^"[^"]*$'
_SPREADSHEET_DIGIT_COUNT = 15  # the significant digits that a spreadsheet keeps
_MIN_ROUNDED_ID_COUNT = 10


def find_ids(encoded: EncodedIds, ids: tuple[str, ...]) -> np.ndarray:
    """Returns `[vocabulary + 1]`: whether each index stands for one of `ids`."""
    return np.append(False, pc.is_in(encoded.ids, pa.array(ids, pa.string())))


def find_sentinel_users(users: EncodedIds, is_missing: np.ndarray) -> np.ndarray:
    """Returns `[users + 1]`: true for a user such as `0` with several times the events of any other."""
    is_sentinel = find_ids(users, _SENTINEL_USER_IDS)
    if not is_sentinel.any():
        return is_sentinel
    event_counts = np.zeros(len(is_sentinel), np.int64)
    np.add.at(event_counts, users.indices, 1)  # `bincount` would copy the indices to int64
    other_counts = event_counts[~is_sentinel & ~is_missing]
    if len(other_counts) < _MIN_COMPARED_USER_COUNT:
        return np.zeros_like(is_sentinel)
    threshold = max(_SENTINEL_EVENT_FACTOR * int(other_counts.max()), _MIN_SENTINEL_EVENT_COUNT)
    return is_sentinel & (event_counts > threshold)


def merge_float_ids(encoded: EncodedIds) -> EncodedIds:
    """Removes the suffix from IDs such as `17850.0`, if any ID occurs both with and without it."""
    has_suffix = pc.ends_with(encoded.ids, ".0")
    if not has_suffix.true_count:
        return encoded
    integer_ids = pc.replace_substring_regex(encoded.ids, r"^(-?\d+)\.0$", r"\1")
    if pc.count_distinct(integer_ids).as_py() == len(integer_ids):
        return encoded
    return rename_ids(encoded, integer_ids)


def check_ids_intact(encoded: EncodedIds, role: str) -> None:
    """Raises `InvalidValueError` for the first event whose ID is corrupt. `role` is "user" or "item"."""
    rounded = "was rounded by a spreadsheet, which merges different IDs: export the data again, with IDs as text."
    problems = [
        (pc.match_substring_regex(encoded.ids, _STRAY_QUOTE_PATTERN), "has an unclosed quote or a line break: fix it."),
        (pc.match_substring_regex(encoded.ids, _SCIENTIFIC_NOTATION_PATTERN), rounded),
        (_find_rounded_integers(encoded.ids), rounded),
    ]
    for is_corrupt_id, problem in problems:
        if not is_corrupt_id.true_count:
            continue
        is_corrupt = np.append(False, is_corrupt_id)[encoded.indices]
        if is_corrupt.any():
            index = int(is_corrupt.argmax())
            corrupt_id = encoded.ids[encoded.indices[index] - 1].as_py()
            raise InvalidValueError(index, f"The {role} ID {corrupt_id[:40]!r} {problem}")


def _find_rounded_integers(ids: pa.Array) -> pa.BooleanArray:
    """Marks the integers with over 16 digits, if none of them has more significant digits than a spreadsheet keeps."""
    is_long = pc.and_(pc.greater(pc.binary_length(ids), _SPREADSHEET_DIGIT_COUNT + 1), pc.ascii_is_decimal(ids))
    long_ids = (value.as_py() for value in ids.filter(is_long))
    is_corrupt = is_long.true_count >= _MIN_ROUNDED_ID_COUNT and all(map(_is_rounded, long_ids))
    return pc.and_(is_long, is_corrupt)


def _is_rounded(digits: str) -> bool:
    """Returns whether `digits` ends in zeros, as exported text does, or is the nearest float to such a number."""
    nearest_float = float(f"{float(digits):.{_SPREADSHEET_DIGIT_COUNT}g}")
    return not digits[_SPREADSHEET_DIGIT_COUNT:].strip("0") or f"{nearest_float:.0f}" == digits
