"""Similarity functions between queries and item keys.

Queries are `[..., width]`. Keys are `[k, width]` if all queries share them, which makes scoring one matrix product,
or `[..., k, width]` if each query has its own. Scores are `[..., k]`.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

Similarity = Literal["inner-product", "squared-distance", "distance"]
_ArrayPair = tuple[jax.Array, jax.Array]

_MIN_SQUARED_NORM = 1e-12  # keeps the gradient of a square root finite at 0


class Boosted(NamedTuple):
    """Queries with sparse score offsets: each adds to the scores of a few items.

    Attributes:
        vectors: `[..., width]`, the query vectors.
        items: `[..., boosted]`, the items with an offset. The offsets of a repeated item are summed.
        boosts: `[..., boosted]`, the offsets.
    """

    vectors: jax.Array
    items: jax.Array
    boosts: jax.Array


Queries = jax.Array | Boosted


def get_query_vectors(queries: Queries) -> jax.Array:
    """Returns the vectors `[..., width]` of `queries`, without any score offsets."""
    return queries.vectors if isinstance(queries, Boosted) else queries


def score_with_boosts(
    score: Callable[[jax.Array], jax.Array], queries: Queries, items: jax.Array, num_items: int
) -> jax.Array:
    """Scores queries, and adds their score offsets if they are `Boosted`.

    Args:
        score: maps query vectors `[..., width]` to the scores `[..., k]` of `items`.
        queries: the queries.
        items: `[k]` if all queries share them, or else `[..., k]`.
        num_items: the size of the catalogue.

    Returns:
        Scores `[..., k]`.
    """
    if not isinstance(queries, Boosted):
        return score(queries)
    if items.ndim == 1 and queries.items.ndim == 2:
        offsets = _scatter_boosts(queries, items, num_items)
    else:
        is_boosted = items[..., None] == queries.items[..., None, :]
        offsets = (is_boosted * queries.boosts[..., None, :]).sum(-1)
    return score(queries.vectors) + offsets


def find_first_columns(items: jax.Array, num_items: int) -> jax.Array:
    """Returns `[num_items + 1]`: the index of each item's first occurrence in `items` `[k]`, or k if it has none.

    >>> find_first_columns(jnp.array([3, 1, 3]), num_items=3).tolist()
    [3, 1, 3, 0]
    """
    return jnp.full(num_items + 1, len(items)).at[items].min(jnp.arange(len(items)))


def compute_similarity(
    similarity: Similarity, queries: jax.Array, keys: jax.Array, key_squared_norms: jax.Array | None = None
) -> jax.Array:
    """Compares queries with keys.

    >>> compute_similarity("distance", jnp.array([3.0, 4.0]), jnp.array([[0.0, 0.0], [3.0, 6.0]])).tolist()
    [-5.0, -2.0]

    Args:
        similarity: "inner-product" for q . k, "squared-distance" for -|q - k|^2, or "distance" for -|q - k|.
        queries: `[..., width]`.
        keys: `[k, width]` or `[..., k, width]`.
        key_squared_norms: `[k]`, optionally precomputed for shared keys.

    Returns:
        Scores `[..., k]`.
    """
    if similarity == "inner-product":
        return inner_product(queries, keys)
    if keys.ndim == 2:
        # The expanded square needs no intermediate array `[..., k, width]`.
        if key_squared_norms is None:
            key_squared_norms = compute_squared_norm(keys)
        norm_sums = compute_squared_norm(queries)[..., None] + key_squared_norms
        squared_distances = norm_sums - inner_product(2 * queries, keys)
    else:
        squared_distances = compute_squared_norm(queries[..., None, :] - keys)
    if similarity == "squared-distance":
        return -squared_distances
    return -jnp.sqrt(jnp.maximum(squared_distances, _MIN_SQUARED_NORM))


def inner_product(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """Returns the inner products `[..., k]` of `queries` `[..., width]` with shared or per-query `keys`."""
    if keys.ndim == 2:
        return _multiply_shared_keys(queries, keys)
    return jnp.einsum("...d,...kd->...k", queries, keys)


def compute_squared_norm(vectors: jax.Array) -> jax.Array:
    """Returns the squared L2 norms `[...]` of `vectors` `[..., width]`."""
    return jnp.vecdot(vectors, vectors)


def normalize_vectors(vectors: jax.Array) -> jax.Array:
    """Returns `vectors` `[..., width]` scaled to unit L2 norm. A zero vector stays zero."""
    return vectors * jax.lax.rsqrt(compute_squared_norm(vectors) + _MIN_SQUARED_NORM)[..., None]


def _scatter_boosts(queries: Boosted, items: jax.Array, num_items: int) -> jax.Array:
    """Returns the offsets `[n, k]` of shared `items` `[k]`, in O(boosted + k) time per query and not O(boosted * k)."""
    query_count = len(queries.items)
    item_columns = find_first_columns(items, num_items)
    rows = jnp.arange(query_count)[:, None]
    # The extra last column receives the boosts of items that are not in `items`.
    offsets = jnp.zeros((query_count, len(items) + 1))
    offsets = offsets.at[rows, item_columns[queries.items]].add(queries.boosts, mode="promise_in_bounds")
    # A repeated item reads the column of its first occurrence.
    return offsets.at[:, item_columns[items]].get(mode="promise_in_bounds")


@jax.custom_jvp
def _multiply_shared_keys(queries: jax.Array, keys: jax.Array) -> jax.Array:
    return jnp.tensordot(queries, keys, (-1, -1))


@_multiply_shared_keys.defjvp
def _multiply_shared_keys_jvp(primals: _ArrayPair, tangents: _ArrayPair) -> _ArrayPair:
    """The product rule. The keys' gradient transposes the queries instead of the scores: 3x faster on a CPU."""
    queries, keys = primals
    query_tangents, key_tangents = tangents
    query_columns = jax.lax.optimization_barrier(jnp.moveaxis(queries, -1, 0))
    key_tangent_columns = jax.lax.optimization_barrier(key_tangents.T)
    query_term = _multiply_shared_keys(query_tangents, keys)
    key_term = jnp.tensordot(query_columns, key_tangent_columns, (0, 0))
    return _multiply_shared_keys(queries, keys), query_term + key_term
