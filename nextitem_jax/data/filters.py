"""Filters that select events of a dataset. Every dropped event is counted."""

import numpy as np

from nextitem_jax.data.event_types import find_type_indices
from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, RATING_FEATURE, Histories
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.read_options import Filters
from nextitem_jax.data.timestamps import parse_timestamp
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import count_prior_duplicates


def apply_feature_filters(data: Interactions, filters: Filters) -> Interactions:
    """Applies `Filters.event_types` and `Filters.min_rating`. The dropped events still count as seen."""
    if filters.event_types:
        type_indices = find_type_indices(filters.event_types, data.event_type_names, "Filters.event_types")
        has_listed_type = np.isin(data.histories.event_features[EVENT_TYPE_FEATURE], type_indices)
        data = data.filter_events(has_listed_type, "another type of event", still_seen=True)
    if filters.min_rating is not None:
        if RATING_FEATURE not in data.histories.event_features:
            raise UserError(f"`Filters.min_rating={filters.min_rating:g}` requires ratings, but the data has none.")
        has_high_rating = data.histories.event_features[RATING_FEATURE] >= np.float32(filters.min_rating)
        data = data.filter_events(has_high_rating, f"a rating under {filters.min_rating:g}", still_seen=True)
    return data


def apply_filters(data: Interactions, filters: Filters) -> Interactions:
    """Applies the filters that follow those of `apply_feature_filters`."""
    if filters.since:
        times = _require_times(data.histories, "since", filters.since)
        start = parse_timestamp(filters.since, "Filters.since")
        data = data.filter_events(times >= start, f"a time before {filters.since}", still_seen=True)
    if filters.until:
        times = _require_times(data.histories, "until", filters.until)
        end = parse_timestamp(filters.until, "Filters.until")
        data = data.filter_events(times < end, f"a time from {filters.until} on")
    if filters.duplicates != "keep":
        data = data.filter_events(~_find_duplicates(data.histories, filters.duplicates), "a duplicate")
    while filters.min_user_events > 1 or filters.min_item_events > 1:
        previous_event_count = data.num_events
        data = _drop_rare_users_and_items(data, filters)
        if not filters.k_core or data.num_events == previous_event_count:
            break
    return data


def _drop_rare_users_and_items(data: Interactions, filters: Filters) -> Interactions:
    histories = data.histories
    has_active_user = np.repeat(histories.lengths >= filters.min_user_events, histories.lengths)
    has_common_item = (np.bincount(histories.items) >= filters.min_item_events)[histories.items]
    data = data.filter_events(has_active_user, f"a user of under {filters.min_user_events} events")
    return data.filter_events(has_common_item[has_active_user], f"an item of under {filters.min_item_events} events")


def _require_times(histories: Histories, field_name: str, value: str) -> np.ndarray:
    if histories.times is None:
        raise UserError(
            f"`Filters.{field_name}={value!r}` requires timestamps, but the data has none: set `Columns.time`."
        )
    return histories.times


def _find_duplicates(histories: Histories, mode: str) -> np.ndarray:
    """Returns `[events]`: true for the events that `Filters.duplicates=mode` drops."""
    keys = histories.compute_pair_keys()
    match mode:
        case "consecutive":
            return np.diff(keys, prepend=-1) == 0
        case "first":
            return count_prior_duplicates(keys) > 0
        case "last":
            return count_prior_duplicates(keys[::-1])[::-1] > 0
        case _:
            return count_prior_duplicates(keys, _require_times(histories, "duplicates", mode)) > 0
