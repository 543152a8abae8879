"""Fits a model with the train step."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import override

import jax

from nextitem_jax.config import Config
from nextitem_jax.data.chunks import Chunks
from nextitem_jax.data.packing import training_rows
from nextitem_jax.data.splits import Split
from nextitem_jax.devices import get_local_device_slice, replicate, shard
from nextitem_jax.errors import UserError, check_known_names
from nextitem_jax.models.base import Variables
from nextitem_jax.models.leaks import check_no_leakage
from nextitem_jax.models.registry import is_registered
from nextitem_jax.models.variables import attach_counts, get_checkpoint_shapes, get_index_spaces
from nextitem_jax.training.controls import Controls
from nextitem_jax.training.job import Job, WarmStart
from nextitem_jax.training.loop import run_training_loop
from nextitem_jax.training.objective import make_training_sampler
from nextitem_jax.training.progress import TrainingProgress
from nextitem_jax.training.snapshots import CheckpointStore, Snapshot
from nextitem_jax.training.step import Trainer, TrainState, make_chunk_runner


class GradientJob(Job):
    """A job that holds the packed training rows and the train step of its model."""

    def __init__(self, split: Split, config: Config, devices: Sequence[jax.Device] | None = None) -> None:
        super().__init__(split, config, devices)
        if not is_registered(self.model):
            check_no_leakage(self.model)
        self.chunks = self._create_chunks()
        self.trainer = self._create_trainer()

    def create_progress(self) -> TrainingProgress:
        """Returns the progress before the first step."""
        return TrainingProgress(self.config.evaluation.selection_metric, self.chunks.chunks_per_epoch)

    def create_state(self, warm_start: WarmStart | None = None) -> TrainState:
        """Returns the state before the first step, with the model's count statistics attached."""
        trainer, seed = jax.device_put((self.trainer, self.config.training.seed))
        state = trainer.init(seed)
        variables = attach_counts(self.model, state.variables, self.train)
        if warm_start is None:
            return dataclasses.replace(state, variables=variables)
        raw_variables = None if state.raw_variables is None else warm_start(state.raw_variables)
        return dataclasses.replace(state, variables=warm_start(variables), raw_variables=raw_variables)

    def get_state_shapes(self) -> TrainState:
        """Returns the shapes and types of `create_state`, without computing the values."""
        state_shapes = jax.eval_shape(self.trainer.init, 0)
        return dataclasses.replace(state_shapes, variables=get_checkpoint_shapes(self.model))

    @override
    def get_stop_reason(self, progress: TrainingProgress) -> str | None:
        if progress.best_scheduled_epoch is not None:
            epochs_since_best = progress.scheduled_validations[-1]["epoch"] - progress.best_scheduled_epoch
            if epochs_since_best >= self.config.training.patience:
                return "patience"
        return "epochs" if progress.epoch_count >= self.config.training.epochs else None

    @override
    def fit(
        self,
        controls: Controls | None = None,
        store: CheckpointStore | None = None,
        warm_start: WarmStart | None = None,
    ) -> tuple[Variables, TrainingProgress]:
        controls = controls or Controls()
        deadline = time.monotonic() + 60 * (controls.max_minutes or math.inf)
        snapshot = None if store is None else store.restore_snapshot(self.get_state_shapes())
        if snapshot is None:
            snapshot = Snapshot(self.create_progress(), self.create_state(warm_start))
        progress = snapshot.progress
        controls.observe(progress)
        if self.get_stop_reason(progress) is None:
            states = self.train_chunks(snapshot.state, progress)
            best_variables = snapshot.best_variables
            del snapshot  # a restored state would otherwise stay in host memory beside its copy on the devices
            snapshot = run_training_loop(self, states, progress, best_variables, controls, store, deadline)
        return jax.device_get(snapshot.selected_variables), progress

    def train_chunks(self, state: TrainState, progress: TrainingProgress) -> Iterator[TrainState]:
        """Trains from the position of `progress` to `Training.epochs`.

        Args:
            state: the state at that position. Its buffers are donated.
            progress: updated in place after each chunk.

        Yields:
            The state after each chunk. It is valid only until the next one is requested.
        """
        start_time = time.perf_counter()
        sampler = make_training_sampler(self.split, self.config.loss, exclude_seen=self.evaluator.exclude_seen)
        trainer, state, sampler = replicate((self.trainer, state, sampler), self.devices)
        first_chunk = progress.epoch_count * self.chunks.chunks_per_epoch + progress.chunk_count
        end_chunk = self.config.training.epochs * self.chunks.chunks_per_epoch
        chunks = (shard(chunk, self.devices) for chunk in self.chunks.iterate_range(first_chunk, end_chunk))
        chunk = next(chunks)
        run_chunk = make_chunk_runner(self.devices)
        # Compiling ahead of the first call keeps compilation out of the first epoch's duration.
        run_chunk.lower(trainer, state, sampler, chunk).compile()
        progress.compile_seconds = time.perf_counter() - start_time
        while chunk is not None:
            start_time = time.perf_counter()
            state, device_loss = run_chunk(trainer, state, sampler, chunk)
            chunk = next(chunks, None)  # this transfer overlaps with the computation
            loss = float(jax.device_get(device_loss))
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss became {loss} in epoch {progress.epoch_count + 1}; any earlier checkpoint is kept. "
                    f"Lower `Optimizer.learning_rate={self.config.optimizer.learning_rate}` and use a new `workdir`."
                )
            progress.add_chunk(loss, time.perf_counter() - start_time, self.chunks.rows.num_targets)
            yield state

    def _create_chunks(self) -> Chunks:
        model = self.model
        rows = training_rows(
            self.train, regime=model.regime, max_history=model.max_history, min_history=model.min_history
        )
        if rows.num_targets == 0:
            raise UserError(
                "No training target is left after holding out events: this model needs users with "
                f"{model.min_history + 1} or more training events."
            )
        training = self.config.training
        local_devices = get_local_device_slice(self.devices)
        return Chunks(rows, training.batch_size, training.seed, len(self.devices), local_devices)

    def _create_trainer(self) -> Trainer:
        optimizer = self.config.optimizer
        table_names = list(get_index_spaces(self.model))
        check_known_names(optimizer.table_penalties, table_names, "`Optimizer.table_penalties` names no table")
        average_chunk_count = self.config.training.average_epochs * self.chunks.chunks_per_epoch
        return Trainer(
            model=self.model,
            loss=self.config.loss,
            optimizer_factory=optimizer.factory,
            learning_rate=optimizer.learning_rate,
            table_l2=dict.fromkeys(table_names, optimizer.penalty) | optimizer.table_penalties,
            weight_l2=optimizer.weight_penalty,
            sparse=optimizer.sparse,
            compute_dtype=self.config.training.compute,
            average_decay=math.exp(-1 / average_chunk_count) if average_chunk_count else None,
        )
