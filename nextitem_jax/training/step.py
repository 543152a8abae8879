"""The one train step, and the compiled function that runs a chunk of steps on every device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from nextitem_jax.data.packing import Batch
from nextitem_jax.devices import DEVICE_AXIS, Devices, sum_over_devices
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.variables import get_index_spaces, init_variables, wrap_tables
from nextitem_jax.prng import make_hash_key
from nextitem_jax.sampling import Sampler
from nextitem_jax.settings import Loss, OptimizerFactory
from nextitem_jax.training.objective import StepSamples, compute_total_loss, draw_step_samples
from nextitem_jax.training.sparse_rows import ActiveRows, find_active_rows, trace_lookups

_Scratch = dict[str, jax.Array]  # for each table, the scratch array of `find_active_rows`


@struct.dataclass
class TrainState:
    """Everything that training updates. It has no device axis, because every device holds the same copy.

    Attributes:
        variables: the variables to validate and save; with weight averaging, the average. No step reads its "counts".
        optimizer_state: the optax state.
        step: the number of steps taken.
        seed: `Training.seed`.
        raw_variables: with weight averaging, the variables that steps update.
        average_normalizer: with weight averaging, the sum of the average's coefficients so far.
    """

    variables: Variables
    optimizer_state: optax.OptState
    step: jax.Array
    seed: jax.Array
    raw_variables: Variables | None = None
    average_normalizer: jax.Array | None = None


@struct.dataclass
class Trainer:
    """Pure functions that train a sized model with any loss and any optax optimizer.

    It is a pytree whose leaves are the learning rate and the L2 coefficients, so changing them compiles nothing.

    Attributes:
        model: a sized model.
        loss: the loss settings.
        optimizer_factory: a function from a learning rate to the optimizer, such as `optax.adam`.
        learning_rate: the learning rate.
        table_l2: for each table name, lambda in (lambda / 2) |row|^2 per lookup.
        weight_l2: lambda for the other weights, per target.
        sparse: whether to update only the rows that a step reads. If false, the update is plain optax.
        compute_dtype: the type that the encoder computes in.
        average_decay: the decay, per chunk, of an exponential moving average of the weights; None for no averaging.
    """

    model: Model = struct.field(pytree_node=False)
    loss: Loss = struct.field(pytree_node=False)
    optimizer_factory: OptimizerFactory = struct.field(pytree_node=False)
    learning_rate: float
    table_l2: dict[str, float] = struct.field(default_factory=dict)
    weight_l2: float = 0.0
    sparse: bool = struct.field(pytree_node=False, default=True)
    compute_dtype: str = struct.field(pytree_node=False, default="float32")
    average_decay: float | None = None

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """The optimizer, at the current learning rate."""
        return self.optimizer_factory(self.learning_rate)

    @jax.jit
    def init(self, seed: int | jax.Array) -> TrainState:
        """Returns the state before the first step."""
        variables = init_variables(self.model, jax.random.key(seed))
        state = TrainState(variables, self.optimizer.init(variables), step=jnp.int32(0), seed=jnp.int32(seed))
        if self.average_decay is None:
            return state
        return dataclasses.replace(state, raw_variables=variables, average_normalizer=jnp.float32(0))

    def run_chunk(self, state: TrainState, sampler: Sampler, chunk: Batch) -> tuple[TrainState, jax.Array]:
        """Takes one step per batch. It must run under a mapped axis named `DEVICE_AXIS`.

        Args:
            state: the state before the chunk.
            sampler: the negative sampler.
            chunk: this device's batches `[steps, rows, length]`.

        Returns:
            The state after the chunk, and the loss summed over the targets of all steps and devices.
        """
        scratch = {name: jnp.zeros(len(table), jnp.int32) for name, table in state.variables["tables"].items()}
        weights = {collection: state.variables[collection] for collection in ("tables", "params")}
        initial_state = TrainState(state.raw_variables or weights, state.optimizer_state, state.step, state.seed)
        # Sampling is outside the scan. Inside it, XLA would resample a shared negative for each of its scores.
        samples = jax.vmap(functools.partial(self._draw_samples, state, sampler))(jnp.arange(len(chunk.items)), chunk)
        (new_state, _), step_losses = jax.lax.scan(
            lambda carry, inputs: self._run_step(*carry, sampler, *inputs), (initial_state, scratch), (chunk, samples)
        )
        if self.average_decay is not None and state.average_normalizer is not None:
            # The average reads every row, so it is updated once per chunk. The initial weights get coefficient 0.
            normalizer = self.average_decay * state.average_normalizer + 1
            new_state = dataclasses.replace(
                new_state,
                variables=optax.incremental_update(new_state.variables, weights, 1 / normalizer),
                raw_variables=new_state.variables,
                average_normalizer=normalizer,
            )
        variables_with_counts = state.variables | new_state.variables
        return dataclasses.replace(new_state, variables=variables_with_counts), step_losses.sum()

    def _draw_samples(self, state: TrainState, sampler: Sampler, step_offset: jax.Array, batch: Batch) -> StepSamples:
        key = jax.random.fold_in(make_hash_key(state.seed), state.step + step_offset)
        first_row = jax.lax.axis_index(DEVICE_AXIS) * len(batch.items)
        return draw_step_samples(key, self.loss, sampler, batch, first_row)

    def _run_step(
        self, state: TrainState, scratch: _Scratch, sampler: Sampler, batch: Batch, samples: StepSamples
    ) -> tuple[tuple[TrainState, _Scratch], jax.Array]:
        """Gathers the active rows, updates them and the dense weights, and scatters the rows back."""
        active_rows = {
            name: find_active_rows(ids, scratch[name], is_dense=self._needs_dense_update(state, name))
            for name, ids in trace_lookups(self.model, state.variables, batch, samples).items()
        }
        full_trees = (state.variables, state.optimizer_state)
        variables, optimizer_state = _map_tables(ActiveRows.gather, active_rows, full_trees)
        row_indices = {name: rows.row_indices for name, rows in active_rows.items() if rows.ids is not None}

        def compute_local_loss(variables: Variables) -> jax.Array:
            variables = wrap_tables(self.model, variables, row_indices=row_indices)
            return compute_total_loss(self.model, self.loss, variables, sampler, batch, samples, self.compute_dtype)

        local_loss, local_gradients = jax.value_and_grad(compute_local_loss)(variables)
        # Sum first and divide once: a mean of per-device means is wrong when their padding differs.
        loss, gradients, target_count = sum_over_devices((local_loss, local_gradients, (batch.targets > 0).sum()))
        gradients = self._regularize_and_average(gradients, variables, active_rows, jnp.maximum(target_count, 1))
        updates, optimizer_state = self.optimizer.update(gradients, optimizer_state, variables)
        variables = optax.apply_updates(variables, updates)
        variables["tables"] = {name: self.model.project(name, rows) for name, rows in variables["tables"].items()}
        updated_trees = (variables, optimizer_state)
        variables, optimizer_state = _map_tables(ActiveRows.scatter, active_rows, full_trees, updated_trees)
        state = TrainState(variables, optimizer_state, state.step + 1, state.seed)
        scratch = {name: rows.row_indices for name, rows in active_rows.items()}
        return (state, scratch), loss

    def _needs_dense_update(self, state: TrainState, table_name: str) -> bool:
        if not self.sparse:
            return True
        if self.loss.name == "softmax" and get_index_spaces(self.model)[table_name] == "items":
            return True
        # Optimizer state of another shape than its table, such as Adafactor's, cannot be gathered by row.
        table_shape = state.variables["tables"][table_name].shape
        leaves = jax.tree.leaves_with_path(state.optimizer_state)
        return any(_get_table_name(path) == table_name and leaf.shape != table_shape for path, leaf in leaves)

    def _regularize_and_average(
        self, gradients: Variables, variables: Variables, active_rows: dict[str, ActiveRows], target_count: jax.Array
    ) -> Variables:
        """Adds the gradients of the L2 terms, once for all devices, and divides by `target_count`."""
        table_gradients = {}
        for name, rows in variables["tables"].items():
            lookup_counts = jnp.expand_dims(active_rows[name].lookup_counts, range(1, rows.ndim))
            l2_gradient = self.table_l2.get(name, 0.0) * lookup_counts * rows
            table_gradients[name] = (gradients["tables"][name] + l2_gradient) / target_count
        weight_gradients = jax.tree.map(
            lambda gradient, weight: gradient / target_count + self.weight_l2 * weight,
            gradients["params"],
            variables["params"],
        )
        return {"tables": table_gradients, "params": weight_gradients}


@functools.cache
def make_chunk_runner(devices: Devices) -> Any:
    """Returns `Trainer.run_chunk` under `pmap`, for chunks `[local devices, steps, rows, length]`.

    The function donates its state argument. The trainer, the state and the sampler must come from `replicate`.
    """
    return jax.pmap(
        Trainer.run_chunk, DEVICE_AXIS, in_axes=(None, None, None, 0), out_axes=None, donate_argnums=1, devices=devices
    )


def _get_table_name(path: tuple[Any, ...]) -> str | None:
    """Returns the table that a leaf of the variables or of the optimizer state belongs to, if any."""
    keys = [getattr(entry, "key", None) for entry in path]
    return keys[keys.index("tables") + 1] if "tables" in keys else None


def _map_tables(function: Callable[..., Any], active_rows: dict[str, ActiveRows], *trees: Any) -> Any:
    """Applies `function(active_rows, *leaves)` to the leaves of tables. Other leaves come from the last tree."""

    def map_leaves(path: tuple[Any, ...], *leaves: jax.Array) -> Any:
        name = _get_table_name(path)
        return leaves[-1] if name is None else function(active_rows[name], *leaves)

    return jax.tree.map_with_path(map_leaves, *trees)
