"""The interface for fitting one model to one split, and its closed-form implementation."""

import abc
import time
from collections.abc import Callable, Sequence
from typing import Any, override

import jax
import numpy as np

from nextitem_jax.config import Config
from nextitem_jax.data.histories import Prefixes
from nextitem_jax.data.splits import Split
from nextitem_jax.devices import limit_compilation_cache, select_devices
from nextitem_jax.errors import UserError
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.models.base import Variables
from nextitem_jax.models.variables import check_required_features
from nextitem_jax.training.controls import Controls
from nextitem_jax.training.progress import TrainingProgress, ValidationMetrics
from nextitem_jax.training.snapshots import CheckpointStore, Snapshot
from nextitem_jax.training.step import TrainState

WarmStart = Callable[[Variables], Variables]  # from freshly initialized variables to those that training starts from


class Job(abc.ABC):
    """One model on one split. `create_job` selects the subclass. Construction checks the settings and trains nothing.

    Args:
        split: the data.
        config: the settings. Those that are None are filled from the training events.
        devices: the devices to use; by default all, on every host.
    """

    def __init__(self, split: Split, config: Config, devices: Sequence[jax.Device] | None = None) -> None:
        limit_compilation_cache()
        self.split = split
        self.config = config.change(splitting={"ties": split.settings.ties}).apply_data_defaults(split)
        self.devices = select_devices(devices)
        self.model = self.config.model.sized(split.num_items, len(split.train))
        check_required_features(self.model, split.train.store)
        self.train = split.get_weighted_train(self.config.training.event_weights)
        _check_has_targets(self.train, split.settings.target_events)
        shuffled_users = np.random.default_rng(0).permutation(len(split.validation))
        sample = np.sort(shuffled_users[: self.config.evaluation.validation_users])
        self.evaluator = Evaluator(split, split.validation[sample], self.config.evaluation, self.devices)

    @property
    def has_validation(self) -> bool:
        """Whether the split holds out validation events."""
        return len(self.evaluator.held_out) > 0

    def validate(self, variables: Variables, progress: TrainingProgress) -> ValidationMetrics:
        """Returns the validation metrics of `variables`, labeled with the current epoch."""
        return {"epoch": progress.fractional_epoch, **self.evaluator(self.model, variables).means()}

    @abc.abstractmethod
    def get_stop_reason(self, progress: TrainingProgress) -> str | None:
        """Returns "patience" after early stopping, "epochs" at `Training.epochs`, or None to continue."""

    @abc.abstractmethod
    def fit(
        self,
        controls: Controls | None = None,
        store: CheckpointStore | None = None,
        warm_start: WarmStart | None = None,
    ) -> tuple[Variables, TrainingProgress]:
        """Fits the model.

        Args:
            controls: time limits and callbacks.
            store: where to save checkpoints. If it holds one, fitting resumes from it.
            warm_start: replaces the initial variables of a gradient-trained model.

        Returns:
            The variables that validated best, as NumPy arrays, and the final progress.
        """


class ClosedFormJob(Job):
    """Fits a `ClosedFormModel`. The computation is recorded as one epoch, which has no loss."""

    prior_seconds = 0.0  # the duration of earlier work that counts toward that epoch

    def compute_variables(self) -> Variables:
        """Returns the model's variables for the training events."""
        return self.model.compute_variables(self.train.to_histories())

    @override
    def get_stop_reason(self, progress: TrainingProgress) -> str | None:
        return "epochs"

    @override
    def fit(
        self,
        controls: Controls | None = None,
        store: CheckpointStore | None = None,
        warm_start: WarmStart | None = None,
    ) -> tuple[Variables, TrainingProgress]:
        progress = TrainingProgress(self.config.evaluation.selection_metric)
        if controls is not None:
            controls.observe(progress)
        start_time = time.perf_counter()
        # Every host recomputes the variables, even if they are saved: broadcasting needs shapes that all hosts know.
        variables = self.compute_variables()
        seconds = time.perf_counter() - start_time
        if store is not None and (saved_progress := store.restore_progress()):
            return variables, saved_progress
        progress.epoch_seconds.append(self.prior_seconds + seconds)
        if self.has_validation:
            progress.scheduled_validations.append(self.validate(variables, progress))
        if store is not None:
            unused: Any = None
            state = TrainState(variables, optimizer_state=unused, step=unused, seed=unused)
            store.save_snapshot(Snapshot(progress, state))
            store.write_metric_logs(progress)
        return variables, progress


def _check_has_targets(train: Prefixes, target_events: tuple[str, ...]) -> None:
    if target_events and not train.store.count_targets(train.starts, train.starts + train.lengths).any():
        raise UserError(
            f"No training event is a target of `Splitting.target_events={','.join(target_events)!r}`, because all "
            "are held out: change the split, or train on other types with `Training.event_weights`."
        )
