"""Item similarity fused with Markov chains."""

from typing import ClassVar, override

import flax.linen as nn
import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import Model, Recipe
from nextitem_jax.models.windows import causal_mask, own_window
from nextitem_jax.validation import Fraction, Size


class Fossil(Model):
    """Fossil (He and McAuley, 2016): a sum over the history, plus personal weights on the newest items.

        z = |S|^-alpha sum_{i in S} c_i + sum_l (eta_l + eta_{u,l}) c_{t+1-l}
        s_j = z . v_j + b_j

    c, v, b and eta_u are the tables `previous`, `item`, `bias` and `user_lag`, and eta is `lag`.

    Departures: S is the events before the target, where the paper also sums over later ones, and is truncated to
    the newest `max_length`. Adam on batches replaces SGD.

    Attributes:
        width: K, the size of the embeddings.
        order: L, the number of recent items with a lag weight.
        alpha: the exponent that normalizes the sum over S.
        max_length: the maximum size of S.
    """

    width: Size = 64
    order: Size = 3
    alpha: Fraction = 0.2
    max_length: Size = 50

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bpr"},
        "optimizer": {"learning_rate": 0.005, "penalty": 0.03},
        "training": {"batch_size": 2000},
    }

    @property
    @override
    def max_history(self) -> int:
        return self.max_length

    @override
    def setup(self) -> None:
        self.previous = self.item_table("previous", self.width)
        self.item = self.item_table("item", self.width)
        self.bias = self.item_table("bias", init=nn.initializers.zeros)
        self.user_lag = self.user_table("user_lag", self.order, init=nn.initializers.zeros)
        self.lag = self.param("lag", nn.initializers.zeros, (self.order,))

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        items = self.previous[row.items]
        history_mask = causal_mask(row).astype(items.dtype)
        similarity_term = (history_mask @ items) * history_mask.sum(-1, keepdims=True) ** -self.alpha
        lag_weights = self.lag + self.user_lag[row.users]
        markov_term = jnp.einsum("tl,tld->td", lag_weights, own_window(items, row, self.order))
        return similarity_term + markov_term

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]

    @override
    def biases(self, items: jax.Array) -> jax.Array:
        return self.bias[items]
