"""The attention hybrids: stacks of attention, convolution and recurrent sublayers."""

from typing import ClassVar, Literal, override

import flax.linen as nn
import jax

from nextitem_jax.data.packing import Batch, Regime
from nextitem_jax.errors import UserError
from nextitem_jax.models.base import Model, Recipe
from nextitem_jax.models.layers import GLOROT, Convolution, LayerNorm, SelfAttention, apply_dropout
from nextitem_jax.models.recurrent import Lstm, Rnn
from nextitem_jax.validation import DropoutRate, Size

Layers = tuple[Literal["attention", "cnn", "rnn", "lstm", "bilstm"], ...]


class Hybrid(Model):
    """The hybrids of Saeidi and Shahamat. Each of the `blocks` applies the sublayers in `layers`, in order.

        X = Drop(sqrt(d) M[x] + P)
        each sublayer:  Z = LN(X);  X = Z + f(Z)
        s_j = LN(X)_t . M_j

    f is causal attention, with queries from Z and keys and values from X; two convolutions; an RNN or LSTM of
    Drop(Z); or the sum of a forward and a backward LSTM. M is the table `item`, and P is `position`, counted
    back from the newest item.

    The paper does not define the five hybrids, so reading a name as the sublayers of one block is our
    interpretation. Departures, which follow the authors' released layers and SASRec's code: attention is
    causal, residuals add the normalized input, the kernel has size 1 with no pooling, the one-way LSTM has
    peepholes, and Eq. 11's table N is M. Unlike the released layers, a BiLSTM never reads its own target.

    Attributes:
        layers: the sublayers of one block.
        width: d, the size of the embeddings and hidden states.
        max_length: n, the maximum number of events that one prediction reads.
        blocks: b, the number of blocks.
        heads: the number of attention heads, which must divide `width`.
        dropout: the dropout rate.
        kernel_size: the size of the CNN's causal kernels.
        pool_size: the size of the CNN's causal max pooling.
        peepholes: whether the one-way LSTM has peepholes, which the paper's equations lack.
        pre_norm: whether sublayers follow the paper's Eq. 9, X + Drop(f(LN(X))).
        tied: whether Eq. 11 uses the table `item`, instead of a separate table `output`.
    """

    layers: Layers = ("attention", "cnn")
    width: Size = 64
    max_length: Size = 50
    blocks: Size = 2
    heads: Size = 1
    dropout: DropoutRate = 0.5
    kernel_size: Size = 1
    pool_size: Size = 1
    peepholes: bool = True
    pre_norm: bool = False
    tied: bool = True

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bce"},
        "optimizer": {"options": {"b2": 0.98}},
        "training": {"batch_size": 800},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.layers:
            raise UserError("`Hybrid.layers=()` has no sublayers: pass at least one, such as ('attention', 'cnn').")
        if self.width % self.heads:
            raise UserError(f"`Hybrid.heads={self.heads}` must divide `Hybrid.width={self.width}`: change either.")

    @property
    @override
    def regime(self) -> Regime:
        # This is not a setting: in a shifted segment, a backward LSTM would read each target at the next position.
        return "prefix" if "bilstm" in self.layers else "shifted"

    @property
    @override
    def max_history(self) -> int:
        return self.max_length

    @override
    def setup(self) -> None:
        self.item = self.item_table("item", self.width, init=GLOROT)
        self.output = self.item if self.tied else self.item_table("output", self.width, init=GLOROT)
        self.position = self.param("position", GLOROT, (self.max_length, self.width))

    @nn.compact
    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        embeddings = self.width**0.5 * self.item[row.items] + self.position[row.positions]
        states = apply_dropout(embeddings, self.dropout, train)
        for index, layer_type in enumerate(self.layers * self.blocks):
            normalized = LayerNorm(name=f"norm_{index}")(states)
            context = normalized if self.pre_norm else states
            residual = states if self.pre_norm else normalized
            outputs = self._apply_sublayer(layer_type, f"{layer_type}_{index}", normalized, context, row, train)
            if self.pre_norm or layer_type == "cnn":
                outputs = apply_dropout(outputs, self.dropout, train)
            states = residual + outputs
        return LayerNorm(name="final_norm")(states)

    @nn.nowrap
    def _apply_sublayer(
        self, layer_type: str, name: str, inputs: jax.Array, context: jax.Array, row: Batch, train: bool
    ) -> jax.Array:
        """Returns f `[length, width]` of `inputs`. Only attention reads `context`, for its keys and values."""
        if layer_type == "attention":
            return SelfAttention(self.heads, self.dropout, name=name)(inputs, context, row, train=train)
        if layer_type == "cnn":
            return Convolution(self.kernel_size, self.pool_size, self.dropout, name=name)(inputs, row, train=train)
        inputs = apply_dropout(inputs, self.dropout, train)
        if layer_type == "rnn":
            return Rnn(self.width, name=name)(inputs, row)
        if layer_type == "lstm":
            return Lstm(self.width, self.peepholes, name=name)(inputs, row)
        forward_states = Lstm(self.width, name=name)(inputs, row)
        backward_states = Lstm(self.width, reverse=True, name=f"{name}_backward")(inputs, row)
        return forward_states + backward_states

    @override
    def keys(self, items: jax.Array) -> jax.Array:
        return self.output[items]


class AttentionCnn(Hybrid):
    """The paper's best `Hybrid`. With these defaults it is SASRec (Kang and McAuley, 2018)."""


class AttentionLstm(Hybrid):
    """A `Hybrid` with an LSTM instead of the CNN."""

    layers: Layers = ("attention", "lstm")


class RnnAttentionCnn(Hybrid):
    """A `Hybrid` with a plain RNN before attention."""

    layers: Layers = ("rnn", "attention", "cnn")


class BilstmAttentionCnn(Hybrid):
    """A `Hybrid` with a BiLSTM before attention, trained on one example per prefix."""

    layers: Layers = ("bilstm", "attention", "cnn")


class BilstmAttentionLstm(Hybrid):
    """A `Hybrid` with a BiLSTM before attention and an LSTM after it, trained on one example per prefix."""

    layers: Layers = ("bilstm", "attention", "lstm")
