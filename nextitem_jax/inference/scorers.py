"""The scorers that the ranking kernel takes: pytrees that map queries and items to scores."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.scoring import Queries, Similarity, compute_similarity, compute_squared_norm, score_with_boosts


@struct.dataclass
class ModelScorer:
    """A model's `score` method with its variables, as a pytree."""

    model: Model = struct.field(pytree_node=False)
    variables: Variables

    def __call__(self, queries: Any, items: jax.Array) -> jax.Array:
        """Returns scores `[n, k]` of `queries` `[n, ...]` for `items`, which are `[k]` or `[n, k]`."""
        return jnp.asarray(self.model.apply(self.variables, queries, items, method="score"))


@struct.dataclass
class PrecomputedScorer:
    """A scorer for a single query, which holds every item's key: a lookup would cost more than scoring all keys.

    Attributes:
        similarity: the model's similarity function.
        keys: `[num_items + 1, width]`.
        squared_key_norms: `[num_items + 1]`.
        biases: `[num_items + 1]`.
    """

    similarity: Similarity = struct.field(pytree_node=False)
    keys: jax.Array
    squared_key_norms: jax.Array
    biases: jax.Array

    def __call__(self, queries: Queries, items: jax.Array) -> jax.Array:
        """Returns scores `[1, k]` of `queries` `[1, width]` for `items` `[k]`."""

        def score_vectors(vectors: jax.Array) -> jax.Array:
            (vector,) = vectors  # for a matrix of one row, XLA would transpose the keys
            scores = compute_similarity(self.similarity, vector, self.keys, self.squared_key_norms) + self.biases
            return scores[None, items]

        return score_with_boosts(score_vectors, queries, items, len(self.keys) - 1)


@jax.jit
@jax.default_matmul_precision("highest")  # the precision of the ranking kernel
def precompute_scorer(scorer: ModelScorer) -> PrecomputedScorer:
    """Computes the key and the bias of every item. The model must have `scores_by_keys`."""
    items = jnp.arange(scorer.model.num_items + 1)
    keys = jnp.asarray(scorer.model.apply(scorer.variables, items, method="keys"))
    biases = jnp.asarray(scorer.model.apply(scorer.variables, items, method="biases"))
    return PrecomputedScorer(
        scorer.model.similarity, keys, compute_squared_norm(keys), jnp.broadcast_to(biases, items.shape)
    )
