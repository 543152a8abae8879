"""User histories as flat event arrays, and zero-copy prefixes of them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from nextitem_jax.ragged import RaggedArray, concatenate_ranges, count_per_segment, lengths_to_offsets

NANOSECONDS_PER_SECOND = 10**9

# The names of the event features that the readers produce.
EVENT_TYPE_FEATURE = "event_type"  # int32: type i is `Interactions.event_type_names[i - 1]`, and 0 is blank
RATING_FEATURE = "rating"  # float32; 0 if blank
WEIGHT_FEATURE = "weight"  # float32, the event's weight in the loss

_EVENTS_PER_BLOCK = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class Histories:
    """Events grouped by user, oldest first. User and item indices start at 1; 0 is padding or an unknown user.

    Attributes:
        users: `[histories]` int32, the user index of each history.
        offsets: `[histories + 1]` int64. History i holds the events from `offsets[i]` to `offsets[i + 1]`.
        items: `[events]` int32, the item index of each event.
        times: `[events]` int64, Unix timestamps in nanoseconds; None if the data has none.
        event_features: further per-event columns by name, each `[events]` int32 or float32.
        has_baskets: whether the events of a history that have one timestamp form a basket, whose events are all
            predicted from the events before it. If false, each event is a basket of its own.
        target_weights: `[events]` float32, the weight of each event as a target, with 0 for an event that is only an
            input; None if every weight is 1.
    """

    users: np.ndarray
    offsets: np.ndarray
    items: np.ndarray
    times: np.ndarray | None = None
    event_features: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    has_baskets: bool = False
    target_weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.users)

    @property
    def lengths(self) -> np.ndarray:
        """`[histories]`: the number of events in each history."""
        return np.diff(self.offsets)

    @functools.cached_property
    def basket_offsets(self) -> np.ndarray:
        """`[baskets + 1]`: the index of the first event of each basket, and then the number of events."""
        if not self.has_baskets or self.times is None:
            return np.arange(len(self.items) + 1)
        is_boundary = np.ones(len(self.items) + 1, bool)
        is_boundary[1:-1] = self.times[1:] != self.times[:-1]
        is_boundary[self.offsets] = True
        return np.flatnonzero(is_boundary)

    def round_down_to_basket(self, events: np.ndarray) -> np.ndarray:
        """Returns the index of the first event of the basket that holds each of the event indices `events`."""
        if not self.has_baskets:
            return events
        return self.basket_offsets[np.searchsorted(self.basket_offsets, events, "right") - 1]

    def round_up_to_basket(self, events: np.ndarray) -> np.ndarray:
        """Returns the first basket boundary at or after each of the event indices `events`."""
        if not self.has_baskets:
            return events
        return self.basket_offsets.take(np.searchsorted(self.basket_offsets, events), mode="clip")

    def find_previous_targets(self, events: np.ndarray) -> np.ndarray:
        """Returns the index of the last target before each of the event indices `events`, in any history; else -1."""
        if self.target_weights is None:
            return events - 1
        return self._target_events[np.maximum(np.searchsorted(self._target_events, events) - 1, 0)]

    def count_targets(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Returns the number of targets among the events from each of `starts` to each of `ends`."""
        if self.target_weights is None:
            return ends - starts
        return np.searchsorted(self._target_events, ends) - np.searchsorted(self._target_events, starts)

    @functools.cached_property
    def _target_events(self) -> np.ndarray:
        """The sorted indices of the events with a positive weight, after the sentinel -1."""
        assert self.target_weights is not None
        return np.concatenate([[-1], np.flatnonzero(self.target_weights)])

    def owners(self) -> np.ndarray:
        """Returns `[events]`: the index of each event's history."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.lengths)

    def compute_pair_keys(self) -> np.ndarray:
        """Returns `[events]` int64: one key per (history, item) pair, which sorts by history and then by item."""
        return make_pair_keys(self.owners(), self.items)

    def count_items(self, num_items: int) -> np.ndarray:
        """Returns `[num_items + 1]`: the number of events of each item."""
        return np.bincount(self.items, minlength=num_items + 1)

    def sum_target_weights(self, num_items: int) -> np.ndarray:
        """Returns `[num_items + 1]`: the total target weight of each item."""
        return np.bincount(self.items, self.target_weights, minlength=num_items + 1)

    def item_sets(self) -> RaggedArray:
        """Returns the seen items of each history, distinct and sorted."""
        return self.as_prefixes().item_sets()

    def as_prefixes(self) -> Prefixes:
        """Returns prefixes that cover every history completely."""
        return Prefixes(self, self.users, self.offsets[:-1], self.lengths)

    def take_events(self, selection: np.ndarray, users: np.ndarray, offsets: np.ndarray) -> Histories:
        """Copies some events, with all their columns, into new histories.

        Args:
            selection: event indices `[selected]`, or a mask `[events]`.
            users: `[histories]`, the users of the result.
            offsets: `[histories + 1]`, the boundaries of the result's histories among the selected events.

        Returns:
            The selected events in the order of `selection`.
        """
        return Histories(
            users=users,
            offsets=offsets,
            items=self.items[selection],
            times=None if self.times is None else self.times[selection],
            event_features={name: values[selection] for name, values in self.event_features.items()},
            has_baskets=self.has_baskets,
            target_weights=None if self.target_weights is None else self.target_weights[selection],
        )

    def filter_events(self, mask: np.ndarray) -> Histories:
        """Returns the events where `mask` `[events]` is true. Every history remains, even if it becomes empty."""
        offsets = lengths_to_offsets(count_per_segment(mask, self.offsets))
        return self.take_events(mask, self.users, offsets)

    def reindex(self, users: np.ndarray, item_mapping: np.ndarray) -> Histories:
        """Returns the events with other `users` `[histories]` and mapped items. Those that map to 0 are dropped."""
        items = item_mapping[self.items]
        return dataclasses.replace(self, users=users, items=items).filter_events(items > 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Prefixes:
    """A view of the first events of some histories.

    It has no `items` of its own, so code cannot read a held-out event by accident.

    Attributes:
        store: the events, which may be memory-mapped. Read it only through `starts` and `lengths`.
        users: `[prefixes]`, the user index of each prefix.
        starts: `[prefixes]`, the index in `store` of each prefix's first event.
        lengths: `[prefixes]`, the number of events in each prefix.
    """

    store: Histories
    users: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, selection: np.ndarray | slice) -> Prefixes:
        return Prefixes(self.store, self.users[selection], self.starts[selection], self.lengths[selection])

    def as_prefixes(self) -> Prefixes:
        """Returns this object, so that a function can accept either `Histories` or `Prefixes`."""
        return self

    def truncate(self, lengths: np.ndarray) -> Prefixes:
        """Returns the first `lengths` `[prefixes]` events of the same histories."""
        return dataclasses.replace(self, lengths=lengths)

    def get_recent_items(self, max_count: int) -> RaggedArray:
        """Returns the last `max_count` items of each prefix, oldest first."""
        lengths = np.minimum(self.lengths, max_count)
        events = concatenate_ranges(self.starts + self.lengths - lengths, lengths)
        return RaggedArray(lengths_to_offsets(lengths), self.store.items[events])

    def to_histories(self) -> Histories:
        """Returns a copy of the prefixes' events."""
        events = concatenate_ranges(self.starts, self.lengths)
        return self.store.take_events(events, self.users, lengths_to_offsets(self.lengths))

    def iterate_blocks(self) -> Iterator[Histories]:
        """Yields copies of a few million events each, so that a pass over a large dataset needs little memory."""
        block_indices = lengths_to_offsets(self.lengths)[:-1] // _EVENTS_PER_BLOCK
        boundaries = np.flatnonzero(np.diff(block_indices)) + 1
        for start, stop in itertools.pairwise([0, *boundaries, len(self)]):
            yield self[start:stop].to_histories()

    def item_sets(self) -> RaggedArray:
        """Returns the seen items of each prefix, distinct and sorted."""
        block_sets = [make_item_sets(block.compute_pair_keys(), len(block)) for block in self.iterate_blocks()]
        set_sizes = np.concatenate([np.diff(sets.offsets) for sets in block_sets])
        return RaggedArray(lengths_to_offsets(set_sizes), np.concatenate([sets.values for sets in block_sets]))


def make_pair_keys(row_indices: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Returns one int64 key per (row, item) pair, which sorts by row and then by item."""
    return (row_indices.astype(np.int64) << 32) | items


def make_item_sets(pair_keys: np.ndarray, row_count: int) -> RaggedArray:
    """Returns the distinct, sorted items of each of `row_count` rows, from the keys of `make_pair_keys`."""
    keys = np.sort(pair_keys)
    distinct_keys = keys[np.diff(keys, prepend=-1) != 0]
    set_sizes = np.bincount(distinct_keys >> 32, minlength=row_count)
    return RaggedArray(lengths_to_offsets(set_sizes), distinct_keys.astype(np.int32))  # the low 32 bits are the item


def merge_item_sets(first: RaggedArray, second: RaggedArray | None) -> RaggedArray:
    """Returns the union of the sets in each row. `second` may be None, for empty sets."""
    if second is None:
        return first
    pair_keys = [make_pair_keys(sets.row_indices, sets.values) for sets in (first, second)]
    return make_item_sets(np.concatenate(pair_keys), len(first.offsets) - 1)
