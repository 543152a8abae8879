"""The progress of a run: its learning curves, its position in the data, and the state of early stopping."""

import dataclasses

ValidationMetrics = dict[str, float]  # the metrics of one validation pass, and its "epoch"


@dataclasses.dataclass
class TrainingProgress:
    """What training has done so far. Epochs count from 1, and are fractional where training stopped inside one.

    Attributes:
        selection_metric: the validation metric that selects the best epoch.
        chunks_per_epoch: the number of chunks of steps in an epoch.
        losses: the mean loss per target of each completed epoch.
        epoch_seconds: the duration of each completed epoch.
        scheduled_validations: the validation passes that a run without limits would also have made.
        final_validation: the pass that a time or epoch limit forced between those. It is dropped when training
            resumes, so that a resumed run equals one that was never limited.
        chunk_count: the number of completed chunks of the current epoch.
        chunk_loss_sum: their summed loss.
        chunk_seconds: their summed duration.
        compile_seconds: the time taken to prepare and compile the train step.
    """

    selection_metric: str
    chunks_per_epoch: int = 1
    losses: list[float] = dataclasses.field(default_factory=list)
    epoch_seconds: list[float] = dataclasses.field(default_factory=list)
    scheduled_validations: list[ValidationMetrics] = dataclasses.field(default_factory=list)
    final_validation: ValidationMetrics | None = None
    chunk_count: int = 0
    chunk_loss_sum: float = 0.0
    chunk_seconds: float = 0.0
    compile_seconds: float = 0.0

    @property
    def epoch_count(self) -> int:
        """The number of completed epochs."""
        return len(self.epoch_seconds)

    @property
    def fractional_epoch(self) -> float:
        """The number of epochs trained, including the completed fraction of the current one."""
        if self.chunk_count == 0:
            return self.epoch_count  # an int, so that JSON shows a whole epoch without a decimal point
        return self.epoch_count + self.chunk_count / self.chunks_per_epoch

    @property
    def validations(self) -> list[ValidationMetrics]:
        """All validation passes, oldest first."""
        if self.final_validation is None:
            return self.scheduled_validations
        return [*self.scheduled_validations, self.final_validation]

    @property
    def best_epoch(self) -> float:
        """The epoch whose variables the run selects. Without validation, it is the latest."""
        return self._find_best(self.validations).get("epoch", self.fractional_epoch)

    @property
    def best_scheduled_epoch(self) -> float | None:
        """The epoch of the best scheduled validation pass; None before the first."""
        return self._find_best(self.scheduled_validations).get("epoch")

    @property
    def best_metrics(self) -> dict[str, float]:
        """The validation metrics of `best_epoch`; empty before the first pass."""
        return {name: value for name, value in self._find_best(self.validations).items() if name != "epoch"}

    @property
    def selects_latest_variables(self) -> bool:
        """Whether the run selects the variables of the latest step, and not those of an earlier epoch."""
        return self.best_epoch == self.fractional_epoch

    def add_chunk(self, loss_sum: float, seconds: float, targets_per_epoch: int) -> None:
        """Records one completed chunk, with its summed loss and its duration."""
        self.final_validation = None
        self.chunk_count += 1
        self.chunk_loss_sum += loss_sum
        self.chunk_seconds += seconds
        if self.chunk_count == self.chunks_per_epoch:
            self.losses.append(self.chunk_loss_sum / targets_per_epoch)
            self.epoch_seconds.append(self.chunk_seconds)
            self.chunk_count = 0
            self.chunk_loss_sum = 0.0
            self.chunk_seconds = 0.0

    def _find_best(self, validations: list[ValidationMetrics]) -> ValidationMetrics:
        return max(validations, key=lambda metrics: metrics[self.selection_metric], default={})
