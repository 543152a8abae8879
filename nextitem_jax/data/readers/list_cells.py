"""Expands rows that hold several events, as lists or as delimited text, to one row per event."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.readers.columnar import is_list_type
from nextitem_jax.data.readers.raw_table import RawColumns, RawTable, select_columns
from nextitem_jax.data.text_values import SAMPLE_SIZE, compute_match_fraction, sample_text
from nextitem_jax.data.timestamps import is_timestamp_column
from nextitem_jax.data.vocabulary import Column, as_text
from nextitem_jax.errors import InvalidValueError

MAX_EVENTS_PER_RECORD = 1_000_000

_BRACKETED_LIST_PATTERN = r"^\[.*\]$|^\{.*,.*\}$"
_TOKEN = r"\w*\d\w*"
_DIGIT_GROUPS_PATTERN = r"^\d{1,3}([, ]\d{3}){0,4}$"  # a number with thousands separators
_MAX_KEY_COMPONENT_COUNT = 4  # a few components, always as many, are one ID
_MIN_SEQUENCE_COLUMN_COUNT = 4
_MAX_EVENT_COLUMN_COUNT = 1000


def detect_list_separator(sample: Column, *, has_list_name: bool) -> str | None:
    """Returns the separator of the IDs in the cells of a text column, or None if each cell is one ID.

    Args:
        sample: the first values of the column.
        has_list_name: whether the column's name suggests lists. Otherwise the values must leave no doubt.
    """
    text = sample_text(sample)
    is_bracketed = compute_match_fraction(text, _BRACKETED_LIST_PATTERN) == 1
    if has_list_name or is_bracketed:
        present = (separator for separator in "|;,>" if pc.any(pc.match_substring(text, separator)).as_py())
        return next(present, " ")
    if compute_match_fraction(text, _DIGIT_GROUPS_PATTERN) == 1:
        return None
    for separator in "|;, ":
        is_list_like = compute_match_fraction(text, rf"^{_TOKEN}([{separator}] ?{_TOKEN}){{2,}}$") > 0.5
        separator_counts = pc.unique(pc.count_substring(text, separator)).to_pylist()
        is_composite_key = len(separator_counts) == 1 and separator_counts[0] < _MAX_KEY_COMPONENT_COUNT
        if is_list_like and not is_composite_key:
            return separator
    return None


def split_cells(column: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    """Splits text such as `1,2` or `['a', 'b']` into lists. A column of lists is returned unchanged."""
    if is_list_type(column.type):
        return column
    text = pc.utf8_trim(as_text(column), "[]{} ")
    lists = pc.utf8_split_whitespace(text) if separator == " " else pc.split_pattern(text, separator)
    chunks = [pa.ListArray.from_arrays(chunk.offsets, pc.utf8_trim(chunk.values, " \"'")) for chunk in lists.chunks]
    return pa.chunked_array(chunks, pa.list_(pa.string()))


def has_parallel_lists(sample: pa.ChunkedArray, item_lists: pa.ChunkedArray, separator: str) -> bool:
    """Returns whether the text cells of `sample` mostly hold one value for each item in `item_lists`."""
    if not pa.types.is_string(sample.type) and not pa.types.is_large_string(sample.type):
        return False
    row_count = min(len(sample), len(item_lists))
    item_counts = get_list_lengths(item_lists)[:row_count]
    value_counts = get_list_lengths(split_cells(sample, separator))[:row_count]
    matches = (value_counts == item_counts)[item_counts > 1]
    return len(matches) > 0 and matches.mean() > 0.5


def get_list_lengths(lists: pa.ChunkedArray) -> np.ndarray:
    """Returns `[rows]`: the length of each list, which is 0 for a null."""
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def get_list_depth(data_type: pa.DataType) -> int:
    """Returns the number of nested list types in `data_type`."""
    return 1 + get_list_depth(data_type.value_type) if is_list_type(data_type) else 0


def explode_lists(
    columns: dict[str, pa.ChunkedArray], item_name: str
) -> tuple[dict[str, pa.ChunkedArray], np.ndarray | None]:
    """Expands each row to one row per element of its item list. An empty list becomes one null.

    Args:
        columns: list columns must be parallel to the item column; the values of the others are repeated.
        item_name: the key of the item column.

    Returns:
        The expanded columns, and `[events]`, the original row of each event, or None if there were no lists.
    """
    source_rows = None
    while is_list_type(columns[item_name].type):
        lengths = get_list_lengths(columns[item_name])
        rows = np.arange(len(lengths), dtype=np.int32) if source_rows is None else source_rows
        _check_lengths(columns, lengths, rows)
        repeat_counts = np.maximum(lengths, 1)
        parents = np.repeat(np.arange(len(lengths), dtype=np.int32), repeat_counts)
        columns = {
            name: _flatten_with_nulls(column, lengths, parents) if is_list_type(column.type) else column.take(parents)
            for name, column in columns.items()
        }
        source_rows = rows[parents]
    return columns, source_rows


def _check_lengths(columns: dict[str, pa.ChunkedArray], item_counts: np.ndarray, rows: np.ndarray) -> None:
    if item_counts.max(initial=0) > MAX_EVENTS_PER_RECORD:
        raise InvalidValueError(
            int(rows[item_counts.argmax()]),
            f"The record has {item_counts.max():,} events, over the limit of {MAX_EVENTS_PER_RECORD:,}: split it.",
        )
    for name, column in columns.items():
        if not is_list_type(column.type):
            continue
        value_counts = get_list_lengths(column)
        if (differs := value_counts != item_counts).any():
            index = int(differs.argmax())
            raise InvalidValueError(
                int(rows[index]),
                f"The column {name!r} has {value_counts[index]} values for {item_counts[index]} items: correct it.",
            )


def _flatten_with_nulls(lists: pa.ChunkedArray, lengths: np.ndarray, parents: np.ndarray) -> pa.ChunkedArray:
    values = pc.list_flatten(lists)
    if lengths.all():
        return values
    has_value = lengths[parents] > 0
    return values.take(pa.array(np.cumsum(has_value) - 1, mask=~has_value))


def has_line_per_user(table: RawTable) -> bool:
    """Returns whether a table without a header is `user item item ...`, where no user occurs twice."""
    columns = list(table.read_columns(list(table.sample)).columns.values())
    users = columns[0]
    is_mostly_regular = True
    if table.ragged_rows is not None:
        users = pc.list_flatten(pc.list_slice(table.ragged_rows.fields, 0, 1))
        is_mostly_regular = len(columns[0]) >= 0.8 * len(users)
    if is_mostly_regular:
        has_one_time_column = (
            len(columns) <= _MAX_EVENT_COLUMN_COUNT and sum(map(is_timestamp_column, columns[2:])) == 1
        )
        if len(columns) < _MIN_SEQUENCE_COLUMN_COUNT or has_one_time_column:
            return False
    # The head is checked first, since a repeated user is usually found there.
    return _are_distinct(users.slice(0, 100 * SAMPLE_SIZE)) and _are_distinct(users)


def _are_distinct(ids: Column) -> bool:
    text = as_text(ids)
    text = text.filter(pc.not_equal(text, ""))
    return pc.count_distinct(text).as_py() == len(text)


def convert_user_lines(table: RawTable) -> RawTable:
    """Converts a table for which `has_line_per_user` holds to the columns `user` and `items`."""
    if table.ragged_rows is None:
        loaded = table.read_columns(list(table.sample))
        fields = _stack_columns(list(loaded.columns.values()))
    else:
        loaded = RawColumns({}, table.ragged_rows.first_row_number.__add__)
        fields = table.ragged_rows.fields
    starts = fields.offsets.to_numpy()[:-1]
    is_empty = np.diff(fields.offsets.to_numpy()) == 0
    users = fields.values.take(pa.array(starts, mask=is_empty))
    # Empty fields only pad a line.
    is_item = np.asarray(pc.not_equal(as_text(fields.values), "")).copy()
    is_item[starts[~is_empty]] = False
    item_offsets = np.searchsorted(np.flatnonzero(is_item), fields.offsets.to_numpy())
    items = pa.LargeListArray.from_arrays(item_offsets, fields.values.filter(is_item))
    columns = {"user": pa.chunked_array(users), "items": pa.chunked_array(items)}
    return RawTable(
        name=table.name,
        format_name=f"{table.format_name}, one line per user",
        sample={name: column.slice(0, SAMPLE_SIZE) for name, column in columns.items()},
        read_columns=functools.partial(select_columns, dataclasses.replace(loaded, columns=columns)),
        notes=table.notes,
    )


def _stack_columns(columns: Sequence[pa.ChunkedArray]) -> pa.ListArray:
    """Returns the fields of each row as a list."""
    row_count = len(columns[0])
    values = pa.concat_arrays([as_text(column).combine_chunks() for column in columns])
    row_major_order = np.arange(len(values)).reshape(len(columns), row_count).T.ravel()
    return pa.ListArray.from_arrays(np.arange(row_count + 1) * len(columns), values.take(row_major_order))
