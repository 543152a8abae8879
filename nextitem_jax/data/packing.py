"""Sequence packing: concatenates several segments of histories in each fixed-length row.

Position p of a history has event p - 1 as its input and event p as its target. Position 0 has no input. With baskets,
every event of a basket is predicted from the position of its first event, whose input precedes the basket.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from nextitem_jax.data.histories import NANOSECONDS_PER_SECOND, Histories, Prefixes
from nextitem_jax.data.segments import Segments, make_training_segments
from nextitem_jax.ragged import concatenate_ranges, lengths_to_offsets
from nextitem_jax.shapes import ceil_divide, round_up_to_power_of_two

Regime = Literal["window", "shifted", "prefix"]
BatchField = Any  # a NumPy array on the host, a JAX array in a model, or a shape to compile for

# Long enough to pack tightly, and short enough that a batch mixes many users. It is not a power of two: with
# 16 x 64 positions, cache aliasing makes a weight's gradient several times slower on a CPU.
_BASE_ROW_LENGTH = 50


@struct.dataclass
class Batch:
    """One packed row `[length]`, or several `[..., length]`. Every field is 0 in padding.

    Attributes:
        items: int32, the input item at each position; 0 for an empty history.
        users: int32, the user of each position.
        times: int32, seconds from the user's first event to the input event; 0 for data without timestamps.
        segments: int32, the segment ID, from 1. A position may read only positions of its own segment.
        positions: int32, the distance to the end of the segment; 0 for the newest input.
        targets: int32, the next item; 0 where the position is only context. A model receives zeros.
        event_features: the input event's value of each of `Histories.event_features`.
        query_indices: int32, the index in the row of the position that predicts each target; None if each target is
            predicted from its own position. A model receives None.
        target_weights: float32, the weight of each target in the loss; None for 1. A model receives None.
    """

    items: BatchField
    users: BatchField
    times: BatchField
    segments: BatchField
    positions: BatchField
    targets: BatchField
    event_features: dict[str, BatchField] = struct.field(default_factory=dict)
    query_indices: BatchField | None = None
    target_weights: BatchField | None = None

    def drop_targets(self) -> Batch:
        """Returns the batch that a model receives, which reveals nothing about the targets."""
        return dataclasses.replace(self, targets=jnp.zeros_like(self.targets), query_indices=None, target_weights=None)

    def align_with_targets(self, values: Any) -> Any:
        """For one row, reorders a pytree of arrays `[length, ...]` so that each target gets its query's entry."""
        if self.query_indices is None:
            return values
        return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[self.query_indices].get(mode="promise_in_bounds"), values)


def make_example_batch(items: BatchField, *, feature_names: Iterable[str] = (), **fields: BatchField) -> Batch:
    """Builds one row without a dataset, for initialization, model checks and export.

    Args:
        items: `[length]`, the input items.
        feature_names: the event features to include, filled with zeros.
        **fields: any other fields of `Batch`, each `[length]`.

    Returns:
        A row that is by default one segment, with zeros for its users, times and targets.
    """
    zeros = jnp.zeros(len(items), jnp.int32)
    batch = Batch(
        items=items,
        users=zeros,
        times=zeros,
        segments=zeros + 1,
        positions=jnp.arange(len(items))[::-1],
        targets=zeros,
        event_features=dict.fromkeys(feature_names, zeros),
    )
    return dataclasses.replace(batch, **fields)


