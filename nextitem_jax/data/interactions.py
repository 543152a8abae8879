"""A dataset: user histories, and the vocabularies that map their indices to IDs."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.event_types import encode_event_types
from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, Histories
from nextitem_jax.data.read_options import Columns, Filters
from nextitem_jax.data.timestamps import normalize_time_column, parse_timestamps
from nextitem_jax.data.vocabulary import EncodedIds, Vocabulary, as_column, drop_unused_ids, encode_ids
from nextitem_jax.errors import UserError
from nextitem_jax.ragged import argsort_by_keys, lengths_to_offsets

Ties = Literal["basket", "file-order"]

MAX_EVENT_COUNT = 2**31 - 1  # the sampler's offsets are int32


@dataclasses.dataclass(frozen=True, eq=False)
class Interactions:
    """The events of a dataset, with one history per user.

    Attributes:
        histories: the events. History i belongs to the user with index i + 1.
        user_ids: `[users]` text. The user with index u has the ID `user_ids[u - 1]`.
        item_ids: `[items]` text. The item with index j has the ID `item_ids[j - 1]`.
        source: a readable description of where the events came from and how they were parsed.
        dropped: the number of dropped rows, by reason.
        split_offsets: `[users, 2]` for pre-split data: where each history's training and validation events end.
        has_positional_user_ids: whether the user IDs are list indices, which identify nobody in another dataset.
        columns: the columns that the events were read from; None if unknown.
        filters: the filters that were applied; None if unknown.
        event_type_names: the lowercase name of each value of the event feature "event_type", from 1.
        filtered_events: the events that a filter removed but that still count as seen, one history per user.
        ties: "file-order" if the dataset pins the papers' protocol, "basket" once `apply_protocol` has prepared it
            for that protocol, and else None.
    """

    histories: Histories
    user_ids: pa.Array
    item_ids: pa.Array
    source: str = "arrays in memory"
    dropped: Mapping[str, int] = dataclasses.field(default_factory=dict)
    split_offsets: np.ndarray | None = None
    has_positional_user_ids: bool = False
    columns: Columns | None = None
    filters: Filters | None = None
    event_type_names: tuple[str, ...] = ()
    filtered_events: Histories | None = None
    ties: Ties | None = None

    @classmethod
    def from_events(
        cls,
        users: Any,
        items: Any,
        times: Any = None,
        *,
        event_types: Any = None,
        event_features: Mapping[str, Any] | None = None,
        source: str = "arrays in memory",
    ) -> Self:
        """Builds a dataset from parallel arrays of events.

        Args:
            users: `[events]`, user IDs.
            items: `[events]`, item IDs.
            times: `[events]`, dates or Unix timestamps. Without them, the events are taken to be in order.
            event_types: `[events]`, names such as "view" and "purchase".
            event_features: further numeric columns `[events]` by name, for models with `required_features`. The one
                named "weight" multiplies each event's loss.
            source: a description of the data for reports.

        Returns:
            The events grouped by user and sorted by time. Ties keep their order.
        """
        features = {name: _convert_feature(name, values) for name, values in (event_features or {}).items()}
        event_type_names: tuple[str, ...] = ()
        if event_types is not None:
            features[EVENT_TYPE_FEATURE], event_type_names = encode_event_types(event_types)
        columns = {"users": users, "items": items, "times": times, **features}
        lengths = {name: len(column) for name, column in columns.items() if column is not None}
        if len(set(lengths.values())) > 1 or len(users) == 0:
            raise UserError(f"The event arrays must have one length above 0, got {lengths}.")
        encoded_users = encode_ids(users)
        encoded_items = encode_ids(items)
        blank_count = np.count_nonzero((encoded_users.indices == 0) | (encoded_items.indices == 0))
        if blank_count:
            raise UserError(f"{blank_count:,} events have a blank ID in `users` or `items`: remove them first.")
        timestamps = None if times is None else parse_timestamps(normalize_time_column(as_column(times)))
        data = cls.from_encoded_ids(encoded_users, encoded_items, timestamps, features)
        return dataclasses.replace(data, source=source, event_type_names=event_type_names)

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence], *, source: str = "lists in memory") -> Self:
        """Builds a dataset from one list of item IDs per user, oldest first. A user's ID is the index of their list."""
        for index, sequence in enumerate(sequences):
            if isinstance(sequence, str | Mapping) or not hasattr(sequence, "__len__"):
                raise UserError(
                    f"A list must hold one list of item IDs per user, got {type(sequence).__name__} at index {index}: "
                    "for rows of events, pass a data frame."
                )
        users = np.repeat(np.arange(len(sequences)), [len(sequence) for sequence in sequences])
        items = [item for sequence in sequences for item in sequence]
        data = cls.from_events(users, items, source=source)
        return dataclasses.replace(data, has_positional_user_ids=True)

    @classmethod
    def from_encoded_ids(
        cls,
        users: EncodedIds,
        items: EncodedIds,
        times: np.ndarray | None,
        event_features: Mapping[str, np.ndarray] | None = None,
    ) -> Self:
        """Like `from_events`, for IDs that are already encoded and `times` in nanoseconds."""
        event_count = len(users.indices)
        if event_count > MAX_EVENT_COUNT:
            raise UserError(
                f"The data has {event_count:,} events, over the limit of {MAX_EVENT_COUNT:,}: "
                "keep only the newest with `Filters.since`."
            )
        users = drop_unused_ids(users)
        items = drop_unused_ids(items)
        order = argsort_by_keys(users.indices) if times is None else argsort_by_keys(users.indices, times)
        unsorted_events = Histories(
            users=np.zeros(1, np.int32),
            offsets=np.array([0, event_count]),
            items=items.indices,
            times=times,
            event_features=event_features or {},
        )
        user_indices = np.arange(1, len(users.ids) + 1, dtype=np.int32)
        offsets = lengths_to_offsets(np.bincount(users.indices)[1:])
        return cls(unsorted_events.take_events(order, user_indices, offsets), users.ids, items.ids)

    @property
    def num_users(self) -> int:
        """The number of distinct users."""
        return len(self.user_ids)

    @property
    def num_items(self) -> int:
        """The number of distinct items."""
        return len(self.item_ids)

    @property
    def num_events(self) -> int:
        """The number of events."""
        return len(self.histories.items)

    @functools.cached_property
    def user_vocabulary(self) -> Vocabulary:
        """The mapping between user IDs and user indices."""
        return Vocabulary(self.user_ids)

    @functools.cached_property
    def item_vocabulary(self) -> Vocabulary:
        """The mapping between item IDs and item indices."""
        return Vocabulary(self.item_ids)

    def filter_events(self, mask: np.ndarray, reason: str, *, still_seen: bool = False) -> Interactions:
        """Drops events, and the users and items that have none left.

        Args:
            mask: `[events]`, true for the events to keep.
            reason: the key in `dropped` that counts the other events. It completes "dropped rows with".
            still_seen: whether to add the other events to `filtered_events`.

        Returns:
            The remaining events, with users and items reindexed.
        """
        if mask.all():
            return self
        if not mask.any():
            raise UserError(f"No event is left after dropping those with {reason}: relax that filter.")
        filtered = self.histories.filter_events(mask)
        remaining = np.flatnonzero(filtered.lengths)
        items = drop_unused_ids(EncodedIds(filtered.items, self.item_ids))
        histories = dataclasses.replace(
            filtered,
            users=np.arange(1, len(remaining) + 1, dtype=np.int32),
            offsets=lengths_to_offsets(filtered.lengths[remaining]),
            items=items.indices,
        )
        split_offsets = None
        if self.split_offsets is not None:
            boundaries = self.histories.offsets[remaining, None] + self.split_offsets[remaining]
            kept_before = lengths_to_offsets(mask)
            split_offsets = kept_before[boundaries] - filtered.offsets[remaining, None]
        dropped = collections.Counter(self.dropped)
        dropped[reason] += self.num_events - len(histories.items)
        return dataclasses.replace(
            self,
            histories=histories,
            user_ids=self.user_ids.take(remaining),
            item_ids=items.ids,
            dropped=dict(dropped),
            split_offsets=split_offsets,
            filtered_events=self._collect_filtered_events(~mask if still_seen else None, remaining, items.ids),
        )

    def _collect_filtered_events(
        self, mask: np.ndarray | None, remaining_users: np.ndarray, remaining_item_ids: pa.Array
    ) -> Histories | None:
        """Returns `filtered_events` and the events of `mask`, reindexed for the remaining users and items."""
        sources = [] if self.filtered_events is None else [self.filtered_events]
        if mask is not None:
            sources.append(self.histories.filter_events(mask))
        if not sources:
            return None
        user_mapping = np.zeros(self.num_users, np.int32)
        user_mapping[remaining_users] = np.arange(1, len(remaining_users) + 1)
        item_mapping = self.item_vocabulary.map_indices(Vocabulary(remaining_item_ids))
        users = user_mapping[np.concatenate([source.owners() for source in sources])]
        items = item_mapping[np.concatenate([source.items for source in sources])]
        times = [source.times for source in sources if source.times is not None]
        events = np.flatnonzero((users > 0) & (items > 0))
        # The items break ties, so that `feature_fingerprint` does not depend on the order of the rows.
        sort_keys = [users, np.concatenate(times), items] if times else [users, items]
        events = events[argsort_by_keys(*(key[events] for key in sort_keys))]
        return Histories(
            users=np.arange(1, len(remaining_users) + 1, dtype=np.int32),
            offsets=lengths_to_offsets(np.bincount(users[events], minlength=len(remaining_users) + 1)[1:]),
            items=items[events],
            times=np.concatenate(times)[events] if times else None,
        )

    def align_event_types(self, names: Sequence[str]) -> Interactions:
        """Returns the dataset with its event types reindexed, so that `event_type_names` starts with `names`."""
        aligned_names = (*names, *(name for name in self.event_type_names if name not in names))
        if not self.event_type_names or aligned_names == self.event_type_names:
            return self
        mapping = np.array([0, *(aligned_names.index(name) + 1 for name in self.event_type_names)], np.int32)
        features = dict(self.histories.event_features)
        features[EVENT_TYPE_FEATURE] = mapping[features[EVENT_TYPE_FEATURE]]
        histories = dataclasses.replace(self.histories, event_features=features)
        return dataclasses.replace(self, histories=histories, event_type_names=aligned_names)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256 hash of the IDs, the events' items and times, and any pre-split. Saved runs store it."""
        digest = hashlib.sha256()
        for ids in (self.user_ids, self.item_ids):
            joined_ids = pc.binary_join(pa.ListArray.from_arrays([0, len(ids)], ids), "\0")
            digest.update(hashlib.sha256(joined_ids[0].as_buffer()).digest())
        for array in (self.histories.offsets, self.histories.items, self.histories.times, self.split_offsets):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @functools.cached_property
    def feature_fingerprint(self) -> str | None:
        """A SHA-256 hash of the event features and `filtered_events`; None if the dataset has neither."""
        arrays = dict(self.histories.event_features)
        if (filtered := self.filtered_events) is not None:
            arrays |= {"filtered offsets": filtered.offsets, "filtered items": filtered.items}
            arrays |= {} if filtered.times is None else {"filtered times": filtered.times}
        if not arrays:
            return None
        digest = hashlib.sha256("\0".join(self.event_type_names).encode())
        for name, array in sorted(arrays.items()):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def _convert_feature(name: str, values: Any) -> np.ndarray:
    """Returns an event feature `[events]` as int32 or float32, the types that a device computes in."""
    array = np.asarray(values)
    if not name.isidentifier():
        raise UserError(f"The names in `event_features` must be identifiers, got {name!r}.")
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise UserError(
            f"`event_features[{name!r}]` must hold one number per event, got {array.dtype} of shape {array.shape}."
        )
    converted = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    if not (np.isfinite(converted).all() and np.allclose(converted, array)):
        raise UserError(f"`event_features[{name!r}]` has values that are not finite in {converted.dtype}.")
    return converted
