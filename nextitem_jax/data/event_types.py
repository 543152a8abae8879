"""Encodes event types, such as "view" and "purchase", as the event feature "event_type"."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from nextitem_jax.data.vocabulary import encode_ids
from nextitem_jax.errors import UserError, check_known_names


class EventTypes(NamedTuple):
    """A dictionary-encoded column of event types."""

    indices: np.ndarray  # [events] int32: index i stands for `names[i - 1]`, and 0 for a blank value
    names: tuple[str, ...]


def encode_event_types(values: Iterable[Any]) -> EventTypes:
    """Encodes a column of event types, ignoring letter case.

    The most frequent type gets index 1, and a model treats a history without types as having that type.
    """
    spelling_indices, spellings = encode_ids(values)
    lowercase_indices, names = encode_ids(pc.utf8_lower(spellings))
    indices = np.pad(lowercase_indices, (1, 0))[spelling_indices]
    frequency_order = np.argsort(-np.bincount(indices, minlength=len(names) + 1)[1:], stable=True)
    mapping = np.pad(np.argsort(frequency_order) + 1, (1, 0)).astype(np.int32)
    return EventTypes(mapping[indices], tuple(names.take(frequency_order).to_pylist()))


def find_type_indices(names: Iterable[str], event_type_names: tuple[str, ...], parameter: str) -> list[int]:
    """Returns the index of each of `names`, in any letter case. `parameter` names their source in error messages."""
    lowercase_names = [name.strip().lower() for name in names]
    if lowercase_names and not event_type_names:
        raise UserError(f"`{parameter}` requires event types, but the data has none: set `Columns.event`.")
    check_known_names(lowercase_names, event_type_names, f"`{parameter}` has the unknown event type")
    return [event_type_names.index(name) + 1 for name in lowercase_names]
