"""Summary statistics of a dataset, which show how to model it and how reliable a metric on it is."""

from typing import Any

import numpy as np

from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, NANOSECONDS_PER_SECOND, Histories
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.protocol import Splitting, apply_protocol, find_outlier_users
from nextitem_jax.data.repeats import find_repeats
from nextitem_jax.data.splits import split_interactions
from nextitem_jax.errors import UserError

_LENGTH_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}

_MAX_OUTLIER_COUNT = 5


def describe(data: Interactions, splitting: Splitting | None = None) -> dict[str, Any]:
    """Computes summary statistics.

    Args:
        data: the dataset.
        splitting: the split to describe; by default leave-one-out.

    Returns:
        Counts and fractions of the events that remain after `apply_protocol`, which can be serialized as JSON.
        `outlier_users` maps the IDs of users with far more events than the others to their event counts. If the data
        cannot be split, `split` holds the reason.
    """
    splitting = splitting or Splitting()
    outlier_users = list_outlier_users(data)
    data = apply_protocol(data, splitting)
    histories = data.histories
    repeat_count = 0
    tie_count = 0
    for block in histories.as_prefixes().iterate_blocks():
        repeat_count += int(find_repeats(block).sum())
        tie_count += _count_tied_steps(block)
    step_count = max(data.num_events - data.num_users, 1)
    return {
        "source": data.source,
        "users": data.num_users,
        "items": data.num_items,
        "events": data.num_events,
        "dropped": dict(data.dropped),
        "history_lengths": {
            name: int(np.quantile(histories.lengths, quantile, method="lower"))
            for name, quantile in _LENGTH_QUANTILES.items()
        },
        "outlier_users": outlier_users,
        "event_types": _count_event_types(data),
        "period": format_period(histories),
        "repeat_share": repeat_count / data.num_events,
        "tied_time_share": None if histories.times is None else tie_count / step_count,
        **_describe_split(data, splitting),
    }


def list_outlier_users(data: Interactions) -> dict[str, int]:
    """Returns the event counts, by user ID, of the few users with far more events than the others."""
    lengths = data.histories.lengths
    outliers = np.flatnonzero(find_outlier_users(lengths))
    largest_outliers = outliers[np.argsort(-lengths[outliers], stable=True)][:_MAX_OUTLIER_COUNT]
    return {data.user_ids[index].as_py(): int(lengths[index]) for index in largest_outliers}


def format_period(histories: Histories) -> list[str] | None:
    """Returns the first and the last timestamp in ISO 8601, or None if there are no timestamps."""
    if histories.times is None:
        return None
    bounds = (histories.times.min(), histories.times.max())
    return [f"{np.datetime64(int(bound) // NANOSECONDS_PER_SECOND, 's')}Z" for bound in bounds]


def _count_event_types(data: Interactions) -> dict[str, int]:
    if not data.event_type_names:
        return {}
    counts = np.bincount(data.histories.event_features[EVENT_TYPE_FEATURE], minlength=len(data.event_type_names) + 1)
    return dict(zip(data.event_type_names, counts[1:].tolist(), strict=True))


def _count_tied_steps(histories: Histories) -> int:
    """Returns the number of events that have the timestamp of the same user's previous event."""
    if histories.times is None:
        return 0
    return int(np.sum((np.diff(histories.times) == 0) & (np.diff(histories.owners()) == 0)))


def _describe_split(data: Interactions, splitting: Splitting) -> dict[str, Any]:
    try:
        split = split_interactions(data, splitting)
    except UserError as error:
        return {"split": str(error), "test_users": 0, "test_targets": 0, "unseen_target_share": None}
    targets = split.test.targets.values
    unseen_fraction = float(np.mean(split.item_counts[targets] == 0)) if len(targets) else None
    return {
        **split.metadata,
        "test_users": len(split.test),
        "test_targets": len(targets),
        "unseen_target_share": unseen_fraction,
    }
