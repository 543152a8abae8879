"""The recommended model."""

from typing import ClassVar, override

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.histories import EVENT_TYPE_FEATURE, RATING_FEATURE, Prefixes
from nextitem_jax.data.packing import Batch
from nextitem_jax.data.splits import Split
from nextitem_jax.models.base import Model, Recipe
from nextitem_jax.models.layers import Convolution, Dense, LayerNorm, SelfAttention, apply_dropout
from nextitem_jax.models.scoring import Boosted, Queries, normalize_vectors
from nextitem_jax.models.transition_counts import compute_recency_bias, count_late_events, find_top_successors
from nextitem_jax.models.windows import apply_causal_filter, causal_mask, expand_lag_values, in_window, window
from nextitem_jax.ragged import compute_bit_length
from nextitem_jax.validation import DropoutRate, NonNegative, Size

_EMBEDDING_INIT_SCALE = 0.02
_EVENT_TYPE_BUCKET_COUNT = 16
_MAX_RATING = 10
_GAP_BUCKET_COUNT = 32  # the bit lengths of a non-negative int32

# The prior's constants were tuned on the validation events of five datasets, the trend's on three, and the recency
# term's on four with temporal splits.
_MAX_GAP = 10
_GAP_DECAY = 0.8
_SUCCESSOR_COUNT = 48
_TRANSITION_SMOOTHING = 0.2
_PRIOR_LAG_COUNT = 6
_LAG_DECAY = 0.6
_POPULARITY_WEIGHT = 0.1
_TREND_WEIGHT = 0.5
_TREND_DECAY = 0.85
_TREND_SMOOTHING = 10
_RECENCY_WEIGHT = 0.5
_RECENCY_TIME_SCALE = 0.02
_RECENCY_SMOOTHING = 2

# The prior's default weight is inversely proportional to the number of events per item, within a range.
_PRIOR_WEIGHT_SCALE = 4
_PRIOR_WEIGHT_RANGE = (0.04, 0.28)

# The larger width gains about 1% for twice the time and memory, so only small datasets get it.
_BASE_WIDTH = 64
_SMALL_DATASET_WIDTH = 128
_SMALL_DATASET_MAX_EVENTS = 2_000_000
_SMALL_DATASET_MAX_ITEMS = 200_000

_BASE_MAX_LENGTH = 50
_LONG_HISTORY_LENGTH = 100

# With few events per item, the network needs strong regularization, and the counts supply the rare transitions. With
# many, it learns those better itself. The sparse defaults won at 58 events per item, and the dense ones at 116.
_DENSE_EVENTS_PER_ITEM = 100
_SPARSE_DEFAULTS: Recipe = {
    "model": {"dropout": 0.5, "untied": False},
    "loss": {"negatives": 1000, "temperature": 0.1, "lookahead": (0.3, 0.15)},
}
_DENSE_DEFAULTS: Recipe = {
    "model": {"dropout": 0.15, "untied": True},
    "loss": {"negatives": 500, "temperature": 0.05, "lookahead": ()},
}


