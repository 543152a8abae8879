"""Finds where the data starts in rows of text, below any title rows and header."""

import collections
import re
from typing import NamedTuple

from nextitem_jax.data.readers.column_names import find_columns
from nextitem_jax.data.readers.raw_table import HeaderPredicate
from nextitem_jax.data.text_values import MISSING_VALUE_MARKERS

_MAX_TITLE_ROW_COUNT = 30


class TableLayout(NamedTuple):
    """The position and the shape of a table in a file."""

    first_row_index: int  # of the data
    header: list[str] | None
    column_count: int

    def describe_title_rows(self, rows: list[list[str]]) -> tuple[str, ...]:
        """Returns the entry for `RawTable.notes` about any non-empty rows above the table."""
        title_count = sum(map(any, rows[: self.first_row_index]))
        if self.header:
            title_count -= 1
        return (f"title lines skipped: {title_count}",) if title_count else ()


def find_known_header(rows: list[list[str]], is_header: HeaderPredicate) -> TableLayout | None:
    """Returns the layout below the first of `rows` that satisfies `is_header`, or None."""
    for index, row in enumerate(rows[:_MAX_TITLE_ROW_COUNT]):
        if is_header(row) and has_multiple_columns(rows[index:]):
            return TableLayout(index + 1, row, len(row))
    return None


def is_partial_header(row: list[str]) -> bool:
    """Returns whether `row` consists of words, and one of them is the conventional name of an ID column."""
    has_only_names = len(row) > 1 and all(re.fullmatch(r"[^\W\d]+", field) for field in row)
    return has_only_names and any(find_columns(role, row) for role in ("user", "item"))


def has_multiple_columns(rows: list[list[str]]) -> bool:
    """Returns whether most non-empty `rows` have several fields."""
    nonempty_rows = [row for row in rows if any(row)]
    return sum(len(row) > 1 for row in nonempty_rows) > len(nonempty_rows) / 2


def infer_layout(rows: list[list[str]]) -> TableLayout:
    """Treats the top rows as titles, or as a header of unknown names, if they have words above numeric columns."""
    nonempty_rows = [row for row in rows if any(row)]
    [(column_count, _)] = collections.Counter(map(len, nonempty_rows)).most_common(1)
    body = nonempty_rows[min(_MAX_TITLE_ROW_COUNT, len(nonempty_rows) // 2) :]
    numeric_columns = [
        column for column in range(column_count) if all(len(row) > column and row[column][:1].isdigit() for row in body)
    ]

    def is_data_row(row: list[str]) -> bool:
        is_title = sum(map(bool, row)) <= 1  # a spreadsheet may pad it with empty fields
        numeric_fields = [row[column] for column in numeric_columns if column < len(row)]
        return not is_title and not any(map(_is_word, numeric_fields))

    first_row_index = next((index for index, row in enumerate(rows) if is_data_row(row)), 0)
    row_above = next((row for row in reversed(rows[:first_row_index]) if any(row)), [])
    # pandas leaves the name of its index column empty.
    is_header = len(row_above) == column_count and all(row_above[1:]) and sum(map(bool, row_above)) > 1
    return TableLayout(first_row_index, row_above if is_header else None, column_count)


def _is_word(field: str) -> bool:
    return field[:1].isalpha() and field not in MISSING_VALUE_MARKERS
