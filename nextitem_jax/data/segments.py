"""Divides histories into the segments that a model encodes in training."""

import dataclasses

import numpy as np

from nextitem_jax.data.histories import Prefixes
from nextitem_jax.ragged import argsort_by_keys


@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """Ranges of consecutive positions of histories, each with the range of events that it predicts.

    Attributes:
        history_indices: `[segments]`, the history of each segment.
        starts: `[segments]`, its first position in that history.
        lengths: `[segments]`, its number of positions.
        target_starts: `[segments]`, the index in that history of the first event that it predicts.
        target_spans: `[segments]`, the number of events from there to its last target.
    """

    history_indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    target_starts: np.ndarray
    target_spans: np.ndarray

    @property
    def widths(self) -> np.ndarray:
        """`[segments]`: the entries that each segment takes in a row. A large basket needs padding for its targets."""
        return np.maximum(self.lengths, self.target_spans)

    def take(self, indices: np.ndarray) -> Segments:
        """Returns the segments at `indices`, with int32 fields."""
        return Segments(*(field[indices].astype(np.int32, copy=False) for field in vars(self).values()))


def make_training_segments(histories: Prefixes, *, stride: int, overlap: int, min_history: int) -> Segments:
    """Assigns each target to one segment, which holds the position that predicts it.

    Segments are formed from the newest event backward, so that the one nearest to the held-out events has full length.
    Each iteration forms one segment of every unfinished history.

    Args:
        histories: the training events.
        stride: the maximum number of positions of a segment that predict targets.
        overlap: the number of positions before those, which are only context.
        min_history: the minimum number of events before a target's basket.

    Returns:
        Segments of width at most `stride + overlap`, ordered by history and then from the newest to the oldest.
    """
    store = histories.store
    history_indices = np.arange(len(histories))
    target_ends = histories.lengths
    iterations = []
    while True:
        first_events = histories.starts[history_indices]
        last_targets = store.find_previous_targets(first_events + target_ends)
        last_queries = store.round_down_to_basket(np.maximum(last_targets, 0)) - first_events
        is_unfinished = (last_targets >= first_events) & (last_queries >= min_history)
        history_indices = history_indices[is_unfinished]
        first_events = first_events[is_unfinished]
        target_ends = last_targets[is_unfinished] + 1 - first_events
        ends = last_queries[is_unfinished] + 1

        first_queries = np.maximum(ends - stride, min_history)
        starts = np.maximum(first_queries - overlap, min(min_history, 1))
        target_starts = np.maximum(first_queries, target_ends - (stride + overlap))
        # An earlier basket is included only whole. The last basket is divided if it exceeds the maximum width.
        basket_starts = store.round_up_to_basket(first_events + target_starts) - first_events
        target_starts = np.where(target_starts < ends, basket_starts, target_starts)
        iterations.append((history_indices, starts, ends - starts, target_starts, target_ends - target_starts))
        if len(history_indices) == 0:
            break
        target_ends = target_starts
    segments = Segments(*(np.concatenate(field) for field in zip(*iterations, strict=True)))
    return segments.take(argsort_by_keys(segments.history_indices))
