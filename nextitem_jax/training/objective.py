"""Combines a model, a negative sampler and a loss function into the loss of one batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from nextitem_jax import losses, sampling
from nextitem_jax.data.packing import Batch
from nextitem_jax.data.splits import Split
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.scoring import Queries
from nextitem_jax.models.variables import wrap_tables
from nextitem_jax.models.windows import causal_mask
from nextitem_jax.settings import Loss


@struct.dataclass
class StepSamples:
    """The random inputs of one train step.

    Attributes:
        negatives: `[k]` if shared, else `[rows, length, k]`; 0 where there is no negative.
        dropout_keys: `[rows]`.
    """

    negatives: jax.Array
    dropout_keys: jax.Array

    @property
    def has_shared_negatives(self) -> bool:
        """Whether the whole batch uses one set of negatives."""
        return self.negatives.ndim == 1

    def get_target_negatives(self, batch: Batch) -> jax.Array:
        """Returns the per-target negatives `[rows, length, k]`, with k = 0 if the negatives are shared."""
        return jnp.zeros((*batch.targets.shape, 0), jnp.int32) if self.has_shared_negatives else self.negatives


class RowOutputs(NamedTuple):
    """The result of the forward pass over one packed row."""

    queries: Queries  # [length, width]
    scores: jax.Array  # [length, 1 + k]: of the target, then of its own negatives
    auxiliary_loss: jax.Array  # [length]: the terms of `Model.add_loss`


def make_training_sampler(split: Split, loss: Loss, *, exclude_seen: bool) -> sampling.Sampler:
    """Builds the negative sampler of `loss` from the training events of `split`.

    `exclude_seen` is whether rankings exclude seen items, which decides what `Loss.avoid="auto"` means.
    """
    avoids_history = exclude_seen if loss.avoid in ("auto", None) else loss.avoid == "history"
    # The added 1 lets an item without training events be sampled. Nothing else would lower its score.
    weights = (1.0 + split.item_counts[1:]) ** loss.popularity if loss.popularity else None
    excluded = split.train.item_sets() if avoids_history and not loss.uses_shared_negatives else None
    return sampling.make_sampler(split.num_items, weights=weights, excluded=excluded)


def draw_step_samples(
    key: jax.Array, loss: Loss, sampler: sampling.Sampler, batch: Batch, first_row: jax.Array | int = 0
) -> StepSamples:
    """Samples the negatives and the dropout keys of one step.

    Args:
        key: the step's PRNG key, which is the same on every device.
        loss: the loss settings.
        sampler: from `make_training_sampler`.
        batch: this device's rows `[rows, length]`.
        first_row: the index of `batch`'s first row in the global batch. Each row's keys derive from its global index,
            so the number of devices changes no sample.

    Returns:
        The samples for `batch`.
    """

    def make_row_keys(key: jax.Array) -> jax.Array:
        return jax.vmap(jax.random.fold_in, (None, 0))(key, first_row + jnp.arange(len(batch.targets)))

    negative_key, dropout_key = jax.random.split(key)
    if loss.name == "softmax":
        negatives = jnp.asarray(np.arange(1, sampler.num_items + 1, dtype=np.int32))
    elif loss.uses_shared_negatives:
        negatives = sampling.sample_items(negative_key, sampler, loss.num_negatives)
    else:
        negatives = _sample_target_negatives(make_row_keys(negative_key), sampler, batch, loss.num_negatives)
    return StepSamples(negatives, make_row_keys(dropout_key))


def compute_row_outputs(
    model: Model,
    variables: Variables,
    row: Batch,
    dropout_key: jax.Array,
    negatives: jax.Array,
    compute_dtype: str = "float32",
) -> RowOutputs:
    """Runs the forward pass in training mode.

    Args:
        model: a sized model.
        variables: its variables, with arrays or `EmbeddingTable`s as tables.
        row: one packed row `[length]`.
        dropout_key: the row's PRNG key.
        negatives: `[length, k]`, each target's own negatives.
        compute_dtype: the type that the encoder computes in. Scoring always uses float32.

    Returns:
        The query, the scores and the auxiliary loss of each target.
    """
    queries, sown_losses = model.apply(
        _cast_variables(model, variables, compute_dtype),
        row.drop_targets(),
        train=True,
        rngs={"dropout": dropout_key},
        method="encode",
        mutable="losses",
    )
    queries = jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if leaf.dtype == compute_dtype else leaf, queries)
    queries = row.align_with_targets(queries)
    candidates = jnp.concatenate([row.targets[..., None], negatives], -1)
    scores = jnp.asarray(model.apply(variables, queries, candidates, method="score"))
    auxiliary_loss = sum(jax.tree.leaves(sown_losses), jnp.zeros(len(scores)))
    return RowOutputs(queries, scores, row.align_with_targets(auxiliary_loss))


def compute_total_loss(
    model: Model,
    loss: Loss,
    variables: Variables,
    sampler: sampling.Sampler,
    batch: Batch,
    samples: StepSamples,
    compute_dtype: str = "float32",
) -> jax.Array:
    """Computes the loss of a batch.

    Args:
        model: a sized model.
        loss: the loss settings.
        variables: the model's variables, with arrays or `EmbeddingTable`s as tables.
        sampler: the sampler that drew `samples`.
        batch: `[rows, length]`.
        samples: from `draw_step_samples`.
        compute_dtype: the type that the encoder computes in.

    Returns:
        The scalar sum over the batch's targets, without L2 terms.
    """
    forward = functools.partial(compute_row_outputs, model, variables, compute_dtype=compute_dtype)
    queries, scores, auxiliary_loss = jax.vmap(forward)(
        batch, samples.dropout_keys, samples.get_target_negatives(batch)
    )
    targets = batch.targets
    negative_scores = scores[..., 1:]
    step_targets, step_weights = _make_multi_step_targets(batch, loss.lookahead or ())
    positive_scores = scores[..., :1]
    if loss.lookahead:
        # These items are the targets of other positions, so the step has already gathered their rows.
        later_scores = model.apply(variables, queries, step_targets[..., 1:], method="score")
        positive_scores = jnp.concatenate([positive_scores, jnp.asarray(later_scores)], -1)
    if loss.uses_shared_negatives:
        # Merging the row and position axes makes scoring one matrix product.
        queries, targets, step_targets, step_weights, positive_scores = jax.tree.map(
            lambda array: jax.lax.collapse(array, 0, 2), (queries, targets, step_targets, step_weights, positive_scores)
        )
        negative_scores = jnp.asarray(model.apply(variables, queries, samples.negatives, method="score"))
    is_valid_negative = (samples.negatives > 0) & (samples.negatives != targets[..., None])
    if loss.uses_shared_negatives and loss.avoid == "history":
        is_valid_negative &= ~_find_items_in_context(batch, samples.negatives).reshape(is_valid_negative.shape)
    temperature = loss.temperature or 1.0

    def compute_step_loss(positive_items: jax.Array, positive_scores: jax.Array) -> jax.Array:
        loss_function = _get_loss_function(loss, sampler, positive_items, samples.negatives)
        return loss_function(positive_scores / temperature, negative_scores / temperature, where=is_valid_negative)

    step_losses = jax.vmap(compute_step_loss, in_axes=-1, out_axes=-1)(step_targets, positive_scores)
    target_losses = (step_weights * step_losses).sum(-1) + auxiliary_loss.reshape(targets.shape)
    return jnp.where(targets > 0, target_losses, 0).sum()


def _sample_target_negatives(row_keys: jax.Array, sampler: sampling.Sampler, batch: Batch, count: int) -> jax.Array:
    """Returns `[rows, length, count]`: negatives outside the user's history, or else other than the target."""

    def sample_row(key: jax.Array, row: Batch) -> jax.Array:
        if sampler.has_exclusions:
            return sampling.draw_unseen(key, sampler, row.align_with_targets(row.users), count)
        return sampling.sample_excluding_target(key, sampler, row.targets, count)

    return jnp.where(batch.targets[..., None] > 0, jax.vmap(sample_row)(row_keys, batch), 0)


