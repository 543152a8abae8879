"""Opens files and data frames as raw tables. A file's format is detected from its first bytes."""

import os
import re
from typing import Any

from etils import epath

from nextitem_jax.data.readers.columnar import add_partition_columns, open_frame, open_parquet
from nextitem_jax.data.readers.delimited import open_delimited
from nextitem_jax.data.readers.files import TextFile, find_files, open_input_stream
from nextitem_jax.data.readers.json_records import is_json, open_json
from nextitem_jax.data.readers.raw_table import MAX_ROW_BYTES, HeaderPredicate, RawTable
from nextitem_jax.data.readers.workbook import open_workbook
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import as_path

_PARQUET_MAGIC = b"PAR1"
_ZIP_MAGIC = b"PK\x03\x04"


def open_tables(source: Any, is_header: HeaderPredicate) -> list[RawTable]:
    """Opens the non-empty tables of a source.

    Args:
        source: a data frame, or the path of a file, a directory or a pattern.
        is_header: recognizes the header row in text files and worksheets.

    Returns:
        One table for a data frame, and one for each file or worksheet.
    """
    if not isinstance(source, str | os.PathLike):
        tables = [open_frame(source)]
    else:
        paths = find_files(source)
        # Only the directories inside the source, or from its first wildcard on, are partitions.
        literal_prefix, *_ = re.split(r"[*?[]", str(as_path(source)))
        root_length = literal_prefix.rfind("/") + 1
        tables = [
            add_partition_columns(table, str(path)[root_length:])
            for path in paths
            for table in _open_file(path, is_header)
        ]
    return [table for table in tables if not table.is_empty]


def _open_file(path: epath.Path, is_header: HeaderPredicate) -> list[RawTable]:
    with open_input_stream(path) as stream:
        head = stream.read(MAX_ROW_BYTES)
    if head.startswith(_PARQUET_MAGIC) and b"\0" in head:
        return [open_parquet(path)]
    if head.startswith(_ZIP_MAGIC):
        return open_workbook(path, is_header)
    is_truncated = len(head) == MAX_ROW_BYTES
    file = TextFile.from_head(path, _drop_partial_line(head) if is_truncated else head)
    if not is_truncated and not file.head.strip():
        return []
    if is_json(file):
        return [open_json(file)]
    if is_truncated and b"\n" not in head and b"\r" not in head:
        raise UserError(f"{path.name}, row 1 is over 4 MiB long: save one event on each line.")
    return [open_delimited(file, is_header)]


def _drop_partial_line(head: bytes) -> bytes:
    """Truncates `head` at its last line break, or else its last comma, which is a boundary between characters."""
    end = max(head.rfind(b"\n"), head.rfind(b"\r"))
    if end < 0:
        end = head.rfind(b",")
    return head if end < 0 else head[: end + end % 2]  # UTF-16 needs an even length
