"""Checks that a model's scores depend neither on later events nor on another user's events in the same row."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.packing import Batch, make_example_batch
from nextitem_jax.errors import UserError
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.variables import get_variable_shapes

# The vocabulary sizes at which a model is checked.
NUM_ITEMS = 23
NUM_USERS = 5

_MAX_SEGMENT_LENGTH = 8
_SEGMENT_IDS = (1, 2, 3)
_CHECKED_SEGMENT = 2  # it has another user's segment on each side
_EVENT_INTERVAL_SECONDS = 60
_TIME_PERTURBATION_SECONDS = 3600


def make_random_variables(model: Model, seed: int = 0) -> Variables:
    """Returns variables large enough for every path to affect the scores. Initial values would hide defects."""
    rng = np.random.default_rng(seed)

    def sample_array(template: jax.ShapeDtypeStruct) -> np.ndarray:
        standard_deviation = template.shape[-1] ** -0.5 if template.ndim > 1 else 0.5
        return rng.normal(0, standard_deviation, template.shape).astype(template.dtype)

    return jax.tree.map(sample_array, get_variable_shapes(model))


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def score_all_items(model: Model, variables: Variables, row: Batch) -> jax.Array:
    """Returns the scores `[length, num_items]` of items 1..`num_items` at each position of `row`."""
    return jnp.asarray(model.apply(variables, row, np.arange(1, model.num_items + 1)))


def check_no_leakage(model: Model, variables: Variables | None = None) -> None:
    """Perturbs the events of a small row, and checks which scores change.

    Args:
        model: the model.
        variables: variables for `NUM_ITEMS` items and `NUM_USERS` users; random by default.

    Raises:
        UserError: if a score depends on another segment or, unless `model.regime` is "prefix", on a later position.
    """
    model = model.sized(NUM_ITEMS, NUM_USERS)
    variables = variables or make_random_variables(model)
    segment_length = _MAX_SEGMENT_LENGTH if model.regime == "window" else min(model.max_history, _MAX_SEGMENT_LENGTH)
    segments = np.repeat(_SEGMENT_IDS, segment_length)
    event_indices = np.tile(np.arange(segment_length), len(_SEGMENT_IDS))
    row = make_example_batch(
        np.random.default_rng(0).integers(1, NUM_ITEMS, len(segments)),
        feature_names=model.required_features,
        users=segments,
        times=_EVENT_INTERVAL_SECONDS * event_indices,
        segments=segments,
        positions=segment_length - 1 - event_indices,
    )
    scores = np.asarray(score_all_items(model, variables, row))
    is_checked = segments == _CHECKED_SEGMENT

    def depends_on_events(is_perturbed: np.ndarray) -> bool:
        new_scores = np.asarray(score_all_items(model, variables, _perturb_events(row, is_perturbed)))
        is_compared = is_checked & ~is_perturbed
        return not np.allclose(new_scores[is_compared], scores[is_compared], rtol=1e-5, atol=1e-6, equal_nan=True)

    model_name = type(model).__name__
    if depends_on_events(~is_checked):
        raise UserError(f"{model_name} reads other users' events in its packed row: mask them with `row.segments`.")
    if model.regime == "prefix":
        return
    if any(depends_on_events(is_checked & (event_indices >= start)) for start in range(1, segment_length)):
        raise UserError(
            f"{model_name} reads later events with `regime={model.regime!r}`, so it would see its own targets: "
            "make it causal, or set `regime='prefix'`."
        )


def _perturb_events(row: Batch, is_perturbed: np.ndarray) -> Batch:
    """Changes every input where `is_perturbed` `[length]` is true, except for the user of the checked segment."""
    return dataclasses.replace(
        row,
        items=row.items + is_perturbed,
        times=row.times + _TIME_PERTURBATION_SECONDS * is_perturbed,
        users=row.users + (is_perturbed & (row.segments != _CHECKED_SEGMENT)),
        event_features={name: values + is_perturbed for name, values in row.event_features.items()},
    )
