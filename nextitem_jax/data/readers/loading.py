"""Reads a dataset from files, a data frame, lists or an event store."""

import dataclasses
import os
from typing import Any

import pyarrow as pa

from nextitem_jax.data.filters import apply_feature_filters, apply_filters
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.read_options import Columns, Filters
from nextitem_jax.data.readers.cleaning import clean_events, encode_events
from nextitem_jax.data.readers.events import read_event_batches
from nextitem_jax.data.readers.presplit import hold_out_last_training_events, join_subsets
from nextitem_jax.data.store import is_store, load_interactions
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import as_path


def read_interactions(
    source: Any,
    columns: Columns | None = None,
    filters: Filters | None = None,
    *,
    validation: Any = None,
    test: Any = None,
) -> Interactions:
    """Reads and filters a dataset.

    Args:
        source: the path of a file, a directory, a pattern or an event store; a pandas, Polars or Arrow table; a
            dictionary of columns; one list of items per user; or an `Interactions`.
        columns: the columns to read, where their names and values do not identify them.
        filters: the events to keep. A filter that a stored dataset has already passed is not applied again.
        validation: pre-split validation events, in any form that `source` can have.
        test: pre-split test events. `source` is then the training events.

    Returns:
        The dataset. Its `source` says how it was read, and `dropped` counts the dropped rows. Its `columns` and
        `filters` read newer data of the same layout in the same way.

    Raises:
        UserError: if the data is invalid or ambiguous. The message names the row or the option that resolves it.
    """
    columns = columns or Columns()
    filters = filters or Filters()
    if validation is not None and test is None:
        raise UserError("`validation` requires `test`, which is None: pass the test events too.")
    data = _read_subset(source, columns, filters)
    if test is not None:
        data = _add_held_out_events(data, validation, test, columns, filters)
    applied = data.filters or Filters()
    requested = _get_changed_fields(filters, Filters())
    combined = dataclasses.replace(applied, **requested)
    if data.filters is not None and combined == applied:
        return data
    data = apply_feature_filters(data, filters)
    if test is not None and validation is None:
        data = hold_out_last_training_events(data)
    return dataclasses.replace(apply_filters(data, filters), filters=combined)


def _read_subset(source: Any, columns: Columns, filters: Filters, known_users: pa.Array | None = None) -> Interactions:
    """Reads one source, with the columns that `filters` needs."""
    if isinstance(source, list | tuple):
        return Interactions.from_sequences(source)
    if isinstance(source, Interactions):
        return source
    if isinstance(source, str | os.PathLike) and is_store(as_path(source)):
        return load_interactions(source)
    table = read_event_batches(source, columns, filters.extra_columns, known_users)
    return encode_events(clean_events(table, filters))


def _get_changed_fields(filters: Filters, reference: Filters) -> dict[str, Any]:
    values = dataclasses.asdict(filters)
    return {name: value for name, value in values.items() if value != getattr(reference, name)}


def _add_held_out_events(
    train: Interactions, validation: Any, test: Any, columns: Columns, filters: Filters
) -> Interactions:
    if train.columns is not None and columns.time_format is None:
        # A short held-out period may not show by itself whether the day or the month comes first.
        columns = dataclasses.replace(columns, time_format=train.columns.time_format)
    known_users = train.user_ids
    validation_data = None
    if validation is not None:
        validation_data = _read_subset(validation, columns, filters, known_users)
        known_users = pa.concat_arrays([known_users, validation_data.user_ids])
    test_data = _read_subset(test, columns, filters, known_users)
    data = join_subsets(train, validation_data, test_data, allow_copies=filters.duplicates != "keep")
    return dataclasses.replace(data, filters=None)
