"""Finds and parses the optional columns of an event: its type, its rating and its weight."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.event_types import encode_event_types
from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, RATING_FEATURE, WEIGHT_FEATURE
from nextitem_jax.data.text_values import NUMBER_PATTERN, all_match, is_missing, parse_numbers, sample_text
from nextitem_jax.data.vocabulary import Column, encode_ids
from nextitem_jax.errors import InvalidValueError

FEATURE_ROLES = ("rating", "event", "weight")  # fields of `Columns`

_MAX_INFERRED_TYPE_COUNT = 50  # in a sample; a column with more values holds something else


class EventFeatures(NamedTuple):
    """The values of `Histories.event_features`, and of `Interactions.event_type_names`."""

    arrays: dict[str, np.ndarray]
    event_type_names: tuple[str, ...]


def infer_feature_column(role: str, samples: dict[str, Column]) -> str | None:
    """Returns the column that has plausible values for `role`, if any.

    Args:
        role: "rating" or "event".
        samples: the first values of each column that has a conventional name for `role`.

    Returns:
        The column's name. Among several columns of event types, it is the first whose values vary: any of them
        identifies funnels, so a choice is not worth an error.
    """
    texts = {name: sample_text(sample) for name, sample in samples.items()}
    if role == "rating":
        names = [name for name, text in texts.items() if all_match(text, NUMBER_PATTERN)]
        return names[0] if len(names) == 1 else None
    names = [name for name, text in texts.items() if 0 < len(pc.unique(text)) <= _MAX_INFERRED_TYPE_COUNT]
    varying_names = [name for name in names if len(pc.unique(texts[name])) > 1]
    return next(iter(varying_names or names), None)


def parse_features(columns: dict[str, Column]) -> EventFeatures:
    """Parses the columns of `FEATURE_ROLES` that `columns` has. A rating that is not a number counts as 0."""
    arrays = {}
    event_type_names: tuple[str, ...] = ()
    if "event" in columns:
        arrays[EVENT_TYPE_FEATURE], event_type_names = encode_event_types(columns["event"])
    if "rating" in columns:
        arrays[RATING_FEATURE] = np.nan_to_num(parse_floats(columns["rating"]), copy=False, posinf=0, neginf=0)
    if "weight" in columns:
        weights = parse_floats(columns["weight"])
        check_values(columns["weight"], np.isfinite(weights) & (weights >= 0), "weight", "a number of at least 0")
        arrays[WEIGHT_FEATURE] = weights
    return EventFeatures(arrays, event_type_names)


def parse_floats(column: Column) -> np.ndarray:
    """Returns `column` as float32, with NaN for each value that is not a number."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).copy()
    indices, texts = encode_ids(column)  # ratings have few distinct values, so each is parsed once
    is_number = pc.and_(pc.match_substring_regex(texts, NUMBER_PATTERN), pc.invert(is_missing(texts)))
    values = np.full(len(texts) + 1, np.nan, np.float32)
    values[1:][is_number.to_numpy(zero_copy_only=False)] = parse_numbers(texts.filter(is_number))
    return values[indices]


def check_values(column: Column, is_valid: np.ndarray, role: str, expectation: str) -> None:
    """Raises `InvalidValueError` for the first value of `column` where `is_valid` is false."""
    if not is_valid.all():
        index = int(is_valid.argmin())
        value = str(column[index].as_py())[:60]
        raise InvalidValueError(index, f"Cannot read the {role} {value!r} as {expectation}: correct it.")
