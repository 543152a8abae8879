"""Neural matrix factorization."""

import itertools
from typing import ClassVar, override

import flax.linen as nn
import jax
import jax.numpy as jnp

from nextitem_jax.data.packing import Batch
from nextitem_jax.errors import UserError
from nextitem_jax.models.base import Recipe, WindowModel
from nextitem_jax.models.layers import GLOROT, Dense
from nextitem_jax.models.scoring import inner_product
from nextitem_jax.validation import Size

_PAIRS_PER_BLOCK = 2**13


class NeuMf(WindowModel):
    """NeuMF (He, Liao, Zhang, Nie, Hu and Chua, 2017). It ignores the order of events.

        m = MLP([p'_u; v'_j]), with a ReLU after each layer
        s_j = [p_u * v_j; m] . h + b

    p, v, p' and v' are the tables `user`, `item`, `mlp_user` and `mlp_item`. The MLP's first layer is
    `user_layer` plus `item_layer`. h is `gmf_weights` followed by `mlp_weights`, and b is `offset`.

    Departures: no pre-training, and the GMF branch has the width of the other models, not 8.

    Attributes:
        width: the size of the GMF branch's embeddings.
        hidden: the widths of the MLP's layers. p' and v' are as wide as the first.
    """

    width: Size = 64
    hidden: tuple[Size, ...] = (32, 16, 8)

    recipe: ClassVar[Recipe] = {
        "loss": {"name": "bce", "negatives": 4},
        "optimizer": {"learning_rate": 0.001, "penalty": 0.03},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise UserError("`NeuMf.hidden=()` has no layers: pass at least one width, such as (32, 16, 8).")

    @property
    @override
    def max_history(self) -> int:
        return 0

    @override
    def setup(self) -> None:
        first_width = self.hidden[0]
        last_width = self.hidden[-1]
        self.user = self.user_table("user", self.width)
        self.item = self.item_table("item", self.width)
        self.mlp_user = self.user_table("mlp_user", first_width)
        self.mlp_item = self.item_table("mlp_item", first_width)
        self.user_layer = Dense(first_width)
        self.item_layer = Dense(first_width, use_bias=False)
        layers = []
        for index, (input_width, output_width) in enumerate(itertools.pairwise(self.hidden)):
            kernel = self.param(f"kernel_{index}", GLOROT, (input_width, output_width))
            bias = self.param(f"bias_{index}", nn.initializers.zeros, (output_width,))
            layers.append((kernel, bias))
        self.layers = layers
        lecun_normal = nn.initializers.normal((self.width + last_width) ** -0.5)
        self.gmf_weights = self.param("gmf_weights", lecun_normal, (self.width,))
        self.mlp_weights = self.param("mlp_weights", lecun_normal, (last_width,))
        self.offset = self.param("offset", nn.initializers.zeros, ())

    @override
    def encode(self, row: Batch, *, train: bool = False) -> jax.Array:
        gmf_queries = self.user[row.users] * self.gmf_weights
        user_terms = self.user_layer(self.mlp_user[row.users])
        return jnp.concatenate([gmf_queries, user_terms], -1)

    @override
    def score(self, queries: jax.Array, items: jax.Array) -> jax.Array:
        gmf_queries, user_terms = jnp.split(queries, [self.width], -1)
        item_terms = self.item_layer(self.mlp_item[items])

        def apply_mlp(user_terms: jax.Array) -> jax.Array:
            hidden = nn.relu(user_terms[..., None, :] + item_terms)
            for kernel, bias in self.layers:
                hidden = nn.relu(hidden @ kernel + bias)
            return hidden @ self.mlp_weights

        if items.ndim == 1 and queries.ndim == 2:
            # Each (user, item) pair has its own activations, so they are materialized in blocks, in training too.
            users_per_block = max(_PAIRS_PER_BLOCK // len(items), 1)
            mlp_scores = jax.lax.map(jax.checkpoint(apply_mlp), user_terms, batch_size=users_per_block)
        else:
            mlp_scores = apply_mlp(user_terms)
        return inner_product(gmf_queries, self.item[items]) + mlp_scores + self.offset
