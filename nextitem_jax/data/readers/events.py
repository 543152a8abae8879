"""The first stage of reading: from any source to Arrow columns by role, with one row per event."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.read_options import Columns
from nextitem_jax.data.readers import list_cells
from nextitem_jax.data.readers.column_names import find_columns, has_role_name
from nextitem_jax.data.readers.columnar import is_list_type
from nextitem_jax.data.readers.event_features import FEATURE_ROLES, infer_feature_column
from nextitem_jax.data.readers.history_rows import merge_history_rows
from nextitem_jax.data.readers.order_checks import EventSample
from nextitem_jax.data.readers.raw_table import RawTable
from nextitem_jax.data.readers.schema import ColumnResolver, is_event_header
from nextitem_jax.data.readers.sources import open_tables
from nextitem_jax.data.readers.table_group import RowLocator, TableGroup
from nextitem_jax.data.readers.time_candidates import TimeCandidates
from nextitem_jax.data.readers.time_resolver import TimeResolver
from nextitem_jax.errors import InvalidValueError, UserError

_NO_COLUMN = "none"


@dataclasses.dataclass(frozen=True, eq=False)
class EventTable:
    """Unparsed events. `clean_events` removes the columns as it parses them, which frees their memory.

    Attributes:
        columns: by role: "user", "item", and any optional ones, such as "rating".
        time_parts: the columns that order the events, by name, most significant first.
        options: the columns that were chosen, for reading more data of the same layout.
        source: a description of the source and of those choices.
        locator: locates the rows of the source.
        source_rows: `[events]`, the row of each event; None if each row is one event.
        skipped_row_count: the number of empty rows that are not in the columns.
    """

    columns: dict[str, pa.ChunkedArray]
    time_parts: dict[str, pa.ChunkedArray]
    options: Columns
    source: str
    locator: RowLocator
    source_rows: np.ndarray | None
    skipped_row_count: int

    def locate_event(self, index: int) -> str:
        """Returns the file and the row of an event, for messages."""
        return self.locator.locate_row(index if self.source_rows is None else int(self.source_rows[index]))


def read_event_batches(
    source: Any, requested: Columns, feature_roles: Sequence[str] = (), known_user_ids: pa.Array | None = None
) -> EventTable:
    """Reads the columns of the events in a source.

    Args:
        source: a data frame, or the path of a file, a directory or a pattern.
        requested: the user's choices of columns.
        feature_roles: the optional fields of `Columns` that the source must have, such as "rating". The others are
            read if they are requested or can be inferred.
        known_user_ids: the users of earlier files of pre-split data; see `merge_history_rows`.

    Returns:
        The events, in the order of the source.
    """
    tables = open_tables(source, functools.partial(is_event_header, requested))
    if not tables:
        name = source if isinstance(source, str | os.PathLike) else "The table"
        raise UserError(f"{name} is empty: pass data with one event per row.")
    has_user_lines = _have_line_per_user(tables, requested)
    table = TableGroup([list_cells.convert_user_lines(table) for table in tables] if has_user_lines else tables)
    del tables
    try:
        events = _EventReader(table, requested, known_user_ids).read_events(feature_roles)
    except InvalidValueError as error:
        raise UserError(f"{table.locator.locate_row(error.index)}: {error}") from None
    if has_user_lines:
        description = "; ".join([f"{table.name}, {table.format_name}", *table.notes])
        return dataclasses.replace(events, options=requested, source=description)
    return events


def _have_line_per_user(tables: Sequence[RawTable], requested: Columns) -> bool:
    if requested not in (Columns(), Columns(time=_NO_COLUMN)):
        return False
    return all(not table.has_header and list_cells.has_line_per_user(table) for table in tables)


class _EventReader:
    """Chooses the columns of a table, reads them in one pass, and expands any lists."""

    def __init__(self, table: TableGroup, requested: Columns, known_user_ids: pa.Array | None) -> None:
        self._table = table
        self._requested = requested
        self._known_user_ids = known_user_ids
        self._resolver = ColumnResolver(table, requested)
        self._user, self._items = self._resolver.find_user_and_items()
        item_sample = table.get_sample(self._items[0])
        self._separator = None
        if not is_list_type(item_sample.type):
            has_list_name = len(self._items) > 1 or any(
                has_role_name(role, self._items[0]) for role in ("history", "items")
            )
            self._separator = list_cells.detect_list_separator(item_sample, has_list_name=has_list_name)

    def read_events(self, feature_roles: Sequence[str]) -> EventTable:
        table = self._table
        is_time_disabled = (self._requested.time or "").lower() == _NO_COLUMN
        time_names = [] if is_time_disabled else self._resolver.find_requested("time")
        unused_names = [name for name in table.column_names if name not in (self._user, *self._items, *time_names)]
        candidates = self._find_time_candidates(unused_names if self._requested.time is None else [])
        feature_roles = [role for role in FEATURE_ROLES if role in feature_roles or self._is_requested(role)]
        # Without a header every column is in memory already, and the rating is the one that remains.
        features = self._find_features(feature_roles, []) if table.has_header else {}
        features = self._infer_features(unused_names) | features
        names = [*time_names, *candidates.names, *features.values()]
        table.read_columns([self._user, *self._items, *names])
        user = self._resolver.replace_sparse_user(self._user, self._items)
        columns, source_rows = self._expand_rows(user, names)
        sample_events = functools.partial(EventSample, columns, user, self._items[-1])
        time_names += TimeResolver(candidates, sample_events).choose_columns()
        if feature_roles and not table.has_header:
            features = self._find_features(feature_roles, [name for name in unused_names if name not in time_names])
            columns, source_rows = self._expand_rows(user, [*time_names, *features.values()])
        choices = {"user": [user], "item": self._items, "time": time_names}
        choices |= {role: [name] for role, name in features.items()}
        return EventTable(
            columns={role: columns[names[-1]] for role, names in choices.items() if role != "time"},
            time_parts={name: columns[name] for name in time_names},
            options=self._record_options({role: choices[role] for role in ("user", "item", "time", *feature_roles)}),
            source=self._describe_choices(choices),
            locator=table.locator,
            source_rows=source_rows,
            skipped_row_count=table.skipped_row_count,
        )

    def _find_features(self, roles: Sequence[str], unused_names: Sequence[str]) -> dict[str, str]:
        return {role: self._resolver.find_feature(role, unused_names) for role in roles}

    def _is_requested(self, role: str) -> bool:
        choice = getattr(self._requested, role)
        return choice is not None and choice.lower() != _NO_COLUMN

    def _infer_features(self, names: Sequence[str]) -> dict[str, str]:
        """Returns the column of each optional role that is not requested, and that one of `names` evidently has."""
        features = {}
        for role in ("rating", "event"):  # a weight changes what is learned, so it is never inferred
            if getattr(self._requested, role) is not None:
                continue
            candidates = [name for name in find_columns(role, names) if name in self._table.common_names]
            samples = {name: sample for name in candidates if (sample := self._get_event_sample(name)) is not None}
            if name := infer_feature_column(role, samples):
                features[role] = name
        return features

    def _find_time_candidates(self, names: Sequence[str]) -> TimeCandidates:
        samples = {name: sample for name in names if (sample := self._get_event_sample(name)) is not None}
        # A column that only some files have matters only if the others offer no time.
        common_samples = {name: sample for name, sample in samples.items() if name in self._table.common_names}
        candidates = TimeCandidates(common_samples, has_header=self._table.has_header)
        if candidates.time_names or len(common_samples) == len(samples):
            return candidates
        return TimeCandidates(samples, has_header=self._table.has_header)

    def _get_event_sample(self, name: str) -> pa.ChunkedArray | None:
        """Returns the first values of a column, or None if it cannot have one value per event."""
        sample = self._split_if_parallel(name, self._table.get_sample(name))
        items = self._split_if_parallel(self._items[0], self._table.get_sample(self._items[0]))
        if is_list_type(sample.type) and len(self._items) > 1:
            return None
        while is_list_type(sample.type):
            if not is_list_type(items.type):
                return None
            if np.mean(np.isin(list_cells.get_list_lengths(sample), list_cells.get_list_lengths(items))) <= 0.5:
                return None
            sample = pc.list_flatten(sample)
            items = pc.list_flatten(items)
        return None if pa.types.is_nested(sample.type) or pa.types.is_binary(sample.type) else sample

    def _split_if_parallel(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Splits the text of the item column, and of any column that has one value for each of its items."""
        if self._separator is None:
            return column
        if name != self._items[0]:
            item_lists = list_cells.split_cells(self._table.get_sample(self._items[0]), self._separator)
            if not list_cells.has_parallel_lists(self._table.get_sample(name), item_lists, self._separator):
                return column
        return list_cells.split_cells(column, self._separator)

    def _expand_rows(self, user: str, names: Sequence[str]) -> tuple[dict[str, pa.ChunkedArray], np.ndarray | None]:
        """Returns columns with one row per event, and the source row of each event if that differs."""
        columns = self._table.read_columns([user, *self._items, *names])
        columns = {name: self._split_if_parallel(name, column) for name, column in columns.items()}
        if len(self._items) == 1:
            return list_cells.explode_lists(columns, self._items[0])
        history_name, target_name = self._items
        if history_name in names:
            raise UserError(f"The column {history_name!r} holds item lists, so it cannot have a second role.")
        histories = columns.pop(history_name)
        items, source_rows = merge_history_rows(columns[user], histories, columns[target_name], self._known_user_ids)
        return {name: column.take(source_rows) for name, column in columns.items()} | {target_name: items}, source_rows

    def _record_options(self, choices: dict[str, list[str]]) -> Columns:
        values = {role: ",".join(names) for role, names in choices.items() if names}
        if not self._table.has_header:
            values.setdefault("time", _NO_COLUMN)
        return dataclasses.replace(self._requested, **values)

    def _describe_choices(self, choices: dict[str, list[str]]) -> str:
        table = self._table
        clauses = []
        for role, names in choices.items():
            labels = [repr(name) if table.has_header else name for name in names]
            noun = "column" if len(names) == 1 else "columns"
            clauses.append(f"{role} is {noun} {' and '.join(labels)}" if names else "no time, so in file order")
        notes = list(table.notes)
        if choices["user"] != [self._user]:
            notes.append(f"{self._user!r} is mostly missing")
        return "; ".join([f"{table.name}, {table.format_name}: {', '.join(clauses)}", *notes])
