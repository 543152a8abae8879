"""Reads delimited text: detects the separator and the header, and splits rows into fields."""

import csv
import dataclasses
import functools
import io
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.readers.column_names import has_role_name
from nextitem_jax.data.readers.csv_parser import CsvDialect, FieldCountError, find_row_number, read_csv_columns
from nextitem_jax.data.readers.files import TextFile
from nextitem_jax.data.readers.header import (
    TableLayout,
    find_known_header,
    has_multiple_columns,
    infer_layout,
    is_partial_header,
)
from nextitem_jax.data.readers.raw_table import (
    HeaderPredicate,
    RaggedRows,
    RawColumns,
    RawTable,
    format_location,
    name_columns,
    select_columns,
)
from nextitem_jax.data.text_values import SAMPLE_SIZE
from nextitem_jax.errors import UserError

# In order of preference, for files in which several would fit. " " stands for any run of whitespace.
_SEPARATOR_NAMES = {"::": "'::'", "\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_NON_CSV_SEPARATORS = ("::", " ")  # Arrow's CSV parser cannot split on these
_UNIT_SEPARATOR = "\x1f"  # a control character that text does not contain
_LAYOUT_LINE_COUNT = 400


def open_delimited(file: TextFile, is_header: HeaderPredicate) -> RawTable:
    """Opens a text file with one row per line."""
    head = io.StringIO(file.head, newline=None)
    lines = [line.rstrip("\n") for line in itertools.islice(head, _LAYOUT_LINE_COUNT)]
    separator, rows, layout = _detect_layout(file.path.name, lines, is_header)
    dialect = CsvDialect(separator, layout.first_row_index, name_columns(layout.header, layout.column_count))
    sample_rows = [row for row in rows[layout.first_row_index :] if len(row) == layout.column_count]
    table = RawTable(
        name=file.path.name,
        format_name=f"separated by {_SEPARATOR_NAMES[separator]}",
        sample=_transpose(sample_rows, dialect.column_names),
        read_columns=functools.partial(read_csv_columns, file, dialect),
        has_header=layout.header is not None,
        notes=file.notes + layout.describe_title_rows(rows),
    )
    if separator in _NON_CSV_SEPARATORS:
        return _load_split_lines(file, dialect, table)
    if table.has_header and sample_rows:
        return table
    try:
        return _attach_columns(table, table.read_columns(dialect.column_names))
    except FieldCountError:
        if table.has_header:
            raise
        return _load_split_lines(file, dialect, table)


def _detect_layout(name: str, lines: list[str], is_header: HeaderPredicate) -> tuple[str, list[list[str]], TableLayout]:
    """Returns the separator, `lines` split by it, and the layout. A known header decides the separator."""
    rows_by_separator = {separator: [_split_line(line, separator) for line in lines] for separator in _SEPARATOR_NAMES}
    for separator, rows in rows_by_separator.items():
        if layout := find_known_header(rows, is_header):
            return separator, rows, layout
    for separator, rows in rows_by_separator.items():
        if separator != " " and is_partial_header(rows[0]) and has_multiple_columns(rows):
            return separator, rows, TableLayout(1, rows[0], len(rows[0]))
    for separator, rows in rows_by_separator.items():
        if has_multiple_columns(rows):
            return separator, rows, infer_layout(rows)
    raise UserError(f"{name} has only one column: separate the fields by commas, tabs or spaces.")


def _split_line(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    if separator == "::" or '"' not in line or len(line) > csv.field_size_limit():
        fields = line.split(separator)
    else:
        fields = next(csv.reader([line], delimiter=separator))
    return [field.strip() for field in fields]


def _transpose(rows: list[list[str]], names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    return {name: pa.chunked_array([[row[index] for row in rows]], pa.string()) for index, name in enumerate(names)}


def _attach_columns(table: RawTable, loaded: RawColumns) -> RawTable:
    """Returns `table` backed by columns that are already in memory."""
    sample = {name: column.slice(0, SAMPLE_SIZE) for name, column in loaded.columns.items()}
    return dataclasses.replace(table, sample=sample, read_columns=functools.partial(select_columns, loaded))


def _load_split_lines(file: TextFile, dialect: CsvDialect, table: RawTable) -> RawTable:
    """Loads a file whose separator Arrow cannot parse, or whose rows differ in length."""
    rows = RaggedRows(_split_all_lines(file, dialect), dialect.skipped_line_count + 1)
    column_count = len(dialect.column_names)
    field_counts = pc.list_value_length(rows.fields).to_numpy()
    is_regular = field_counts == column_count
    if table.has_header:
        rows.check_length(table.name, column_count)
    regular_rows = rows.fields if is_regular.all() else rows.fields.filter(is_regular)
    columns = {
        name: pa.chunked_array(pc.list_element(regular_rows, index)) for index, name in enumerate(dialect.column_names)
    }
    skipped_row_numbers = rows.first_row_number + np.flatnonzero(~is_regular)
    get_row_number = functools.partial(find_row_number, rows.first_row_number, skipped_row_numbers)
    table = _attach_columns(table, RawColumns(columns, get_row_number, len(skipped_row_numbers)))
    is_ragged = field_counts[~is_regular].any()
    return dataclasses.replace(table, ragged_rows=rows) if is_ragged else table


def _split_all_lines(file: TextFile, dialect: CsvDialect) -> pa.ListArray:
    """Returns the fields of each line of data. An empty line has none."""
    separator = dialect.separator
    line_dialect = CsvDialect(_UNIT_SEPARATOR, dialect.skipped_line_count, ["line"])
    try:
        lines = read_csv_columns(file, line_dialect, ["line"]).columns["line"]
    except FieldCountError as error:
        location = format_location(file.path.name, error.row_number)
        raise UserError(f"{location} has a control character: remove it.") from None
    lines = pc.utf8_trim_whitespace(lines).combine_chunks()
    is_empty = pc.equal(pc.utf8_trim(lines, separator + ' "'), "")
    lines = pc.if_else(is_empty, None, lines)
    if separator != " ":
        rows = pc.split_pattern(lines, separator)
    elif has_role_name("free_text", dialect.column_names[-1]):
        # The last column takes the rest of the line. The added space makes it empty where it is absent.
        padded_lines = pc.binary_join_element_wise(lines, "", " ")
        rows = pc.utf8_split_whitespace(padded_lines, max_splits=len(dialect.column_names) - 1)
    else:
        rows = pc.utf8_split_whitespace(lines)
    fields = rows.values
    if pc.any(pc.starts_with(fields, '"')).as_py():
        fields = pc.replace_substring_regex(fields, '^"(.*)"$', r"\1")
    return pa.ListArray.from_arrays(rows.offsets, fields)
