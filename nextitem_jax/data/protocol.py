"""The settings of the evaluation protocol that concern the data, and the preparation of a dataset for them."""

import dataclasses
import zlib
from typing import Literal, Self

import numpy as np

from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, Histories
from nextitem_jax.data.interactions import Interactions, Ties
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import argsort_by_keys, concatenate_ranges
from nextitem_jax.validation import Validated

_DUPLICATE_REASON = "an exact duplicate"
_OUTLIER_REASON = "an outlier user"

# An outlier, such as a bot or the shared ID of anonymous visitors, has 10 times the events of the 99.9th percentile.
# It also has 1,000 events or, in a small dataset, 100 events and 5% of all.
_OUTLIER_RATIO = 10
_OUTLIER_QUANTILE = 0.999
_OUTLIER_EVENT_FRACTION = 0.05
_OUTLIER_EVENT_COUNT_RANGE = (100, 1000)

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio


@dataclasses.dataclass(frozen=True)
class Splitting(Validated):
    """How a dataset is split, and which events are targets. Pre-split data keeps its split, unless `method` is "none".

    Attributes:
        method: "leave-one-out" holds out each user's last two baskets. "time" splits the whole dataset at two
            timestamps. "none" trains on every event, and so has no metrics.
        validation_from: the start of the validation period, as a date or a Unix timestamp. By default the period
            holds 5% of the events.
        test_from: the start of the test period, likewise.
        ties: with "basket", a user's events at one timestamp are predicted together from strictly earlier events, and
            duplicates, outlier users and trivial targets are removed. "file-order" is the papers' protocol, in which
            every row is one step. By default it is "basket", unless the dataset is a named one.
        target_events: the event types to predict, in any letter case; by default all. The others are only inputs.
        drop_outliers: whether the "basket" protocol drops a user with far more events than the others.
    """

    method: Literal["leave-one-out", "time", "none"] = "leave-one-out"
    validation_from: str | None = None
    test_from: str | None = None
    ties: Literal["basket", "file-order"] | None = None
    target_events: tuple[str, ...] = ()
    drop_outliers: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.validation_from or self.test_from) and self.method != "time":
            raise UserError(
                "`Splitting.validation_from` and `Splitting.test_from` require `Splitting.method='time'`, "
                f"got {self.method!r}."
            )

    def resolve_ties(self, data: Interactions) -> Self:
        """Returns these settings with `ties` set, by default to the protocol of `data`."""
        ties: Ties = self.ties or data.ties or "basket"
        return dataclasses.replace(self, ties=ties)


def apply_protocol(data: Interactions, settings: Splitting) -> Interactions:
    """Prepares a dataset for training or evaluation. Applying it again changes nothing.

    Args:
        data: the dataset, as it was read.
        settings: the protocol.

    Returns:
        Under "basket", the dataset without duplicates and outlier users, and with each basket in an order that is
        independent of the file. Under "file-order", the dataset without `filtered_events`.
    """
    if settings.resolve_ties(data).ties == "file-order":
        return data if data.filtered_events is None else dataclasses.replace(data, filtered_events=None)
    if data.ties == "basket":
        return data
    data = _drop_duplicates(_sort_baskets(_round_split_offsets_to_baskets(data)))
    if settings.drop_outliers:
        is_outlier = find_outlier_users(data.histories.lengths)
        data = data.filter_events(np.repeat(~is_outlier, data.histories.lengths), _OUTLIER_REASON)
    return dataclasses.replace(data, ties="basket")


def find_outlier_users(event_counts: np.ndarray) -> np.ndarray:
    """Returns `[users]`: whether each user has so many events that they would distort training for the others."""
    min_event_count = np.clip(_OUTLIER_EVENT_FRACTION * event_counts.sum(), *_OUTLIER_EVENT_COUNT_RANGE)
    ordinary_event_count = np.quantile(event_counts, _OUTLIER_QUANTILE, method="lower")
    return (event_counts >= min_event_count) & (event_counts > _OUTLIER_RATIO * ordinary_event_count)


def _round_split_offsets_to_baskets(data: Interactions) -> Interactions:
    """Moves each boundary of pre-split data to the start of its basket, where sorting and deduplication keep it."""
    if data.split_offsets is None:
        return data
    histories = dataclasses.replace(data.histories, has_baskets=True)
    starts = histories.offsets[:-1, None]
    split_offsets = histories.round_down_to_basket(starts + data.split_offsets) - starts
    # A first basket has no input, so it cannot be validated on. It stays in training instead.
    rounded_up = histories.round_up_to_basket(starts + data.split_offsets) - starts
    is_first_basket = split_offsets[:, 0] == 0
    split_offsets[is_first_basket, 0] = np.minimum(rounded_up[:, 0], split_offsets[:, 1])[is_first_basket]
    return dataclasses.replace(data, split_offsets=split_offsets)


def _sort_baskets(data: Interactions) -> Interactions:
    """Sorts each basket by a hash of its timestamp and each item's ID, and then by the event features.

    The order then depends neither on the file nor on the order of IDs, and duplicates are adjacent.
    """
    histories = data.histories
    if histories.times is None:
        return data
    basket_offsets = dataclasses.replace(histories, has_baskets=True).basket_offsets
    basket_sizes = np.diff(basket_offsets)
    tied_baskets = np.flatnonzero(basket_sizes > 1)
    if len(tied_baskets) == 0:
        return data
    events = concatenate_ranges(basket_offsets[tied_baskets], basket_sizes[tied_baskets])
    items = histories.items[events]
    id_hashes = np.array([zlib.crc32(item_id.encode()) for item_id in data.item_ids.to_pylist()], np.uint64)
    hashes = _mix_bits(id_hashes[items - 1] + _mix_bits(histories.times[events].astype(np.uint64)))
    feature_keys = [values[events].view(np.int32) for _, values in _list_features_type_first(histories)]
    basket_indices = np.repeat(np.arange(len(tied_baskets)), basket_sizes[tied_baskets])
    order = np.arange(data.num_events)
    order[events] = events[argsort_by_keys(basket_indices, (hashes >> 40).astype(np.int32), items, *feature_keys)]
    return dataclasses.replace(data, histories=histories.take_events(order, histories.users, histories.offsets))


def _drop_duplicates(data: Interactions) -> Interactions:
    """Keeps one of the adjacent events that have the same user, item, timestamp and event type."""
    histories = data.histories
    if histories.times is None:
        return data
    is_duplicate = np.zeros(data.num_events, bool)
    is_duplicate[1:] = (np.diff(histories.times) == 0) & (np.diff(histories.items) == 0)
    if EVENT_TYPE_FEATURE in histories.event_features:
        is_duplicate[1:] &= np.diff(histories.event_features[EVENT_TYPE_FEATURE]) == 0
    is_duplicate[histories.offsets[:-1]] = False
    return data.filter_events(~is_duplicate, _DUPLICATE_REASON)


def _list_features_type_first(histories: Histories) -> list[tuple[str, np.ndarray]]:
    return sorted(histories.event_features.items(), key=lambda entry: (entry[0] != EVENT_TYPE_FEATURE, entry[0]))


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Returns a multiplicative hash of uint64 `values`, in which every input bit affects the high output bits."""
    values = values * _HASH_MULTIPLIER
    return (values ^ (values >> 32)) * _HASH_MULTIPLIER
