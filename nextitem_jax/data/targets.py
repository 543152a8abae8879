"""Decides which events are targets, and with what weight."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from nextitem_jax.data.event_types import find_type_indices
from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, NANOSECONDS_PER_SECOND, WEIGHT_FEATURE, Histories
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.protocol import Splitting
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import argsort_by_keys

# The usual session timeout of web analytics. Within it, events on one item are steps of one funnel.
_FUNNEL_TIMEOUT_NANOSECONDS = 30 * 60 * NANOSECONDS_PER_SECOND


def mark_targets(data: Interactions, settings: Splitting) -> Histories:
    """Returns the events of `data` with their baskets, and with weight 1 for targets and 0 for the other events.

    The targets are the events of `settings.target_events`. Without those, the "basket" protocol takes only the first
    step of each funnel, in data with several event types.
    """
    histories = data.histories
    uses_baskets = settings.resolve_ties(data).ties == "basket"
    if uses_baskets and histories.times is not None:
        with_baskets = dataclasses.replace(histories, has_baskets=True)
        has_tied_events = len(with_baskets.basket_offsets) <= data.num_events
        histories = with_baskets if has_tied_events else histories
    if settings.target_events:
        type_indices = find_type_indices(settings.target_events, data.event_type_names, "Splitting.target_events")
        is_target = np.isin(histories.event_features[EVENT_TYPE_FEATURE], type_indices)
    elif uses_baskets and has_several_types(histories):
        is_target = find_funnel_starts(histories) == np.arange(data.num_events)
    else:
        return histories
    return histories if is_target.all() else dataclasses.replace(histories, target_weights=is_target.astype(np.float32))


def has_several_types(histories: Histories) -> bool:
    """Returns whether the events have more than one event type."""
    event_types = histories.event_features.get(EVENT_TYPE_FEATURE)
    return event_types is not None and bool(event_types.min() < event_types.max())


def find_funnel_starts(histories: Histories) -> np.ndarray:
    """Links the steps of each funnel, such as the view, the cart event and the purchase of one item.

    An event continues a funnel if the user's previous event on that item is at most 30 minutes old, or if it has
    another type and is in the same or the previous basket.

    Args:
        histories: events with an event type.

    Returns:
        `[events]`: the index of the first step of each event's funnel.
    """
    pair_keys = histories.compute_pair_keys()
    order = argsort_by_keys(pair_keys)
    previous_events = order[:-1]
    events = order[1:]
    event_types = histories.event_features[EVENT_TYPE_FEATURE]
    is_adjacent = histories.round_up_to_basket(previous_events + 1) >= histories.round_down_to_basket(events)
    is_continuation = is_adjacent & (event_types[events] != event_types[previous_events])
    if histories.times is not None:
        is_continuation |= histories.times[events] - histories.times[previous_events] <= _FUNNEL_TIMEOUT_NANOSECONDS
    is_continuation &= pair_keys[events] == pair_keys[previous_events]
    is_start = np.append(True, ~is_continuation)
    funnel_starts = np.empty_like(order)
    funnel_starts[order] = order[is_start][np.cumsum(is_start) - 1]
    return funnel_starts


def weight_targets(
    histories: Histories,
    event_weights: Mapping[str, float],
    event_type_names: tuple[str, ...],
    *,
    has_target_events: bool,
) -> Histories:
    """Applies event weights and the event feature "weight" to training events.

    Args:
        histories: training events from `mark_targets`.
        event_weights: the weight of each named event type. Other types keep theirs.
        event_type_names: `Interactions.event_type_names`.
        has_target_events: whether `Splitting.target_events` chose the targets. If so, a weight also makes a type a
            training target. If not, the first step of a funnel gets the largest weight of its steps.

    Returns:
        The events with their final `target_weights`.
    """
    is_target = (
        np.ones(len(histories.items), bool) if histories.target_weights is None else histories.target_weights > 0
    )
    weights = is_target.astype(np.float32) if has_target_events else np.ones(len(is_target), np.float32)
    type_indices = find_type_indices(event_weights, event_type_names, "Training.event_weights")
    for type_index, weight in zip(type_indices, event_weights.values(), strict=True):
        weights[histories.event_features[EVENT_TYPE_FEATURE] == type_index] = weight
    if WEIGHT_FEATURE in histories.event_features:
        weights *= _check_weights(histories.event_features[WEIGHT_FEATURE])
    if not has_target_events and not is_target.all():
        funnel_weights = np.zeros_like(weights)
        np.maximum.at(funnel_weights, find_funnel_starts(histories), weights)
        weights = funnel_weights
    if not weights.any():
        raise UserError("Every training event has weight 0: check `Training.event_weights` and `Columns.weight`.")
    return dataclasses.replace(histories, target_weights=weights)


def _check_weights(weights: np.ndarray) -> np.ndarray:
    if weights.min() < 0:
        raise UserError(f"The weights of `Columns.weight` must not be negative, got {weights.min():g}.")
    return weights
