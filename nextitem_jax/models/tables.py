"""The embedding table that a model reads, in training and in inference."""

import dataclasses
from typing import Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.errors import UserError

IndexSpace = Literal["items", "users"]


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddingTable:
    """A table with one row per item or per user, which supports only the lookup `table[ids]`.

    The restriction lets the train step and the query encoder change how rows are stored, with no code in a model.

    Attributes:
        index_space: what the IDs index. Row 0 is for padding, or for an unknown user.
        rows: `[num_ids + 1, ...]`, or only the rows that `row_indices` points to.
        row_indices: `[num_ids + 1]`, the index in `rows` of each ID that a train step reads; arbitrary for the others.
        extra_rows: `[extra, ...]`, rows for the IDs from `len(rows)` on. They serve cold users.
        output_dtype: the type that lookups are cast to. Gradients still accumulate in the type of `rows`.
        lookup_trace: if set, each lookup appends its flattened IDs to this list.
    """

    index_space: IndexSpace
    rows: jax.Array
    row_indices: jax.Array | None = None
    extra_rows: jax.Array | np.ndarray | None = None
    output_dtype: str | None = None
    lookup_trace: list[jax.Array] | None = None

    def __getitem__(self, ids: jax.Array) -> jax.Array:
        """Returns the rows `[..., *row_shape]` of `ids` `[...]`."""
        if self.lookup_trace is not None:
            self.lookup_trace.append(jnp.ravel(ids))
        if self.row_indices is None:
            rows = self.rows[ids]
        else:
            indices = self.row_indices.at[ids].get(mode="clip")
            rows = self.rows.at[indices].get(mode="clip")
        if self.extra_rows is not None:
            extra_indices = ids - len(self.rows)
            is_extra = jnp.expand_dims(extra_indices >= 0, range(jnp.ndim(ids), rows.ndim))
            rows = jnp.where(is_extra, jnp.asarray(self.extra_rows)[extra_indices], rows)
        return rows if self.output_dtype is None else rows.astype(self.output_dtype)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UserError(f"A model accessed .{name} of a whole embedding table: read a table only as table[ids].")


def as_embedding_table(table: EmbeddingTable | jax.Array, index_space: IndexSpace) -> EmbeddingTable:
    """Returns `table`, wrapped if it is a plain array."""
    return table if isinstance(table, EmbeddingTable) else EmbeddingTable(index_space, table)
