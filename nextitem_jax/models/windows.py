"""Sliding windows and causal masks over a packed row, which never read another segment.

A lag is a distance back from a position: lag 0 is the position itself.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.packing import Batch

MASKED_LOGIT = -1e30  # finite, so that a fully masked row produces no NaN


def window(values: jax.Array, size: int) -> jax.Array:
    """Gathers a sliding window at each position. It crosses into earlier segments, so mask it with `in_window`.

    >>> window(jnp.array([7, 8, 9]), 2).tolist()
    [[7, 7], [8, 7], [9, 8]]

    Args:
        values: `[length, ...]`.
        size: the number of lags.

    Returns:
        `[length, size, ...]`, newest first. Lags before the start of the row repeat its first value.
    """
    # On a CPU, the gradient of a gather is several times faster than that of shifted slices.
    positions = np.maximum(_get_lagged_positions(len(values), size), 0)
    return jnp.asarray(values).at[positions].get(mode="promise_in_bounds")


def in_window(row: Batch, size: int) -> jax.Array:
    """Returns the mask `[length, size]` for `window`: whether each lag holds an item of the position's segment."""
    is_same_segment = window(row.segments, size) == row.segments[:, None]
    has_item = window(row.items, size) > 0
    is_in_row = _get_lagged_positions(len(row.items), size) >= 0
    return is_same_segment & has_item & is_in_row


def own_window(values: jax.Array, row: Batch, size: int) -> jax.Array:
    """Gathers a masked sliding window at each position.

    Args:
        values: `[length, width]`.
        row: the packed row.
        size: the number of lags.

    Returns:
        `[length, size, width]`, newest first, with zeros for lags outside the position's segment.
    """
    return jnp.where(in_window(row, size)[..., None], window(values, size), 0)


def apply_causal_filter(values: jax.Array, row: Batch, taps: jax.Array) -> jax.Array:
    """Applies a depthwise causal convolution within each segment.

    Args:
        values: `[length, width]`.
        row: the packed row.
        taps: `[size, width]`, each feature's coefficient for each lag.

    Returns:
        `[length, width]`.
    """
    mask = in_window(row, len(taps)).astype(values.dtype)
    outputs = jnp.zeros_like(values)
    for lag in range(len(taps)):
        # Shifts fuse into one pass, whereas the result of `window` would be materialized.
        shifted = jnp.pad(values, ((lag, 0), (0, 0)))[: len(values)]
        outputs += shifted * mask[:, lag, None] * taps[lag]
    return outputs


def causal_mask(row: Batch) -> jax.Array:
    """Returns `[length, length]`: whether position t may read position i. Each position may read at least itself."""
    return jnp.tril(row.segments[:, None] == row.segments)


def masked_softmax(logits: jax.Array, mask: jax.Array, axis: int = -1) -> jax.Array:
    """Returns a softmax over the `logits` where `mask` is true. It is uniform where the whole axis is masked."""
    # With its gradient, `jax.nn.softmax(where=mask)` is 10% to 15% slower on a CPU.
    return jax.nn.softmax(jnp.where(mask, logits, MASKED_LOGIT), axis)


def note_attention(module: nn.Module, weights: jax.Array) -> None:
    """Records attention weights for `explain`.

    Args:
        module: the model or layer that is being applied.
        weights: `[length, lags]`, each position's weights on its own item and on the earlier ones.
    """
    if not module.is_initializing():
        module.sow("attention", "weights", weights)


def expand_lag_values(lag_values: jax.Array, length: int) -> jax.Array:
    """Returns `[length, length]`, whose element (t, i) is `lag_values[t - i]`, with the lag clipped to a valid index.

    >>> expand_lag_values(jnp.array([5, 6]), 3).tolist()
    [[5, 5, 5], [6, 5, 5], [6, 6, 5]]
    """
    return lag_values[np.clip(_get_lagged_positions(length, length), 0, len(lag_values) - 1)]


def reindex_by_lag(weights: jax.Array) -> jax.Array:
    """Converts `weights` `[length, length]` on positions to weights `[length, length]` on lags.

    >>> reindex_by_lag(jnp.array([[1, 0], [2, 3]])).tolist()
    [[1, 0], [3, 2]]
    """
    positions = _get_lagged_positions(len(weights), len(weights))
    return jnp.take_along_axis(weights, np.maximum(positions, 0), 1) * (positions >= 0)


def _get_lagged_positions(length: int, size: int) -> np.ndarray:
    """Returns `[length, size]`: each position minus each lag."""
    return np.arange(length)[:, None] - np.arange(size)
