"""Item and query embeddings whose inner products rank items as the model does, for a vector index."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from etils import epath

from nextitem_jax.data.packing import make_example_batch
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, find_unexpected_entry, make_overwrite_error, open_atomic_writer
from nextitem_jax.inference.cold_start import RECENT_ITEM_COUNT, ColdStartRegressor
from nextitem_jax.models.base import Model, Variables
from nextitem_jax.models.registry import get_model_name
from nextitem_jax.models.scoring import get_query_vectors
from nextitem_jax.models.variables import get_variable_shapes, list_tables
from nextitem_jax.reporting.writers import has_columns
from nextitem_jax.serving.recommender import Recommender

DEFAULT_MIN_USERS = 5
ITEMS_FILE = "items.parquet"
QUERY_FILE = "query.jax"

_ITEM_COLUMNS = ("number", "item", "vector")
_PLATFORMS = ("cpu", "cuda", "tpu")
_MLIR_BYTECODE_MAGIC = b"ML\xefR"


def item_vectors(recommender: Recommender, *, without_boosts: bool = False) -> np.ndarray:
    """Returns the item embeddings for an inner-product index.

    Args:
        recommender: the recommender of a model whose ranking is that of an inner product.
        without_boosts: whether to accept a model with sparse score offsets, such as `auto`. An index omits them.

    Returns:
        `[num_items, width + 1]`, in the order of `Interactions.item_ids`: each item's key, then its constant term.
    """
    _check_inner_product_ranking(recommender)
    model = recommender.encoder.model
    if model.boosts and not without_boosts:
        raise UserError(
            f"{get_model_name(model)} boosts items that follow or repeat a history, which a vector index cannot do: "
            "pass `without_boosts=True` for its other scores, which are less accurate, or use recommend."
        )
    keys, squared_norms, biases = _get_item_terms(recommender)
    constant_terms = biases if model.similarity == "inner-product" else biases - squared_norms
    return np.column_stack([keys, constant_terms])


def query_vector(recommender: Recommender, history: Iterable[Any] | None = None, *, user: Any = None) -> np.ndarray:
    """Returns the query embedding of one request.

    Args:
        recommender: as in `item_vectors`.
        history: as in `Recommender.recommend`.
        user: as in `Recommender.recommend`.

    Returns:
        `[width + 1]`, whose inner products with `item_vectors` rank the items.
    """
    _check_inner_product_ranking(recommender)
    histories, _ = recommender.resolve_history(history, user)
    (query,) = get_query_vectors(recommender.encoder(histories))
    return np.asarray(_augment_query(recommender.encoder.model, query))


def export(
    recommender: Recommender,
    path: PathLike,
    *,
    without_boosts: bool = False,
    min_users: int = DEFAULT_MIN_USERS,
    overwrite: bool = False,
) -> int:
    """Writes `items.parquet` and `query.jax`. Neither holds a user ID, a user's embedding or a source path.

    Args:
        recommender: as in `item_vectors`.
        path: the output directory.
        without_boosts: as in `item_vectors`.
        min_users: items with fewer distinct users are excluded from both files, because their embeddings can reveal
            those users' histories. The other items are indexed consecutively.
        overwrite: whether to write into a directory that holds anything other than an earlier export.

    Returns:
        The number of excluded items.
    """
    directory = as_path(path)
    vectors = item_vectors(recommender, without_boosts=without_boosts)
    exported_items = _select_items(recommender, min_users)
    if not overwrite:
        _check_replaceable(directory)
    serialized_query = _serialize_query_function(recommender, exported_items)
    columns = [
        np.arange(1, len(exported_items) + 1, dtype=np.int32),
        recommender.serving_model.item_vocabulary.decode(exported_items),
        pa.FixedSizeListArray.from_arrays(vectors[exported_items - 1].ravel(), vectors.shape[1]),
    ]
    directory.mkdir(parents=True, exist_ok=True)
    # Both files are complete before either replaces an earlier one.
    with open_atomic_writer(directory / QUERY_FILE) as query_file:
        query_file.write(serialized_query)
        query_file.flush()
        with open_atomic_writer(directory / ITEMS_FILE) as items_file:
            pyarrow.parquet.write_table(pa.table(columns, names=_ITEM_COLUMNS), items_file)
    return len(vectors) - len(exported_items)


def _check_inner_product_ranking(recommender: Recommender) -> None:
    model = recommender.encoder.model
    if not model.scores_by_keys:
        raise UserError(
            f"The score of {get_model_name(model)} is no inner product of two vectors: use recommend instead."
        )
    if model.similarity == "distance":
        _, _, biases = _get_item_terms(recommender)
        if np.ptp(biases) > 0:
            raise UserError(
                "A bias minus a plain distance is no inner product: "
                "train with 'Model.squared = True', or use recommend."
            )


def _get_item_terms(recommender: Recommender) -> list[np.ndarray]:
    """Returns the keys `[num_items, width]`, their squared norms `[num_items]` and the biases `[num_items]`."""
    return [np.asarray(term)[1:] for term in jax.tree.leaves(recommender.encoder.precomputed_scorer)]


def _augment_query(model: Model, query: jax.Array | np.ndarray) -> jax.Array:
    """Appends the factor of the constant term. For distances, -|q - k|^2 = 2 q . k - |k|^2 - |q|^2."""
    return jnp.append(query if model.similarity == "inner-product" else 2 * query, 1)


def _select_items(recommender: Recommender, min_users: int) -> np.ndarray:
    """Returns the indices of the items that have at least `min_users` distinct users."""
    if not isinstance(min_users, int | np.integer) or min_users < 1:
        raise UserError(f"`min_users` must be a positive integer, got {min_users!r}.")
    if min_users == 1:
        return np.arange(1, recommender.encoder.model.num_items + 1)
    user_counts = _count_users_per_item(recommender)
    if user_counts.max() < min_users:
        raise UserError(f"`min_users={min_users}` excludes every item: lower it to at most {user_counts.max()}.")
    return np.flatnonzero(user_counts >= min_users)


def _count_users_per_item(recommender: Recommender) -> np.ndarray:
    """Returns `[num_items + 1]`, the number of distinct users of each item in the run's dataset."""
    if recommender.stored_data is None:
        raise UserError(
            "A ServingModel stores no events to count users in: build `recommender` from a run, or pass `min_users=1`."
        )
    user_counts = np.zeros(recommender.encoder.model.num_items + 1, np.int64)
    for block in recommender.stored_data.histories.as_prefixes().iterate_blocks():
        user_counts += np.bincount(block.item_sets().values, minlength=len(user_counts))
    return user_counts


