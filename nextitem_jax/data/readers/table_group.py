"""Presents the files of a dataset as one table."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from nextitem_jax.data.readers.columnar import is_list_type
from nextitem_jax.data.readers.raw_table import RawTable, format_location
from nextitem_jax.data.text_values import SAMPLE_SIZE
from nextitem_jax.data.vocabulary import as_text
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import lengths_to_offsets


@dataclasses.dataclass(frozen=True, eq=False)
class RowLocator:
    """Maps row indices of concatenated tables to their files and row numbers. It holds no column data."""

    table_names: list[str]
    table_offsets: np.ndarray  # [tables + 1]
    row_number_functions: list[Callable[[int], int]]

    def locate_row(self, index: int) -> str:
        """Returns the description of a row in messages."""
        table_index = int(np.searchsorted(self.table_offsets, index, "right")) - 1
        row_number = self.row_number_functions[table_index](int(index - self.table_offsets[table_index]))
        return format_location(self.table_names[table_index], row_number)


class TableGroup:
    """Concatenates tables of one format, and caches the columns that have been read.

    Attributes:
        name: the source's name in messages.
        format_name: the tables' format.
        has_header: whether the column names come from the source.
        notes: the remarks of all tables.
        column_names: the names that occur in any table.
        common_names: the names that occur in every table.
        locator: locates rows; set by `read_columns`.
        skipped_row_count: the number of empty rows that are not in the columns; set by `read_columns`.
    """

    locator: RowLocator
    skipped_row_count: int

    def __init__(self, tables: Sequence[RawTable]) -> None:
        first = tables[0]
        for table in tables:
            if (table.format_name, table.has_header) != (first.format_name, first.has_header):
                raise _make_mismatch_error(first, table)
            table.check_rectangular()
        self._tables = tables
        self._columns: dict[str, pa.ChunkedArray] = {}
        self.name = first.name if len(tables) == 1 else f"{first.name} and {len(tables) - 1:,} more"
        self.format_name = first.format_name
        self.has_header = first.has_header
        self.notes = list(dict.fromkeys(note for table in tables for note in table.notes))
        self.column_names = list(dict.fromkeys(name for table in tables for name in table.sample))
        self.common_names = functools.reduce(set.intersection, (set(table.sample) for table in tables))

    def get_sample(self, name: str) -> pa.ChunkedArray:
        """Returns the first values of the column `name`."""
        samples = []
        for table in self._tables:
            if name in table.sample:
                samples.append(table.sample[name])
                if sum(map(len, samples)) >= SAMPLE_SIZE:
                    break
        if len({sample.type for sample in samples}) > 1:
            samples = [max(samples, key=lambda sample: len(sample) - sample.null_count)]
        return concatenate_columns(samples)

    def read_columns(self, names: Iterable[str]) -> dict[str, pa.ChunkedArray]:
        """Returns complete columns. Each call that names a new column is one pass over the files."""
        names = list(dict.fromkeys(names))
        if new_names := [name for name in names if name not in self._columns]:
            self._check_present(new_names)
            results = [table.read_columns(new_names) for table in self._tables]
            for name in new_names:
                self._columns[name] = concatenate_columns([result.columns[name] for result in results])
            row_counts = np.array([len(result.columns[new_names[0]]) for result in results])
            self.locator = RowLocator(
                table_names=[table.name for table in self._tables],
                table_offsets=lengths_to_offsets(row_counts),
                row_number_functions=[result.get_row_number for result in results],
            )
            self.skipped_row_count = sum(result.skipped_row_count for result in results)
        return {name: self._columns[name] for name in names}

    def _check_present(self, names: list[str]) -> None:
        for name in names:
            if name not in self.common_names:
                with_column = next(table for table in self._tables if name in table.sample)
                without_column = next(table for table in self._tables if name not in table.sample)
                raise _make_mismatch_error(with_column, without_column)


def concatenate_columns(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Concatenates `columns` without a copy. If their types differ, they are converted to text."""
    if len({column.type for column in columns}) > 1:
        columns = [
            column.cast(pa.large_list(pa.string())) if is_list_type(column.type) else as_text(column)
            for column in columns
        ]
    if len({column.type for column in columns}) > 1:
        raise UserError("A column holds lists in some files and single values in others: give all files one layout.")
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)


def _make_mismatch_error(first: RawTable, second: RawTable) -> UserError:
    first_text, second_text = (
        f"{table.name} ({table.format_name}, columns {', '.join(table.sample)[:100]})" for table in (first, second)
    )
    return UserError(
        f"{first_text} and {second_text} are not parts of one dataset: "
        "pass one file, or a pattern that matches only files of one layout."
    )
