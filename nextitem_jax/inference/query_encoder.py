"""Encodes histories into queries with a trained model, and ranks items for them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from nextitem_jax import ranking
from nextitem_jax.backends import get_backend_profile
from nextitem_jax.data.histories import Prefixes
from nextitem_jax.data.packing import Batch, pack_query_rows
from nextitem_jax.devices import map_blocks, replicate, select_devices
from nextitem_jax.inference.cold_start import ColdStartRegressor
from nextitem_jax.inference.scorers import ModelScorer, PrecomputedScorer, precompute_scorer
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.variables import check_required_features, list_tables, wrap_tables
from nextitem_jax.ragged import RaggedArray
from nextitem_jax.shapes import round_up_to_power_of_two

ColdUserEmbeddings = dict[str, np.ndarray]  # for each user table, `[cold users, ...]`


class QueryEncoder:
    """A trained model on its devices. `make_query_encoder` builds one from training events.

    Args:
        model: a sized model.
        variables: its trained variables.
        trained_user_mask: `[num_users + 1]`, true for the users whose embeddings were trained. The others are cold.
        get_regressor: returns the regressor that predicts the embeddings of cold users. It is called at most once,
            and only if a cold user is encoded.
        devices: the devices that divide the work; by default all.
    """

    def __init__(
        self,
        model: Model,
        variables: Variables,
        trained_user_mask: np.ndarray,
        get_regressor: Callable[[], ColdStartRegressor],
        devices: Sequence[jax.Device] | None = None,
    ) -> None:
        self.model = model
        self.trained_user_mask = trained_user_mask
        self.devices = select_devices(devices)
        self.scorer = ModelScorer(model, replicate(variables, self.devices))
        self.user_table_names = list_tables(model, "users")
        self._get_regressor = functools.cache(get_regressor)

    @functools.cached_property
    def precomputed_scorer(self) -> PrecomputedScorer:
        """The scorer for a single query. The model must have `scores_by_keys`."""
        return replicate(precompute_scorer(self.scorer), self.devices)

    def __call__(self, histories: Prefixes) -> Any:
        """Returns the queries `[histories, width]` for the item after each history, or a pytree of such arrays."""
        check_required_features(self.model, histories.store)
        rows = pack_query_rows(histories, max_history=self.model.max_history)
        max_block_rows = max(get_backend_profile().encode_block_positions // rows.row_length, 1)
        block_rows = min(max_block_rows, round_up_to_power_of_two(len(rows)))
        first_rows = np.arange(0, len(rows), block_rows)
        segment_offsets = np.append(rows.offsets[first_rows], len(histories))
        query_counts = np.diff(segment_offsets)
        # Every block returns this many queries, so that all have one shape.
        query_capacity = min(round_up_to_power_of_two(query_counts.max()), block_rows * rows.row_length)

        def iterate_blocks() -> Iterator[tuple[Batch, ColdUserEmbeddings, np.ndarray]]:
            for block, first_row in enumerate(first_rows):
                batch = rows.batch(np.arange(first_row, first_row + block_rows))
                query_positions = np.flatnonzero((batch.segments > 0) & (batch.positions == 0))
                query_positions = np.pad(query_positions, (0, query_capacity - len(query_positions)))
                history_indices = rows.segments.history_indices[segment_offsets[block] : segment_offsets[block + 1]]
                batch, embeddings = self.assign_cold_user_indices(batch, histories[history_indices], query_capacity)
                yield batch, embeddings, query_positions.astype(np.int32)

        def concatenate_in_history_order(*blocks: np.ndarray) -> np.ndarray:
            queries = np.concatenate([block[:count] for block, count in zip(blocks, query_counts, strict=True)])
            return queries[np.argsort(rows.segments.history_indices)]

        encoded_blocks = map_blocks(_encode_block, self.scorer, iterate_blocks(), self.devices)
        return jax.tree.map(concatenate_in_history_order, *encoded_blocks)

    def compute_top_k(
        self, histories: Prefixes, k: int, *, excluded: RaggedArray | None = None, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Recommends items.

        Args:
            histories: the histories to recommend for.
            k: the number of items per history.
            excluded: for each history, the distinct items that must not be recommended.
            allowed: `[num_items + 1]`, true for the items that may be recommended; by default all.

        Returns:
            Items and scores, both `[histories, min(k, num_items)]`, as from `ranking.top_k`.
        """
        is_single_query = len(histories) == 1 and self.model.scores_by_keys
        return ranking.top_k(
            self.precomputed_scorer if is_single_query else self.scorer,
            self(histories),
            k,
            num_items=self.model.num_items,
            excluded=excluded,
            allowed=allowed,
            devices=self.devices,
        )

    def assign_cold_user_indices(
        self, batch: Batch, histories: Prefixes, max_cold_user_count: int
    ) -> tuple[Batch, ColdUserEmbeddings]:
        """Gives each cold user an index past the end of the user tables, and predicts the rows at those indices.

        Args:
            batch: consecutive rows from `pack_query_rows`.
            histories: the history of each segment of `batch`, in order.
            max_cold_user_count: the number of extra rows to return, at least `len(histories)`.

        Returns:
            The batch with the new user indices, and the `extra_rows` of each user table.
        """
        tables = self.scorer.variables["tables"]
        embeddings = {
            name: np.zeros((max_cold_user_count, *tables[name].shape[1:]), np.float32) for name in self.user_table_names
        }
        cold_segments = np.flatnonzero(~self.trained_user_mask[histories.users])
        if not embeddings or len(cold_segments) == 0:
            return batch, embeddings
        for name, rows in self._get_regressor().predict_rows(histories[cold_segments]).items():
            embeddings[name][cold_segments] = rows
        segment_indices = batch.segments - batch.segments.flat[0]
        is_cold = (batch.segments > 0) & ~self.trained_user_mask[batch.users]
        users = np.where(is_cold, len(self.trained_user_mask) + segment_indices, batch.users)
        return dataclasses.replace(batch, users=users), embeddings


def make_query_encoder(
    model: Model, variables: Variables, train: Prefixes, devices: Sequence[jax.Device] | None = None
) -> QueryEncoder:
    """Returns the encoder of a sized model that was trained on `train`, which has every user in order."""
    trained_user_mask = find_trained_users(model, train)
    return QueryEncoder(
        model,
        variables,
        trained_user_mask,
        lambda: ColdStartRegressor.fit(model, variables, train[trained_user_mask[1:]]),
        devices,
    )


def find_trained_users(model: Model, train: Prefixes) -> np.ndarray:
    """Returns `[num_users + 1]`: whether each user had a training target in `train`, which has every user in order."""
    return np.append(False, train.lengths > model.min_history)


def _encode_block(scorer: ModelScorer, block: tuple[Batch, ColdUserEmbeddings, jax.Array]) -> Any:
    """Returns the queries `[query capacity, ...]` at the block's query positions."""
    batch, cold_user_embeddings, query_positions = block
    variables = wrap_tables(scorer.model, scorer.variables, extra_rows=cold_user_embeddings)
    queries = jax.vmap(lambda row: scorer.model.apply(variables, row, method="encode"))(batch)
    return jax.tree.map(lambda leaf: leaf.reshape(batch.items.size, -1)[query_positions], queries)
