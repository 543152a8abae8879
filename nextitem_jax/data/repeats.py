"""Finds the events that repeat one of the user's earlier items."""

import numpy as np

from nextitem_jax.data.histories import Histories, Prefixes
from nextitem_jax.ragged import argsort_by_keys


def find_repeats(histories: Histories, filtered_events: Histories | None = None) -> np.ndarray:
    """Finds the events whose item the user has at an earlier time, or without timestamps at an earlier index.

    Args:
        histories: the events.
        filtered_events: further events of the same users, which count as earlier ones if they have timestamps.

    Returns:
        A mask `[events]`.
    """
    pair_keys = histories.compute_pair_keys()
    times = np.arange(len(pair_keys)) if histories.times is None else histories.times
    if filtered_events is None or filtered_events.times is None:
        order = argsort_by_keys(pair_keys)
    else:
        pair_keys = np.concatenate([pair_keys, filtered_events.compute_pair_keys()])
        times = np.concatenate([times, filtered_events.times])
        order = argsort_by_keys(pair_keys, times)
    sorted_times = times[order]
    is_first_occurrence = np.diff(pair_keys[order], prepend=-1) != 0
    first_times = sorted_times[is_first_occurrence][np.cumsum(is_first_occurrence) - 1]
    is_repeat = np.empty(len(order), bool)
    is_repeat[order] = sorted_times > first_times
    return is_repeat[: len(histories.items)]


def count_repeated_targets(histories: Prefixes, filtered_events: Histories | None) -> np.ndarray:
    """Returns `[histories]`: the number of targets of each history that are repeats, as in `find_repeats`."""
    counts = []
    for block in histories.iterate_blocks():
        filtered = None if filtered_events is None else filtered_events.as_prefixes()[block.users - 1].to_histories()
        is_repeat = find_repeats(block, filtered)
        if block.target_weights is not None:
            is_repeat &= block.target_weights > 0
        counts.append(np.bincount(block.owners()[is_repeat], minlength=len(block)))
    return np.concatenate(counts)
