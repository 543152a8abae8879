"""The training loop: validation, early stopping, time limits and checkpoints."""

import contextlib
import time
from collections.abc import Iterator

import jax
import numpy as np

from nextitem_jax.models.base import Variables
from nextitem_jax.multihost import reduce_any_across_hosts
from nextitem_jax.training.controls import Controls, TrainingInterruptedError
from nextitem_jax.training.job import Job
from nextitem_jax.training.progress import TrainingProgress
from nextitem_jax.training.snapshots import CheckpointStore, Snapshot
from nextitem_jax.training.step import TrainState

# A checkpoint follows each validation pass, unless saving would then take over this fraction of the time.
_MAX_SAVE_TIME_FRACTION = 0.05


def run_training_loop(
    job: Job,
    states: Iterator[TrainState],
    progress: TrainingProgress,
    best_variables: Variables | None,
    controls: Controls,
    store: CheckpointStore | None,
    deadline: float,
) -> Snapshot:
    """Consumes train states until early stopping, the last epoch or the deadline.

    Args:
        job: supplies the schedule and the validation pass.
        states: yields the state after each chunk of steps, and advances `progress`.
        progress: updated in place with each validation pass.
        best_variables: those of the best scheduled validation pass so far, if any.
        controls: the training options.
        store: where to save checkpoints and learning curves, if anywhere.
        deadline: the value of `time.monotonic` at which to stop.

    Returns:
        The final snapshot.

    Raises:
        TrainingInterruptedError: after saving, if `controls.interrupt` is set.
    """
    last_save_time = time.monotonic()
    last_save_seconds = 0.0
    for state in _profile_second_chunk(states, controls.profile):
        now = time.monotonic()
        seconds_since_save = now - last_save_time
        is_interrupted, is_past_deadline, is_save_overdue, is_save_cheap = reduce_any_across_hosts(
            controls.interrupt.is_set(),
            now >= deadline,
            seconds_since_save >= 60 * controls.checkpoint_minutes,
            seconds_since_save * _MAX_SAVE_TIME_FRACTION >= last_save_seconds,
        )
        is_scheduled = progress.chunk_count == 0 and progress.epoch_count % job.config.training.validate_every == 0
        if is_scheduled and job.has_validation:
            progress.scheduled_validations.append(job.validate(state.variables, progress))
            if progress.best_scheduled_epoch == progress.fractional_epoch:
                # On a CPU, `device_get` aliases the state's buffers, which the next step overwrites. So copy them.
                best_variables = jax.tree.map(np.array, jax.device_get(state.variables))
        is_last = is_past_deadline or job.get_stop_reason(progress) is not None
        if is_last and not is_scheduled and job.has_validation:
            progress.final_validation = job.validate(state.variables, progress)

        must_save = is_last or is_interrupted or is_save_overdue
        if store is not None and (must_save or (is_scheduled and is_save_cheap)):
            save_start_time = time.monotonic()
            store.save_snapshot(Snapshot(progress, state, best_variables))
            last_save_time = time.monotonic()
            last_save_seconds = last_save_time - save_start_time
        if store is not None and (must_save or is_scheduled):
            store.write_metric_logs(progress)
        controls.observe(progress)
        if is_interrupted:
            raise TrainingInterruptedError
        if is_last:
            break
    return Snapshot(progress, state, best_variables)


def _profile_second_chunk(states: Iterator[TrainState], trace_directory: str | None) -> Iterator[TrainState]:
    """Yields `states`, and traces the second one if `trace_directory` is set. The first includes compilation."""
    yield next(states)
    with jax.profiler.trace(trace_directory) if trace_directory else contextlib.nullcontext():
        second_state = next(states, None)
    if second_state is not None:
        yield second_state
    yield from states
