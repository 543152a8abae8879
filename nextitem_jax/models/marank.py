"""Multi-order attentive ranking."""

from typing import ClassVar, override

import flax.linen as nn
import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import SMALL_NORMAL, Recipe, WindowModel
from nextitem_jax.models.layers import apply_dropout
from nextitem_jax.models.scoring import compute_squared_norm
from nextitem_jax.models.windows import in_window, window
from nextitem_jax.validation import DropoutRate, NonNegative, Size


class MaRank(WindowModel):
    """MARank (Yu, Zhang, Liang and Zhang, 2019): attention over recent items at several depths of a ResNet.

    With r_l = c_{t+1-l}, R(x) = ReLU(x + Drop(x) W + b), and every R and Pool with its own weights:

        Pool(o, r) = sum_l softmax_l(sigmoid(tanh(Drop(r_l) W_r + Drop(o) W_o + b) . w)) r_l
        m_i = Pool(R^i(p_u), R^i(r)) for i = 0..depth, with c_t added to m_0
        m = Pool(m_0..m_depth) without o;  m' = R^depth(m)
        s_j = p_u . v_j + (m + m') . c_j

    p, v and c are the tables `user`, `preference` and `sequence`. A short window repeats the newest item.

    Departures from the authors' code: dropout is off in evaluation, and an item keeps one mask in all the
    windows that contain it. Biases start at 0, gradients are not clipped, and the L2 penalty on tables also
    applies to the window's items.

    Attributes:
        width: d, the size of the embeddings.
        order: L, the number of recent items.
        depth: the number of residual layers on each path.
        dropout: the dropout rate of each dense layer's input.
        state_penalty: lambda in lambda (|m|^2 + |m'|^2).
    """

    width: Size = 64
    order: Size = 6
    depth: Size = 2
    dropout: DropoutRate = 0.5
    state_penalty: NonNegative = 5e-4

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bpr"},
        "optimizer": {"learning_rate": 0.002, "penalty": 0.01, "options": {"b2": 0.99}},
    }

    @property
    @override
    def max_history(self) -> int:
        return self.order

    @override
    def setup(self) -> None:
        self.user = self.user_table("user", self.width)
        self.preference = self.item_table("preference", self.width)
        self.sequence = self.item_table("sequence", self.width)

    @nn.compact
    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        users = self.user[row.users]
        items = self.sequence[row.items]
        level_states = self._pool_levels(users, items, row, train)
        individual_state = self._pool(self._apply_dense(level_states, "order", train), level_states, "order_attention")
        union_state = individual_state
        for level in range(1, self.depth + 1):
            union_state = self._apply_residual(union_state, f"union_residual_{level}", train)
        self.add_loss(self.state_penalty * (compute_squared_norm(individual_state) + compute_squared_norm(union_state)))
        return jnp.concatenate([users, individual_state + union_state], -1)

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return jnp.concatenate([self.preference[items], self.sequence[items]], -1)

    @nn.nowrap
    def _pool_levels(self, users: jax.Array, items: jax.Array, row: Batch, train: bool) -> jax.Array:
        """Returns m_0..m_depth as `[length, depth + 1, width]`, for the embeddings `users` and `items`."""
        is_present = in_window(row, self.order)[..., None]

        def gather_recent(values: jax.Array) -> jax.Array:
            return jnp.where(is_present, window(values, self.order), values[:, None])

        user_states = users
        item_states = items
        pooled_states = []
        for level in range(self.depth + 1):
            if level > 0:
                user_states = self._apply_residual(user_states, f"user_residual_{level}", train)
                item_states = self._apply_residual(item_states, f"item_residual_{level}", train)
            item_terms = gather_recent(self._apply_dense(item_states, f"item_{level}", train))
            user_terms = self._apply_dense(user_states, f"user_{level}", train, use_bias=False)
            hidden = item_terms + user_terms[:, None]
            pooled_states.append(self._pool(hidden, gather_recent(item_states), f"attention_{level}"))
        pooled_states[0] += items
        return jnp.stack(pooled_states, 1)

    @nn.nowrap
    def _pool(self, hidden: jax.Array, values: jax.Array, name: str) -> jax.Array:
        """Returns the attention-weighted sum `[length, width]` of `values` `[length, n, width]`."""
        attention_vector = self.param(name, nn.initializers.normal(1.0), (self.width,))
        weights = nn.softmax(nn.sigmoid(jnp.tanh(hidden) @ attention_vector))
        return jnp.einsum("tl,tld->td", weights, values)

    @nn.nowrap
    def _apply_residual(self, inputs: jax.Array, name: str, train: bool) -> jax.Array:
        return nn.relu(inputs + self._apply_dense(inputs, name, train))

    @nn.nowrap
    def _apply_dense(self, inputs: jax.Array, name: str, train: bool, *, use_bias: bool = True) -> jax.Array:
        dense = nn.Dense(self.width, use_bias, kernel_init=SMALL_NORMAL, name=name)
        return dense(apply_dropout(inputs, self.dropout, train))
