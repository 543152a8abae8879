"""Joins pre-split training, validation and test events into one dataset that records the boundaries."""

import collections
import dataclasses
import itertools

import numpy as np
import pyarrow as pa

from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, Histories
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.readers.event_features import EventFeatures
from nextitem_jax.data.readers.id_checks import merge_float_ids
from nextitem_jax.data.vocabulary import encode_ids
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import argsort_by_keys, concatenate_ranges, count_prior_duplicates, lengths_to_offsets

_MIN_REPEATED_TARGET_COUNT = 10


def join_subsets(
    train: Interactions, validation: Interactions | None, test: Interactions, *, allow_copies: bool = False
) -> Interactions:
    """Concatenates each user's events from the subsets.

    Args:
        train: the training events.
        validation: the validation events. If None, that subset is empty.
        test: the test events.
        allow_copies: whether a held-out event may duplicate an earlier one, since a filter will drop it.

    Returns:
        The dataset, with `split_offsets`.

    Raises:
        UserError: if held-out events precede or repeat the training events.
    """
    subsets = [subset for subset in (train, validation, test) if subset is not None]
    times = [subset.histories.times for subset in subsets if subset.histories.times is not None]
    if 0 < len(times) < len(subsets):
        raise UserError("Only some of the training, validation and test data has times: add times to all of it.")
    user_columns = [subset.user_ids.take(subset.histories.owners()) for subset in subsets]
    item_columns = [subset.item_vocabulary.decode(subset.histories.items) for subset in subsets]
    users, user_ids = merge_float_ids(encode_ids(pa.chunked_array(user_columns)))
    items, item_ids = merge_float_ids(encode_ids(pa.chunked_array(item_columns)))
    users_by_subset = np.split(users, np.cumsum([subset.num_events for subset in subsets])[:-1])
    lengths = [np.bincount(subset_users, minlength=len(user_ids) + 1)[1:] for subset_users in users_by_subset]
    ends = np.cumsum(lengths, axis=0)  # [subsets, users]
    order = argsort_by_keys(users)
    features, event_type_names = _concatenate_features(subsets)
    events = Histories(
        np.zeros(1, np.int32), np.array([0, len(items)]), items, np.concatenate(times) if times else None, features
    )
    histories = events.take_events(order, np.arange(1, len(user_ids) + 1, dtype=np.int32), lengths_to_offsets(ends[-1]))
    _check_chronological(histories, user_ids)
    for start, end in itertools.pairwise(ends):
        _check_no_repeated_history(histories, ends[0], start, end)
        if not allow_copies:
            _check_no_copied_events(histories, start, end, user_ids)
    boundaries = ends[[0, -2]]
    dropped = sum((collections.Counter(subset.dropped) for subset in subsets), collections.Counter[str]())
    return dataclasses.replace(
        train,
        histories=histories,
        user_ids=user_ids,
        item_ids=item_ids,
        source="; then ".join(subset.source for subset in subsets),
        dropped=dict(dropped),
        split_offsets=np.ascontiguousarray(boundaries.T),
        event_type_names=event_type_names,
        filtered_events=None,
        ties=None,
    )


def hold_out_last_training_events(data: Interactions) -> Interactions:
    """Moves each user's last training event of pre-split data to validation, unless it is their only one."""
    assert data.split_offsets is not None
    split_offsets = data.split_offsets.copy()
    split_offsets[:, 0] -= split_offsets[:, 0] > 1
    return dataclasses.replace(data, split_offsets=split_offsets)


def _concatenate_features(subsets: list[Interactions]) -> EventFeatures:
    """Returns the event features that every subset has, in the order of the subsets."""
    event_type_names: tuple[str, ...] = ()
    subset_features = []
    for subset in subsets:
        aligned = subset.align_event_types(event_type_names)
        event_type_names = aligned.event_type_names or event_type_names
        subset_features.append(aligned.histories.event_features)
    names = [name for name in subset_features[0] if all(name in features for features in subset_features)]
    arrays = {name: np.concatenate([features[name] for features in subset_features]) for name in names}
    return EventFeatures(arrays, event_type_names if EVENT_TYPE_FEATURE in arrays else ())


def _check_chronological(histories: Histories, user_ids: pa.Array) -> None:
    if histories.times is None:
        return
    history_indices = histories.owners()
    is_backward = (np.diff(histories.times) < 0) & (np.diff(history_indices) == 0)
    if is_backward.any():
        user_id = user_ids[history_indices[is_backward.argmax()]].as_py()
        raise UserError(
            f"User {user_id!r} has a held-out event before an event of an earlier subset, so a model would see the "
            "future: split the data by time, or pass it whole and set `Splitting.method`."
        )


def _check_no_repeated_history(histories: Histories, train_end: np.ndarray, start: np.ndarray, end: np.ndarray) -> None:
    """Raises if a held-out subset starts with each user's training history, as some tools write it."""
    users = np.flatnonzero((train_end > 0) & (end > start))
    lengths = np.minimum(train_end, end - start)[users]
    train_items = histories.items[concatenate_ranges(histories.offsets[users], lengths)]
    held_out_items = histories.items[concatenate_ranges(histories.offsets[users] + start[users], lengths)]
    if lengths.sum() > len(users) and np.mean(train_items == held_out_items) > 0.99:
        raise UserError("A held-out subset repeats the training events: keep only the events that follow them.")


def _check_no_copied_events(histories: Histories, start: np.ndarray, end: np.ndarray, user_ids: pa.Array) -> None:
    """Raises if the held-out events from `start` to `end` `[users]` also occur in an earlier subset."""
    users = np.flatnonzero((start > 0) & (end > start))
    first_held_out = histories.offsets[users] + start[users]
    pair_keys = histories.compute_pair_keys()
    if histories.times is None:
        is_repeat = count_prior_duplicates(pair_keys) > 0
        is_copy = is_repeat[first_held_out]
        if not _exceeds_repeat_rate(is_copy, is_repeat[first_held_out - 1]):
            return
        copy_users = users[is_copy]
    else:
        order = argsort_by_keys(pair_keys, histories.times)
        history_indices = histories.owners()[order]
        is_held_out = order - histories.offsets[history_indices] >= start[history_indices]
        is_same_event = (np.diff(pair_keys[order]) == 0) & (np.diff(histories.times[order]) == 0)
        copy_users = history_indices[1:][is_same_event & is_held_out[1:] & ~is_held_out[:-1]]
    if len(copy_users):
        raise UserError(
            f"{len(copy_users):,} held-out events, such as one of user {user_ids[copy_users[0]].as_py()!r}, are also "
            "in the training data: remove them from it, or drop the held-out copies with `Filters.duplicates`."
        )


def _exceeds_repeat_rate(is_target_repeat: np.ndarray, is_previous_repeat: np.ndarray) -> bool:
    """Without times, copies show only as targets that repeat an item far more often than the events before them."""
    repeat_count = np.count_nonzero(is_target_repeat)
    is_every_target = repeat_count == len(is_target_repeat) > 1
    if repeat_count < _MIN_REPEATED_TARGET_COUNT and not is_every_target:
        return False
    baseline = is_previous_repeat.mean()
    threshold = (1 + baseline) / 2 if baseline else 0.05
    return bool(is_target_repeat.mean() > threshold)
