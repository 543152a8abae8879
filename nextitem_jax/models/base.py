"""The model interface: an encoder from histories to queries, and a function that scores items against a query."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.histories import Histories, Prefixes
from nextitem_jax.data.packing import Batch, Regime
from nextitem_jax.data.splits import Split
from nextitem_jax.errors import UserError
from nextitem_jax.models.scoring import Queries, Similarity, compute_similarity, score_with_boosts
from nextitem_jax.models.tables import EmbeddingTable, IndexSpace, as_embedding_table
from nextitem_jax.validation import validate_fields

# The collections "tables" ({name: [rows, ...]}), "params" (dense weights) and, for some models, "counts".
Variables = dict[str, Any]
Initializer = jax.nn.initializers.Initializer
Recipe = Mapping[str, Mapping[str, Any]]  # settings by section of `Config`

SMALL_NORMAL = nn.initializers.normal(0.01)
INDEX_SPACES_COLLECTION = "index_spaces"  # filled during initialization only, and not part of `Variables`


class Model(nn.Module):
    """The base class of every model.

    A subclass creates its tables in `setup`, and implements `max_history`, `encode` and `keys`. It is written for one
    packed row, and `jax.vmap` adds the batch axis. It owns no loss, sampler or training loop. It reads a table only
    as `table[ids]`, and outside any scan.

    Attributes:
        num_items: the size of the item vocabulary, which `train` sets.
        num_users: the size of the user vocabulary, which `train` sets.
        recipe: the model's default config for other sections, such as `{"loss": {"name": "bpr"}}`.
        is_gradient_trained: whether the train step fits the model. If not, it has no loss and no optimizer.
        has_data_dependent_shapes: whether the shapes of its "params" depend on the training events.
        prefers_item_order: whether scoring is fastest for items in the order of their indices.
        reads_order: false if it reads a history only as a multiset of items.
        scores_are_counts: whether scores are non-negative counts instead of logits.
    """

    num_items: int = 0
    num_users: int = 0

    recipe: ClassVar[Recipe] = {}
    is_gradient_trained: ClassVar[bool] = True
    has_data_dependent_shapes: ClassVar[bool] = False
    prefers_item_order: ClassVar[bool] = False
    reads_order: ClassVar[bool] = True
    scores_are_counts: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # Linen clones a module with a parent at every call, and those clones need no validation.
        if not isinstance(self.parent, nn.Module | nn.module.Scope):
            validate_fields(self)
        super().__post_init__()

    @property
    def regime(self) -> Regime:
        """The windowing mode for training: see `training_rows`."""
        return "shifted"

    @property
    def max_history(self) -> int:
        """The maximum number of events that one prediction reads."""
        raise UserError(f"{type(self).__name__} has no max_history: define it as the most events that it reads.")

    @property
    def min_history(self) -> int:
        """The minimum number of events that a training prediction reads."""
        return min(self.max_history, 1)

    @property
    def required_features(self) -> tuple[str, ...]:
        """The names of the `Batch.event_features` that `encode` reads."""
        return ()

    @property
    def requires_timestamps(self) -> bool:
        """Whether `encode` reads `Batch.times`, so that histories without timestamps are an error."""
        return False

    @property
    def member_models(self) -> tuple[Model, ...]:
        """The models that an ensemble combines; empty for a single model."""
        return ()

    @property
    def similarity(self) -> Similarity:
        """How `score` compares a query with a key."""
        return "inner-product"

    @property
    def boosts(self) -> bool:
        """Whether `encode` may return `Boosted` queries, whose sparse score offsets a vector index cannot apply."""
        return False

    @property
    def counts(self) -> dict[str, jax.Array]:
        """The count statistics from `counted`. They include the training targets, so a train step gets none."""
        return jax.tree.map(jnp.asarray, dict(self.variables.get("counts", {})))

    @property
    def scores_by_keys(self) -> bool:
        """Whether `score` is the default, which compares queries with `keys` and adds `biases`."""
        return type(self).score is Model.score

    def encode(self, row: Batch, *, train: bool = False) -> Queries:
        """Encodes one packed row.

        Args:
            row: fields of shape `[length]`.
            train: whether to apply dropout.

        Returns:
            Queries `[length, width]`, each for the item that follows its position.
        """
        raise UserError(f"{type(self).__name__} has no encode method: define it.")

    def keys(self, items: jax.Array) -> jax.Array:
        """Returns the vectors `[..., width]` that queries are compared with, for `items` `[...]`."""
        raise UserError(f"{type(self).__name__} has no keys method: define it, or else score.")

    def biases(self, items: jax.Array) -> jax.Array | float:
        """Returns the query-independent term `[...]` of the scores of `items` `[...]`."""
        return 0.0

    def score(self, queries: Any, items: jax.Array) -> jax.Array:
        """Scores items against queries.

        Args:
            queries: `[..., width]`, from `encode`.
            items: `[k]` if all queries share them, or else `[..., k]`.

        Returns:
            Scores `[..., k]`. Higher is better.
        """
        score_vectors = functools.partial(compute_similarity, self.similarity, keys=self.keys(items))
        return score_with_boosts(score_vectors, queries, items, self.num_items) + self.biases(items)

    def __call__(self, row: Batch, items: jax.Array, *, train: bool = False) -> jax.Array:
        """Returns one row's scores `[length, k]` for `items`, which are `[k]` or `[length, k]`."""
        return self.score(self.encode(row, train=train), items)

    @nn.nowrap
    def settings_for(self, split: Split, *, exclude_seen: bool) -> Recipe:
        """Returns data-dependent defaults for the settings that are None, by section as in `recipe`.

        It must read no held-out event of `split`. `exclude_seen` is whether rankings exclude seen items.
        """
        return {}

    @nn.nowrap
    def counted(self, train: Prefixes) -> dict[str, np.ndarray]:
        """Returns count statistics of the events `train`, which ranking reads as `counts`. Their shapes are fixed."""
        return {}

    @nn.nowrap
    def project(self, table: str, rows: jax.Array) -> jax.Array:
        """Returns `rows` `[n, ...]` of the named table with a weight constraint applied. It runs after each update."""
        return rows

    @nn.nowrap
    def sized(self, num_items: int, num_users: int) -> Self:
        """Returns this model with its vocabulary sizes set."""
        return self.clone(num_items=num_items, num_users=num_users)

    def add_loss(self, term: jax.Array) -> None:
        """Adds `term`, a scalar or `[length]`, to the loss of each position that has a target. Call it in `encode`."""
        if not self.is_initializing():
            self.sow("losses", "terms", term)

    def item_table(self, name: str, *shape: int, init: Initializer = SMALL_NORMAL) -> EmbeddingTable:
        """Declares a table `[num_items + 1, *shape]`. Row 0, for padding, starts at zero."""
        return self._declare_table(name, "items", (self.num_items, *shape), init)

    def user_table(self, name: str, *shape: int, init: Initializer = SMALL_NORMAL) -> EmbeddingTable:
        """Declares a table `[num_users + 1, *shape]`. Row 0, for unknown users, starts at zero."""
        return self._declare_table(name, "users", (self.num_users, *shape), init)

    def _declare_table(
        self, name: str, index_space: IndexSpace, shape: tuple[int, ...], init: Initializer
    ) -> EmbeddingTable:
        # `self.variable` would reserve the name, and so forbid an attribute with the name of its table.
        if not self.has_variable("tables", name):
            rows = self.project(name, init(self.make_rng("params"), shape, jnp.float32))
            padding_row = jnp.zeros((1, *shape[1:]))
            self.put_variable("tables", name, jnp.concatenate([padding_row, rows]))
            self.put_variable(INDEX_SPACES_COLLECTION, name, index_space)
        return as_embedding_table(self.get_variable("tables", name), index_space)


class WindowModel(Model):
    """A model that reads a fixed window of `max_history` items. Every training target gets its whole window."""

    @property
    def regime(self) -> Regime:
        """The windowing mode with overlapping segments."""
        return "window"


class ClosedFormModel(Model):
    """A model whose variables are computed in one pass, with no loss and no optimizer."""

    is_gradient_trained: ClassVar[bool] = False
    has_data_dependent_shapes: ClassVar[bool] = True
    prefers_item_order: ClassVar[bool] = True

    @nn.nowrap
    def compute_variables(self, histories: Histories) -> Variables:
        """Returns the variables for the training events `histories`."""
        raise NotImplementedError


class CountingModel(ClosedFormModel, WindowModel):
    """A closed-form model whose scores are weighted counts of training events."""

    scores_are_counts: ClassVar[bool] = True
