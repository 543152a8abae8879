"""Reads the titles of items from an items file."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.readers.column_names import find_columns, match_name
from nextitem_jax.data.readers.raw_table import RawTable
from nextitem_jax.data.readers.sources import open_tables
from nextitem_jax.data.vocabulary import as_text
from nextitem_jax.errors import UserError


def read_titles(source: Any, item_ids: pa.Array) -> pa.Array:
    """Reads titles.

    Args:
        source: a file or a data frame with an item column and a title column. Without a header, they come first.
        item_ids: `[items]`, the IDs to look up.

    Returns:
        `[items]` text, which is empty for an item that `source` lacks. It has 64-bit offsets, so that a selection
        from it may exceed 2 GiB.
    """
    lookup_ids = _remove_float_suffix(item_ids)
    id_chunks = []
    title_chunks = []
    for table in open_tables(source, lambda row: len(_find_item_and_title(row)) == 2):
        table.check_rectangular()
        id_column, title_column = table.read_columns(_choose_columns(table)).columns.values()
        ids = _remove_float_suffix(as_text(id_column))
        # A catalog can be much larger than the vocabulary.
        is_needed = pc.is_in(ids, lookup_ids)
        id_chunks += ids.filter(is_needed).chunks
        title_chunks += as_text(title_column.filter(is_needed)).chunks
    found_ids = pa.chunked_array(id_chunks, pa.string()).combine_chunks()
    if len(found_ids) == 0:
        raise UserError(f"`titles` has none of the model's items, such as {item_ids[0].as_py()!r}: check its IDs.")
    titles = pa.chunked_array(title_chunks, pa.string()).cast(pa.large_string()).combine_chunks()
    return titles.take(pc.index_in(lookup_ids, found_ids)).fill_null("")


def _remove_float_suffix(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Makes `17850.0` match `17850`."""
    return pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1")


def _find_item_and_title(names: list[str]) -> list[str]:
    items = find_columns("item", names) or match_name("id", names)
    return items[:1] + find_columns("title", names)[:1]


def _choose_columns(table: RawTable) -> list[str]:
    names = list(table.sample)
    if len(named_columns := _find_item_and_title(names)) == 2:
        return named_columns
    if len(names) == 2 or (len(names) > 2 and not table.has_header):
        return names[:2]
    raise UserError(
        f"Cannot identify the item and its title among the columns {', '.join(names)[:200]} of {table.name}: "
        "name them item and title."
    )
