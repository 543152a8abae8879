"""Top-K recommendations, with the user and item IDs of the dataset."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nextitem_jax.data.histories import Histories, Prefixes, merge_item_sets
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.protocol import Splitting, apply_protocol
from nextitem_jax.data.readers.titles import read_titles
from nextitem_jax.data.vocabulary import as_column, as_text
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike
from nextitem_jax.inference.query_encoder import QueryEncoder
from nextitem_jax.models.base import Model
from nextitem_jax.ragged import RaggedArray
from nextitem_jax.runs.run import Run
from nextitem_jax.serving.serving_model import ServingModel

_MAX_USERS_PER_BATCH = 2**15
_MAX_ROWS_PER_BATCH = 2**21
_MAX_TITLE_BYTES_PER_BATCH = 2**25

_IgnoredCounts = dict[str, int]  # the number of unknown IDs, by kind of input


@dataclasses.dataclass(frozen=True, eq=False)
class Recommendations:
    """The top-K items of one or more users, best first.

    Attributes:
        table: the columns `user`, `rank`, `item` and `score`, and `title` if the recommender has titles.
        ignored: the number of IDs that the model does not know, by kind of input, such as "history items".
    """

    table: pa.Table
    ignored: _IgnoredCounts

    @property
    def items(self) -> list[str]:
        """The `item` column."""
        return self.table["item"].to_pylist()

    @property
    def scores(self) -> list[float]:
        """The `score` column."""
        return self.table["score"].to_pylist()


@dataclasses.dataclass(frozen=True, eq=False)
class _UserBatch:
    """The users of one ranking call, each with their input events and any filtered events, which count as seen."""

    user_ids: pa.Array
    histories: Prefixes
    filtered_events: Prefixes | None

    def get_seen_items(self, selection: np.ndarray) -> RaggedArray:
        filtered_items = None if self.filtered_events is None else self.filtered_events[selection].item_sets()
        return merge_item_sets(self.histories[selection].item_sets(), filtered_items)


class Recommender:
    """Recommends to known users and for new histories. It excludes seen items if the run's evaluation did.

    Args:
        source: a finished run, or a serving model, which has no stored histories.
        titles: an items file or a data frame with IDs and titles, for a `title` column.
        devices: the devices that divide a batch of users; by default the first local one.
    """

    def __init__(
        self, source: Run | ServingModel, titles: Any = None, devices: Sequence[jax.Device] | None = None
    ) -> None:
        self.serving_model = ServingModel.from_run(source) if isinstance(source, Run) else source
        self.encoder = self.serving_model.create_encoder(devices or jax.local_devices()[:1])
        self.stored_data = source.serving_run.data if isinstance(source, Run) else None
        self._users = self.serving_model.user_vocabulary
        self._items = self.serving_model.item_vocabulary
        self.titles = None if titles is None else read_titles(titles, self._items.ids)

    @classmethod
    def load(cls, workdir: PathLike, *own_classes: type[Model], titles: Any = None) -> Self:
        """Opens the run in `workdir`. `own_classes` are as in `Run.load`."""
        return cls(Run.load(workdir, *own_classes), titles)

    def recommend(
        self,
        history: Iterable[Any] | None = None,
        k: int = 10,
        *,
        user: Any = None,
        allow: Iterable[Any] | None = None,
        deny: Iterable[Any] | None = None,
    ) -> Recommendations:
        """Recommends the items that are most likely to follow one history.

        Args:
            history: item IDs, oldest first; by default all events of `user` in the run.
            k: the maximum number of items.
            user: a user ID. The model then uses the embedding that it learned for that user.
            allow: the only item IDs that may be recommended; by default all.
            deny: item IDs that are never recommended.

        Returns:
            Up to `k` items. With no known item and no learned user, they are the most popular items.
        """
        histories, ignored = self.resolve_history(history, user)
        allowed, ignored_filters = self._build_item_mask(allow, deny)
        user_ids = as_text(as_column(["" if user is None else user]))
        filtered_events = self._get_stored_filtered_events(histories.users) if history is None else None
        table = self._recommend_batch(_UserBatch(user_ids, histories, filtered_events), self._resolve_k(k), allowed)
        return Recommendations(table, _drop_zero_counts(ignored | ignored_filters))

    def recommend_many(
        self,
        histories: Interactions | None = None,
        k: int = 10,
        *,
        users: Iterable[Any] | None = None,
        allow: Iterable[Any] | None = None,
        deny: Iterable[Any] | None = None,
    ) -> Iterator[Recommendations]:
        """Recommends to many users, with bounded memory.

        Args:
            histories: a dataset of users to recommend to. A user whose ID the model knows is taken to be that user,
                unless the dataset was built from lists.
            k: the maximum number of items per user.
            users: IDs of users of the run, instead of `histories`; by default all of them.
            allow: the only item IDs that may be recommended; by default all.
            deny: item IDs that are never recommended.

        Yields:
            The recommendations of one batch of users at a time.
        """
        if histories is not None and users is not None:
            raise UserError("`histories` and `users` are both set: pass at most one.")
        k = self._resolve_k(k)
        allowed, ignored_filters = self._build_item_mask(allow, deny)
        batch_size = self._compute_batch_size(k)
        if histories is None:
            batches = self._iterate_stored_batches(users, batch_size)
        else:
            batches = self._iterate_dataset_batches(histories, batch_size)
        for batch, ignored in batches:
            table = self._recommend_batch(batch, k, allowed)
            yield Recommendations(table, _drop_zero_counts(ignored | ignored_filters))
            ignored_filters = {}  # they are reported once

    def resolve_history(self, history: Iterable[Any] | None, user: Any) -> tuple[Prefixes, _IgnoredCounts]:
        """Encodes the `history` and `user` of `recommend`. Returns one prefix, and the counts of unknown IDs."""
        if history is None and user is None:
            raise UserError("`history` and `user` are both None: pass at least one.")
        user_indices = np.zeros(1, np.int32) if user is None else self._users.encode([user])
        ignored_users = {"users": int(user is not None and user_indices[0] == 0)}
        if history is None:
            return self._get_stored_histories(user_indices), ignored_users
        items = self._items.encode(_as_id_list(history, "history"))
        prefixes, ignored_items = _drop_unknown_items(Histories(user_indices, np.array([0, len(items)]), items))
        return prefixes, ignored_items | ignored_users

    def _compute_batch_size(self, k: int) -> int:
        """Returns the number of users per batch, which bounds the rows and the title bytes of its table."""
        batch_size = min(_MAX_USERS_PER_BATCH, _MAX_ROWS_PER_BATCH // k)
        if self.titles is not None:
            max_bytes_per_user = int(np.sort(pc.binary_length(self.titles).to_numpy())[-k:].sum())
            batch_size = min(batch_size, _MAX_TITLE_BYTES_PER_BATCH // max(max_bytes_per_user, 1))
        return max(batch_size, 1)

    def _iterate_stored_batches(
        self, users: Iterable[Any] | None, batch_size: int
    ) -> Iterator[tuple[_UserBatch, _IgnoredCounts]]:
        user_ids = self._users.ids if users is None else as_text(as_column(_as_id_list(users, "users")))
        user_indices = self._users.encode(user_ids)
        for start in range(0, len(user_ids), batch_size):
            batch = slice(start, start + batch_size)
            ignored = {"users": int(np.sum(user_indices[batch] == 0))}
            histories = self._get_stored_histories(user_indices[batch])
            yield _UserBatch(user_ids[batch], histories, self._get_stored_filtered_events(histories.users)), ignored

    def _iterate_dataset_batches(
        self, data: Interactions, batch_size: int
    ) -> Iterator[tuple[_UserBatch, _IgnoredCounts]]:
        data = apply_protocol(data, Splitting(ties=self.serving_model.ties, drop_outliers=False))
        data = data.align_event_types(self.serving_model.event_type_names)
        item_mapping = data.item_vocabulary.map_indices(self._items)
        if data.has_positional_user_ids:
            user_indices = np.zeros(data.num_users, np.int32)
        else:
            user_indices = self._users.encode(data.user_ids)
        for start in range(0, data.num_users, batch_size):
            batch = slice(start, start + batch_size)
            histories = data.histories.as_prefixes()[batch].to_histories()
            histories = dataclasses.replace(histories, users=user_indices[batch], items=item_mapping[histories.items])
            prefixes, ignored = _drop_unknown_items(histories)
            if not data.has_positional_user_ids:
                ignored["users"] = int(np.sum(user_indices[batch] == 0))
            filtered_events = None
            if data.filtered_events is not None:
                filtered = data.filtered_events.as_prefixes()[batch].to_histories()
                filtered_events = filtered.reindex(prefixes.users, item_mapping).as_prefixes()
            yield _UserBatch(data.user_ids[batch], prefixes, filtered_events), ignored

    def _get_stored_histories(self, user_indices: np.ndarray) -> Prefixes:
        """Returns all events of each user in the run. An unknown user has none."""
        if self.stored_data is None:
            raise UserError("A ServingModel stores no events: pass `history`, or `histories` for many users.")
        return _select_users(self.stored_data.histories, user_indices)

    def _get_stored_filtered_events(self, user_indices: np.ndarray) -> Prefixes | None:
        if self.stored_data is None or self.stored_data.filtered_events is None:
            return None
        return _select_users(self.stored_data.filtered_events, user_indices)

    def _build_item_mask(
        self, allow: Iterable[Any] | None, deny: Iterable[Any] | None
    ) -> tuple[np.ndarray | None, _IgnoredCounts]:
        """Returns the mask `[num_items + 1]` of items that may be recommended, or None for all items."""
        if allow is None and deny is None:
            return None, {}
        mask = np.full(len(self._items) + 1, allow is None)
        ignored = {}
        if allow is not None:
            allowed_items = self._items.encode(_as_id_list(allow, "allow"))
            mask[allowed_items] = True
            ignored["allowed items"] = int(np.sum(allowed_items == 0))
        if deny is not None:
            denied_items = self._items.encode(_as_id_list(deny, "deny"))
            mask[denied_items] = False
            ignored["denied items"] = int(np.sum(denied_items == 0))
        return mask, ignored

    def _resolve_k(self, k: int) -> int:
        if not isinstance(k, int | np.integer) or k < 1:
            raise UserError(f"`k` must be a positive integer, got {k!r}.")
        return min(int(k), len(self._items))

    @functools.cached_property
    def _popularity_encoder(self) -> QueryEncoder:
        return self.serving_model.as_popularity_model().create_encoder(self.encoder.devices)

    def _recommend_batch(self, batch: _UserBatch, k: int, allowed: np.ndarray | None) -> pa.Table:
        """Returns `Recommendations.table` for one history per user."""
        histories = batch.histories
        items = np.zeros((len(histories), k), np.int32)
        scores = np.zeros((len(histories), k), np.float32)
        # No model is trained on an empty history, so a request with no other input gets the popular items.
        has_user_embedding = self.encoder.trained_user_mask[histories.users] & bool(self.encoder.user_table_names)
        has_input = (histories.lengths > 0) | has_user_embedding
        for uses_model in np.unique(has_input):
            selected = has_input == uses_model
            encoder = self.encoder if uses_model else self._popularity_encoder
            excluded = batch.get_seen_items(selected) if self.serving_model.exclude_seen else None
            items[selected], scores[selected] = encoder.compute_top_k(
                histories[selected], k, excluded=excluded, allowed=allowed
            )
        rows, ranks = np.nonzero(items)  # item 0 pads a result with fewer than k items
        recommended_items = items[rows, ranks]
        columns = {
            "user": batch.user_ids.take(rows),
            "rank": ranks + 1,
            "item": self._items.decode(recommended_items),
            "score": scores[rows, ranks],
        }
        if self.titles is not None:
            columns["title"] = self.titles.take(recommended_items - 1)
        return pa.table(columns)


def _select_users(events: Histories, user_indices: np.ndarray) -> Prefixes:
    """Returns the history of each user in `events`, which has every user in order. User 0 has no events."""
    starts = events.offsets[np.maximum(user_indices - 1, 0)]
    return Prefixes(events, user_indices, starts, events.offsets[user_indices] - starts)


def _drop_unknown_items(histories: Histories) -> tuple[Prefixes, _IgnoredCounts]:
    is_known = histories.items > 0
    return histories.filter_events(is_known).as_prefixes(), {"history items": int(np.sum(~is_known))}


def _drop_zero_counts(counts: _IgnoredCounts) -> _IgnoredCounts:
    return {kind: count for kind, count in counts.items() if count}


def _as_id_list(values: Iterable[Any], parameter: str) -> list[Any]:
    if isinstance(values, str | bytes):
        raise UserError(f"`{parameter}` must be a list of IDs, got one string: write [{values[:20]!r}].")
    return list(values)
