"""Exact top-K recommendations.

The top K items lie in the K groups of items with the highest maxima, so only those groups are sorted.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.backends import get_backend_profile
from nextitem_jax.devices import map_blocks, select_devices
from nextitem_jax.ragged import RaggedArray
from nextitem_jax.ranking.tiles import (
    ExcludedCells,
    Scorer,
    Tiling,
    check_scores_finite,
    count_rows,
    iterate_blocks,
    iterate_excluded_cells,
)
from nextitem_jax.shapes import ceil_divide, round_up_to_power_of_two


class _TopItems(NamedTuple):
    """Each user's best items so far and their scores, both `[users, k]`, best first."""

    items: jax.Array
    scores: jax.Array


def top_k(
    score: Scorer,
    queries: Any,
    k: int,
    *,
    num_items: int,
    excluded: RaggedArray | None = None,
    allowed: np.ndarray | None = None,
    tile: tuple[int, int] | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Finds each user's highest-scoring items among 1..`num_items`. The lower item index wins a tie.

    Args:
        score: the scorer.
        queries: `[users, ...]`, or a pytree of such arrays.
        k: the number of items per user.
        num_items: the size of the catalogue.
        excluded: each user's items to exclude.
        allowed: `[num_items + 1]`, false for items to exclude for all users.
        tile: the maximum numbers of users and of items in a tile.
        devices: the devices among which users are divided, by default all.

    Returns:
        Items and their scores, both `[users, min(k, num_items)]`, best first. If too few items remain, a row ends with
        item 0 and score -inf.

    Raises:
        UserError: if the score of an eligible item is not finite.
    """
    num_users = count_rows(queries)
    k = min(k, num_items)
    tiling = _choose_tiling(num_users, num_items, k, tile)
    blocks = zip(
        iterate_blocks(queries, tiling.tile_users), iterate_excluded_cells(excluded, num_users, tiling), strict=True
    )
    results = list(
        map_blocks(_find_block_top_items, (score, allowed), blocks, select_devices(devices), tiling=tiling, k=k)
    )
    items = np.concatenate([result.items for result in results])[:num_users]
    scores = np.concatenate([result.scores for result in results])[:num_users]
    check_scores_finite(np.isposinf(scores))
    return items, scores


def _choose_tiling(num_users: int, num_items: int, k: int, tile: tuple[int, int] | None) -> Tiling:
    if tile:
        tile_users, max_tile_items = tile
    else:
        profile = get_backend_profile()
        tile_users = min(round_up_to_power_of_two(num_users), profile.top_k_tile_users)
        max_tile_items = profile.top_k_tile_scores // tile_users
    tile_count = ceil_divide(num_items, max_tile_items)
    tile_items = ceil_divide(num_items, tile_count)
    # This size balances the sort of the groups against the sort of the items in the top k groups.
    group_size = round_up_to_power_of_two(math.isqrt(tile_items // k))
    group_count = ceil_divide(tile_items, group_size)
    return Tiling(num_items, tile_users, group_count * group_size, group_size)


def _find_block_top_items(
    shared: tuple[Scorer, jax.Array | None], block: tuple[Any, ExcludedCells], tiling: Tiling, k: int
) -> _TopItems:
    """Returns the top `k` items for one block of users."""
    score, allowed = shared
    queries, excluded = block

    def mask_cells(scores: jax.Array, cells: jax.Array) -> jax.Array:
        return scores.at[cells].set(-jnp.inf, mode="drop")

    def process_tile(tile_index: jax.Array, best: _TopItems) -> _TopItems:
        items = tiling.get_tile_items(tile_index)
        scores = score(queries, jnp.minimum(items, tiling.num_items))
        is_eligible = items <= tiling.num_items
        if allowed is not None:
            is_eligible &= allowed[items]
        # A non-finite score becomes +inf, so that it reaches the result, where `top_k` detects it.
        scores = jnp.where(jnp.isfinite(scores), scores, jnp.inf)
        scores = jnp.where(is_eligible, scores, -jnp.inf)
        scores = excluded.reduce_tile(tile_index, mask_cells, scores.ravel())
        grouped_scores = scores.reshape(tiling.tile_users, tiling.group_size, tiling.group_count)
        return _merge_tile(best, grouped_scores, first_item=items[0])

    shape = (tiling.tile_users, k)
    initial = _TopItems(jnp.zeros(shape, int), jnp.full(shape, -jnp.inf))
    return jax.lax.fori_loop(0, tiling.tile_count, process_tile, initial)


def _merge_tile(best: _TopItems, scores: jax.Array, first_item: jax.Array) -> _TopItems:
    """Returns the top items among `best` and a tile with `scores` `[users, group_size, group_count]`."""
    num_users, group_size, group_count = scores.shape
    _, k = best.scores.shape
    threshold = best.scores[:, -1:]
    group_maxima, groups = jax.lax.top_k(_mask_below(scores.max(1), threshold), min(k, group_count))
    if group_count >= k:
        threshold = jnp.maximum(threshold, group_maxima.min(1, keepdims=True))
    # Candidates are put in item order, so that ties are broken as in one stable sort of all items.
    groups = jnp.sort(groups, stable=False)
    candidate_scores = jnp.take_along_axis(scores, groups[:, None], 2).swapaxes(1, 2).reshape(num_users, -1)
    merged_scores, indices = jax.lax.top_k(jnp.hstack([best.scores, _mask_below(candidate_scores, threshold)]), k)
    group_indices, offsets_in_group = jnp.divmod(indices - k, group_size)
    candidate_items = first_item + group_size * jnp.take_along_axis(groups, group_indices, 1) + offsets_in_group
    merged_items = jnp.where(indices < k, jnp.take_along_axis(best.items, indices, 1), candidate_items)
    return _TopItems(merged_items, merged_scores)


def _mask_below(scores: jax.Array, threshold: jax.Array) -> jax.Array:
    """Sets scores below `threshold` to -inf. On a CPU, `lax.top_k` spends its time on the entries that it inserts."""
    return jnp.where(scores >= threshold, scores, -jnp.inf)
