"""Two baselines whose scores are counts of training events."""

from typing import NamedTuple, override

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from nextitem_jax.data.histories import Histories
from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import CountingModel, Variables
from nextitem_jax.models.scoring import Queries, find_first_columns
from nextitem_jax.models.transition_counts import count_transitions
from nextitem_jax.models.windows import in_window, window
from nextitem_jax.ragged import search_segments
from nextitem_jax.shapes import ceil_divide
from nextitem_jax.validation import Fraction, Size

_ENTRIES_PER_CHUNK = 8
_MAX_PRIOR = 1e-6  # small enough that popularity only breaks ties


class Popular(CountingModel):
    """The same ranking for all users: s_j is the number of training targets of item j, in the table `count`."""

    @property
    @override
    def max_history(self) -> int:
        return 0

    @override
    def setup(self) -> None:
        self.events = self.item_table("count")

    @nn.nowrap
    @override
    def compute_variables(self, histories: Histories) -> Variables:
        return make_popularity_variables(histories.sum_target_weights(self.num_items))

    @override
    def encode(self, row: Batch, *, train: bool = False) -> Queries:
        return jnp.ones((len(row.items), 1))

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.events[items][..., None]


def make_popularity_variables(item_counts: np.ndarray) -> Variables:
    """Returns the variables of `Popular` for the event counts `[num_items + 1]`."""
    return {"tables": {"count": item_counts.astype(np.float32)}, "params": {}}


class _TransitionMatrix(NamedTuple):
    """A CSR matrix. Row i has the entries from `starts[i]` to `starts[i + 1]`, sorted by successor."""

    starts: jax.Array
    successors: jax.Array
    weights: jax.Array


class Markov(CountingModel):
    """Recency-weighted transition counts over the last few items.

        C_ij = sum of decay^(g - 1) over the training events of j that are g <= order steps after an event of i
        T_ij = (C_ij + backward C_ji) / n_i^damping,  where n_i is the number of training events of i
        s_j = sum_{l <= order} decay^(l - 1) T_{x_{t+1-l}, j} + prior_j

    T is the parameter `transitions`, in CSR format. The table `prior` is popularity, scaled down to a tie-breaker.

    Attributes:
        order: the maximum gap of a transition, in counting and in scoring.
        decay: the weight ratio of consecutive gaps.
        backward: the weight of a transition in the reverse direction.
        damping: the exponent that stops a popular item in the history from dominating the scores.
    """

    order: Size = 10
    decay: Fraction = 0.6
    backward: Fraction = 0.5
    damping: Fraction = 0.5

    @property
    @override
    def max_history(self) -> int:
        return self.order

    @override
    def setup(self) -> None:
        self.prior = self.item_table("prior")
        empty = {"starts": jnp.zeros(self.num_items + 2, int), "successors": jnp.zeros(1, int), "weights": jnp.zeros(1)}
        # `self.param` would require the stored arrays to have the shapes of the empty matrix.
        self.matrix = self.variable("params", "transitions", lambda: empty).value

    @nn.nowrap
    @override
    def compute_variables(self, histories: Histories) -> Variables:
        event_counts = histories.count_items(self.num_items).astype(np.float32)
        row_scales = scipy.sparse.diags_array(np.maximum(event_counts, 1) ** -self.damping)
        matrix = count_transitions(histories, self.num_items, self.order, self.decay)
        matrix = row_scales @ (matrix + self.backward * matrix.T)
        matrix.sort_indices()
        transitions = {
            "starts": matrix.indptr.astype(np.int32),
            # One padding entry, since the empty arrays of a dataset without transitions cannot be indexed or saved.
            "successors": np.pad(matrix.indices.astype(np.int32), (0, 1)),
            "weights": np.pad(matrix.data.astype(np.float32), (0, 1)),
        }
        popularity = histories.sum_target_weights(self.num_items).astype(np.float32)
        prior = _MAX_PRIOR * popularity / popularity.max()
        return {"tables": {"prior": prior}, "params": {"transitions": transitions}}

    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        """Returns the recent items `[length, order]` as queries, newest first, with 0 for missing lags."""
        return jnp.where(in_window(row, self.order), window(row.items, self.order), 0)

    @override
    def score(self, queries: jax.Array, items: jax.Array) -> jax.Array:
        matrix = _TransitionMatrix(**{name: jnp.asarray(array) for name, array in self.matrix.items()})
        scores = jnp.broadcast_to(self.prior[items], (*queries.shape[:-1], items.shape[-1]))
        sources = jnp.moveaxis(queries, -1, 0)
        lag_weights = self.decay ** jnp.arange(self.order, dtype=float)
        if items.ndim == 1 and queries.ndim == 2:
            return _add_rows_by_scatter(scores, matrix, sources, lag_weights, items, self.num_items)
        return _add_rows_by_search(scores, matrix, sources, lag_weights, items)


