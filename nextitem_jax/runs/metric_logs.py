"""Learning curves, as JSON Lines and as TensorBoard scalars."""

import json
from typing import Any

from etils import epath

from nextitem_jax import storage_format
from nextitem_jax.filesystem import open_atomic_writer
from nextitem_jax.storage_format import EPOCH_KEY
from nextitem_jax.training.progress import TrainingProgress

_RowsByEpoch = dict[float, dict[str, float]]


class MetricLogs:
    """The metric logs of a run directory. They derive from the whole progress, so a resumed run repeats no epoch."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._summary_writer: Any = None
        self._summarized_epoch_count = 0

    def write(self, progress: TrainingProgress) -> None:
        """Brings both logs up to date with `progress`."""
        rows = _build_rows(progress)
        with open_atomic_writer(self._directory / storage_format.METRIC_LOG_FILE) as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows.values()).encode())
        self._write_summaries(rows, progress.epoch_count)

    def close(self) -> None:
        """Closes the TensorBoard writer."""
        if self._summary_writer is not None:
            self._summary_writer.close()

    def _write_summaries(self, rows: _RowsByEpoch, epoch_count: int) -> None:
        if self._summary_writer is None:
            from tensorboardX import SummaryWriter  # only training needs it

            # This process writes every epoch again, so it purges the events of earlier processes.
            summary_directory = self._directory / storage_format.TENSORBOARD_DIRECTORY
            self._summary_writer = SummaryWriter(str(summary_directory), purge_step=0)
        for epoch in range(self._summarized_epoch_count + 1, epoch_count + 1):
            for name in rows[epoch].keys() - {EPOCH_KEY}:
                self._summary_writer.add_scalar(name.replace("@", "_at_"), rows[epoch][name], epoch)
        self._summarized_epoch_count = epoch_count
        self._summary_writer.flush()


def _build_rows(progress: TrainingProgress) -> _RowsByEpoch:
    rows: _RowsByEpoch = {epoch: {EPOCH_KEY: epoch} for epoch in range(1, progress.epoch_count + 1)}
    for epoch, loss in enumerate(progress.losses, 1):
        rows[epoch][storage_format.LOSS_KEY] = loss
    for epoch, seconds in enumerate(progress.epoch_seconds, 1):
        rows[epoch][storage_format.SECONDS_KEY] = seconds
    for metrics in progress.validations:
        row = rows.setdefault(metrics[EPOCH_KEY], {EPOCH_KEY: metrics[EPOCH_KEY]})
        for name in (name for name in metrics if name != EPOCH_KEY):
            row[storage_format.VALIDATION_KEY_PREFIX + name] = metrics[name]
    return rows
