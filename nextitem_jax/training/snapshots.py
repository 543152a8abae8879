"""What training saves, and the interface that it saves through. Training itself accesses no file."""

import dataclasses
from typing import Protocol

from nextitem_jax.models.base import Variables
from nextitem_jax.training.progress import TrainingProgress
from nextitem_jax.training.step import TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """Everything that a run needs to resume.

    Attributes:
        progress: the learning curves and the position in the data.
        state: the train state. For a closed-form model, every field but `variables` is None.
        best_variables: the variables of the best scheduled validation pass; None before the first.
    """

    progress: TrainingProgress
    state: TrainState
    best_variables: Variables | None = None

    @property
    def selected_variables(self) -> Variables:
        """The variables of `progress.best_epoch`."""
        if self.best_variables is None or self.progress.selects_latest_variables:
            return self.state.variables
        return self.best_variables


class CheckpointStore(Protocol):
    """The persistent storage of one run."""

    def restore_progress(self) -> TrainingProgress | None:
        """Returns the progress of the latest snapshot, or None if there is no snapshot."""

    def restore_snapshot(self, state_shapes: TrainState) -> Snapshot | None:
        """Returns the latest snapshot, whose state must match `state_shapes`, or None if there is none."""

    def save_snapshot(self, snapshot: Snapshot) -> None:
        """Saves `snapshot` atomically."""

    def write_metric_logs(self, progress: TrainingProgress) -> None:
        """Writes the learning curves."""