@dataclasses.dataclass(frozen=True, eq=False)
class PackedRows:
    """An assignment of segments to rows. Events are copied only when `batch` is called.

    Attributes:
        histories: the events.
        segments: all segments, ordered by row.
        offsets: `[rows + 1]`. Row r holds the segments from `offsets[r]` to `offsets[r + 1]`.
        row_length: the number of positions in a row.
    """

    histories: Prefixes
    segments: Segments
    offsets: np.ndarray
    row_length: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @functools.cached_property
    def num_targets(self) -> int:
        """The number of positions that have a target."""
        first_targets = self.histories.starts[self.segments.history_indices] + self.segments.target_starts
        return int(self.histories.store.count_targets(first_targets, first_targets + self.segments.target_spans).sum())

    def batch(self, rows: np.ndarray | None = None) -> Batch:
        """Copies the events of some rows into a batch.

        Args:
            rows: row indices `[...]`, by default all. An index past the last row gives a row of padding.

        Returns:
            A batch of NumPy arrays `[..., row_length]`.
        """
        rows = np.arange(len(self)) if rows is None else rows
        first_segments = self.offsets[np.minimum(rows.ravel(), len(self))]
        segment_counts = self.offsets[np.minimum(rows.ravel() + 1, len(self))] - first_segments
        segment_indices = concatenate_ranges(first_segments, segment_counts)
        segments = self.segments.take(segment_indices)
        widths = segments.widths
        used_lengths = np.diff(lengths_to_offsets(widths)[lengths_to_offsets(segment_counts)])
        destinations = concatenate_ranges(np.arange(rows.size) * self.row_length, used_lengths)

        def repeat_per_position(segment_values: np.ndarray) -> np.ndarray:
            return np.repeat(segment_values, widths)

        def scatter_to_rows(values: np.ndarray, mask: np.ndarray, dtype: Any = np.int32) -> np.ndarray:
            field = np.zeros(rows.size * self.row_length, dtype)
            field[destinations] = values * mask
            return field.reshape(*rows.shape, self.row_length)

        store = self.histories.store
        first_events = repeat_per_position(self.histories.starts[segments.history_indices])
        positions = concatenate_ranges(segments.starts, widths)
        distances_to_end = repeat_per_position(segments.starts + segments.lengths - 1) - positions
        is_in_segment = distances_to_end >= 0
        has_input = is_in_segment & (positions > 0)
        input_events = first_events + positions - 1
        batch = Batch(
            items=scatter_to_rows(_take_clipped(store.items, input_events), has_input),
            users=scatter_to_rows(repeat_per_position(self.histories.users[segments.history_indices]), is_in_segment),
            times=scatter_to_rows(_compute_elapsed_seconds(store.times, first_events, input_events), has_input),
            segments=scatter_to_rows(repeat_per_position(segment_indices + 1), is_in_segment),
            positions=scatter_to_rows(distances_to_end, is_in_segment),
            targets=np.zeros((*rows.shape, self.row_length), np.int32),
            event_features={
                name: scatter_to_rows(_take_clipped(values, input_events), has_input, values.dtype)
                for name, values in store.event_features.items()
            },
        )
        if self.num_targets == 0:
            return batch

        # A segment's targets are aligned with its end.
        target_positions = concatenate_ranges(segments.target_starts + segments.target_spans - widths, widths)
        target_events = first_events + target_positions
        has_target = target_positions >= repeat_per_position(segments.target_starts)
        if store.target_weights is not None:
            weights = _take_clipped(store.target_weights, target_events)
            has_target &= weights > 0
            batch = dataclasses.replace(batch, target_weights=scatter_to_rows(weights, has_target, np.float32))
        if store.has_baskets:
            query_offsets = store.round_down_to_basket(target_events) - (first_events + positions)
            query_indices = destinations % self.row_length + query_offsets
            batch = dataclasses.replace(batch, query_indices=scatter_to_rows(query_indices, has_target))
        return dataclasses.replace(
            batch, targets=scatter_to_rows(_take_clipped(store.items, target_events), has_target)
        )


