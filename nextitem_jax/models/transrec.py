"""Translation-based recommendation."""

from typing import ClassVar, override

import flax.linen as nn
import jax
import optax

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import SMALL_NORMAL, Recipe, WindowModel
from nextitem_jax.models.scoring import Similarity
from nextitem_jax.validation import Size


class TransRec(WindowModel):
    """TransRec (He, Kang and McAuley, 2017): the user translates the newest item to near the next one.

        z = e_t + a + p_u
        s_j = b_j - D(z, e_j)

    e, p and b are the tables `item`, `user` and `bias`, and a is `translation`.

    Departures: Adam on batches replaces SGD on single examples, and all parameters start from Normal(0.01),
    where the authors' code starts e and a at unit norm.

    Attributes:
        width: K, the size of the embeddings.
        squared: whether D is the squared L2 distance, as in the authors' code, instead of the L2 distance.
        unit_ball: whether to project item embeddings onto the unit L2 ball after each update.
    """

    width: Size = 64
    squared: bool = True
    unit_ball: bool = True

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bpr"},
        "optimizer": {"learning_rate": 0.005, "penalty": 0.05},
        "training": {"batch_size": 2000},
    }

    @property
    @override
    def max_history(self) -> int:
        return 1

    @property
    @override
    def similarity(self) -> Similarity:
        return "squared-distance" if self.squared else "distance"

    @override
    def setup(self) -> None:
        self.item = self.item_table("item", self.width)
        self.user = self.user_table("user", self.width)
        self.bias = self.item_table("bias")
        self.translation = self.param("translation", SMALL_NORMAL, (self.width,))

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        return self.item[row.items] + self.translation + self.user[row.users]

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]

    @override
    def biases(self, items: jax.Array) -> jax.Array:
        return self.bias[items]

    @nn.nowrap
    @override
    def project(self, table: str, rows: jax.Array) -> jax.Array:
        if self.unit_ball and table == "item":
            return jax.vmap(optax.projections.projection_l2_ball)(rows)
        return rows
