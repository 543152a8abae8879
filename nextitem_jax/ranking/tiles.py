"""Divides the score matrix of users x items into tiles, and finds each tile's excluded cells."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from nextitem_jax.errors import UserError
from nextitem_jax.ragged import RaggedArray, lengths_to_offsets, make_empty_rows
from nextitem_jax.shapes import ceil_divide, round_up_to_power_of_two

Scorer = Callable[[Any, jax.Array], jax.Array]

_CELLS_PER_PAGE = 1024
_OUT_OF_RANGE_CELL = 2**30
_MIN_CELL_CAPACITY = 2**14


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The shape of the tiles. A block is one row of tiles: `tile_users` users and all items.

    The columns of a tile interleave groups of consecutive items: the first item of every group, then the second, and
    so on. The maximum of each group is then an element-wise maximum of slices, which is fast on any device.

    Attributes:
        num_items: the size of the catalogue.
        tile_users: the number of rows in a tile.
        tile_items: the number of columns in a tile, a multiple of `group_size`.
        group_size: the number of consecutive items in a group.
    """

    num_items: int
    tile_users: int
    tile_items: int
    group_size: int = 1

    @property
    def tile_count(self) -> int:
        """The number of tiles in a block."""
        return ceil_divide(self.num_items, self.tile_items)

    @property
    def group_count(self) -> int:
        """The number of groups in a tile."""
        return self.tile_items // self.group_size

    def get_tile_items(self, tile_index: jax.Array) -> jax.Array:
        """Returns the item `[tile_items]` in each column. In the last tile, some may exceed `num_items`."""
        first_item = 1 + tile_index * self.tile_items
        return first_item + jnp.arange(self.tile_items).reshape(-1, self.group_size).T.ravel()

    def locate_items(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tile index `[n]` and the column `[n]` of each of `items` `[n]`."""
        tile_indices, offsets = np.divmod(items - 1, self.tile_items)
        columns = offsets % self.group_size * self.group_count + offsets // self.group_size
        return tile_indices, columns


@struct.dataclass
class ExcludedCells:
    """The excluded (user, item) pairs of one block, ordered by tile.

    Attributes:
        cells: `[capacity]`, each pair's index in its flattened tile, followed by padding.
        offsets: `[tile_count + 1]`. Tile t has the cells from `offsets[t]` to `offsets[t + 1]`.
    """

    cells: jax.Array | np.ndarray
    offsets: jax.Array | np.ndarray

    def reduce_tile[Carry](
        self, tile_index: jax.Array, function: Callable[[Carry, jax.Array], Carry], initial: Carry
    ) -> Carry:
        """Reduces one tile's cells, in pages of a fixed size.

        Args:
            tile_index: the tile.
            function: maps the carry and one page of cells to a new carry. Padding cells are out of range.
            initial: the first carry.

        Returns:
            The last carry.
        """
        start = self.offsets[tile_index]
        end = self.offsets[tile_index + 1]

        def reduce_page(page: jax.Array, carry: Carry) -> Carry:
            indices = start + page * _CELLS_PER_PAGE + jnp.arange(_CELLS_PER_PAGE)
            return function(carry, jnp.where(indices < end, self.cells[indices], _OUT_OF_RANGE_CELL))

        return jax.lax.fori_loop(0, ceil_divide(end - start, _CELLS_PER_PAGE), reduce_page, initial)


def count_rows(arrays: Any) -> int:
    """Returns the length of the leading axis of the pytree `arrays`."""
    return len(jax.tree.leaves(arrays)[0])


def iterate_blocks(arrays: Any, block_size: int, rows: np.ndarray | None = None) -> Iterator[Any]:
    """Divides arrays into blocks of rows.

    Args:
        arrays: a pytree of arrays `[n, ...]`.
        block_size: the number of rows in a block.
        rows: the indices of the rows to include, by default all.

    Yields:
        Pytrees of NumPy arrays `[block_size, ...]`. The last block repeats its last row, so padding has valid values.
    """
    arrays = jax.device_get(arrays)
    if rows is None:
        rows = np.arange(count_rows(arrays))
    for start in range(0, len(rows), block_size):
        block_rows = rows.take(np.arange(start, start + block_size), mode="clip")
        yield jax.tree.map(operator.itemgetter(block_rows), arrays)


def compute_cell_capacity(offsets: np.ndarray, block_size: int) -> int:
    """Returns a length for `ExcludedCells.cells` that fits each block of the ragged rows with these `offsets`.

    It is rounded up, so that similar inputs, such as the validation and test sets, reuse one compiled program.
    """
    cells_per_block = np.diff(offsets[:-1:block_size], append=offsets[-1])
    return round_up_to_power_of_two(max(_MIN_CELL_CAPACITY, cells_per_block.max()))


def iterate_excluded_cells(
    excluded: RaggedArray | None, num_users: int, tiling: Tiling, min_capacity: int = 0
) -> Iterator[ExcludedCells]:
    """Yields the excluded cells of each block of users.

    Args:
        excluded: each user's excluded items, or None for none.
        num_users: the number of users.
        tiling: the shape of the tiles.
        min_capacity: the minimum length of `ExcludedCells.cells`.
    """
    offsets, items = excluded or make_empty_rows(num_users)
    capacity = max(min_capacity, compute_cell_capacity(offsets, tiling.tile_users))
    for first_user in range(0, num_users, tiling.tile_users):
        block_offsets = offsets[first_user : first_user + tiling.tile_users + 1]
        tile_indices, columns = tiling.locate_items(items[block_offsets[0] : block_offsets[-1]])
        rows = np.repeat(np.arange(len(block_offsets) - 1), np.diff(block_offsets))
        cells = np.zeros(capacity, np.int32)
        cells[: len(rows)] = (rows * tiling.tile_items + columns)[np.argsort(tile_indices)]
        cells_per_tile = np.bincount(tile_indices, minlength=tiling.tile_count)
        yield ExcludedCells(cells, lengths_to_offsets(cells_per_tile).astype(np.int32))


def check_scores_finite(is_non_finite: np.ndarray) -> None:
    """Raises a `UserError` if any element of the mask `is_non_finite` is true."""
    if is_non_finite.any():
        raise UserError(
            "The model returned a score that is not finite: train it again with a lower `Optimizer.learning_rate`."
        )
