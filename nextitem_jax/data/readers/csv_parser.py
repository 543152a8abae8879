"""Runs Arrow's CSV parser, and verifies that every physical line is accounted for."""

import dataclasses
import functools
import io
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from nextitem_jax.data.readers.files import TextFile, make_unreadable_file_error
from nextitem_jax.data.readers.quotes import StrayQuoteFinder
from nextitem_jax.data.readers.raw_table import MAX_ROW_BYTES, RawColumns, make_field_count_error
from nextitem_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class CsvDialect:
    """How to parse a text file. With a single column, quotes have no meaning."""

    separator: str
    skipped_line_count: int  # titles, empty lines and the header
    column_names: list[str]

    @property
    def has_quoting(self) -> bool:
        """Whether a field may be quoted, and may then contain line breaks."""
        return len(self.column_names) > 1


class FieldCountError(UserError):
    """A row has the wrong number of fields."""

    def __init__(self, row_number: int, message: str) -> None:
        super().__init__(message)
        self.row_number = row_number


class _LineCounter:
    """Counts the lines in the blocks of a stream, and passes the blocks on unchanged."""

    def __init__(self) -> None:
        self._newline_count = 0
        self._has_unterminated_line = False

    def __call__(self, block: pa.Buffer) -> pa.Buffer:
        if block.size:
            is_newline = np.frombuffer(block, np.uint8) == ord("\n")
            self._newline_count += int(np.count_nonzero(is_newline))
            self._has_unterminated_line = not is_newline[-1]
        return block

    @property
    def line_count(self) -> int:
        return self._newline_count + self._has_unterminated_line


def read_csv_columns(file: TextFile, dialect: CsvDialect, names: Sequence[str]) -> RawColumns:
    """Reads the columns `names` as text. A stray quote is read as a literal character."""
    counter = _LineCounter()
    try:
        with file.open_bytes() as stream:
            result = _parse(pa.TransformInputStream(stream, counter), file, dialect, names)
    except UserError:
        if repaired := _escape_stray_quotes(file, dialect):
            return _parse(repaired, file, dialect, names)
        raise
    row_count = len(result.columns[names[0]]) + result.skipped_row_count
    has_multiline_fields = dialect.skipped_line_count + row_count != counter.line_count
    if has_multiline_fields and (repaired := _escape_stray_quotes(file, dialect)):
        return _parse(repaired, file, dialect, names)
    return result


def find_row_number(first_row_number: int, skipped_row_numbers: Sequence[int] | np.ndarray, index: int) -> int:
    """Returns the number of the row at `index` among those that were not skipped."""
    row_number = first_row_number + index
    for skipped_row_number in skipped_row_numbers:
        if skipped_row_number <= row_number:
            row_number += 1
    return row_number


def _escape_stray_quotes(file: TextFile, dialect: CsvDialect) -> pa.BufferReader | None:
    """Returns the file's UTF-8 bytes with its stray quotes escaped, or None if it has none."""
    if not dialect.has_quoting:
        return None
    finder = StrayQuoteFinder(file.path.name, dialect.separator, len(dialect.column_names))
    # Invalid bytes are preserved, since they matter only in the columns that are read.
    with file.open_text("surrogateescape") as text:
        lines = iter(functools.partial(text.readline, MAX_ROW_BYTES), "")
        data_lines = itertools.islice(lines, dialect.skipped_line_count, None)
        replacements = finder.find_stray_quotes(data_lines, dialect.skipped_line_count)
    if not replacements:
        return None
    repaired = io.BytesIO()
    with file.open_text("surrogateescape") as text:
        for index, line in enumerate(iter(functools.partial(text.readline, MAX_ROW_BYTES), "")):
            repaired.write(replacements.get(index, line).encode(errors="surrogateescape"))
    return pa.BufferReader(repaired.getvalue())


def _parse(stream: pa.NativeFile, file: TextFile, dialect: CsvDialect, names: Sequence[str]) -> RawColumns:
    """Skips empty rows with the wrong number of fields, and raises for any other such row."""
    skipped_row_numbers = []
    invalid_rows = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(dialect.separator + ' \t"'):
            invalid_rows.append(row)
            return "error"
        skipped_row_numbers.append(row.number)
        return "skip"

    # One thread, and empty lines kept, so that every row's number is known.
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,
        block_size=MAX_ROW_BYTES,
        skip_rows=dialect.skipped_line_count,
        column_names=dialect.column_names,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char='"' if dialect.has_quoting else False,
        newlines_in_values=dialect.has_quoting,
        ignore_empty_lines=False,
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=names)
    try:
        table = pyarrow.csv.read_csv(stream, read_options, parse_options, convert_options)
    except pa.ArrowInvalid as error:
        if invalid_rows:
            row = invalid_rows[0]
            cause = make_field_count_error(file.path.name, row.number, row.actual_columns, row.expected_columns)
            raise FieldCountError(row.number, str(cause)) from None
        if "straddl" in str(error):
            raise UserError(f"{file.path.name} has a row of over 4 MiB: check that its quotes are closed.") from None
        if not str(error).startswith(("Empty CSV", "Could not skip")):
            raise make_unreadable_file_error(file.path, error) from error
        table = pa.table({name: pa.array([], pa.string()) for name in names})
    get_row_number = functools.partial(find_row_number, dialect.skipped_line_count + 1, skipped_row_numbers)
    return RawColumns({name: table[name] for name in names}, get_row_number, len(skipped_row_numbers))
