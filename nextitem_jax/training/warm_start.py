"""Warm starts: transfers an earlier run's weights by ID, and decides whether held-out metrics remain valid."""

import jax
import numpy as np

from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.splits import Split
from nextitem_jax.errors import UserError
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.registry import get_model_name
from nextitem_jax.models.variables import get_index_spaces, get_variable_shapes

_MIN_REMAINING_USER_FRACTION = 0.5
_MAX_TRAIN_ONLY_LENGTH = 2  # leave-one-out trains on the whole of a history this short


def check_same_architecture(source_model: Model, model: Model) -> None:
    """Raises a `UserError` unless both models have the same class and, apart from vocabulary sizes, shapes."""

    def get_shapes(model: Model) -> Variables:
        return jax.tree.map(np.shape, get_variable_shapes(model.sized(num_items=1, num_users=1)))

    if type(source_model) is not type(model) or get_shapes(source_model) != get_shapes(model):
        raise UserError(
            f"The {get_model_name(source_model)} of `init_from` has other weight shapes than this "
            f"{get_model_name(model)}: keep its model and size settings, or train without `init_from`."
        )


def transfer_variables(
    variables: Variables,
    *,
    model: Model,
    data: Interactions,
    source_variables: Variables,
    source_data: Interactions,
    shrink_factor: float,
) -> Variables:
    """Copies an earlier run's weights into freshly initialized variables.

    Args:
        variables: fresh variables of `model`, sized for `data`.
        model: the model of both runs.
        data: the dataset to train on.
        source_variables: the earlier run's variables.
        source_data: the earlier run's dataset.
        shrink_factor: the multiplier of the copied table rows.

    Returns:
        `variables`, with the earlier dense weights, and the earlier rows of each user and item in both datasets.
    """
    source_indices = {
        "users": data.user_vocabulary.map_indices(source_data.user_vocabulary),
        "items": data.item_vocabulary.map_indices(source_data.item_vocabulary),
    }
    tables = jax.tree.map(np.array, jax.device_get(variables["tables"]))
    for name, index_space in get_index_spaces(model).items():
        indices = source_indices[index_space]
        is_known = indices > 0
        tables[name][is_known] = shrink_factor * np.asarray(source_variables["tables"][name])[indices[is_known]]
    return variables | {"tables": tables, "params": jax.tree.map(np.array, source_variables["params"])}


def can_hold_out(split: Split, trained_lengths: np.ndarray) -> bool:
    """Returns whether enough validation and test targets of `split` are new to the earlier run.

    `trained_lengths` `[users]` is from `compute_known_lengths`. A user whose target is among those events is only
    trained on. If that applies to most users, as after a refit, the others would be too biased a sample. A user who
    was too new to be evaluated in the earlier run counts neither way.
    """
    for held_out in (split.validation, split.test):
        lengths = trained_lengths[held_out.users - 1]
        is_remaining = lengths <= held_out.lengths
        is_counted = is_remaining | (lengths > _MAX_TRAIN_ONLY_LENGTH)
        if not is_remaining.any() or is_remaining[is_counted].mean() < _MIN_REMAINING_USER_FRACTION:
            return False
    return True
