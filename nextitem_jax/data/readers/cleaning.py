"""The later stages of reading: dropping and counting invalid rows, then sorting the events into histories."""

import concurrent.futures
import dataclasses

import numpy as np
import pyarrow as pa

from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.read_options import Columns, Filters
from nextitem_jax.data.readers import id_checks
from nextitem_jax.data.readers.event_features import EventFeatures, check_values, parse_features, parse_floats
from nextitem_jax.data.readers.events import EventTable
from nextitem_jax.data.readers.time_parts import EventOrder, combine_time_parts
from nextitem_jax.data.text_values import SAMPLE_SIZE, is_missing
from nextitem_jax.data.timestamps import normalize_time_column
from nextitem_jax.data.vocabulary import EncodedIds, as_text, compact_integer_ids, encode_ids
from nextitem_jax.errors import InvalidValueError, UserError
from nextitem_jax.ragged import argsort_by_keys

_EMPTY_ROW_REASON = "no user and no item"
# Within users, a few descending steps and no ascending one can be chance.
_MIN_DESCENDING_STEP_COUNT = 10


@dataclasses.dataclass(frozen=True, eq=False)
class CleanEvents:
    """Parsed events, in which a user's events with equal times are in their final order.

    Attributes:
        users: the user of each event.
        items: the item of each event.
        times: `[events]` int64 nanoseconds; None if the data has no times.
        features: the other columns of each event.
        dropped: the number of dropped rows, by reason.
        options: the columns and the time format that were chosen.
        source: a description of the source and of how it was read.
    """

    users: EncodedIds
    items: EncodedIds
    times: np.ndarray | None
    features: EventFeatures
    dropped: dict[str, int]
    options: Columns
    source: str


