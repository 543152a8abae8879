"""Session-based recommendation with a GRU."""

from typing import ClassVar, override

import flax.linen as nn
import jax

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import Model, Recipe
from nextitem_jax.models.layers import GLOROT, apply_dropout
from nextitem_jax.models.recurrent import Gru
from nextitem_jax.validation import DropoutRate, Size


class Gru4Rec(Model):
    """GRU4Rec (Hidasi et al., 2016), with the tied table and sampled softmax of Hidasi and Karatzoglou (2018).

        h_t = GRU(Drop(e_t), h_{t-1})
        s_j = Drop(h_t) . e_j + b_j

    e and b are the tables `item` and `bias`.

    Departures: gradients flow back through the whole segment instead of one step; Adam replaces Adagrad;
    and the shared negatives are 512 samples, without the batch's other targets.

    Attributes:
        width: the size of the embeddings and of the state.
        max_length: the maximum number of events that the GRU reads.
        input_dropout: the dropout rate of the embeddings.
        output_dropout: the dropout rate of the states.
    """

    width: Size = 64
    max_length: Size = 50
    input_dropout: DropoutRate = 0.5
    output_dropout: DropoutRate = 0.3

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "sampled-softmax", "popularity": 0.3},
        "optimizer": {"learning_rate": 0.003},
        "training": {"batch_size": 2000, "patience": 20},
    }

    @property
    @override
    def max_history(self) -> int:
        return self.max_length

    @override
    def setup(self) -> None:
        self.item = self.item_table("item", self.width, init=GLOROT)
        self.bias = self.item_table("bias", init=nn.initializers.zeros)

    @nn.compact
    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        inputs = apply_dropout(self.item[row.items], self.input_dropout, train)
        states = Gru(self.width, name="gru")(inputs, row)
        return apply_dropout(states, self.output_dropout, train)

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]

    @override
    def biases(self, items: jax.Array) -> jax.Array:
        return self.bias[items]