def training_rows(
    histories: Histories | Prefixes, *, regime: Regime, max_history: int, min_history: int = 1
) -> PackedRows:
    """Packs training sequences.

    Args:
        histories: the training events.
        regime: the windowing mode. "window" segments overlap, so that each target has its whole window. "shifted"
            segments have up to `max_history` positions and do not overlap. A "prefix" segment has one target, at
            its end.
        max_history: the maximum number of events that one prediction reads.
        min_history: the minimum number of events that a training prediction reads.

    Returns:
        Rows in which every target with at least `min_history` events before its basket occurs exactly once.
    """
    overlap = 0 if regime == "shifted" else max(max_history - 1, 0)
    strides = {"window": max(_BASE_ROW_LENGTH - overlap, overlap), "shifted": max(max_history, 1), "prefix": 1}
    stride = strides[regime]
    prefixes = histories.as_prefixes()
    segments = make_training_segments(prefixes, stride=stride, overlap=overlap, min_history=min_history)
    row_length = max(int(segments.widths.max(initial=1)), min(stride + overlap, _BASE_ROW_LENGTH))
    return _pack_segments(prefixes, segments, row_length)


def pack_query_rows(histories: Prefixes, *, max_history: int) -> PackedRows:
    """Packs one segment per history, whose last position predicts the event after that history."""
    max_length = max(max_history, 1)
    lengths = np.clip(histories.lengths, 1, max_length)
    starts = histories.lengths + 1 - lengths
    segments = Segments(np.arange(len(histories)), starts, lengths, starts, target_spans=np.zeros_like(lengths))
    # Each distinct row length is compiled, so lengths are limited to the base length times a power of two.
    multiple = round_up_to_power_of_two(ceil_divide(int(lengths.max(initial=1)), _BASE_ROW_LENGTH))
    return _pack_segments(histories, segments, min(_BASE_ROW_LENGTH * multiple, max_length))


def _pack_segments(histories: Prefixes, segments: Segments, row_length: int) -> PackedRows:
    """First-fit decreasing on the histogram of segment lengths: one iteration per row pattern, not per segment."""
    sorted_by_length = np.argsort(segments.widths, kind="stable")
    remaining_counts = np.bincount(segments.widths, minlength=row_length + 1)
    bucket_ends = remaining_counts.cumsum()
    packing_order = [np.zeros(0, np.int64)]
    segments_per_row = [np.zeros(0, np.int64)]
    while remaining_counts.any():
        pattern = _find_row_pattern(remaining_counts, row_length)
        row_count = min(remaining_counts[length] // count for length, count in pattern.items())
        columns = []
        for length, count in pattern.items():
            first = bucket_ends[length] - remaining_counts[length]
            selected = sorted_by_length[first : first + row_count * count]
            columns.append(selected.reshape(count, row_count).T)
            remaining_counts[length] -= row_count * count
        packing_order.append(np.hstack(columns).ravel())
        segments_per_row.append(np.full(row_count, sum(pattern.values())))
    offsets = lengths_to_offsets(np.concatenate(segments_per_row))
    return PackedRows(histories, segments.take(np.concatenate(packing_order)), offsets, row_length)


def _find_row_pattern(remaining_counts: np.ndarray, row_length: int) -> dict[int, int]:
    """Fills one row greedily, longest segments first. Returns the number of segments of each length."""
    pattern = {}
    free_length = row_length
    max_length = row_length
    while (available_lengths := np.flatnonzero(remaining_counts[: max_length + 1])).size:
        length = int(available_lengths[-1])
        pattern[length] = min(free_length // length, int(remaining_counts[length]))
        free_length -= length * pattern[length]
        max_length = min(free_length, length - 1)
    return pattern


def _take_clipped(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `values[indices]`, with arbitrary values for indices out of range. `values` may be empty."""
    if len(values) == 0:
        return np.zeros(len(indices), values.dtype)
    return values.take(indices, mode="clip")


def _compute_elapsed_seconds(times: np.ndarray | None, first_events: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Returns the seconds from each of `first_events` to each of `events`, capped to the int32 range."""
    if times is None:
        return np.zeros_like(events)
    first_seconds = _take_clipped(times, first_events) // NANOSECONDS_PER_SECOND
    seconds = _take_clipped(times, events) // NANOSECONDS_PER_SECOND
    return np.minimum(seconds - first_seconds, np.iinfo(np.int32).max)
