"""The attentive translation model."""

from typing import ClassVar, Literal, override

import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import SMALL_NORMAL, Recipe
from nextitem_jax.models.layers import Dense
from nextitem_jax.models.scoring import inner_product
from nextitem_jax.models.transrec import TransRec
from nextitem_jax.models.windows import MASKED_LOGIT, in_window, masked_softmax, note_attention, window
from nextitem_jax.validation import Size


class Atm(TransRec):
    """ATM (Wu, He, Sun, Chen and Ye, 2019): the next item lies near the user, translated by recent items.

    With r_l the embedding of the l-th newest item (the paper's Eqs. 2 and 5 to 8):

        w = softmax over l of p_u . tanh(r_l W1 + P_l W2 + c)
        z = p_u + a + sum_l w_l r_l
        s_j = b_j - D(z, e_j)

    e, p and b are the tables `item`, `user` and `bias`; a is `translation`, P is `lag`, W1 and c are
    `item_projection`, and W2 is `lag_projection`.

    Departures: training starts at the second event, with missing lags masked; and the default config
    uses Adam instead of SGD, with negatives from outside the user's whole training history.

    Attributes:
        width: K, the size of the embeddings.
        order: L, the number of recent items.
        aggregation: the paper's MAX, AVG, ATT (without P) or PAT.
        squared: whether to square the paper's L2 distance, as TransRec's code does. A vector index requires it.
        unit_ball: whether to constrain item embeddings to a norm of at most 1, as TransRec does.
        full_windows_only: whether to train only on events with L earlier ones, as in the paper's Eq. 11.
    """

    order: Size = 4
    aggregation: Literal["max", "average", "attention", "position-attention"] = "position-attention"
    squared: bool = False
    unit_ball: bool = False
    full_windows_only: bool = False

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bpr"},
        "optimizer": {"learning_rate": 0.005, "penalty": 0.005},
    }

    @property
    @override
    def max_history(self) -> int:
        return self.order

    @property
    @override
    def min_history(self) -> int:
        return self.order if self.full_windows_only else 1

    @override
    def setup(self) -> None:
        super().setup()
        self.item_projection = Dense(self.width)
        if self.aggregation == "position-attention":
            self.lag = self.param("lag", SMALL_NORMAL, (self.order, self.width))
            self.lag_projection = Dense(self.width, use_bias=False)

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        users = self.user[row.users]
        items = self.item[row.items]
        recent_items = window(items, self.order)
        is_present = in_window(row, self.order)
        if self.aggregation == "max":
            has_history = is_present[:, :1]
            maxima = recent_items.max(1, where=is_present[..., None], initial=MASKED_LOGIT)
            pooled = jnp.where(has_history, maxima, 0)
        else:
            weights = self._compute_lag_weights(users, items, is_present)
            note_attention(self, weights)
            pooled = jnp.einsum("tl,tld->td", weights, recent_items)
        return users + self.translation + pooled

    def _compute_lag_weights(self, users: jax.Array, items: jax.Array, is_present: jax.Array) -> jax.Array:
        """Returns the weights w `[length, order]`, with 0 for missing lags."""
        if self.aggregation == "average" or self.order == 1:
            return is_present / jnp.maximum(is_present.sum(1, keepdims=True), 1)
        # Each item is projected once, and then gathered into the L windows that contain it.
        hidden = window(self.item_projection(items), self.order)
        if self.aggregation == "position-attention":
            hidden += self.lag_projection(self.lag)
        logits = inner_product(users, jnp.tanh(hidden))
        return masked_softmax(logits, is_present) * is_present
