"""Holds out the events of a newer dataset that one or more runs have never seen."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from nextitem_jax.data.held_out import HeldOut, hold_out_last_baskets
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.overlap import compute_known_lengths
from nextitem_jax.data.protocol import Splitting, apply_protocol
from nextitem_jax.data.targets import mark_targets
from nextitem_jax.data.vocabulary import EncodedIds, Vocabulary, encode_ids
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import RaggedArray


def hold_out_newer_events(
    data: Interactions, settings: Splitting, run_data: Interactions, all_run_data: Sequence[Interactions]
) -> HeldOut:
    """Holds out each user's last basket with a target, if it follows all their events that any run knows.

    Args:
        data: the newer dataset. It may repeat the runs' events, or start after them.
        settings: the runs' protocol.
        run_data: the dataset of the run to evaluate.
        all_run_data: the datasets of all runs that must get the same targets, in the same order for each of them.

    Returns:
        The inputs and targets, with the indices of `run_data`. An input lacks the items that the run does not know.

    Raises:
        UserError: if no such basket exists, or if it cannot be ruled out that a run has seen the events.
    """
    if settings.ties == "basket" and data.histories.times is None and run_data.histories.times is not None:
        raise UserError("`data` has no timestamps, so a target's input could hold its own basket: set `Columns.time`.")
    data = apply_protocol(data, settings)
    known_lengths = np.zeros(data.num_users, np.int64)
    for known_data in all_run_data:
        lengths = compute_known_lengths(data, known_data, known_data.histories.as_prefixes())
        if lengths is None:
            raise UserError(
                "Most events of the run are changed in `data`, as after a change of time zone, IDs or filters, so a "
                "leak cannot be ruled out: give data with the run's events unchanged, or with later events only."
            )
        known_lengths = np.maximum(known_lengths, lengths)
    unknown_counts = data.histories.lengths - known_lengths
    for known_data in all_run_data:
        data = _prepend_older_events(data, known_data)
    data = data.align_event_types(run_data.event_type_names)
    known_lengths = data.histories.lengths - unknown_counts
    held_out = hold_out_last_baskets(
        mark_targets(data, settings), known_lengths, data.histories.lengths, data.filtered_events
    )
    if len(held_out) == 0:
        raise UserError("`data` has no target that the run has never seen and that follows an event of its user.")
    user_mapping = data.user_vocabulary.map_indices(run_data.user_vocabulary)
    return _reindex(held_out, user_mapping, data.item_vocabulary.map_indices(run_data.item_vocabulary))


def _prepend_older_events(data: Interactions, older_data: Interactions) -> Interactions:
    """Returns `data` with its users' events from before its period, so that their inputs are complete."""
    events = data.histories
    older_events = older_data.histories
    if events.times is None or older_events.times is None:
        return data
    older_users = older_data.user_vocabulary.map_indices(data.user_vocabulary)[older_events.owners() + 1]
    is_prepended = (older_users > 0) & (older_events.times < events.times.min())
    if not is_prepended.any():
        return data
    data = data.align_event_types(older_data.event_type_names)
    item_indices, item_ids = encode_ids(pa.chunked_array([older_data.item_ids, data.item_ids]))
    older_items = item_indices[older_events.items[is_prepended] - 1]
    items = item_indices[older_data.num_items + events.items - 1]
    features = {}
    for name, values in data.histories.event_features.items():
        older_values = older_events.event_features.get(name, np.zeros(older_data.num_events, values.dtype))
        features[name] = np.concatenate([older_values[is_prepended], values])
    merged = Interactions.from_encoded_ids(
        EncodedIds(np.concatenate([older_users[is_prepended], events.owners() + 1]), data.user_ids),
        EncodedIds(np.concatenate([older_items, items]), item_ids),
        np.concatenate([older_events.times[is_prepended], events.times]),
        features,
    )
    filtered_events = data.filtered_events
    if filtered_events is not None:
        item_mapping = data.item_vocabulary.map_indices(Vocabulary(merged.item_ids))
        filtered_events = dataclasses.replace(filtered_events, items=item_mapping[filtered_events.items])
    return dataclasses.replace(
        data, histories=merged.histories, item_ids=merged.item_ids, filtered_events=filtered_events, split_offsets=None
    )


def _reindex(held_out: HeldOut, user_mapping: np.ndarray, item_mapping: np.ndarray) -> HeldOut:
    """Returns `held_out` with other indices. An unknown user or target becomes 0; other items are dropped."""
    inputs = held_out.to_histories().reindex(user_mapping[held_out.users], item_mapping).as_prefixes()
    targets = RaggedArray(held_out.targets.offsets, item_mapping[held_out.targets.values])
    filtered_items = None
    if held_out.filtered_items is not None:
        mapped_items = RaggedArray(held_out.filtered_items.offsets, item_mapping[held_out.filtered_items.values])
        filtered_items = mapped_items.filter_values(mapped_items.values > 0)
    return HeldOut(inputs.store, inputs.users, inputs.starts, inputs.lengths, targets, filtered_items)
