"""The contract that every model must satisfy. `check_model` tests it on small synthetic datasets."""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from nextitem_jax.config import Config
from nextitem_jax.data.histories import NANOSECONDS_PER_SECOND, Histories
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.packing import Batch, training_rows
from nextitem_jax.errors import UserError
from nextitem_jax.inference.query_encoder import make_query_encoder
from nextitem_jax.inference.scorers import ModelScorer
from nextitem_jax.models.base import ClosedFormModel, Model, Variables
from nextitem_jax.models.leaks import NUM_ITEMS, NUM_USERS, check_no_leakage, make_random_variables, score_all_items
from nextitem_jax.models.variables import attach_counts, list_tables
from nextitem_jax.ragged import lengths_to_offsets
from nextitem_jax.runs.run import Run
from nextitem_jax.runs.train import train
from nextitem_jax.training.controls import Controls

# For `make_example_inputs`. One more history is longer than `max_history`, up to a limit.
_SHORT_HISTORY_LENGTHS = (2, 3, 5, 9)
_MAX_EXAMPLE_HISTORY = 200
_EXCESS_EVENT_COUNT = 7
_MAX_EVENT_INTERVAL_NANOSECONDS = 10**14
_CHECKED_ROW_COUNT = 3

# The datasets that a model is trained on.
_TRAINING_USER_COUNT = 400
_TRAINING_ITEM_COUNT = 100
_HISTORY_LENGTH = 10
_CLUSTER_COUNT = 5
_ITEMS_PER_CLUSTER = 15

_CUTOFF = 10
_MIN_LEARNING_RATE = 0.005
_MIN_PLANTED_HIT_RATE = 0.8
_MAX_STANDARD_ERRORS_FROM_CHANCE = 4


def check_model(model: Model) -> None:
    """Runs every check in `CHECKS`, which takes about half a minute on a CPU.

    Args:
        model: the model. Each of its `required_features` gets random values of 0 or 1.

    Raises:
        UserError: for the first check that fails.
    """
    for check in CHECKS:
        check(model)


def check_causality(model: Model) -> None:
    """Checks that no score depends on another user's events or, unless `regime` is "prefix", on later events."""
    model, variables, _ = make_example_inputs(model)
    check_no_leakage(model, variables)


def check_packing_invariance(model: Model) -> None:
    """Checks that a segment gets the same scores in a packed row as alone in a row."""
    model, variables, histories = make_example_inputs(model)
    for row in _make_training_rows(model, histories)[-_CHECKED_ROW_COUNT:]:
        packed_scores = np.asarray(score_all_items(model, variables, row))
        for segment in np.unique(row.segments[row.segments > 0]):
            is_in_segment = row.segments == segment
            unpacked_row = jax.tree.map(functools.partial(_move_to_front, mask=is_in_segment), row)
            unpacked_scores = np.asarray(score_all_items(model, variables, unpacked_row))[: is_in_segment.sum()]
            if not _are_scores_close(packed_scores[is_in_segment], unpacked_scores):
                raise _make_contract_error(model, "scores depend on the offset of a segment in its row")


def check_training_matches_ranking(model: Model) -> None:
    """Checks that a history's last training target gets the scores that ranking gives, for shared or own items."""
    model, variables, histories = make_example_inputs(model)
    prefixes = histories.as_prefixes()
    encoder = make_query_encoder(model, variables, prefixes, jax.local_devices()[:1])
    queries = encoder(prefixes.truncate(histories.lengths - 1))
    score_items = functools.partial(jax.jit(ModelScorer.__call__), encoder.scorer, queries)
    items = np.arange(1, NUM_ITEMS + 1)
    with jax.default_matmul_precision("highest"):
        ranking_scores = np.asarray(score_items(items))
        per_query_scores = score_items(np.tile(items, (NUM_USERS, 1)))
    if not _are_scores_close(ranking_scores, per_query_scores):
        raise _make_contract_error(model, "`score` differs between shared `items` and per-query `items`")
    for row in _make_training_rows(model, histories):
        training_scores = np.asarray(score_all_items(model, variables, row))
        history_indices = row.users - 1
        # A history's last item occurs nowhere else, so it identifies the last target.
        last_items = histories.items[histories.offsets[history_indices + 1] - 1]
        is_last_target = (row.targets > 0) & (row.targets == last_items)
        if not _are_scores_close(training_scores[is_last_target], ranking_scores[history_indices[is_last_target]]):
            raise _make_contract_error(model, "training and ranking scores differ")


