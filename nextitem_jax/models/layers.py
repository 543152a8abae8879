"""Sublayers over a packed row. Each maps `[length, width]` to the same shape, within segments."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.windows import (
    causal_mask,
    expand_lag_values,
    masked_softmax,
    note_attention,
    own_window,
    reindex_by_lag,
)

GLOROT = nn.initializers.glorot_uniform()
Dense = functools.partial(nn.Dense, kernel_init=GLOROT)
LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-8, use_fast_variance=False)


class Dropout(nn.Module):
    """`nn.Dropout` with fewer operations: it compares random bits as integers, and multiplies instead of selecting.

    Linen derives each instance's PRNG stream from this class name and from the order of the calls.

    Attributes:
        rate: the probability of zeroing an element.
    """

    rate: float

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Returns `inputs` with random elements zeroed, and the others scaled to preserve the mean."""
        bits = jax.random.bits(self.make_rng("dropout"), inputs.shape)
        is_kept = bits >= np.uint32(self.rate * 2**32)
        scale = 1 / (1 - self.rate)
        return inputs * (is_kept.astype(inputs.dtype) * scale)


def apply_dropout(inputs: jax.Array, rate: float, train: bool) -> jax.Array:
    """Applies `Dropout` if `train` is true. Call it inside a compact method."""
    return Dropout(rate)(inputs) if train and rate else inputs


class SelfAttention(nn.Module):
    """Causal attention as in SASRec's code: with biases, no output projection, and dropout on the weights.

    Attributes:
        head_count: the number of heads, which must divide the width.
        dropout: the dropout rate of the attention weights.
        lag_count: the number of learned relative-position biases on the logits; 0 for none.
    """

    head_count: int
    dropout: float
    lag_count: int = 0

    @nn.compact
    def __call__(self, inputs: jax.Array, context: jax.Array, row: Batch, *, train: bool) -> jax.Array:
        """Returns `[length, width]`, with queries from `inputs` and keys and values from `context`, of that shape."""
        length, width = inputs.shape
        mask = causal_mask(row)
        relative_bias: jax.Array | int = 0
        if self.lag_count:
            relative_bias = expand_lag_values(self.param("lag", nn.initializers.zeros, (self.lag_count,)), length)

        # Heads are a list and not an axis: XLA's CPU reductions are several times slower with an axis of size 1.
        def project_heads(features: jax.Array, name: str) -> list[jax.Array]:
            return jnp.split(Dense(width, name=name)(features), self.head_count, -1)

        def attend_head(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            logits = queries @ keys.T * queries.shape[-1] ** -0.5 + relative_bias
            weights = masked_softmax(logits, mask)
            note_attention(self, reindex_by_lag(weights))
            return apply_dropout(weights, self.dropout, train) @ values

        queries = project_heads(inputs, "query")
        keys = project_heads(context, "key")
        values = project_heads(context, "value")
        return jnp.concatenate([attend_head(*head) for head in zip(queries, keys, values, strict=True)], -1)


class Convolution(nn.Module):
    """Two causal convolutions, with a ReLU and causal max pooling between them.

    Attributes:
        kernel_size: the number of positions that each convolution reads.
        pool_size: the number of positions that the pooling reads.
        dropout: the dropout rate before the second convolution.
    """

    kernel_size: int
    pool_size: int
    dropout: float

    @nn.compact
    def __call__(self, inputs: jax.Array, row: Batch, *, train: bool) -> jax.Array:
        """Returns `[length, width]` for `inputs` of that shape."""
        length, width = inputs.shape

        def convolve(features: jax.Array, name: str) -> jax.Array:
            if self.kernel_size > 1:
                features = own_window(features, row, self.kernel_size).reshape(length, -1)
            return Dense(width, name=name)(features)

        hidden = nn.relu(convolve(inputs, "first"))
        if self.pool_size > 1:
            # After a ReLU, the zeros at masked lags cannot raise the maximum.
            hidden = own_window(hidden, row, self.pool_size).max(1)
        return convolve(apply_dropout(hidden, self.dropout, train), "second")
