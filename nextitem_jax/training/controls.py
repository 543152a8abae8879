"""The training options that observe or stop a run without changing what a step computes."""

import dataclasses
import threading
from collections.abc import Callable

from nextitem_jax.errors import UserError
from nextitem_jax.training.progress import TrainingProgress


@dataclasses.dataclass(frozen=True)
class Controls:
    """Training options. They are not saved, and may differ when a run resumes.

    Attributes:
        max_minutes: the time limit of training. The best model so far is then validated and tested.
        checkpoint_minutes: the maximum interval between checkpoints.
        interrupt: once it is set, training saves a checkpoint and raises `TrainingInterruptedError`.
        observe: a callback that gets the progress at the start, and after each chunk of steps.
        evaluate_baselines: whether the test also evaluates the simple baselines.
        profile: a directory for a profiler trace of one chunk.
    """

    max_minutes: float | None = None
    checkpoint_minutes: float = 5.0
    interrupt: threading.Event = dataclasses.field(default_factory=threading.Event)
    observe: Callable[[TrainingProgress], object] = lambda progress: None
    profile: str | None = None
    evaluate_baselines: bool = True

    def __post_init__(self) -> None:
        for name in ("max_minutes", "checkpoint_minutes"):
            minutes = getattr(self, name)
            if minutes is not None and not minutes > 0:
                raise UserError(f"`Controls.{name}` must be positive, got {minutes}.")


class TrainingInterruptedError(Exception):
    """Training stopped because `Controls.interrupt` was set, after saving a checkpoint."""
