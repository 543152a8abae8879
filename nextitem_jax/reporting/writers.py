"""Writes tables as CSV or Parquet, with IDs and titles kept as text."""

import itertools
import os
from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from etils import epath

from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, make_overwrite_error, open_atomic_writer

_FORMATS_BY_SUFFIX = {".csv": "csv", ".csv.gz": "gzip", ".parquet": "parquet", ".pq": "parquet"}
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_MAX_HEADER_BYTES = 2**16

# Text that a spreadsheet would evaluate. An ID may start with a sign, as in base64, if no operator follows.
_TITLE_FORMULA_PATTERN = r"^[-+=@\t\r]"
_ID_FORMULA_PATTERN = r"^([=@\t\r]|[-+].*[^\w.-])"


def write_tables(tables: Iterable[pa.Table], path: PathLike, *, overwrite: bool = False) -> None:
    """Writes tables into one file, which replaces an existing file only when it is complete.

    Args:
        tables: one or more tables with the same schema, such as each `Recommendations.table`.
        path: the output file. Its suffix, `.csv`, `.csv.gz` or `.parquet`, selects the format.
        overwrite: whether to replace any existing file. By default only an earlier output is replaced: a file with
            the same columns, apart from `title` and metrics such as `hr@10`.

    Raises:
        UserError: for any other suffix, no tables, or a file that may not be replaced.
    """
    file_format = get_table_format(path)
    remaining_tables = iter(tables)
    first_table = next(remaining_tables, None)
    if first_table is None:
        raise UserError(f"`tables` is empty, so there is nothing to write to {path}: pass at least one table.")
    if not overwrite and not _is_replaceable(as_path(path), first_table.column_names):
        raise make_overwrite_error(path, f"an earlier output with the columns {','.join(first_table.column_names)}")
    all_tables = itertools.chain([first_table], remaining_tables)
    with open_atomic_writer(path) as file:
        if file_format == "parquet":
            with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
                for table in all_tables:
                    writer.write_table(table)
        elif file_format == "gzip":
            with pa.output_stream(file, "gzip") as stream:
                write_csv(all_tables, stream)
        else:
            write_csv(all_tables, file)


def write_csv(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Writes a header and all rows. Text is quoted, with a leading apostrophe if a spreadsheet would evaluate it."""
    for index, table in enumerate(tables):
        if index == 0:
            file.write(",".join(table.column_names).encode() + b"\n")
        columns = {name: _escape_formulas(name, table[name]) for name in table.column_names}
        pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=False))


def get_table_format(path: PathLike) -> str:
    """Returns "csv", "gzip" or "parquet" for the suffix of `path`. Any other suffix raises a `UserError`."""
    for suffix, file_format in _FORMATS_BY_SUFFIX.items():
        if os.fspath(path).lower().endswith(suffix):
            return file_format
    raise UserError(f"`path={os.fspath(path)!r}` names no supported format: end it with .csv, .csv.gz or .parquet.")


def has_columns(path: epath.Path, column_names: Iterable[str]) -> bool:
    """Returns whether the file `path` has these columns, apart from those that depend on a call's options."""
    return _drop_optional_columns(_read_column_names(path)) == _drop_optional_columns(column_names)


def _is_replaceable(path: epath.Path, column_names: Iterable[str]) -> bool:
    # A length of 0 also keeps a pipe or a device from being read; `open_atomic_writer` rejects those.
    return not path.exists() or path.is_dir() or path.stat().length == 0 or has_columns(path, column_names)


def _drop_optional_columns(column_names: Iterable[str]) -> list[str]:
    return [name for name in column_names if name != "title" and "@" not in name]


def _read_column_names(path: epath.Path) -> list[str]:
    """Returns the columns of a file in a format of `write_tables`. For other contents the result is arbitrary."""
    with path.open("rb") as file:
        prefix = file.read(_MAX_HEADER_BYTES)
        file.seek(0)
        try:
            if prefix.startswith(_PARQUET_MAGIC):
                return pyarrow.parquet.read_schema(file).names
            if prefix.startswith(_GZIP_MAGIC):
                prefix = pa.input_stream(file, "gzip").read(_MAX_HEADER_BYTES)
        except OSError, pa.ArrowException:
            return []
    header, _, _ = prefix.partition(b"\n")
    return header.decode(errors="replace").split(",")


def _escape_formulas(name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type not in (pa.string(), pa.large_string()):
        return column
    pattern = _TITLE_FORMULA_PATTERN if name == "title" else _ID_FORMULA_PATTERN
    has_formula = pc.any(pc.match_substring_regex(pc.unique(column), pattern)).as_py()
    if not has_formula:
        return column
    escaped = pc.utf8_replace_slice(column, start=0, stop=0, replacement="'")
    return pc.if_else(pc.match_substring_regex(column, pattern), escaped, column)
