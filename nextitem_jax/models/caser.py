"""Convolutional sequence embedding."""

from typing import ClassVar, override

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import Recipe, WindowModel
from nextitem_jax.models.layers import apply_dropout
from nextitem_jax.models.windows import own_window
from nextitem_jax.validation import DropoutRate, Size

_FAN_IN_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # U(-1, 1) / sqrt(fan in)


class Caser(WindowModel):
    """Caser (Tang and Wang, 2018): convolutions over the matrix E `[L, d]` of the newest items' embeddings.

        vertical: n_v weighted sums of the rows of E, each plus a scalar
        horizontal: for each height 1..L, n_h filters that slide down E, with a ReLU and the maximum
        z = ReLU(Drop([vertical; horizontal]) W + b)
        s_j = [z; p_u] . w_j + b_j

    The paper's Q, P, W' and b' are the tables `previous`, `user`, `item` and `bias`, and W is `hidden`.

    Departures: each window is trained on the next item alone (T = 1), and a short one is padded with zeros,
    where the authors' code learns a padding item.

    Attributes:
        width: d, the size of the embeddings.
        order: L, the number of recent items.
        vertical_filters: n_v.
        horizontal_filters: n_h.
        dropout: the dropout rate of the convolutions' outputs.
    """

    width: Size = 64
    order: Size = 5
    vertical_filters: Size = 4
    horizontal_filters: Size = 16
    dropout: DropoutRate = 0.5

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bce", "negatives": 3},
        "optimizer": {"learning_rate": 0.002, "penalty": 0.01},
    }

    @property
    @override
    def max_history(self) -> int:
        return self.order

    @override
    def setup(self) -> None:
        self.previous = self.item_table("previous", self.width, init=nn.initializers.normal(1 / self.width))
        self.user = self.user_table("user", self.width, init=nn.initializers.normal(1 / self.width))
        self.item = self.item_table("item", 2 * self.width, init=nn.initializers.normal(0.5 / self.width))
        self.bias = self.item_table("bias", init=nn.initializers.zeros)

    @nn.compact
    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        windows = own_window(self.previous[row.items], row, self.order)  # E at each position, newest item first
        vertical = self._apply_vertical_filters(windows)
        horizontal = self._apply_horizontal_filters(windows, row)
        features = apply_dropout(jnp.concatenate([vertical, horizontal], -1), self.dropout, train)
        hidden = nn.relu(nn.Dense(self.width, kernel_init=_FAN_IN_UNIFORM, name="hidden")(features))
        return jnp.concatenate([hidden, self.user[row.users]], -1)

    @nn.nowrap
    def _apply_vertical_filters(self, windows: jax.Array) -> jax.Array:
        """Maps `windows` `[length, order, width]` to features `[length, n_v * width]`."""
        kernel = self.param("vertical", _FAN_IN_UNIFORM, (self.order, self.vertical_filters))
        bias = self.param("vertical_bias", nn.initializers.zeros, (self.vertical_filters, 1))
        features = jnp.einsum("tld,lv->tvd", windows, kernel) + bias
        return features.reshape(len(windows), -1)

    @nn.nowrap
    def _apply_horizontal_filters(self, windows: jax.Array, row: Batch) -> jax.Array:
        """Maps `windows` `[length, order, width]` to features `[length, order * n_h]`.

        A filter's output at lag l equals its output at lag 0 of the window l positions earlier. So each filter is
        applied at lag 0 only, and the other outputs are gathered.
        """
        filter_count = self.horizontal_filters
        heights = range(1, self.order + 1)
        padded_kernels = []
        for height in heights:
            kernel = self.param(f"horizontal_{height}", _FAN_IN_UNIFORM, (height * self.width, filter_count))
            padding = (self.order - height) * self.width
            padded_kernels.append(jnp.pad(kernel, ((0, padding), (0, 0))))
        outputs = windows.reshape(len(windows), -1) @ jnp.hstack(padded_kernels)
        fits_in_window = np.arange(self.order)[:, None] + np.repeat(heights, filter_count) <= self.order
        maxima = jnp.where(fits_in_window, own_window(outputs, row, self.order), -jnp.inf).max(1)
        bias = self.param("horizontal_bias", nn.initializers.zeros, (self.order * filter_count,))
        return nn.relu(maxima + bias)

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]

    @override
    def biases(self, items: jax.Array) -> jax.Array:
        return self.bias[items]
