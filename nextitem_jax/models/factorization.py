"""Matrix factorization of user preferences, of item transitions, and of both."""

from typing import ClassVar, override

import flax.linen as nn
import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import Recipe, WindowModel
from nextitem_jax.validation import Size

_RECIPE: Recipe = {
    "loss": {"name": "bpr"},
    "optimizer": {"learning_rate": 0.01, "penalty": 0.03},
    "training": {"batch_size": 2000},
}


class Bprmf(WindowModel):
    """BPR-MF (Rendle, Freudenthaler, Gantner and Schmidt-Thieme, 2009). It ignores the order of events.

        s_j = p_u . v_j + b_j

    p, v and b are the tables `user`, `item` and `bias`.

    Departures: Adam on batches replaces SGD, and the bias is from the baseline of Kang and McAuley (2018).

    Attributes:
        width: k, the size of the embeddings.
        use_bias: whether to learn b, which the paper's model lacks.
    """

    width: Size = 64
    use_bias: bool = True

    recipe: ClassVar[Recipe] = _RECIPE

    @property
    @override
    def max_history(self) -> int:
        return 0

    @override
    def setup(self) -> None:
        self.user = self.user_table("user", self.width)
        self.item = self.item_table("item", self.width)
        if self.use_bias:
            self.bias = self.item_table("bias", init=nn.initializers.zeros)

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        return self.user[row.users]

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]

    @override
    def biases(self, items: jax.Array) -> jax.Array | float:
        return self.bias[items] if self.use_bias else 0.0


class Fmc(WindowModel):
    """The factorized Markov chain (Rendle, Freudenthaler and Schmidt-Thieme, 2010). It ignores the user.

        s_j = c_t . w_j

    c and w are the tables `previous` and `item`.

    Departures: a basket is one item, Adam on batches replaces SGD, and negatives exclude the user's history.

    Attributes:
        width: k, the size of the embeddings.
    """

    width: Size = 64

    recipe: ClassVar[Recipe] = _RECIPE

    @property
    @override
    def max_history(self) -> int:
        return 1

    @override
    def setup(self) -> None:
        self.previous = self.item_table("previous", self.width)
        self.item = self.item_table("item", self.width)

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        return self.previous[row.items]

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]


class Fpmc(WindowModel):
    """The factorized personalized Markov chain (Rendle, Freudenthaler and Schmidt-Thieme, 2010).

        s_j = p_u . v_j + c_t . w_j

    p and c are the tables `user` and `previous`. Row j of `item` is v_j followed by w_j.

    Departures: a basket is one item, Adam on batches replaces SGD, and negatives exclude the user's history.

    Attributes:
        width: k, the size of the embeddings in each of the two products.
    """

    width: Size = 64

    recipe: ClassVar[Recipe] = _RECIPE

    @property
    @override
    def max_history(self) -> int:
        return 1

    @override
    def setup(self) -> None:
        self.user = self.user_table("user", self.width)
        self.previous = self.item_table("previous", self.width)
        self.item = self.item_table("item", 2 * self.width)

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        return jnp.concatenate([self.user[row.users], self.previous[row.items]], -1)

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]
