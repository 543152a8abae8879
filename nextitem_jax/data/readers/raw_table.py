"""The common form of every source of rows, before any column has a role."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.errors import UserError

MAX_ROW_BYTES = 2**22
MAX_NESTING_DEPTH = 32

# Whether a row of text is the header that the caller expects.
type HeaderPredicate = Callable[[list[str]], bool]


@dataclasses.dataclass(frozen=True, eq=False)
class RawColumns:
    """Some columns of a table.

    Attributes:
        columns: the values by column name. Text is not yet trimmed.
        get_row_number: maps an index in `columns` to the row number that a user sees in the source.
        skipped_row_count: the number of empty rows that are not in `columns`.
    """

    columns: dict[str, pa.ChunkedArray]
    get_row_number: Callable[[int], int] = lambda index: index + 1
    skipped_row_count: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class RawTable:
    """One file, worksheet or data frame, whose columns are read on demand.

    Attributes:
        name: the source's name in messages.
        format_name: such as "Parquet". The parts of a dataset must have the same one.
        sample: the first rows of every column, by the names of `name_columns`.
        read_columns: reads the named columns completely. Every call returns the same rows.
        has_header: whether the column names come from the source.
        ragged_rows: the fields of every row, if the source has no header and its rows differ in length.
            `sample` and `read_columns` then cover only the rows of the most common length.
        notes: remarks for the user on how the source was parsed.
    """

    name: str
    format_name: str
    sample: Mapping[str, pa.ChunkedArray]
    read_columns: Callable[[Sequence[str]], RawColumns]
    has_header: bool = True
    ragged_rows: RaggedRows | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        """Whether the table has no rows."""
        return self.ragged_rows is None and not any(map(len, self.sample.values()))

    def check_rectangular(self) -> None:
        """Raises for the first row that is neither empty nor of the most common length."""
        if self.ragged_rows is not None:
            self.ragged_rows.check_length(self.name, len(self.sample))


@dataclasses.dataclass(frozen=True, eq=False)
class RaggedRows:
    """Consecutive rows of a text file as lists of fields. An empty row has no fields."""

    fields: pa.ListArray
    first_row_number: int

    def check_length(self, table_name: str, expected_count: int) -> None:
        """Raises for the first row that has neither 0 nor `expected_count` fields."""
        field_counts = pc.list_value_length(self.fields).to_numpy()
        is_invalid = (field_counts > 0) & (field_counts != expected_count)
        if is_invalid.any():
            index = int(is_invalid.argmax())
            raise make_field_count_error(table_name, self.first_row_number + index, field_counts[index], expected_count)


def make_field_count_error(table_name: str, row_number: int, field_count: int, expected_count: int) -> UserError:
    """Returns the error for a row with the wrong number of fields."""
    noun = "field" if field_count == 1 else "fields"
    location = format_location(table_name, row_number)
    return UserError(f"{location} has {field_count} {noun}, not {expected_count}: complete or remove it.")


def format_location(table_name: str, row_number: int) -> str:
    """Returns the description of a row in messages."""
    return f"{table_name}, row {row_number:,}"


def name_columns(header: Sequence[str] | None, column_count: int) -> list[str]:
    """Returns a distinct name for each column: its header, or else its number counted from 1."""
    if header is None:
        return [str(number) for number in range(1, column_count + 1)]
    name_counts = collections.Counter(header)
    # Name matching ignores what follows a colon, so duplicates remain ambiguous.
    return [name if name and name_counts[name] == 1 else f"{name}:{number}" for number, name in enumerate(header, 1)]


def select_columns(loaded: RawColumns, names: Sequence[str]) -> RawColumns:
    """Implements `RawTable.read_columns` for a table that is already in memory."""
    return dataclasses.replace(loaded, columns={name: loaded.columns[name] for name in names})