def check_planted_structure(model: Model) -> None:
    """Checks that a sequential model learns a cycle, a user model learns clusters, and any other learns popularity.

    A model that reads a history but not its order must predict repeats.
    """
    rng = np.random.default_rng(0)
    if not model.reads_order:
        sequences = _sample_sequences(rng, _TRAINING_ITEM_COUNT)[:, np.arange(_HISTORY_LENGTH) % 3]
    elif model.max_history:
        first_items = rng.integers(_TRAINING_ITEM_COUNT, size=(_TRAINING_USER_COUNT, 1))
        sequences = (first_items + np.arange(_HISTORY_LENGTH)) % _TRAINING_ITEM_COUNT
    else:
        cluster_count = _CLUSTER_COUNT if list_tables(model, "users") else 1
        clusters = rng.integers(cluster_count, size=(_TRAINING_USER_COUNT, 1))
        sequences = _ITEMS_PER_CLUSTER * clusters + _sample_sequences(rng, _ITEMS_PER_CLUSTER)
    hit_rate = _get_hit_rate(_train_on_sequences(model, sequences, epochs=20))
    if hit_rate <= _MIN_PLANTED_HIT_RATE:
        raise _make_contract_error(model, f"it did not learn planted structure (HR@{_CUTOFF} is {hit_rate:.2f})")


def check_chance_level_on_noise(model: Model) -> None:
    """Checks that the hit rate on independent random histories is at chance level."""
    sequences = _sample_sequences(np.random.default_rng(0), _TRAINING_ITEM_COUNT)
    hit_rate = _get_hit_rate(_train_on_sequences(model, sequences, epochs=30))
    unseen_item_count = _TRAINING_ITEM_COUNT - (_HISTORY_LENGTH - 1)
    chance = _CUTOFF / unseen_item_count
    standard_error = math.sqrt(chance * (1 - chance) / _TRAINING_USER_COUNT)
    if abs(hit_rate - chance) >= _MAX_STANDARD_ERRORS_FROM_CHANCE * standard_error:
        raise _make_contract_error(model, f"its HR@{_CUTOFF} on noise is {hit_rate:.2f}, but chance is {chance:.2f}")


def check_save_and_load(model: Model) -> None:
    """Checks that a reloaded run has the same config, variables and test metrics."""
    sequences = _sample_sequences(np.random.default_rng(1), _TRAINING_ITEM_COUNT)
    with tempfile.TemporaryDirectory() as workdir:
        run = _train_on_sequences(model, sequences, epochs=1, workdir=workdir)
        loaded_run = Run.load(workdir, type(model))
    loaded_result, _ = loaded_run.test()
    has_same_variables = jax.tree.all(jax.tree.map(np.array_equal, run.variables, loaded_run.variables))
    has_same_metrics = loaded_result.means() == run.metrics["test"]
    if not (has_same_variables and has_same_metrics and loaded_run.config == run.config):
        raise _make_contract_error(model, "it changed when it was saved and loaded")


CHECKS: tuple[Callable[[Model], None], ...] = (
    check_causality,
    check_packing_invariance,
    check_training_matches_ranking,
    check_planted_structure,
    check_chance_level_on_noise,
    check_save_and_load,
)


