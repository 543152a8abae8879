"""Times RecTools. An epoch excludes the data preparation that `fit` does first."""

import time

import numpy as np
import pandas as pd
import pytorch_lightning as lightning
from harness import (
    CUTOFF,
    SETTINGS,
    Measurements,
    TimeBudget,
    load_evaluated_histories,
    load_events,
    serve_tasks,
    time_repeatedly,
)
from rectools.dataset import Dataset
from rectools.models import SASRecModel


class EpochTimer(lightning.Callback):
    """Records the duration of the latest epoch."""

    seconds = 0.0  # a class attribute, because RecTools trains with a copy of the callback

    def on_train_epoch_start(self, *_: object) -> None:
        """Starts the timer."""
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, *_: object) -> None:
        """Stops the timer."""
        EpochTimer.seconds = time.perf_counter() - self.start_time


def time_epoch() -> Measurements:
    """Times one training epoch of a new model."""
    dataset = _load_dataset(held_out_count=2)
    while True:
        _create_model().fit(dataset)
        yield {"seconds": EpochTimer.seconds}


def measure_accuracy() -> Measurements:
    """Trains for the time budget, and yields the best test result."""
    training_dataset = _load_dataset(held_out_count=2)
    test_inputs = _load_dataset(held_out_count=1)
    model = _create_model()
    target_rows = [(user, items[-1]) for user, items in load_evaluated_histories().items()]
    targets = pd.DataFrame(target_rows, columns=["user_id", "item_id"])

    def compute_test_ranks() -> np.ndarray:
        recommendations = model.recommend(
            targets["user_id"], test_inputs, CUTOFF, filter_viewed=True, on_unsupported_targets="ignore"
        )
        return targets.merge(recommendations, how="left")["rank"].fillna(np.inf).to_numpy()

    budget = TimeBudget(compute_test_ranks)
    while not budget.is_exhausted:
        model.fit_partial(training_dataset, min_epochs=1, max_epochs=1)
        budget.record_epoch()
    yield budget.result


def time_reading() -> Measurements:
    """Times reading and splitting a CSV file with pandas, because RecTools has no reader or leave-one-out split."""

    def read_and_split() -> None:
        events = pd.read_csv(SETTINGS["data_path"], names=["user_id", "item_id", "datetime"], header=0)
        events = events.assign(datetime=pd.to_datetime(events["datetime"], unit="s"), weight=1.0)
        events = events.sort_values("datetime", kind="stable")
        Dataset.construct(events[events.groupby("user_id").cumcount(ascending=False) >= 2])

    return time_repeatedly(read_and_split)


def _load_dataset(held_out_count: int) -> Dataset:
    users, items, positions = load_events(held_out_count).T
    columns = {"user_id": users, "item_id": items, "weight": 1.0, "datetime": pd.to_datetime(positions, unit="s")}
    return Dataset.construct(pd.DataFrame(columns))


def _create_model() -> SASRecModel:
    def create_trainer() -> lightning.Trainer:
        return lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=[EpochTimer()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    return SASRecModel(get_trainer_func=create_trainer, **SETTINGS["overrides"])


if __name__ == "__main__":
    serve_tasks(time_epoch, measure_accuracy, time_reading)
