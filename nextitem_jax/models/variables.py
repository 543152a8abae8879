"""Initializes a model's variables, and inspects their shapes and tables."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nextitem_jax.data.histories import Histories, Prefixes
from nextitem_jax.data.packing import make_example_batch
from nextitem_jax.errors import UserError
from nextitem_jax.models.base import INDEX_SPACES_COLLECTION, Model, Variables
from nextitem_jax.models.tables import IndexSpace, as_embedding_table


def init_variables(model: Model, key: jax.Array) -> Variables:
    """Initializes a model.

    Args:
        model: a model with its vocabulary sizes set by `sized`.
        key: a PRNG key.

    Returns:
        The collections "tables" and "params".
    """
    variables, _ = _initialize(model, key)
    return variables


def attach_counts(model: Model, variables: Variables, train: Prefixes) -> Variables:
    """Returns `variables` with the model's count statistics of `train`, if it has any."""
    counts = model.counted(train)
    return variables | {"counts": counts} if counts else variables


def get_variable_shapes(model: Model) -> Variables:
    """Returns the shapes and types of `init_variables`, without computing the values."""
    return jax.eval_shape(lambda: init_variables(model, jax.random.key(0)))


def get_checkpoint_shapes(model: Model) -> Variables:
    """Returns the shapes and types of all saved variables, count statistics included."""
    no_events = Histories(np.zeros(0, np.int32), np.zeros(1, np.int64), np.zeros(0, np.int32)).as_prefixes()
    return jax.eval_shape(lambda: attach_counts(model, init_variables(model, jax.random.key(0)), no_events))


@functools.lru_cache(maxsize=64)
def get_index_spaces(model: Model) -> dict[str, IndexSpace]:
    """Returns the index space that `model` declares for each of its tables, sorted by name."""
    index_spaces: dict[str, IndexSpace] = {}

    def record_index_spaces() -> None:
        _, declared = _initialize(model.sized(num_items=1, num_users=1), jax.random.key(0))
        index_spaces.update(sorted(declared.items()))

    jax.eval_shape(record_index_spaces)
    return index_spaces


def list_tables(model: Model, index_space: IndexSpace) -> list[str]:
    """Returns the sorted names of the tables of `model` that have one row per item, or per user."""
    return [name for name, declared in get_index_spaces(model).items() if declared == index_space]


def wrap_tables(model: Model, variables: Variables, **options: Mapping[str, Any]) -> Variables:
    """Sets options on the tables of `variables`.

    Args:
        model: the model that declares the tables.
        variables: its variables, with arrays or `EmbeddingTable`s as tables.
        **options: for an optional field of `EmbeddingTable`, its value for each table name that has one.

    Returns:
        Variables for `model.apply`, with an `EmbeddingTable` for each table.
    """
    tables = {}
    for name, index_space in get_index_spaces(model).items():
        table = as_embedding_table(variables["tables"][name], index_space)
        table_options: dict[str, Any] = {option: values.get(name) for option, values in options.items()}
        tables[name] = dataclasses.replace(table, **table_options)
    return variables | {"tables": tables}


def check_required_features(model: Model, histories: Histories) -> None:
    """Raises a `UserError` if `histories` lacks the timestamps or an event feature that `model` reads."""
    if model.requires_timestamps and histories.times is None:
        raise UserError(f"This {type(model).__name__} reads timestamps, which the histories lack: read a dataset.")
    missing_names = [name for name in model.required_features if name not in histories.event_features]
    if missing_names:
        raise UserError(
            f"{type(model).__name__} requires the event features {missing_names}, which the histories lack: "
            "read data that has those columns, or pass `event_features` to Interactions.from_events."
        )


def _initialize(model: Model, key: jax.Array) -> tuple[Variables, dict[str, IndexSpace]]:
    """Returns fresh variables, and the declared index space of each table."""
    ones = jnp.ones(1, jnp.int32)
    row = make_example_batch(ones, users=ones, feature_names=model.required_features)
    variables: Variables = {"tables": {}, "params": {}, **model.init(key, row, ones)}
    index_spaces = variables.pop(INDEX_SPACES_COLLECTION, {})
    unsupported = sorted(variables.keys() - {"tables", "params"})
    if unsupported:
        raise UserError(f"{type(model).__name__} keeps state in {unsupported[0]!r}: use only tables and params.")
    return variables, index_spaces