def make_example_inputs(model: Model) -> tuple[Model, Variables, Histories]:
    """Builds small inputs for checking a model without training it.

    Returns:
        The model with `NUM_ITEMS` items and `NUM_USERS` users, variables that are far from zero, and one history per
        user. User u's history ends with item u, which occurs nowhere else.
    """
    rng = np.random.default_rng(0)
    longest_length = min(model.max_history, _MAX_EXAMPLE_HISTORY) + _EXCESS_EVENT_COUNT
    offsets = lengths_to_offsets(np.maximum([*_SHORT_HISTORY_LENGTHS, longest_length], model.min_history + 1))
    users = np.arange(1, NUM_USERS + 1, dtype=np.int32)
    items = rng.integers(NUM_USERS + 1, NUM_ITEMS + 1, offsets[-1], np.int32)
    items[offsets[1:] - 1] = users
    times = rng.integers(1, _MAX_EVENT_INTERVAL_NANOSECONDS, len(items)).cumsum()
    histories = _attach_random_features(model, Histories(users, offsets, items, times))
    model = model.sized(NUM_ITEMS, NUM_USERS)
    if model.is_gradient_trained:
        variables = make_random_variables(model)
    else:
        variables = cast(ClosedFormModel, model).compute_variables(histories)
    return model, attach_counts(model, variables, histories.as_prefixes()), histories


def _attach_random_features(model: Model, histories: Histories) -> Histories:
    rng = np.random.default_rng(2)
    features = {name: rng.integers(2, size=len(histories.items), dtype=np.int32) for name in model.required_features}
    return dataclasses.replace(histories, event_features=features)


def _make_training_rows(model: Model, histories: Histories) -> list[Batch]:
    rows = training_rows(histories, regime=model.regime, max_history=model.max_history, min_history=model.min_history)
    return [rows.batch(np.array(index)) for index in range(len(rows))]


def _move_to_front(field: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns the elements of `field` where `mask` is true, padded with zeros to the same length."""
    return np.pad(field[mask], (0, int(np.sum(~mask))))


def _sample_sequences(rng: np.random.Generator, item_count: int) -> np.ndarray:
    """Returns `[users, history length]`: distinct random items below `item_count` for each user."""
    return rng.random((_TRAINING_USER_COUNT, item_count)).argsort()[:, :_HISTORY_LENGTH]


def _train_on_sequences(model: Model, sequences: np.ndarray, *, epochs: int, workdir: str | None = None) -> Run:
    # Single-event users put every item in the catalogue, so that all the datasets reuse one compiled program.
    single_events = [[item] for item in range(_TRAINING_ITEM_COUNT)]
    data = Interactions.from_sequences([*sequences.tolist(), *single_events])
    histories = _attach_random_features(model, data.histories)
    if model.requires_timestamps:
        histories = dataclasses.replace(histories, times=np.arange(data.num_events) * NANOSECONDS_PER_SECOND)
    data = dataclasses.replace(data, histories=histories)
    training = {"epochs": epochs, "batch_size": 400, "validate_every": 10}
    config = Config.for_model(model, training=training, evaluation={"cutoffs": [_CUTOFF]})
    if model.is_gradient_trained:
        learning_rate = max(config.optimizer.learning_rate, _MIN_LEARNING_RATE)
        optimizer = dataclasses.replace(config.optimizer, learning_rate=learning_rate)
        config = dataclasses.replace(config, optimizer=optimizer)
    return train(data, config, workdir, controls=Controls(evaluate_baselines=False), devices=jax.local_devices()[:1])


def _get_hit_rate(run: Run) -> float:
    return run.metrics["test"][f"hr@{_CUTOFF}"]


def _are_scores_close(actual: jax.typing.ArrayLike, expected: jax.typing.ArrayLike) -> bool:
    return np.allclose(actual, expected, rtol=1e-3, atol=1e-4)


def _make_contract_error(model: Model, violation: str) -> UserError:
    return UserError(f"{type(model).__name__} violates the model contract: {violation}.")
