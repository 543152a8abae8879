"""Finds stray quotes in delimited text.

A quote at the start of a field continues the field over line breaks. If the writer did not escape quotes, as in a
title such as `"Heroes`, a CSV parser merges the following rows into that field without an error.
"""

import collections
import re
from collections.abc import Iterable, Iterator

from nextitem_jax.data.readers.raw_table import MAX_ROW_BYTES
from nextitem_jax.errors import UserError

_QUOTED_TEXT = r'(?:[^"]|"")*+'
_FIELD_END = re.compile(_QUOTED_TEXT + '"')
_DIGIT = re.compile(r"\d")


class StrayQuoteFinder:
    """Tells stray quotes from the quotes of valid multi-line fields.

    Args:
        table_name: the file's name in messages.
        separator: the field separator, one character.
        column_count: the number of fields in a row.
    """

    def __init__(self, table_name: str, separator: str, column_count: int) -> None:
        self._table_name = table_name
        self._separator = separator
        self._column_count = column_count
        escaped = re.escape(separator)
        complete_field = rf'(?:"{_QUOTED_TEXT}"|(?!"))[^{escaped}]*+'
        self._field = re.compile(rf'{escaped}("{_QUOTED_TEXT}"(?={escaped}|$)|[^{escaped}]*)')
        self._unclosed_field = re.compile(rf'(?:{complete_field}{escaped})*+(?="{_QUOTED_TEXT}\Z)')

    def find_stray_quotes(self, lines: Iterable[str], first_line_index: int) -> dict[int, str]:
        """Finds the lines that have a stray quote.

        Args:
            lines: the lines of the file from `first_line_index` on, each with its newline.
            first_line_index: the index of the first line of data.

        Returns:
            For each such line's index, a replacement in which the quote is escaped.

        Raises:
            UserError: if the lines after a quote could be either rows or the text of a field.
        """
        replacements = {}
        source = enumerate(lines, first_line_index)
        pending: collections.deque[tuple[int, str]] = collections.deque()
        while entry := pending.popleft() if pending else next(source, None):
            index, line = entry
            if '"' not in line or not (opening := self._unclosed_field.match(line)):
                continue
            continuation, is_closed = self._read_continuation(pending, source)
            if is_closed and not self._has_rows(index, line, opening.end(), continuation):
                continue
            replacements[index] = self._escape_quotes(line, opening.end())
            pending.extendleft(reversed(continuation))
        return replacements

    def _read_continuation(
        self, pending: collections.deque[tuple[int, str]], source: Iterator[tuple[int, str]]
    ) -> tuple[list[tuple[int, str]], bool]:
        """Returns the further lines of a record with an open field, and whether the field is closed validly."""
        continuation = []
        length = 0
        field_count = 0
        while length <= MAX_ROW_BYTES and (entry := pending.popleft() if pending else next(source, None)):
            continuation.append(entry)
            _, line = entry
            length += len(line)
            if not (field_end := _FIELD_END.match(line)):
                continue
            remainder = line[field_end.end() :]
            if not remainder.startswith(self._separator):
                return continuation, not remainder.strip()
            if not self._unclosed_field.match(remainder):
                return continuation, True
            field_count += 1
            if field_count >= self._column_count:
                break
        return continuation, False

    def _has_rows(self, index: int, line: str, quote_position: int, continuation: list[tuple[int, str]]) -> bool:
        """Returns whether `line` is a complete row by itself, and a line of its continuation resembles it."""
        fields = self._split_fields(line)
        if len(fields) != self._column_count:
            return False
        quoted_column = len(self._split_fields(line[:quote_position])) - 1

        def get_signature(row: list[str]) -> list[bool]:
            return [bool(_DIGIT.search(field)) for column, field in enumerate(row) if column != quoted_column]

        signature = get_signature(fields)
        if not any(get_signature(self._split_fields(text)) == signature for _, text in continuation):
            return False
        if not any(signature):
            raise UserError(
                f"{self._table_name}, line {index + 1:,} opens a quote, and the next lines could be rows or the "
                "text of that field: remove the quote or the line breaks."
            )
        return True

    def _escape_quotes(self, line: str, quote_position: int) -> str:
        """Quotes each field from `quote_position` on, so that the quotes in them are literal."""
        fields = line[quote_position:].rstrip("\n").replace('"', '""').split(self._separator)
        return line[:quote_position] + self._separator.join(f'"{field}"' for field in fields) + "\n"

    def _split_fields(self, line: str) -> list[str]:
        """Splits one line, and treats a quote as literal unless it encloses a whole field."""
        return self._field.findall(self._separator + line)
