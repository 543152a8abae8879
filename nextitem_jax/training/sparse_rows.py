"""Finds the table rows that a train step reads, so that the step's cost does not depend on the tables' sizes.

A model reads a table only as `table[ids]`. The step traces the model once to record those IDs, and XLA eliminates the
rest of that pass. It then gathers the recorded rows, and differentiates the model with respect to them alone.
"""

import jax
import jax.numpy as jnp
from flax import struct

from nextitem_jax.data.packing import Batch
from nextitem_jax.devices import gather_from_devices
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.scoring import Queries
from nextitem_jax.models.variables import wrap_tables
from nextitem_jax.training.objective import StepSamples, compute_row_outputs


@struct.dataclass
class ActiveRows:
    """The rows of one table that a step reads on any device.

    Attributes:
        ids: `[active]`, distinct IDs followed by out-of-range padding; None if the whole table is updated.
        row_indices: `[table rows]`, the index in `ids` of each active ID; arbitrary for the others.
        lookup_counts: `[active]`, the number of lookups of each row; 0 for the padding row.
    """

    ids: jax.Array | None
    row_indices: jax.Array
    lookup_counts: jax.Array

    def gather(self, table: jax.Array) -> jax.Array:
        """Returns the active rows `[active, ...]` of `table`."""
        return table if self.ids is None else table.at[self.ids].get(mode="clip")

    def scatter(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns `table` with its active rows replaced by `rows` `[active, ...]`."""
        return rows if self.ids is None else table.at[self.ids].set(rows, mode="drop")


def trace_lookups(model: Model, variables: Variables, batch: Batch, samples: StepSamples) -> dict[str, jax.Array]:
    """Returns, for each table, the IDs `[lookups]` that all devices read in this step, with duplicates."""

    def start_trace() -> Variables:
        return wrap_tables(model, variables, lookup_trace={name: [] for name in variables["tables"]})

    def collect_ids(traced: Variables) -> dict[str, jax.Array]:
        no_ids = jnp.zeros(0, jnp.int32)
        return {name: jnp.concatenate([no_ids, *table.lookup_trace]) for name, table in traced["tables"].items()}

    def trace_row(row: Batch, key: jax.Array, negatives: jax.Array) -> tuple[Queries, dict[str, jax.Array]]:
        traced = start_trace()
        outputs = compute_row_outputs(model, traced, row, key, negatives)
        return outputs.queries, collect_ids(traced)

    queries, row_ids = jax.vmap(trace_row)(batch, samples.dropout_keys, samples.get_target_negatives(batch))
    traced = start_trace()
    if samples.has_shared_negatives:
        first_row_queries = jax.tree.map(lambda leaf: leaf[0], queries)
        model.apply(traced, first_row_queries, samples.negatives, method="score")
    # Shared negatives are the same on every device, so they are not gathered from the others.
    ids = collect_ids(traced)
    for name, local_ids in row_ids.items():
        if local_ids.size:
            ids[name] = jnp.concatenate([gather_from_devices(local_ids).ravel(), ids[name]])
    return ids


def find_active_rows(ids: jax.Array, scratch: jax.Array, *, is_dense: bool) -> ActiveRows:
    """Deduplicates IDs like a fixed-size `unique`, but in linear time and without a sort.

    Args:
        ids: `[lookups]`, with duplicates.
        scratch: `[table rows]` int32, with any contents. Only the entries at `ids` are written or read.
        is_dense: whether the whole table is updated, so that only the lookup counts are needed.

    Returns:
        The active rows, whose `row_indices` reuse `scratch`.
    """
    row_count = len(scratch)
    lookup_weights = (ids > 0).astype(jnp.float32)
    if is_dense or not ids.size:
        return ActiveRows(None, scratch, jnp.zeros(row_count).at[ids].add(lookup_weights))
    lookup_indices = jnp.arange(ids.size)
    # A scatter of minima is deterministic. On a GPU, the winner of colliding writes could differ between devices.
    scratch = scratch.at[ids].set(ids.size).at[ids].min(lookup_indices)
    first_lookups = scratch[ids]
    is_first_lookup = first_lookups == lookup_indices
    active_indices = (jnp.cumsum(is_first_lookup) - 1)[first_lookups]
    capacity = min(ids.size, row_count)
    return ActiveRows(
        ids=jnp.full(capacity, row_count).at[active_indices].set(ids),
        row_indices=scratch.at[ids].set(active_indices),
        lookup_counts=jnp.zeros(capacity).at[active_indices].add(lookup_weights),
    )
