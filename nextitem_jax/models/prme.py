"""Personalized ranking metric embedding."""

from typing import ClassVar, override

import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import Recipe, WindowModel
from nextitem_jax.models.scoring import Similarity
from nextitem_jax.validation import Fraction, Size


class Prme(WindowModel):
    """PRME (Feng, Li, Zeng, Cong, Chee and Yuan, 2015): the next item is near the user and near the newest item.

        s_j = -alpha |p_u - v_j|^2 - (1 - alpha) |c_t - c_j|^2

    p, v and c are the tables `user`, `preference` and `sequence`.

    Departures: no rule for long gaps in time and no geography, as in He and McAuley's baseline; Adam on
    batches replaces SGD, and negatives exclude the user's history.

    Attributes:
        width: K, the dimension of each of the two spaces.
        alpha: the weight of the user's preference.
    """

    width: Size = 64
    alpha: Fraction = 0.2

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bpr"},
        "optimizer": {"learning_rate": 0.005, "penalty": 0.01},
        "training": {"batch_size": 2000},
    }

    @property
    @override
    def max_history(self) -> int:
        return 1

    @property
    @override
    def similarity(self) -> Similarity:
        return "squared-distance"

    @override
    def setup(self) -> None:
        self.user = self.user_table("user", self.width)
        self.preference = self.item_table("preference", self.width)
        self.sequence = self.item_table("sequence", self.width)

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        return self._concatenate_spaces(self.user[row.users], self.sequence[row.items])

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self._concatenate_spaces(self.preference[items], self.sequence[items])

    def _concatenate_spaces(self, preference: jax.Array, sequence: jax.Array) -> jax.Array:
        """Returns points `[..., 2 * width]` whose squared distances are the weighted sums of those in both spaces."""
        return jnp.concatenate([self.alpha**0.5 * preference, (1 - self.alpha) ** 0.5 * sequence], -1)
