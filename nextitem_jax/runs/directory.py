"""A run directory while a job writes it. docs/runs.md describes the format."""

from collections.abc import Callable
from typing import Self

import jax
import numpy as np

from nextitem_jax import storage_format
from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.store import is_store, save_array, save_interactions
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, check_directory_empty, write_json
from nextitem_jax.multihost import broadcast_from_primary_host, is_primary_host, run_on_primary_host
from nextitem_jax.runs.checkpoints import Checkpoints
from nextitem_jax.runs.description import describe_run, has_run, list_differences, read_description, read_metrics
from nextitem_jax.runs.locks import acquire_lock
from nextitem_jax.runs.metric_logs import MetricLogs
from nextitem_jax.storage_format import PROGRESS_KEYS, Json, RunDescription, RunMetrics
from nextitem_jax.training.progress import TrainingProgress
from nextitem_jax.training.snapshots import Snapshot
from nextitem_jax.training.step import TrainState

_MAX_REPORTED_DIFFERENCES = 3


class RunDirectory:
    """A `CheckpointStore`, as a context manager. Only the primary host accesses files, so no disk need be shared.

    Entering locks the directory and writes the run's description and data. It raises a `UserError`, and writes
    nothing, if the directory holds anything other than this run.

    Args:
        workdir: the path of the directory.
        data: the run's dataset.
        config: the run's settings, with data-dependent defaults filled.
        warm_start_fingerprint: `Run.fingerprint` of the run that supplies the initial weights, if any.
        warm_start_lengths: `Run.warm_start_lengths`.
    """

    def __init__(
        self,
        workdir: PathLike,
        data: Interactions,
        config: Config,
        warm_start_fingerprint: str | None = None,
        warm_start_lengths: np.ndarray | None = None,
    ) -> None:
        self._path = as_path(workdir)
        self._data = data
        self._config = config
        self._description = describe_run(data, config, warm_start_fingerprint)
        self._warm_start_lengths = warm_start_lengths
        self._metrics_path = self._path / storage_format.METRICS_FILE
        self._metric_logs = MetricLogs(self._path)

    def __enter__(self) -> Self:
        run_on_primary_host(self._open)
        return self

    def __exit__(self, *exception_info: object) -> None:
        if is_primary_host():
            self._metric_logs.close()
            self._lock.release()

    def read_metrics(self) -> RunMetrics | None:
        """Returns the metrics of the latest checkpoint, or None if it has not been tested."""
        return run_on_primary_host(lambda: read_metrics(self._path))

    def restore_progress(self) -> TrainingProgress | None:
        """Returns the progress of the latest checkpoint on every host, or None if there is no checkpoint."""

        def read_stored_progress() -> Json | None:
            if not self._checkpoints.exists:
                return None
            return storage_format.get_stored_fields(self._checkpoints.restore_progress(), PROGRESS_KEYS)

        stored = run_on_primary_host(read_stored_progress)
        if stored is None:
            return None
        return TrainingProgress(**storage_format.get_attribute_values(stored, PROGRESS_KEYS))

    def restore_snapshot(self, state_shapes: TrainState) -> Snapshot | None:
        """Returns the latest snapshot on every host, or None if there is no checkpoint."""
        progress = self.restore_progress()
        if progress is None:
            return None
        # A snapshot is not JSON, so it leaves `run_on_primary_host`, which propagates errors, through this list.
        restored: list[Snapshot] = []
        run_on_primary_host(lambda: restored.append(self._checkpoints.restore_snapshot(state_shapes)))
        if is_primary_host():
            arrays = (restored[0].state, restored[0].best_variables)
        else:
            shapes = (state_shapes, state_shapes.variables if progress.scheduled_validations else None)
            arrays = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        state, best_variables = broadcast_from_primary_host(arrays)
        return Snapshot(progress, state, best_variables)

    def save_snapshot(self, snapshot: Snapshot) -> None:
        """Saves a checkpoint, and deletes the metrics of the previous one."""
        self._write_with_lock(lambda: self._metrics_path.unlink(missing_ok=True))
        self._write_with_lock(lambda: self._checkpoints.save_snapshot(snapshot))

    def write_metric_logs(self, progress: TrainingProgress) -> None:
        """Writes the learning curves."""
        self._write_with_lock(lambda: self._metric_logs.write(progress))

    def finalize(self, metrics: RunMetrics) -> None:
        """Writes `metrics.json`, which marks the run as finished, and deletes the older checkpoint."""
        self._write_with_lock(lambda: write_json(self._metrics_path, metrics))
        self._write_with_lock(lambda: self._checkpoints.delete_all_but_latest())

    def _write_with_lock(self, write: Callable[[], None]) -> None:
        def check_and_write() -> None:
            self._lock.check_held()
            write()

        run_on_primary_host(check_and_write)

    def _open(self) -> None:
        self._check_resumable()  # before anything is written, the lock file included
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = acquire_lock(self._path)
        try:
            self._write_inputs()
            checkpoints_path = self._path / storage_format.CHECKPOINTS_DIRECTORY
            checkpoints_path.mkdir(exist_ok=True)
            self._checkpoints = Checkpoints(checkpoints_path, is_writer=True)
        except BaseException:
            self._lock.release()
            raise

    def _write_inputs(self) -> None:
        stored = self._check_resumable()  # again, because another job may have written before the lock was acquired
        if stored is None or stored.config != self._description.config:
            description_path = self._path / storage_format.RUN_DESCRIPTION_FILE
            write_json(description_path, storage_format.encode_run_description(self._description))
        events_path = self._path / storage_format.EVENTS_DIRECTORY
        if not is_store(events_path):
            if self._warm_start_lengths is not None:
                save_array(self._path / storage_format.WARM_START_LENGTHS_FILE, self._warm_start_lengths)
            save_interactions(self._data, events_path)

    def _check_resumable(self) -> RunDescription | None:
        """Returns the stored description, or None for an empty directory. Raises for any other contents."""
        if not has_run(self._path):
            check_directory_empty(self._path, ", and holds no run")
            return None
        stored = read_description(self._path)
        differences = list_differences(stored, self._description, self._config)
        if differences:
            summary = "; ".join(differences[:_MAX_REPORTED_DIFFERENCES])
            raise UserError(f"{self._path} holds another run ({summary}): choose a new `workdir`.")
        return stored
