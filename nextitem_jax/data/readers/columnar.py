"""Reads typed columns: Parquet files, data frames and Hive partition keys."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import pyarrow as pa
import pyarrow.parquet
from etils import epath

from nextitem_jax.data.readers.files import open_input_stream
from nextitem_jax.data.readers.raw_table import MAX_NESTING_DEPTH, RawColumns, RawTable, name_columns
from nextitem_jax.data.text_values import SAMPLE_SIZE
from nextitem_jax.data.vocabulary import as_column
from nextitem_jax.errors import UserError

type _Columns = dict[str, pa.ChunkedArray]


def open_parquet(path: epath.Path) -> RawTable:
    """Opens a Parquet file."""
    with _open_parquet_file(path) as file:
        batch = next(file.iter_batches(SAMPLE_SIZE), None)
        sample = file.schema_arrow.empty_table() if batch is None else pa.table(batch)

    def read_top_level_columns(names: list[str]) -> _Columns:
        with _open_parquet_file(path) as file:
            return _get_columns(file.read(names))

    return _make_table(path.name, "Parquet", _get_columns(sample), read_top_level_columns)


@contextlib.contextmanager
def _open_parquet_file(path: epath.Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    with open_input_stream(path) as stream:
        yield pyarrow.parquet.ParquetFile(stream if stream.seekable() else pa.BufferReader(stream.read_buffer()))


def open_frame(frame: Any) -> RawTable:
    """Opens a pandas data frame, a dictionary of columns, or any Arrow stream, such as a Polars data frame."""
    if hasattr(frame, "iloc") or isinstance(frame, Mapping):
        # Column by column, since one that is not needed may hold objects that Arrow rejects.
        named_columns = [(str(name), values) for name, values in frame.items()]
    elif hasattr(frame, "__arrow_c_stream__"):
        named_columns = list(_get_columns(pa.RecordBatchReader.from_stream(frame).read_all()).items())
    else:
        raise UserError(f"`source` must be a path, a data frame or a list of lists, got {type(frame).__name__}.")
    lengths = {name: len(values) if hasattr(values, "__len__") else None for name, values in named_columns}
    if len(set(lengths.values())) != 1 or None in lengths.values():
        raise UserError(f"The columns of the table must have one length, got {lengths}.")
    header = [name for name, _ in named_columns]
    has_header = header != [str(index) for index in range(len(header))]
    names = name_columns(header if has_header else None, len(header))
    columns = {name: values for name, (_, values) in zip(names, named_columns, strict=True)}

    def convert_columns(names: list[str]) -> _Columns:
        return {name: pa.chunked_array(as_column(columns[name])) for name in names}

    sample = {name: _convert_sample(values) for name, values in columns.items()}
    return dataclasses.replace(_make_table("a table", "in memory", sample, convert_columns), has_header=has_header)


def _convert_sample(values: Any) -> pa.ChunkedArray:
    """Returns the first of `values`, or nulls if Arrow cannot convert them."""
    if isinstance(values, str | Mapping | Set):
        raise UserError(f"A column of the table must be a sequence of values, got {type(values).__name__}.")
    head = getattr(values, "iloc", values)[:SAMPLE_SIZE]
    try:
        return pa.chunked_array(as_column(head))
    except ValueError, TypeError, NotImplementedError:
        return pa.chunked_array(pa.nulls(len(head)))


def _get_columns(table: pa.Table) -> _Columns:
    return dict(zip(name_columns(table.column_names, table.num_columns), table.columns, strict=True))


def _make_table(name: str, format_name: str, sample: _Columns, read: Callable[[list[str]], _Columns]) -> RawTable:
    """Returns a table in which each field of a struct is a column. `read` reads top-level columns."""
    flat_sample = {}
    parent_names = {}
    for parent_name, column in sample.items():
        for leaf_name, leaf in _flatten_structs(parent_name, column):
            flat_sample[leaf_name] = leaf
            parent_names[leaf_name] = parent_name

    def read_columns(names: Sequence[str]) -> RawColumns:
        parents = read(list(dict.fromkeys(parent_names[name] for name in names)))
        leaves = dict(leaf for parent_name in parents for leaf in _flatten_structs(parent_name, parents[parent_name]))
        if not leaves.keys() >= set(names):
            raise UserError(f"The values of the columns {list(parents)} differ in structure: give each one type.")
        return RawColumns({name: leaves[name] for name in names})

    return RawTable(name, format_name, flat_sample, read_columns)


def is_list_type(data_type: pa.DataType) -> bool:
    """Returns whether `data_type` is any of Arrow's list types."""
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _flatten_structs(name: str, column: pa.ChunkedArray, depth: int = 0) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """Yields the leaves of `column` with dotted names. A list of structs becomes one list per field."""
    if depth > MAX_NESTING_DEPTH:
        raise UserError(f"The column {name[:60]!r} is nested over {MAX_NESTING_DEPTH} levels deep: flatten it.")
    if pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _flatten_structs(f"{name}.{field.name}", child, depth + 1)
    elif is_list_type(column.type):
        lists = column.cast(pa.large_list(column.type.value_type)).combine_chunks()
        for leaf_name, leaf in _flatten_structs(name, pa.chunked_array(lists.values), depth + 1):
            yield leaf_name, pa.chunked_array(pa.LargeListArray.from_arrays(lists.offsets, leaf.combine_chunks()))
    elif pa.types.is_string_view(column.type):
        yield name, column.cast(pa.string())  # Polars' text type, for which Arrow has few functions
    elif pa.types.is_dictionary(column.type) and pa.types.is_string_view(column.type.value_type):
        yield name, column.cast(pa.dictionary(column.type.index_type, pa.string()))
    else:
        yield name, column


def add_partition_columns(table: RawTable, relative_path: str) -> RawTable:
    """Adds a constant column to `table` for each `key=value` directory in the path of its file."""
    keys = [key for key in dict.fromkeys(re.findall(r"([^/=]+)=[^/]*/", relative_path)) if key not in table.sample]
    if not keys or not table.has_header or table.is_empty:
        return table
    from pyarrow import dataset  # imports pandas, which takes half a second

    partitioning = dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    values = dataset.get_partition_keys(partitioning.parse(f"/{relative_path}"))
    constants = {key: pa.scalar(values.get(key), pa.string()) for key in keys}
    sample = _append_constants(dict(table.sample), constants)
    return dataclasses.replace(table, sample=sample, read_columns=functools.partial(_read_partition, table, constants))


def _read_partition(table: RawTable, constants: dict[str, pa.Scalar], names: Sequence[str]) -> RawColumns:
    stored_names = [name for name in names if name not in constants]
    loaded = table.read_columns(stored_names or list(table.sample)[:1])
    columns = _append_constants(loaded.columns, {name: constants[name] for name in names if name in constants})
    return dataclasses.replace(loaded, columns={name: columns[name] for name in names})


def _append_constants(columns: _Columns, constants: dict[str, pa.Scalar]) -> _Columns:
    row_count = max(map(len, columns.values()))
    return columns | {name: pa.chunked_array(pa.repeat(value, row_count)) for name, value in constants.items()}