class Auto(Model):
    """Gated causal attention and filters with cosine scores, plus a count-based prior and a term for repeats.

        X = Drop((e[x] + c[x]) / 0.02) + a[ceil(log2(1 + distance to the newest position))]
        each block:  Z = LN(X);  X = X + Drop(2 sigmoid(Z W) (Attention(Z) + Filter(Z)));  X = X + Drop(CNN(LN(X)))
        s_j = cos(LN(X)_t, e_j) + prior P_j + R_j
        P_j = sum_{l < 6} 0.6^l log(1 + T_{x_{t-l}, j} / 0.2) + 0.1 log n_j + 0.5 log((n'_j + 10) / (n_j + 10))
              + 0.5 B_j
        R_j = r_{t-i} + u . LN(X)_t + v . LN(X)_i + b log m, if j occurs m times in the history, last at position i

    e and c are the tables `item` and `context`, and attention has a learned bias for each lag. a, the parameter `age`,
    distinguishes the end of a history, where every prediction is made, from its start. n_j is the number of training
    events of j. T, n' and B are from `find_top_successors`, `count_late_events` and `compute_recency_bias`. A setting
    that is None gets a data-dependent default from `settings_for`.

    The counts retain rare transitions that a network smooths over. P is added in ranking only: the counts include
    every training target, so a network that was trained with them would learn nothing.

    Attributes:
        width: the size of the embeddings and hidden states.
        blocks: the number of blocks.
        taps: the number of lags that the filter reads.
        untied: whether to learn c.
        prior: the weight of P.
        recency: whether P includes B, which favors the items in demand at the end of the training events.
        max_length: the maximum number of events that one prediction reads.
        dropout: the dropout rate.
        repeats: whether to learn R.
        event_types: whether X includes a learned embedding of each input's event type. The most frequent type, and
            any after the 17 most frequent, have none.
        ratings: whether X includes a learned embedding of each input's rating, rounded to an integer from 1 to 10.
        time_gaps: whether X includes a learned embedding of the log2 of the seconds since the previous input.
    """

    width: Size | None = None
    blocks: Size = 2
    taps: Size = 4
    untied: bool | None = None
    prior: NonNegative | None = None
    recency: bool | None = None
    max_length: Size | None = None
    dropout: DropoutRate | None = None
    repeats: bool | None = None
    event_types: bool | None = None
    ratings: bool = False
    time_gaps: bool = False

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "sampled-softmax", "temperature": None, "lookahead": None, "avoid": None},
        "optimizer": {"name": "adamw", "learning_rate": 0.003, "options": {"b2": 0.98, "weight_decay": 0.1}},
        "training": {"average_epochs": 4.0, "patience": 20},
    }

    @property
    @override
    def max_history(self) -> int:
        return self.max_length or _BASE_MAX_LENGTH

    @property
    @override
    def required_features(self) -> tuple[str, ...]:
        return (RATING_FEATURE,) if self.ratings else ()

    @property
    @override
    def requires_timestamps(self) -> bool:
        return self.time_gaps

    @property
    @override
    def boosts(self) -> bool:
        return bool(self.prior or self.repeats)

    @nn.nowrap
    @override
    def settings_for(self, split: Split, *, exclude_seen: bool) -> Recipe:
        lengths = split.train.lengths
        total_events = int(lengths.sum())
        events_per_item = total_events / np.count_nonzero(split.item_counts)
        is_small = total_events <= _SMALL_DATASET_MAX_EVENTS and split.num_items <= _SMALL_DATASET_MAX_ITEMS
        has_long_histories = lengths[lengths > _LONG_HISTORY_LENGTH].sum() > total_events / 2
        density_defaults = _DENSE_DEFAULTS if events_per_item > _DENSE_EVENTS_PER_ITEM else _SPARSE_DEFAULTS
        prior_weight = np.clip(_PRIOR_WEIGHT_SCALE / events_per_item, *_PRIOR_WEIGHT_RANGE)
        model_defaults = {
            **density_defaults["model"],
            "width": _SMALL_DATASET_WIDTH if is_small else _BASE_WIDTH,
            "max_length": _LONG_HISTORY_LENGTH if has_long_histories else _BASE_MAX_LENGTH,
            "prior": round(float(prior_weight), 2),
            # None instead of False, so that a refit of this run can still enable it.
            "recency": split.is_temporal or None,
            # If seen items are ranked but seldom repeat, R learns to lower their scores.
            "repeats": split.has_many_repeats or not exclude_seen,
            "event_types": split.uses_event_types or None,
        }
        avoid = "history" if has_long_histories and exclude_seen else "auto"
        return {"model": model_defaults, "loss": {**density_defaults["loss"], "avoid": avoid}}

    @nn.nowrap
    @override
    def counted(self, train: Prefixes) -> dict[str, np.ndarray]:
        if not self.prior:
            return {}
        histories = train.to_histories()
        successors, strengths = find_top_successors(histories, self.num_items, _MAX_GAP, _GAP_DECAY, _SUCCESSOR_COUNT)
        event_counts = histories.count_items(self.num_items)
        late_counts = count_late_events(histories, self.num_items, _TREND_DECAY)
        trend = np.log((late_counts + _TREND_SMOOTHING) / (event_counts + _TREND_SMOOTHING))
        bias = _POPULARITY_WEIGHT * np.log(np.maximum(event_counts, 1)) + _TREND_WEIGHT * trend
        if self.recency:
            recency_bias = compute_recency_bias(histories, self.num_items, _RECENCY_TIME_SCALE, _RECENCY_SMOOTHING)
            bias += _RECENCY_WEIGHT * recency_bias
        evidence = np.log1p(strengths / _TRANSITION_SMOOTHING)
        return {"successors": successors, "evidence": evidence, "bias": bias.astype(np.float32)}

    @override
    def setup(self) -> None:
        width = self.width or _BASE_WIDTH
        self.item = self.item_table("item", width, init=nn.initializers.normal(_EMBEDDING_INIT_SCALE))
        if self.untied:
            self.context = self.item_table("context", width, init=nn.initializers.zeros)

    @nn.compact
    @override
    def encode(self, row: Batch, *, train: bool = False) -> Queries:
        states = self._embed_inputs(row, train)
        for block_index in range(self.blocks):
            states = self._apply_block(block_index, states, row, train)
        states = LayerNorm(name="final_norm")(states)
        boost_terms = []
        if self.repeats:
            boost_terms.append(self._compute_repeat_boosts(states, row))
        if self.prior and self.counts:
            boost_terms.append(self._compute_successor_boosts(row, self.prior))
        vectors = normalize_vectors(states)
        if not boost_terms:
            return vectors
        items, boosts = zip(*boost_terms, strict=True)
        return Boosted(vectors, jnp.hstack(items), jnp.hstack(boosts))

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return normalize_vectors(self.item[items])

    @override
    def biases(self, items: jax.Array) -> jax.Array | float:
        return self.prior * self.counts["bias"][items] if self.prior and self.counts else 0.0

    @nn.nowrap
    def _embed_inputs(self, row: Batch, train: bool) -> jax.Array:
        embeddings = self.item[row.items]
        if self.untied:
            embeddings += self.context[row.items]
        embeddings = apply_dropout(embeddings / _EMBEDDING_INIT_SCALE, self.dropout or 0.0, train)
        for name, (buckets, bucket_count) in self._bucketize_features(row).items():
            table = self.param(name, nn.initializers.zeros, (bucket_count, embeddings.shape[-1]))
            embeddings += jax.nn.one_hot(buckets, bucket_count, dtype=embeddings.dtype) @ table
        return embeddings

    @nn.nowrap
    def _bucketize_features(self, row: Batch) -> dict[str, tuple[jax.Array, int]]:
        """Returns the bucket `[length]` of each input and the number of buckets, by the name of their embeddings."""
        features = {"age": (compute_bit_length(row.positions), self.max_history.bit_length() + 1)}
        if self.event_types:
            # Index 1 is the most frequent type. Like a missing type, it falls outside the buckets.
            event_types = row.event_features.get(EVENT_TYPE_FEATURE, jnp.zeros_like(row.items))
            features["event_type"] = (event_types - 2, _EVENT_TYPE_BUCKET_COUNT)
        if self.ratings:
            ratings = jnp.round(row.event_features[RATING_FEATURE]).astype(jnp.int32)
            features["rating"] = (jnp.minimum(ratings, _MAX_RATING) - 1, _MAX_RATING)
        if self.time_gaps:
            gaps = row.times - window(row.times, 2)[:, 1]
            has_previous_input = in_window(row, 2)[:, 1]
            features["time_gap"] = (jnp.where(has_previous_input, compute_bit_length(gaps), -1), _GAP_BUCKET_COUNT)
        return features

    @nn.nowrap
    def _apply_block(self, index: int, states: jax.Array, row: Batch, train: bool) -> jax.Array:
        width = states.shape[-1]
        dropout = self.dropout or 0.0
        normalized = LayerNorm(name=f"mixing_norm_{index}")(states)
        attention = SelfAttention(head_count=1, dropout=dropout, lag_count=self.max_history, name=f"attention_{index}")
        attended = attention(normalized, normalized, row, train=train)
        taps = self.param(f"filter_{index}", nn.initializers.zeros, (self.taps, width))
        gate = 2 * nn.sigmoid(Dense(width, name=f"gate_{index}")(normalized))
        states += apply_dropout(gate * (attended + apply_causal_filter(normalized, row, taps)), dropout, train)
        normalized = LayerNorm(name=f"cnn_norm_{index}")(states)
        feed_forward = Convolution(kernel_size=1, pool_size=1, dropout=dropout, name=f"cnn_{index}")
        return states + apply_dropout(feed_forward(normalized, row, train=train), dropout, train)

    @nn.nowrap
    def _compute_repeat_boosts(self, states: jax.Array, row: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns the row's items and R, both `[length, length]`. Only an item's newest occurrence has a boost."""
        length, width = states.shape
        is_readable = causal_mask(row)
        positions = jnp.arange(length)
        is_same_item = is_readable & (row.items[:, None] == row.items)
        is_later_occurrence = is_same_item & (positions[:, None] > positions)
        next_occurrences = jnp.where(is_later_occurrence, positions[:, None], length).min(0)
        lag_terms = self.param("repeat_lag", nn.initializers.zeros, (self.max_history,))
        count_terms = self.param("repeat_count", nn.initializers.zeros, ()) * jnp.log(is_same_item.sum(1))
        # The scale makes one optimizer step change these terms about as much as the lag and count terms.
        state_projection = nn.Dense(2, kernel_init=nn.initializers.zeros, name="repeat_state")
        query_terms, occurrence_terms = state_projection(states).T / width**0.5
        boosts = expand_lag_values(lag_terms, length) + query_terms[:, None] + occurrence_terms + count_terms
        is_newest_occurrence = is_readable & (positions[:, None] < next_occurrences)
        return jnp.broadcast_to(row.items, boosts.shape), boosts * is_newest_occurrence

    @nn.nowrap
    def _compute_successor_boosts(self, row: Batch, prior_weight: float) -> tuple[jax.Array, jax.Array]:
        """Returns the successors of the recent items and their terms of P, both `[length, lags * successors]`."""
        length = len(row.items)
        lag_count = min(_PRIOR_LAG_COUNT, self.max_history)
        recent_items = window(row.items, lag_count) * in_window(row, lag_count)
        lag_weights = prior_weight * _LAG_DECAY ** jnp.arange(lag_count)[:, None]
        boosts = lag_weights * self.counts["evidence"][recent_items]
        return self.counts["successors"][recent_items].reshape(length, -1), boosts.reshape(length, -1)
