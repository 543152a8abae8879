"""Conversion between IDs, which are text whatever their column's type, and indices, which start at 1."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.errors import UserError

type Column = pa.Array | pa.ChunkedArray
MAX_ID_COUNT = 2**28

# Arrow hashes the whole vocabulary in every call, so requests up to this size use a cached dictionary instead.
_MAX_SMALL_REQUEST_SIZE = 4096


class EncodedIds(NamedTuple):
    """A dictionary-encoded column of IDs."""

    indices: np.ndarray  # [values] int32: index i stands for `ids[i - 1]`, and 0 for a blank value
    ids: pa.Array  # the distinct IDs, sorted


def as_column(values: Iterable[Any]) -> Column:
    """Converts `values` to an Arrow column. Values of mixed types, and integers over 64 bits, become text."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        try:
            return pa.array(values, from_pandas=True)
        except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:
            return pa.array([format_value(value) for value in values], pa.string())
    except UnicodeEncodeError as error:
        raise UserError(f"The value {error.object[:60]!r} has a lone surrogate: correct or remove it.") from None


def format_value(value: Any) -> str | None:
    """Returns `value` as text, or None if it is None or NaN."""
    return None if value is None or value != value else str(value)


def as_text(column: Column) -> Column:
    """Converts `column` to trimmed text, which is empty for a missing value."""
    if pa.types.is_floating(column.type):
        column = _restore_integers(column)
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise UserError(f"A column of type {column.type} cannot hold IDs: use text or integers.") from None


def _restore_integers(column: Column) -> Column:
    """Undoes pandas' conversion of an integer column with missing values to floats."""
    column = pc.if_else(pc.is_nan(column), None, column)
    if not pc.all(pc.equal(pc.floor(column), column)).as_py():
        return column
    try:
        integers = column.cast(pa.int64())
        integers.cast(pa.float64())  # fails above 2**53, where a float has lost digits
    except pa.ArrowInvalid:
        raise UserError("Some IDs are floats too large to be exact: load that column as text.") from None
    return integers


def encode_ids(ids: Iterable[Any]) -> EncodedIds:
    """Builds a vocabulary from `ids`, and encodes them with it.

    Indices follow the sort order of the text. If they followed the order of first appearance, a test event could
    change the indices of the training items.
    """
    column = as_column(ids)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not (pa.types.is_string(column.type) or pa.types.is_integer(column.type)):
        column = as_text(column)
    chunks = pc.dictionary_encode(pa.chunked_array(column), null_encoding="encode").chunks
    if not chunks:
        return EncodedIds(np.zeros(0, np.int32), pa.array([], pa.string()))
    dictionary = chunks[-1].dictionary  # Arrow gives every chunk the complete dictionary
    if len(dictionary) > MAX_ID_COUNT:
        raise UserError(f"There are over {MAX_ID_COUNT:,} distinct IDs: check the columns, or filter the data.")
    entries = _encode_dictionary(as_text(dictionary))
    indices = np.empty(len(column), np.int32)
    start = 0
    for chunk in chunks:
        # Every index is valid, and "clip" lets NumPy write to `out` without a buffer.
        np.take(entries.indices, chunk.indices.to_numpy(), out=indices[start : start + len(chunk)], mode="clip")
        start += len(chunk)
    return EncodedIds(indices, entries.ids)


def compact_integer_ids(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts text or int64 to int32 if that loses nothing. It is smaller, and `encode_ids` hashes it faster."""
    if pa.types.is_int64(column.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(pa.int32())
    if not pa.types.is_string(column.type):
        return column
    chunks = []
    for chunk in column.chunks:
        has_leading_zero = pc.and_(pc.starts_with(chunk, "0"), pc.greater(pc.binary_length(chunk), 1))
        if pc.ascii_is_decimal(chunk).false_count or has_leading_zero.true_count:
            return column
        try:
            chunks.append(chunk.cast(pa.int32()))
        except pa.ArrowInvalid:
            return column
    return pa.chunked_array(chunks, pa.int32())


def rename_ids(encoded: EncodedIds, new_ids: pa.Array) -> EncodedIds:
    """Replaces each of `encoded.ids` by the corresponding one of `new_ids`, and merges those that become equal."""
    entries = _encode_dictionary(new_ids)
    return EncodedIds(np.pad(entries.indices, (1, 0))[encoded.indices], entries.ids)


def _encode_dictionary(texts: pa.Array) -> EncodedIds:
    """Encodes `texts` by sorting, which is efficient when nearly all of them are distinct."""
    has_blank = pc.any(pc.equal(texts, "")).as_py()
    indices = pc.rank(texts, tiebreaker="dense").to_numpy().astype(np.int32) - np.int32(has_blank)
    position_by_index = np.zeros(indices.max() + 1, np.int32)
    position_by_index[indices] = np.arange(len(indices))
    return EncodedIds(indices, texts.take(position_by_index[1:]))


def drop_unused_ids(encoded: EncodedIds) -> EncodedIds:
    """Returns `encoded` reindexed, with only the IDs that occur."""
    is_used = np.zeros(len(encoded.ids) + 1, bool)
    is_used[encoded.indices] = True
    if is_used[1:].all():
        return encoded
    new_indices = is_used.cumsum(dtype=np.int32)
    return EncodedIds(new_indices[encoded.indices], encoded.ids.filter(is_used[1:]))


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """A mapping between IDs and indices. The ID `ids[i]` has the index i + 1, and 0 stands for an unknown ID."""

    ids: pa.Array

    def __len__(self) -> int:
        return len(self.ids)

    def encode(self, ids: Iterable[Any]) -> np.ndarray:
        """Returns the index of each of `ids` as int32, with 0 for an unknown ID."""
        texts = as_text(as_column(ids))
        if len(texts) <= _MAX_SMALL_REQUEST_SIZE:
            return np.array([self._index_by_id.get(text, 0) for text in texts.to_pylist()], np.int32)
        return pc.index_in(texts, self.ids).fill_null(-1).to_numpy() + 1

    def decode(self, indices: np.ndarray) -> pa.Array:
        """Returns the ID of each of `indices`, which must be positive."""
        return self.ids.take(indices - 1)

    def map_indices(self, target: Vocabulary) -> np.ndarray:
        """Returns `[len(self) + 1]`: for each index, the index of the same ID in `target`, or else 0."""
        return np.pad(target.encode(self.ids), (1, 0))

    @functools.cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.ids.to_pylist(), 1)}
