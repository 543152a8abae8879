"""The rank of each user's target, computed as a count of higher scores with no sort."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.backends import get_backend_profile
from nextitem_jax.devices import map_blocks, replicate, select_devices
from nextitem_jax.ragged import RaggedArray, make_empty_rows
from nextitem_jax.ranking.tiles import (
    ExcludedCells,
    Scorer,
    Tiling,
    check_scores_finite,
    compute_cell_capacity,
    iterate_blocks,
    iterate_excluded_cells,
)
from nextitem_jax.shapes import round_up_to_power_of_two

_MIN_TILE_SIZE = 32
_CANDIDATES_PER_BLOCK = 2**16


def target_ranks(
    score: Scorer,
    queries: Any,
    targets: np.ndarray,
    *,
    num_items: int,
    excluded: RaggedArray | None = None,
    max_rank: int | np.ndarray | None = None,
    order: np.ndarray | None = None,
    tile: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> np.ndarray:
    """Ranks each user's target among items 1..`num_items`. Ties count against the target.

    Args:
        score: the scorer.
        queries: `[users, ...]`, or a pytree of such arrays.
        targets: `[users]`, the target items.
        num_items: the size of the catalogue.
        excluded: each user's items to exclude from the ranking. An excluded target has rank infinity.
        max_rank: a scalar or `[users]`. Larger ranks are returned as infinity. Scoring stops for a user once that many
            items outrank the target, which for most users is after a small fraction of the catalogue.
        order: `[num_items]`, the order in which items are scored. With `max_rank`, popular items first is fastest.
        tile: the number of users, and of items, in a tile.
        devices: the devices among which users are divided, by default all.

    Returns:
        1-based ranks `[users]`, as float64.

    Raises:
        UserError: if a computed score is not finite.
    """
    num_users = len(targets)
    devices = select_devices(devices)
    tile_size = tile or _choose_tile_size(num_users, num_items)
    tiling = Tiling(num_items, tile_size, tile_size)
    if order is None:
        order = np.arange(1, num_items + 1)
    order_positions = _invert_order(order)
    shared = replicate((score, order.astype(np.int32)), devices)
    excluded = RaggedArray(*(excluded or make_empty_rows(num_users)))
    cell_capacity = compute_cell_capacity(excluded.offsets, tile_size)

    ranks = np.where(contains(excluded, targets), np.inf, 1.0)
    target_scores = np.zeros(num_users, np.float32)
    active_users = np.arange(num_users)
    for tile_range in _iterate_tile_ranges(tiling.tile_count, is_incremental=max_rank is not None):
        if len(active_users) == 0:
            break
        offsets, items = excluded.take_rows(active_users)
        blocks = zip(
            iterate_blocks((queries, targets, target_scores), tile_size, active_users),
            iterate_excluded_cells(
                RaggedArray(offsets, order_positions[items]), len(active_users), tiling, cell_capacity
            ),
            itertools.repeat(tile_range),
        )
        results = map_blocks(_rank_block, shared, blocks, devices, tiling=tiling)
        count_blocks, target_score_blocks = zip(*results, strict=True)
        ranks[active_users] += _concatenate_counts(count_blocks, len(active_users))
        target_scores[active_users] = np.concatenate(target_score_blocks)[: len(active_users)]
        if max_rank is not None:
            ranks[ranks > max_rank] = np.inf
        active_users = np.flatnonzero(np.isfinite(ranks))
    return ranks


def sampled_ranks(
    score: Scorer,
    queries: Any,
    targets: np.ndarray,
    negatives: np.ndarray,
    *,
    devices: Sequence[jax.Device] | None = None,
) -> np.ndarray:
    """Ranks each user's target among that user's sampled negatives. Ties count against the target.

    Args:
        score: the scorer.
        queries: `[users, ...]`, or a pytree of such arrays.
        targets: `[users]`, the target items.
        negatives: `[users, k]`, the other candidates; 0 is padding.
        devices: the devices among which users are divided, by default all.

    Returns:
        1-based ranks `[users]`, as float64.

    Raises:
        UserError: if a score is not finite.
    """
    num_users, negative_count = negatives.shape
    block_size = max(min(_CANDIDATES_PER_BLOCK // negative_count, num_users), 1)
    blocks = iterate_blocks((queries, np.column_stack([targets, negatives])), block_size)
    return _concatenate_counts(map_blocks(_rank_candidates, score, blocks, select_devices(devices)), num_users)


def contains(sets: RaggedArray, items: np.ndarray) -> np.ndarray:
    """Returns `[users]`: whether each user's row of `sets` holds that user's element of `items` `[users]`.

    >>> contains(RaggedArray(offsets=np.array([0, 2, 3]), values=np.array([4, 7, 5])), np.array([7, 4])).tolist()
    [True, False]
    """
    offsets, values = sets
    rows = np.repeat(np.arange(len(items)), np.diff(offsets))
    return np.bincount(rows[values == items[rows]], minlength=len(items)) > 0


def _choose_tile_size(num_users: int, num_items: int) -> int:
    tile_size = round_up_to_power_of_two(max(min(num_users, num_items), _MIN_TILE_SIZE))
    return min(tile_size, get_backend_profile().rank_tile_size)


def _invert_order(order: np.ndarray) -> np.ndarray:
    """Returns `[num_items + 1]`: the 1-based position of each item in `order`."""
    positions = np.zeros(len(order) + 1, np.int32)
    positions[order] = np.arange(1, len(order) + 1)
    return positions


def _iterate_tile_ranges(tile_count: int, *, is_incremental: bool) -> Iterator[np.ndarray]:
    """Yields `[start, stop]` pairs that cover all tiles: ranges of 1, 2, 4... tiles if incremental, or else one."""
    start = 0
    while start < tile_count:
        stop = min(2 * start + 1, tile_count) if is_incremental else tile_count
        yield np.array([start, stop], np.int32)
        start = stop


def _rank_block(
    shared: tuple[Scorer, jax.Array], block: tuple[tuple[Any, ...], ExcludedCells, jax.Array], tiling: Tiling
) -> tuple[jax.Array, jax.Array]:
    """Returns the number of items that outrank each target in a range of tiles, and the targets' scores."""
    score, order = shared
    user_arrays, excluded, tile_range = block
    queries, targets, cached_target_scores = user_arrays
    start, stop = tile_range
    # The targets are scored in a tile of the usual shape. A product of another shape could round differently, and a
    # model that scores all items equally would then appear to rank its target first.
    target_scores = jax.lax.cond(
        start == 0, lambda: jnp.diagonal(score(queries, targets)), lambda: cached_target_scores
    )

    def count_tile(tile_index: jax.Array, higher_score_counts: jax.Array) -> jax.Array:
        positions = tiling.get_tile_items(tile_index)
        items = order[jnp.minimum(positions, tiling.num_items) - 1]
        scores = score(queries, items)
        is_candidate = (positions <= tiling.num_items) & (items != targets[:, None])
        outranks_target = (is_candidate & (scores >= target_scores[:, None])) + _propagate_non_finite(scores)

        def subtract_excluded(counts: jax.Array, cells: jax.Array) -> jax.Array:
            return counts.at[cells // tiling.tile_items].add(-outranks_target.ravel()[cells], mode="drop")

        return excluded.reduce_tile(tile_index, subtract_excluded, higher_score_counts + outranks_target.sum(1))

    higher_score_counts = jax.lax.fori_loop(start, stop, count_tile, _propagate_non_finite(target_scores))
    return higher_score_counts, target_scores


def _rank_candidates(score: Scorer, block: tuple[Any, jax.Array]) -> jax.Array:
    """Returns the rank of each user's first candidate, which is the target and counts itself."""
    queries, candidates = block
    scores = score(queries, candidates)
    reaches_target = (scores >= scores[:, :1]) + _propagate_non_finite(scores)
    return jnp.where(candidates > 0, reaches_target, 0).sum(-1)


def _propagate_non_finite(scores: jax.Array) -> jax.Array:
    """Returns 0 for a finite score and NaN for any other. Added to a count, it checks the scores in the same pass."""
    return 0 * scores


def _concatenate_counts(blocks: Iterable[np.ndarray], num_users: int) -> np.ndarray:
    counts = np.concatenate(list(blocks))[:num_users]
    check_scores_finite(np.isnan(counts))
    return counts.astype(np.float64)
