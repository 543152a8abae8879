"""Times RecBole's own data loader and model, without its trainer's logging and checks."""

import os
import time
from typing import Any

import numpy as np
import torch
from harness import (
    CUTOFF,
    SETTINGS,
    Measurements,
    TimeBudget,
    compute_unseen_rank,
    load_evaluated_histories,
    load_events,
    serve_tasks,
    time_repeatedly,
)
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model

# A longer epoch is extrapolated from its first batches.
_MAX_MEASURED_SECONDS = 2.0
_MIN_MEASURED_BATCHES = 4

_DATASET_NAME = "events"
_DATASET_PATH = f"{_DATASET_NAME}/{_DATASET_NAME}.inter"
_COLUMN_TYPES = {"user_id": "token", "item_id": "token", "timestamp": "float"}
_HEADER = ",".join(f"{name}:{column_type}" for name, column_type in _COLUMN_TYPES.items())
_PADDING_ITEM = 0


def time_epoch() -> Measurements:
    """Times one training epoch."""
    model, train_loader, _ = _create_model_and_loaders()
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        end_times: list[float] = []
        for batch in train_loader:
            _run_train_step(model, optimizer, batch)
            end_times.append(time.perf_counter())
            # Timing starts after the first batch, so that the shuffle is not extrapolated with the steps.
            measured_seconds = end_times[-1] - end_times[0]
            if len(end_times) >= _MIN_MEASURED_BATCHES and measured_seconds > _MAX_MEASURED_SECONDS:
                break
        yield {"seconds": measured_seconds / (len(end_times) - 1) * len(train_loader)}


def measure_accuracy() -> Measurements:
    """Trains for the time budget, and yields the best test result."""
    model, train_loader, test_loader = _create_model_and_loaders()
    optimizer = torch.optim.Adam(model.parameters())
    dataset = test_loader._dataset
    histories = load_evaluated_histories()

    @torch.no_grad()
    def compute_test_ranks() -> np.ndarray:
        model.eval()
        ranks = []
        for batch, *_ in test_loader:
            users = dataset.id2token("user_id", batch["user_id"].numpy())
            for user, scores in zip(users, model.full_sort_predict(batch).numpy(), strict=True):
                *history, target = dataset.token2id("item_id", histories[int(user)].astype(str))
                ranks.append(compute_unseen_rank(scores, [_PADDING_ITEM, *history], target))
        return np.array(ranks)

    budget = TimeBudget(compute_test_ranks)
    while not budget.is_exhausted:
        model.train()
        for batch in train_loader:
            _run_train_step(model, optimizer, batch)
        budget.record_epoch()
    yield budget.result


def time_ranking() -> Measurements:
    """Times a full ranking for every test user."""
    model, _, test_loader = _create_model_and_loaders()
    model.eval()

    @torch.no_grad()
    def rank_all_users() -> None:
        for batch, *_ in test_loader:
            torch.topk(model.full_sort_predict(batch).reshape(len(batch), -1), CUTOFF)

    return time_repeatedly(rank_all_users)


def time_reading() -> Measurements:
    """Times reading and splitting a copy of the CSV file that has RecBole's header."""
    with open(SETTINGS["data_path"]) as source, open(_DATASET_PATH, "w") as destination:
        source.readline()
        destination.write(f"{_HEADER}\n{source.read()}")
    return time_repeatedly(lambda: create_dataset(_create_config()).build())


def _create_config() -> Config:
    settings = {
        "data_path": ".",
        "use_gpu": False,
        "load_col": {"inter": list(_COLUMN_TYPES)},
        "field_separator": ",",
        "eval_batch_size": 256,
    }
    return Config(SETTINGS["model"], _DATASET_NAME, config_dict=settings | SETTINGS["overrides"])


def _create_model_and_loaders() -> tuple[Any, Any, Any]:
    """Returns the model, the training loader and the test loader."""
    np.savetxt(_DATASET_PATH, load_events(held_out_count=0), fmt="%d", delimiter=",", header=_HEADER, comments="")
    config = _create_config()
    train_loader, _, test_loader = data_preparation(config, create_dataset(config))
    model = get_model(SETTINGS["model"])(config, train_loader._dataset)
    return model, train_loader, test_loader


def _run_train_step(model: Any, optimizer: torch.optim.Adam, batch: Any) -> None:
    optimizer.zero_grad()
    model.calculate_loss(batch).backward()
    optimizer.step()


if __name__ == "__main__":
    os.mkdir(_DATASET_NAME)
    serve_tasks(time_epoch, measure_accuracy, time_ranking, time_reading)
