"""Finds the events of a dataset that an earlier run has seen, so that none of them is held out."""

import dataclasses

import numpy as np

from nextitem_jax.data.histories import NANOSECONDS_PER_SECOND, Histories, Prefixes
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.ragged import count_occurrences, count_prior_duplicates, lengths_to_offsets

_MAX_UNCERTAIN_EVENT_FRACTION = 0.5
_MIN_SHIFTED_COPY_LENGTH = 3
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # a large odd constant, which spreads an integer over 64 bits


def compute_known_lengths(data: Interactions, source_data: Interactions, source_events: Prefixes) -> np.ndarray | None:
    """Finds how much of each history an earlier run may have seen.

    Events match by user, by item and, if both datasets have timestamps, by the second. A user is uncertain, and their
    whole history counts as known, in two cases. One of their source events has no match, although it is not older
    than `data`. Or they are new and have an event from the source's period, while a source user has disappeared and
    so may have been renamed.

    Args:
        data: the newer dataset.
        source_data: the earlier run's dataset.
        source_events: the events of `source_data` that the run has seen, for every user in order.

    Returns:
        `[users]`, the length of the shortest prefix of each history that holds all its known events. None if the
        uncertain users have most events, as after a change of time zone or of IDs.
    """
    histories = data.histories
    use_times = histories.times is not None and source_data.histories.times is not None
    period_start = int(histories.times.min()) if use_times and histories.times is not None else None
    source_users = data.user_vocabulary.map_indices(source_data.user_vocabulary)
    item_mapping = source_data.item_vocabulary.map_indices(data.item_vocabulary)
    known_lengths = np.zeros(data.num_users, np.int64)
    is_uncertain = _find_possibly_renamed_users(data, source_events, source_users[1:], period_start)
    for block in histories.as_prefixes()[source_users[1:] > 0].iterate_blocks():
        source = source_events[source_users[block.users] - 1].to_histories()
        source = dataclasses.replace(source, items=item_mapping[source.items])
        known_lengths[block.users - 1], is_uncertain[block.users - 1] = _match_events(block, source, period_start)
    if histories.lengths[is_uncertain].sum() > _MAX_UNCERTAIN_EVENT_FRACTION * data.num_events:
        return None
    return np.where(is_uncertain, histories.lengths, known_lengths)


def _match_events(histories: Histories, source: Histories, period_start: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the known length of each history, and whether it is uncertain. `source` has the same users in order."""
    hashes = _hash_events(histories, use_times=period_start is not None)
    source_hashes = _hash_events(source, use_times=period_start is not None)
    # Among equal events, the earliest match first.
    matched_events = np.flatnonzero(count_occurrences(hashes, np.sort(source_hashes)) > count_prior_duplicates(hashes))
    history_indices = histories.owners()[matched_events]
    known_lengths = np.zeros(len(histories), np.int64)
    np.maximum.at(known_lengths, history_indices, matched_events - histories.offsets[history_indices] + 1)

    is_unmatched = count_occurrences(source_hashes, np.sort(hashes)) == 0
    is_expired = np.zeros(len(source.items), bool)
    if period_start is not None and source.times is not None:
        is_expired = source.times < period_start
    has_changed_event = np.bincount(source.owners()[is_unmatched & ~is_expired], minlength=len(source)) > 0
    has_expired_event = np.bincount(source.owners()[is_unmatched & is_expired], minlength=len(source)) > 0
    return known_lengths, has_changed_event | (has_expired_event & _starts_with_source_items(histories, source))


def _starts_with_source_items(histories: Histories, source: Histories) -> np.ndarray:
    """Returns `[histories]`: whether each history starts with exactly its source's items, as if shifted in time."""

    def hash_prefixes(events: Histories, lengths: np.ndarray) -> np.ndarray:
        item_hashes = events.items.astype(np.int64) * _HASH_MULTIPLIER
        cumulative_hashes = lengths_to_offsets(item_hashes ^ (item_hashes >> 32))  # a sum, so the order is irrelevant
        return cumulative_hashes[events.offsets[:-1] + lengths] - cumulative_hashes[events.offsets[:-1]]

    lengths = np.minimum(source.lengths, histories.lengths)
    is_comparable = (lengths == source.lengths) & (lengths >= _MIN_SHIFTED_COPY_LENGTH)
    return is_comparable & (hash_prefixes(histories, lengths) == hash_prefixes(source, lengths))


def _find_possibly_renamed_users(
    data: Interactions, source_events: Prefixes, source_users: np.ndarray, period_start: int | None
) -> np.ndarray:
    """Returns `[users]`: whether each user of `data` may be a source user under another ID."""
    has_disappeared = source_events.lengths > 0
    has_disappeared[source_users[source_users > 0] - 1] = False
    could_be_renamed = source_users == 0
    source_times = source_events.store.times
    if period_start is not None and source_times is not None and data.histories.times is not None:
        last_times = source_times[np.maximum(source_events.starts + source_events.lengths - 1, 0)]
        has_disappeared &= last_times >= period_start
        could_be_renamed &= data.histories.times[data.histories.offsets[:-1]] <= last_times.max()
    return could_be_renamed & has_disappeared.any()


def _hash_events(histories: Histories, *, use_times: bool) -> np.ndarray:
    """Returns an int64 hash `[events]` of each event's history index, item and second."""
    keys = histories.compute_pair_keys()
    if not use_times or histories.times is None:
        return keys
    return keys + histories.times // NANOSECONDS_PER_SECOND * _HASH_MULTIPLIER