def _cast_variables(model: Model, variables: Variables, dtype: str) -> Variables:
    """Returns variables whose weights and table lookups have the type `dtype`."""
    if dtype == "float32":
        return variables
    variables = wrap_tables(model, variables, output_dtype=dict.fromkeys(variables["tables"], dtype))
    return variables | {"params": jax.tree.map(lambda weight: weight.astype(dtype), variables["params"])}


def _get_loss_function(
    loss: Loss, sampler: sampling.Sampler, positives: jax.Array, negatives: jax.Array
) -> Callable[..., jax.Array]:
    """Returns the function of `losses` that `loss` names, with all but its scores and its mask bound."""
    if loss.name == "gbce":
        return functools.partial(losses.gbce, num_items=sampler.num_items, calibration=loss.calibration)
    if loss.name == "sampled-softmax":
        return functools.partial(
            losses.sampled_softmax,
            positive_log_q=sampling.log_q(sampler, positives),
            negative_log_q=sampling.log_q(sampler, negatives),
        )
    functions: dict[str, Callable[..., jax.Array]] = {"bpr": losses.bpr, "bce": losses.bce, "softmax": losses.softmax}
    return functions[loss.name]


def _find_items_in_context(batch: Batch, items: jax.Array) -> jax.Array:
    """Returns `[rows, length, k]`: whether each of `items` `[k]` is an input of the target's query."""
    attention_mask = jax.vmap(lambda row: row.align_with_targets(causal_mask(row)))(batch).astype(jnp.float32)
    is_input = (batch.items[..., None] == items).astype(jnp.float32)  # [rows, length, k]
    return attention_mask @ is_input > 0


def _make_multi_step_targets(batch: Batch, lookahead: tuple[float, ...]) -> tuple[jax.Array, jax.Array]:
    """Returns each position's target and the later targets of its segment, and their weights.

    Both are `[rows, length, 1 + len(lookahead)]`. The weight is 0 where the segment has no such target.
    """
    length = batch.targets.shape[1]
    later_indices = np.arange(length)[:, None] + np.arange(1 + len(lookahead))
    is_in_row = later_indices < length
    later_indices = np.minimum(later_indices, length - 1)
    segments = jax.vmap(lambda row: row.align_with_targets(row.segments))(batch)
    later_targets = batch.targets[:, later_indices]
    is_valid = is_in_row & (later_targets > 0) & (segments[:, later_indices] == segments[..., None])
    weights = is_valid * jnp.array([1, *lookahead], jnp.float32)
    if batch.target_weights is not None:
        weights *= batch.target_weights[:, later_indices]
    return jnp.where(is_valid, later_targets, batch.targets[..., None]), weights
