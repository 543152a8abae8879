"""The neural attentive recommendation machine."""

from typing import ClassVar, override

import flax.linen as nn
import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.models.base import Model, Recipe
from nextitem_jax.models.layers import GLOROT, Dense, apply_dropout
from nextitem_jax.models.recurrent import Gru
from nextitem_jax.models.windows import causal_mask, masked_softmax, note_attention, reindex_by_lag
from nextitem_jax.validation import DropoutRate, Size


class Narm(Model):
    """NARM (Li, Ren, Chen, Ren, Lian and Ma, 2017): a GRU's last state, with attention over all its states.

        h_1..h_t = GRU(Drop(e_1..e_t))
        g = sum_i softmax_i(v . sigmoid(h_i A1 + h_t A2)) h_i
        s_j = Drop([g; h_t]) B . e_j

    e is the table `item`; A1, A2, v and B are `state`, `last_state`, `attention` and `bilinear`.

    Departures from the authors' code: the sigmoids are exact, weights start Glorot-uniform, one causal pass
    trains every prefix of a segment, and a long history keeps its newest items, not its oldest.

    Attributes:
        width: the size of the embeddings.
        hidden: the size of the GRU's state.
        max_length: the maximum number of events that the GRU reads.
        input_dropout: the dropout rate of the embeddings.
        output_dropout: the dropout rate of [g; h_t].
    """

    width: Size = 64
    hidden: Size = 100
    max_length: Size = 20
    input_dropout: DropoutRate = 0.25
    output_dropout: DropoutRate = 0.5

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "softmax"},
        "optimizer": {"learning_rate": 0.003},
        "training": {"patience": 20},
    }

    @property
    @override
    def max_history(self) -> int:
        return self.max_length

    @override
    def setup(self) -> None:
        self.item = self.item_table("item", self.width, init=GLOROT)

    @nn.compact
    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        inputs = apply_dropout(self.item[row.items], self.input_dropout, train)
        states = Gru(self.hidden, name="gru")(inputs, row)
        key_terms = Dense(self.hidden, use_bias=False, name="state")(states)
        query_terms = Dense(self.hidden, use_bias=False, name="last_state")(states)
        attention_vector = self.param("attention", nn.initializers.normal(self.hidden**-0.5), (self.hidden,))
        logits = nn.sigmoid(query_terms[:, None] + key_terms) @ attention_vector
        weights = masked_softmax(logits, causal_mask(row))
        note_attention(self, reindex_by_lag(weights))
        features = apply_dropout(jnp.concatenate([weights @ states, states], -1), self.output_dropout, train)
        return Dense(self.width, use_bias=False, name="bilinear")(features)

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.item[items]