class _RowFilter:
    """Tracks which rows are kept, and how many were dropped for each reason."""

    def __init__(self, row_count: int) -> None:
        self.mask = np.ones(row_count, bool)
        self.dropped: dict[str, int] = {}

    def drop(self, is_dropped: np.ndarray, reason: str) -> None:
        count = int(np.count_nonzero(is_dropped & self.mask))
        if count == 0:
            return
        self.dropped[reason] = self.dropped.get(reason, 0) + count
        self.mask &= ~is_dropped
        if not self.mask.any():
            raise UserError(f"No row is left after dropping those with {reason}: check the columns and the filters.")

    def select(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        return column.filter(self.mask) if self.dropped else column

    def select_ids(self, encoded: EncodedIds) -> EncodedIds:
        return encoded._replace(indices=encoded.indices[self.mask]) if self.dropped else encoded


def clean_events(table: EventTable, filters: Filters) -> CleanEvents:
    """Parses the columns of `table`, which it consumes.

    Rows with missing values are dropped and counted, as are those without a rating if `filters` needs one. Any other
    invalid value raises an error that names its row.
    """
    rows = _RowFilter(len(table.columns["user"]))
    try:
        users, items = _parse_ids(table, rows)
        if filters.min_rating is not None:
            _drop_blank_ratings(table.columns["rating"], rows)
        order = _parse_times(table, rows)
        features = parse_features({role: rows.select(table.columns.pop(role)) for role in list(table.columns)})
        users = rows.select_ids(users)
        items = rows.select_ids(items)
        id_checks.check_ids_intact(users, "user")
        id_checks.check_ids_intact(items, "item")
    except InvalidValueError as error:
        event_index = int(np.flatnonzero(rows.mask)[error.index])
        raise UserError(f"{table.locate_event(event_index)}: {error}") from None
    dropped = dict(rows.dropped)
    if table.skipped_row_count:
        dropped[_EMPTY_ROW_REASON] = dropped.get(_EMPTY_ROW_REASON, 0) + table.skipped_row_count
    events = CleanEvents(users, items, None, features, dropped, table.options, table.source)
    return events if order is None else _apply_order(events, order, table, rows.mask)


def encode_events(events: CleanEvents) -> Interactions:
    """Groups `events` by user, and sorts each history by time."""
    pa.default_memory_pool().release_unused()  # the sort is the peak of memory use
    data = Interactions.from_encoded_ids(events.users, events.items, events.times, events.features.arrays)
    return dataclasses.replace(
        data,
        source=events.source,
        dropped=events.dropped,
        columns=events.options,
        event_type_names=events.features.event_type_names,
    )


def _parse_ids(table: EventTable, rows: _RowFilter) -> tuple[EncodedIds, EncodedIds]:
    for role in ("user", "item"):
        table.columns[role] = compact_integer_ids(table.columns[role])
        pa.default_memory_pool().release_unused()
    with concurrent.futures.ThreadPoolExecutor() as pool:  # Arrow releases the GIL
        users, items = pool.map(lambda role: encode_ids(table.columns.pop(role)), ("user", "item"))
    pa.default_memory_pool().release_unused()
    users = id_checks.merge_float_ids(users)
    items = id_checks.merge_float_ids(items)
    # Clean data needs no masks, which would raise the peak memory.
    has_blanks = not (users.indices.all() and items.indices.all())
    if has_blanks:
        rows.drop((users.indices == 0) & (items.indices == 0), _EMPTY_ROW_REASON)
        rows.drop(users.indices == 0, "a blank user")
        rows.drop(items.indices == 0, "a blank item")
    _drop_repeated_headers(users, items, table.options, rows)
    is_missing_user = id_checks.find_ids(users, id_checks.MISSING_USER_MARKERS)
    is_missing_user |= id_checks.find_sentinel_users(users, np.append(True, is_missing_user[1:]))
    _drop_markers(users, is_missing_user, "user", rows)
    _drop_markers(items, id_checks.find_ids(items, id_checks.MISSING_ITEM_MARKERS), "item", rows)
    return users, items


def _drop_repeated_headers(users: EncodedIds, items: EncodedIds, options: Columns, rows: _RowFilter) -> None:
    """Drops the header rows inside concatenated exports."""
    if options.user is None or options.item is None or options.user.isdecimal():
        return
    is_user_header = id_checks.find_ids(users, (options.user,))
    if is_user_header.any():
        is_item_header = id_checks.find_ids(items, tuple(options.item.split(",")))
        rows.drop(is_user_header[users.indices] & is_item_header[items.indices], "a repeated header")


def _drop_markers(encoded: EncodedIds, is_marker: np.ndarray, role: str, rows: _RowFilter) -> None:
    for index in np.flatnonzero(is_marker):
        rows.drop(encoded.indices == index, f"the placeholder {role} {encoded.ids[index - 1].as_py()!r}")


def _drop_blank_ratings(column: pa.ChunkedArray, rows: _RowFilter) -> None:
    rows.drop(is_missing(as_text(column)).to_numpy(), "a blank rating")
    ratings = rows.select(column)
    check_values(ratings, np.isfinite(parse_floats(ratings)), "rating", "a number")


def _parse_times(table: EventTable, rows: _RowFilter) -> EventOrder | None:
    if not table.time_parts:
        return None
    parts = {name: normalize_time_column(table.time_parts.pop(name)) for name in list(table.time_parts)}
    for name in parts:
        if parts[name].null_count:
            rows.drop(parts[name].is_null().to_numpy(), "a blank time")
    order = combine_time_parts({name: rows.select(part) for name, part in parts.items()}, table.options.time_format)
    del parts
    pa.default_memory_pool().release_unused()
    return order


def _apply_order(events: CleanEvents, order: EventOrder, table: EventTable, mask: np.ndarray) -> CleanEvents:
    """Adds the times to `events`, and permutes them so that a stable sort by time orders ties correctly."""
    notes = [events.source]
    if order.time_format is not None:
        notes.append(f"time format: {order.time_format}")
    permutation: np.ndarray | slice = slice(None)
    if order.tie_breakers:
        permutation = argsort_by_keys(*order.tie_breakers)
    elif table.source_rows is None:
        file_offsets = table.locator.table_offsets
        if len(order.times) != len(mask):
            file_offsets = np.searchsorted(np.flatnonzero(mask), file_offsets)
        if _is_newest_first(events.users.indices, order.times, file_offsets):
            permutation = _reverse_rows(order.times, file_offsets)
            notes.append("rows are newest first")
    return dataclasses.replace(
        events,
        users=events.users._replace(indices=events.users.indices[permutation]),
        items=events.items._replace(indices=events.items.indices[permutation]),
        times=order.times[permutation],
        features=events.features._replace(
            arrays={name: values[permutation] for name, values in events.features.arrays.items()}
        ),
        options=dataclasses.replace(events.options, time_format=order.time_format),
        source="; ".join(notes),
    )


def _is_newest_first(users: np.ndarray, times: np.ndarray, file_offsets: np.ndarray) -> bool:
    """Returns whether times only descend, either within each file or within each run of one user's rows."""
    # The head alone rules out nearly every file that is not newest first.
    for row_count in (100 * SAMPLE_SIZE, len(times)):
        steps = np.diff(times[:row_count])
        is_inner_boundary = (file_offsets > 0) & (file_offsets <= len(steps))
        steps[file_offsets[is_inner_boundary] - 1] = 0
        if steps.max(initial=0) > 0:
            user_steps = steps[np.diff(users[:row_count]) == 0]
            if np.any(user_steps > 0) or np.count_nonzero(user_steps) < _MIN_DESCENDING_STEP_COUNT:
                return False
    return bool(steps.any())


def _reverse_rows(times: np.ndarray, file_offsets: np.ndarray) -> np.ndarray | slice:
    """Reverses each file, and the order of the files too if the first one is the newest."""
    last_file_start = file_offsets[file_offsets < len(times)][-1]
    if times[0] >= times[last_file_start]:
        return slice(None, None, -1)
    return np.repeat(file_offsets[:-1] + file_offsets[1:] - 1, np.diff(file_offsets)) - np.arange(len(times))
