"""Reads rows that hold a history and the item after it, as in RecBole's sequential benchmark files."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.readers.list_cells import get_list_lengths
from nextitem_jax.data.vocabulary import as_text, encode_ids
from nextitem_jax.errors import InvalidValueError
from nextitem_jax.ragged import argsort_by_keys, concatenate_ranges, lengths_to_offsets


def merge_history_rows(
    users: pa.ChunkedArray, histories: pa.ChunkedArray, targets: pa.ChunkedArray, known_user_ids: pa.Array | None
) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Merges the overlapping histories of each user, so that every event occurs once.

    Args:
        users: `[rows]`, user IDs.
        histories: `[rows]`, lists of the items before each target, which may be truncated to a maximum length.
        targets: `[rows]`, item IDs.
        known_user_ids: users whose earlier events were read from another file, so only their targets are new.

    Returns:
        The item of each event `[events]`, and its row `[events]`. Each user's events are in order.

    Raises:
        InvalidValueError: if a history does not continue the user's previous row.
    """
    history_items, lengths = _flatten_nonblank(histories)
    items = pa.chunked_array([*history_items.chunks, *as_text(targets).chunks], pa.string())
    item_indices = encode_ids(items).indices
    user_indices = encode_ids(users).indices
    rows = argsort_by_keys(user_indices, lengths)
    history_ends = lengths_to_offsets(lengths)[1:][rows]
    target_positions = len(history_items) + rows
    lengths = lengths[rows]

    is_first = (np.diff(user_indices[rows], prepend=-1) != 0) | (user_indices[rows] == 0)
    new_counts = np.where(is_first, lengths, np.maximum(lengths - np.roll(lengths, 1) - 1, 0))
    last_known_items = item_indices[history_ends - new_counts - 1]
    continues_previous = (lengths > 0) & (last_known_items == np.roll(item_indices[target_positions], 1))
    if (is_invalid := ~is_first & ~continues_previous).any():
        raise InvalidValueError(
            int(rows[is_invalid.argmax()]),
            "The item list does not continue the user's previous row: order each user's rows from oldest to "
            "newest, or read only the targets by setting `Columns.item` to their column.",
        )
    if known_user_ids is not None:
        is_known = pc.is_in(as_text(users), known_user_ids).to_numpy()[rows]
        new_counts[is_first & is_known] = 0

    positions = concatenate_ranges(history_ends - new_counts, new_counts + 1)
    positions[np.cumsum(new_counts + 1) - 1] = target_positions
    return items.take(positions), np.repeat(rows, new_counts + 1)


def _flatten_nonblank(lists: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Returns the non-blank values of `lists` as text, and their number in each list."""
    values = as_text(pc.list_flatten(lists))
    is_present = pc.not_equal(values, "").to_numpy()
    parents = np.repeat(np.arange(len(lists)), get_list_lengths(lists))
    return values.filter(is_present), np.bincount(parents[is_present], minlength=len(lists))
