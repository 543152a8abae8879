"""Times Cornac."""

import sys
from collections.abc import Iterator
from typing import Any

import cornac
import numpy as np
from harness import (
    SETTINGS,
    Measurements,
    TimeBudget,
    compute_unseen_rank,
    load_evaluated_histories,
    load_events,
    serve_tasks,
    time_repeatedly,
)
from tqdm import tqdm

_BPR_EPOCHS = 30  # one epoch is too short to separate from the setup


def time_epoch() -> Measurements:
    """Times one training epoch of a new model."""
    if SETTINGS["model"] == "BPR":
        events = load_events(held_out_count=2).tolist()
        ratings = cornac.data.Dataset.from_uir([(user, item, 1.0) for user, item, _ in events])
        fits = time_repeatedly(lambda: _create_model(max_iter=_BPR_EPOCHS).fit(ratings))
        return ({"seconds": fit["seconds"] / _BPR_EPOCHS} for fit in fits)
    sessions = _load_sessions()
    return time_repeatedly(lambda: _create_model(n_epochs=1).fit(sessions))


def measure_accuracy() -> Measurements:
    """Trains for the time budget, and yields the best test result."""
    sessions = _load_sessions()
    model = _create_model()

    def compute_test_rank(items: np.ndarray) -> float:
        history = [sessions.iid_map[item] for item in items[:-1] if item in sessions.iid_map]
        target = sessions.iid_map.get(items[-1])
        return np.inf if target is None else compute_unseen_rank(model.score(0, history), history, target)

    def compute_test_ranks() -> np.ndarray:
        return np.array([compute_test_rank(items) for items in load_evaluated_histories().values()])

    def iterate_epochs() -> Iterator[int]:
        while not budget.is_exhausted:
            yield budget.epoch_count + 1
            budget.record_epoch()

    # `fit` has no callback and cannot resume, so its iterator over epochs is replaced.
    vars(sys.modules[type(model).__module__])["trange"] = lambda *_, **options: tqdm(iterate_epochs(), **options)
    budget = TimeBudget(compute_test_ranks)
    model.fit(sessions)
    yield budget.result


def _create_model(**settings: int) -> Any:
    return getattr(cornac.models, SETTINGS["model"])(**settings, **SETTINGS["overrides"])


def _load_sessions() -> Any:
    """Returns the training events, as one session for each user."""
    events = load_events(held_out_count=2).tolist()
    return cornac.data.SequentialDataset.from_usit([(user, user, item, position) for user, item, position in events])


if __name__ == "__main__":
    serve_tasks(time_epoch, measure_accuracy)