def _add_rows_by_search(
    scores: jax.Array, matrix: _TransitionMatrix, sources: jax.Array, lag_weights: jax.Array, items: jax.Array
) -> jax.Array:
    """Adds the weighted rows `sources` `[order, ...]` to `scores` `[..., k]`, with one binary search per score."""

    def add_lag(lag: jax.Array, scores: jax.Array) -> jax.Array:
        starts = matrix.starts[sources[lag], None]
        ends = matrix.starts[sources[lag] + 1, None]
        entries = search_segments(matrix.successors, starts, ends, items)
        is_stored = (entries < ends) & (matrix.successors[entries] == items)
        return scores + lag_weights[lag] * jnp.where(is_stored, matrix.weights[entries], 0)

    return jax.lax.fori_loop(0, len(sources), add_lag, scores)


def _add_rows_by_scatter(
    scores: jax.Array,
    matrix: _TransitionMatrix,
    sources: jax.Array,
    lag_weights: jax.Array,
    items: jax.Array,
    num_items: int,
) -> jax.Array:
    """Adds the weighted rows `sources` `[order, n]` to the `scores` `[n, k]` of shared `items` `[k]`.

    Most pairs have no stored entry, so this iterates over the entries between the lowest and the highest of `items`.
    """
    query_count = len(scores)
    item_columns = find_first_columns(items, num_items)
    row_starts = matrix.starts[sources]
    row_ends = matrix.starts[sources + 1]
    entry_starts = search_segments(matrix.successors, row_starts, row_ends, items.min())
    entry_ends = search_segments(matrix.successors, row_starts, row_ends, items.max() + 1)

    def add_lag(lag: jax.Array, scores: jax.Array) -> jax.Array:
        # Row lengths vary a hundredfold, so rows are divided into chunks, and each page takes chunks from any rows.
        chunk_counts = ceil_divide(entry_ends[lag] - entry_starts[lag], _ENTRIES_PER_CHUNK)
        chunk_ends = chunk_counts.cumsum()

        def add_page(page: jax.Array, scores: jax.Array) -> jax.Array:
            chunks = page * query_count + jnp.arange(query_count)
            query_indices = jnp.searchsorted(chunk_ends, chunks, side="right", method="scan_unrolled")[:, None]
            chunks_in_row = chunks[:, None] - (chunk_ends - chunk_counts)[query_indices]
            first_entries = entry_starts[lag, query_indices] + _ENTRIES_PER_CHUNK * chunks_in_row
            entries = first_entries + jnp.arange(_ENTRIES_PER_CHUNK)
            values = jnp.where(entries < entry_ends[lag, query_indices], lag_weights[lag] * matrix.weights[entries], 0)
            return scores.at[query_indices, item_columns[matrix.successors[entries]]].add(values, mode="drop")

        return jax.lax.fori_loop(0, ceil_divide(chunk_ends[-1], query_count), add_page, scores)

    scores = jax.lax.fori_loop(0, len(sources), add_lag, scores)
    # A repeated item was accumulated only in the column of its first occurrence.
    return scores[:, item_columns[items]]
