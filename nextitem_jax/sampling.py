"""Exact negative sampling on the device, by an inverse CDF with no rejection loop.

Each item has an integer weight, and so covers an interval of the cumulative weights. A sample is a uniform integer
below the total weight. To exclude items, sample below the total weight of the others, and then shift the sample past
the intervals of the excluded items.

>>> sampler = make_sampler(3, excluded=RaggedArray(offsets=np.array([0, 2]), values=np.array([1, 3])))
>>> draw_unseen(jax.random.key(0), sampler, users=jnp.array([1]), count=4).tolist()
[[2, 2, 2, 2]]
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from nextitem_jax.ragged import RaggedArray, make_empty_rows, search_segments

_WEIGHT_SCALE = 2**30  # the approximate sum of non-uniform integer weights, which must fit in int32


@struct.dataclass
class Sampler:
    """A distribution over items 1..N, and the items to exclude for each user. Build it with `make_sampler`.

    An entry is one excluded item of one user. Entries are sorted by user and then by item.

    Attributes:
        cumulative_weights: `[N + 1]`. Item j covers the integers from element j - 1 up to, but not including, j.
        entry_offsets: `[users + 2]`. User u has the entries from `entry_offsets[u]` to `entry_offsets[u + 1]`.
        allowed_weight_before: `[entries + 1]`, the weight of the user's allowed items below each entry.
        excluded_weight_through: `[entries + 1]`, the weight of the user's entries up to and including each entry.
        is_uniform: whether every item has weight 1.
        search_steps: the number of steps of a binary search among one user's entries.
    """

    cumulative_weights: jax.Array
    entry_offsets: jax.Array
    allowed_weight_before: jax.Array
    excluded_weight_through: jax.Array
    is_uniform: bool = struct.field(pytree_node=False)
    search_steps: int = struct.field(pytree_node=False)

    @property
    def num_items(self) -> int:
        """N, the size of the catalogue."""
        return len(self.cumulative_weights) - 1

    @property
    def total_weight(self) -> jax.Array:
        """The sum of the integer weights of all items."""
        return self.cumulative_weights[-1]

    @property
    def has_exclusions(self) -> bool:
        """Whether any user has excluded items."""
        return self.search_steps > 0


def make_sampler(num_items: int, *, weights: np.ndarray | None = None, excluded: RaggedArray | None = None) -> Sampler:
    """Builds a sampler on the host.

    Args:
        num_items: N, the size of the catalogue.
        weights: `[N]`, positive and proportional to the probabilities of items 1..N. Uniform by default.
        excluded: each user's distinct, sorted items to exclude, as from `Histories.item_sets`. Row 0 is user 1's.

    Returns:
        A pytree of device arrays, which can be passed to a jitted function.
    """
    integer_weights = np.ones(num_items) if weights is None else np.ceil(weights / weights.sum() * _WEIGHT_SCALE)
    cumulative_weights = np.pad(integer_weights.cumsum(), (1, 0)).astype(np.int32)
    offsets, items = excluded or make_empty_rows(0)
    entry_counts = np.diff(offsets)
    entry_weights = np.diff(cumulative_weights)[items - 1]
    # These sums overflow int32, but their differences within one user are exact.
    running_weights = np.pad(entry_weights, (1, 0)).cumsum(dtype=np.int32)
    excluded_weight_through = running_weights[1:] - np.repeat(running_weights[offsets[:-1]], entry_counts)
    allowed_weight_before = cumulative_weights[items] - excluded_weight_through
    arrays = {
        "cumulative_weights": cumulative_weights,
        "entry_offsets": np.pad(offsets, (1, 0)),  # user 0 has no entries
        # One padding element, since an empty array cannot be indexed.
        "allowed_weight_before": np.pad(allowed_weight_before, (0, 1)),
        "excluded_weight_through": np.pad(excluded_weight_through, (0, 1)),
    }
    return Sampler(
        **jax.device_put({name: array.astype(np.int32) for name, array in arrays.items()}),
        is_uniform=weights is None,
        search_steps=int(entry_counts.max(initial=0)).bit_length(),
    )


def log_q(sampler: Sampler, items: jax.Array) -> jax.Array | float:
    """Returns the log probabilities `[...]` of sampling `items` `[...]`, up to a constant; 0.0 if they are uniform."""
    if sampler.is_uniform:
        return 0.0
    weights = sampler.cumulative_weights[items] - sampler.cumulative_weights[items - 1]
    mean_weight = _WEIGHT_SCALE / sampler.num_items
    return jnp.log(jnp.maximum(weights, 1) / mean_weight)


def sample_items(key: jax.Array, sampler: Sampler, count: int) -> jax.Array:
    """Returns items `[count]`, sampled with replacement from the whole catalogue."""
    samples = _sample_bounded_integers(key, (count,), sampler.total_weight)
    return _find_item_by_weight(sampler, samples)


def sample_excluding_target(key: jax.Array, sampler: Sampler, targets: jax.Array, count: int) -> jax.Array:
    """Samples items other than each target, with replacement.

    Args:
        key: a PRNG key.
        sampler: the distribution. Its per-user exclusions are ignored.
        targets: `[...]`, the items to exclude.
        count: the number of samples per target.

    Returns:
        Items `[..., count]`; 0 if the catalogue has no other item.
    """
    target_starts = sampler.cumulative_weights[jnp.maximum(targets - 1, 0), None]
    target_weights = sampler.cumulative_weights[targets, None] - target_starts
    allowed_weights = sampler.total_weight - target_weights
    samples = _sample_bounded_integers(key, (*jnp.shape(targets), count), allowed_weights)
    shifted_samples = samples + (samples >= target_starts) * target_weights
    return jnp.where(allowed_weights > 0, _find_item_by_weight(sampler, shifted_samples), 0)


def draw_unseen(key: jax.Array, sampler: Sampler, users: jax.Array, count: int) -> jax.Array:
    """Samples negatives outside each user's excluded items, with replacement.

    Args:
        key: a PRNG key.
        sampler: the distribution and the excluded items.
        users: `[...]`, user indices.
        count: the number of samples per element of `users`.

    Returns:
        Items `[..., count]`; 0 for a user with every item excluded.
    """
    shape = (*jnp.shape(users), count)
    users = jnp.expand_dims(users, -1)
    allowed_weights = _get_allowed_weight(sampler, users)
    samples = _sample_bounded_integers(key, shape, allowed_weights)
    return _find_allowed_item(sampler, users, samples, allowed_weights)


def draw_distinct_unseen(key: jax.Array, sampler: Sampler, user: jax.Array, count: int) -> jax.Array:
    """Samples negatives outside one user's excluded items, without replacement.

    Args:
        key: a PRNG key.
        sampler: a uniform distribution and the excluded items.
        user: a scalar user index.
        count: the number of samples.

    Returns:
        Distinct items `[count]`. If fewer than `count` items are allowed, the other elements are 0.
    """
    allowed_count = _get_allowed_weight(sampler, user)
    # Floyd's algorithm: sample i is uniform up to maxima[i], and becomes maxima[i] if it repeats an earlier sample.
    maxima = jnp.maximum(allowed_count, count) - count + jnp.arange(count)
    samples = _sample_bounded_integers(key, (count,), maxima + 1)

    def select_sample(index: jax.Array, selected: jax.Array) -> jax.Array:
        is_duplicate = (selected == samples[index]).any()
        return selected.at[index].set(jnp.where(is_duplicate, maxima[index], samples[index]))

    distinct_samples = jax.lax.fori_loop(0, count, select_sample, jnp.full(count, -1))
    return _find_allowed_item(sampler, user, distinct_samples, allowed_count)


def _sample_bounded_integers(key: jax.Array, shape: tuple[int, ...], bounds: jax.Array) -> jax.Array:
    """Returns uniform integers in [0, `bounds`), as the high word of 32 random bits times the bound.

    `jax.random.randint` takes a remainder instead, which favors low values by 25% at these bounds.
    """
    # The product is built from half words, since XLA's `mulhi` does not compile on a CPU with several hosts.
    bits_high, bits_low = _split_half_words(jax.random.bits(key, shape))
    bound_high, bound_low = _split_half_words(bounds.astype(jnp.uint32))
    middle_high, middle_low = _split_half_words(bits_high * bound_low + (bits_low * bound_low >> 16))
    carry = (middle_low + bits_low * bound_high) >> 16
    return (bits_high * bound_high + middle_high + carry).astype(jnp.int32)


def _split_half_words(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    return words >> 16, words & 0xFFFF


def _find_item_by_weight(sampler: Sampler, samples: jax.Array) -> jax.Array:
    """The inverse CDF: returns the item whose interval of cumulative weights holds each of `samples`."""
    if sampler.is_uniform:
        return samples + 1
    return jnp.searchsorted(sampler.cumulative_weights, samples, side="right", method="scan_unrolled")


def _get_excluded_weight_before(sampler: Sampler, users: jax.Array, entries: jax.Array) -> jax.Array:
    return jnp.where(entries > sampler.entry_offsets[users], sampler.excluded_weight_through[entries - 1], 0)


def _get_allowed_weight(sampler: Sampler, users: jax.Array) -> jax.Array:
    return sampler.total_weight - _get_excluded_weight_before(sampler, users, sampler.entry_offsets[users + 1])


def _find_allowed_item(sampler: Sampler, users: jax.Array, samples: jax.Array, allowed_weights: jax.Array) -> jax.Array:
    """The inverse CDF over each user's allowed items. Returns 0 for a sample of `allowed_weights` or more."""
    starts = sampler.entry_offsets[users]
    ends = sampler.entry_offsets[users + 1]
    entries_above = search_segments(sampler.allowed_weight_before, starts, ends, samples + 1, sampler.search_steps)
    shifted_samples = samples + _get_excluded_weight_before(sampler, users, entries_above)
    return jnp.where(samples < allowed_weights, _find_item_by_weight(sampler, shifted_samples), 0)
