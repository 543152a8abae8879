"""Operations on ragged data: consecutive segments of different lengths, stored in one flat array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_WORD_BITS = 64


class RaggedArray(NamedTuple):
    """Rows of different lengths. Row i is `values[offsets[i] : offsets[i + 1]]`.

    Attributes:
        offsets: `[rows + 1]`, starting at 0.
        values: `[total length]`.
    """

    offsets: np.ndarray
    values: np.ndarray

    @property
    def row_indices(self) -> np.ndarray:
        """`[total length]`: the row of each value."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def take_rows(self, rows: np.ndarray) -> RaggedArray:
        """Returns a copy of the rows with the indices `rows` `[n]`."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        return RaggedArray(lengths_to_offsets(lengths), self.values[concatenate_ranges(starts, lengths)])

    def filter_values(self, mask: np.ndarray) -> RaggedArray:
        """Returns the same rows with only the values where `mask` `[total length]` is true."""
        return RaggedArray(lengths_to_offsets(count_per_segment(mask, self.offsets)), self.values[mask])


def make_empty_rows(row_count: int) -> RaggedArray:
    """Returns `row_count` int32 rows of length 0."""
    return RaggedArray(np.zeros(row_count + 1, np.int64), np.zeros(0, np.int32))


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns the boundaries `[n + 1]` of consecutive segments with the given `lengths` `[n]`.

    >>> lengths_to_offsets(np.array([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the concatenation of `range(start, start + length)` over `starts` `[n]` and `lengths` `[n]`.

    >>> concatenate_ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    offsets = lengths_to_offsets(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices


def count_per_segment(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns `[segments]`: the number of true values of `mask` `[n]` between consecutive `offsets`.

    >>> count_per_segment(np.array([True, True, False, True]), np.array([0, 3, 4])).tolist()
    [2, 1]
    """
    return np.diff(np.searchsorted(np.flatnonzero(mask), offsets))


def search_segments(
    values: jax.Array, starts: jax.Array, ends: jax.Array, queries: jax.Array, step_count: int | None = None
) -> jax.Array:
    """A binary search on the device, of a different sorted segment of `values` for each query.

    >>> search_segments(jnp.array([2, 5, 9, 1, 4]), jnp.array([0, 3]), jnp.array([3, 5]), jnp.array(5)).tolist()
    [1, 5]

    Args:
        values: `[n]`, not empty, and ascending within each segment.
        starts: `[...]`, the first index of each query's segment.
        ends: `[...]`, the index after its last. It broadcasts with `starts` and `queries`.
        queries: `[...]`, the values to search for.
        step_count: at least the bit length of the longest segment's length. By default it is computed on the device.

    Returns:
        `[...]`: the first index in each segment whose value is at least the query, or else the segment's end.
    """
    bit_count = compute_bit_length(jnp.max(ends - starts, initial=0)) if step_count is None else step_count

    def advance_indices(step: jax.Array, indices: jax.Array) -> jax.Array:
        probes = indices + (1 << (bit_count - 1 - step))
        return jnp.where((probes <= ends) & (values[probes - 1] < queries), probes, indices)

    initial_indices, _, _ = jnp.broadcast_arrays(starts, ends, queries)
    return jax.lax.fori_loop(0, bit_count, advance_indices, initial_indices)


def compute_bit_length(values: jax.Array) -> jax.Array:
    """Returns `int.bit_length` of each of the non-negative integers `values` `[...]`."""
    return jnp.iinfo(values.dtype).bits - jax.lax.clz(values)


def argsort_by_keys(*keys: np.ndarray) -> np.ndarray:
    """Returns the indices `[n]` of a stable sort by the first of the integer `keys` `[n]`, then by the next.

    This is a radix sort. Each pass sorts 64-bit words that hold some bits of a key above the current rank. NumPy sorts
    plain words with vector instructions, several times faster than `lexsort`.

    >>> argsort_by_keys(np.array([2, 1, 2, 1]), np.array([5, 9, -3, 9])).tolist()
    [1, 3, 2, 0]
    """
    size = len(keys[0])
    order = np.arange(size)
    if size == 0:
        return order
    rank_bits = size.bit_length()
    for key in reversed(keys):
        minimum = int(key.min())
        # Timestamps in nanoseconds are usually whole seconds or days. Dividing that unit out saves a pass.
        unit = int(np.gcd.reduce(key)) if int(key.max()) - minimum >= 2 ** (_WORD_BITS - rank_bits) else 1
        key_bits = ((int(key.max()) - minimum) // unit).bit_length()
        for shift in range(0, key_bits, _WORD_BITS - rank_bits):
            words = key[order].astype(np.int64, copy=False).view(np.uint64)
            words -= np.uint64(minimum % 2**_WORD_BITS)
            words //= np.uint64(unit << shift)
            words <<= np.uint64(rank_bits)
            words |= np.arange(size, dtype=np.uint32 if size <= 2**32 else np.uint64)
            words.sort()
            words &= np.uint64(2**rank_bits - 1)
            order = order[words.view(np.int64)]
    return order


def count_occurrences(values: np.ndarray, sorted_population: np.ndarray) -> np.ndarray:
    """Returns `[n]`: how often each of `values` `[n]` occurs in `sorted_population`.

    >>> count_occurrences(np.array([7, 5]), np.array([3, 7, 7])).tolist()
    [2, 0]
    """
    return np.searchsorted(sorted_population, values, "right") - np.searchsorted(sorted_population, values)


def count_prior_duplicates(*keys: np.ndarray) -> np.ndarray:
    """Returns `[n]`: for each index, the number of lower indices that are equal in all of `keys` `[n]`.

    >>> count_prior_duplicates(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order = argsort_by_keys(*keys)
    ranks = np.arange(len(order))
    is_group_start = np.any([key[order] != np.roll(key[order], 1) for key in keys], axis=0)
    duplicate_counts = np.empty_like(order)
    duplicate_counts[order] = ranks - np.maximum.accumulate(ranks * is_group_start)
    return duplicate_counts