def _check_replaceable(directory: epath.Path) -> None:
    unexpected_entry = find_unexpected_entry(directory, (ITEMS_FILE, QUERY_FILE))
    if unexpected_entry is not None:
        raise make_overwrite_error(unexpected_entry, "part of an earlier export")
    items_path = directory / ITEMS_FILE
    query_path = directory / QUERY_FILE
    if items_path.exists() and not has_columns(items_path, _ITEM_COLUMNS):
        raise make_overwrite_error(items_path, "part of an earlier export")
    if query_path.exists() and not (items_path.exists() and _MLIR_BYTECODE_MAGIC in query_path.read_bytes()):
        raise make_overwrite_error(query_path, "part of an earlier export")


def _serialize_query_function(recommender: Recommender, items: np.ndarray) -> bytearray:
    """Returns the contents of `query.jax`, for a vocabulary of only `items`."""
    source = recommender.serving_model
    if source.model.required_features:
        raise UserError(
            f"{get_model_name(source.model)} requires the event features {list(source.model.required_features)}, "
            "which the exported query function does not take: use query_vector or recommend."
        )
    model = source.model.sized(len(items), source.model.num_users)
    rows = np.append(0, items)  # row 0 is for padding
    tables = jax.device_get(source.variables["tables"])
    # Count statistics are omitted, because a rare transition could reveal one user's events.
    variables = {
        "tables": {name: tables[name][rows] for name in list_tables(model, "items")},
        "params": jax.device_get(source.variables["params"]),
    }
    _check_param_shapes(model, variables)
    coefficients = {name: table[rows] for name, table in source.cold_start_regressor.item_coefficients.items()}
    regressor = dataclasses.replace(source.cold_start_regressor, item_coefficients=coefficients)
    query_function = jax.jit(functools.partial(_compute_query, model, variables, regressor))
    input_shape = jax.ShapeDtypeStruct((max(model.max_history, RECENT_ITEM_COUNT),), np.int32)
    with _omit_source_locations():
        return jax.export.export(query_function, platforms=_PLATFORMS)(input_shape, input_shape).serialize()


def _check_param_shapes(model: Model, variables: Variables) -> None:
    """Raises if the model has per-item weights outside its tables, from which no item can be removed."""
    expected_shapes = jax.tree.map(np.shape, get_variable_shapes(model)["params"])
    if jax.tree.map(np.shape, variables["params"]) != expected_shapes:
        raise UserError(
            f"{get_model_name(model)} has per-item weights outside its item tables, so no item can be excluded: "
            "pass `min_users=1` to export every item."
        )


@contextlib.contextmanager
def _omit_source_locations() -> Iterator[None]:
    """Keeps JAX from recording each operation's Python traceback, which holds absolute paths."""
    option = "jax_traceback_in_locations_limit"
    previous_limit = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, previous_limit)


@jax.default_matmul_precision("highest")
def _compute_query(
    model: Model, variables: Variables, regressor: ColdStartRegressor, items: jax.Array, seconds: jax.Array
) -> jax.Array:
    """Returns the query `[width + 1]` of a cold user. `items` `[length]` is oldest first, and left-padded with 0."""
    tables = dict(variables["tables"])
    recent_items = items[-RECENT_ITEM_COUNT:]
    is_event = recent_items > 0
    for name, intercept in regressor.intercepts.items():
        coefficients = jnp.asarray(regressor.item_coefficients[name])[recent_items]
        mean_coefficient = is_event @ coefficients / jnp.maximum(jnp.sum(is_event), 1)
        tables[name] = (intercept + mean_coefficient.reshape(intercept.shape))[None]  # one user, with index 0
    length = max(model.max_history, 1)
    is_newest = jnp.arange(length) == length - 1
    segments = ((items[-length:] > 0) | is_newest).astype(jnp.int32)
    row = make_example_batch(items[-length:], times=seconds[-length:], segments=segments)
    queries: Any = model.apply(jax.tree.map(jnp.asarray, variables | {"tables": tables}), row, method="encode")
    return _augment_query(model, get_query_vectors(queries)[-1])
