"""Trains a run: fits a model, tests its best epoch, and saves both."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np

from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.overlap import compute_known_lengths
from nextitem_jax.data.splits import split_interactions
from nextitem_jax.errors import UserError
from nextitem_jax.evaluation.baselines import evaluate_baselines
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.filesystem import PathLike
from nextitem_jax.models.base import Variables
from nextitem_jax.runs.description import apply_stored_settings, prepare_inputs
from nextitem_jax.runs.directory import RunDirectory
from nextitem_jax.runs.run import NO_SPLIT_SETTINGS, Run
from nextitem_jax.storage_format import PROGRESS_METRICS_KEYS, RunMetrics, get_stored_fields
from nextitem_jax.training.controls import Controls
from nextitem_jax.training.job import Job, WarmStart
from nextitem_jax.training.job_factory import create_job
from nextitem_jax.training.progress import TrainingProgress
from nextitem_jax.training.warm_start import can_hold_out, check_same_architecture, transfer_variables


def train(
    data: Interactions,
    config: Config,
    workdir: PathLike | None = None,
    *,
    init_from: Run | None = None,
    final_refit: bool = False,
    controls: Controls | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Run:
    """Trains with validation and early stopping, then tests the best epoch once.

    Args:
        data: the dataset, from `read_interactions`.
        config: the settings, from `Config.for_model`.
        workdir: the run directory; by default nothing is saved. If it holds this same run, training resumes from its
            latest checkpoint, with the stored value of each setting that `config` leaves at its default. If it holds
            anything else, nothing is written.
        init_from: a run to warm-start from. Events that it may have trained on are never held out. If that leaves too
            few targets, this run trains on every event and has no metrics. A closed-form model ignores it.
        final_refit: whether to train again after the test, on every event, as `Run.refit`. Recommendations then come
            from that model.
        controls: time limits and callbacks.
        devices: the devices to use; by default all, on every host.

    Returns:
        The run, with the variables of the best epoch and their metrics.

    Raises:
        UserError: for invalid data or settings, or a `workdir` that holds something else.
        TrainingInterruptedError: after saving, if `controls.interrupt` is set.
    """
    if not isinstance(data, Interactions):
        raise UserError(f"`data` must be Interactions, got {type(data).__name__}: pass it through read_interactions.")
    data, config = prepare_inputs(data, apply_stored_settings(config, workdir))
    if init_from is None or not config.model.is_gradient_trained:
        job = create_job(split_interactions(data, config.splitting), config, devices)
        run = run_job(job, data, workdir, controls=controls)
    else:
        run = _train_from(init_from, data, config, workdir, controls, devices)
    return add_refit(run, workdir, init_from=init_from, controls=controls, devices=devices) if final_refit else run


def add_refit(
    run: Run,
    workdir: PathLike | None,
    *,
    init_from: Run | None = None,
    controls: Controls | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Run:
    """Returns `run` with its `refit`, unless it trained on every event. `train` describes the other arguments."""
    if "test" not in run.metrics:
        return run
    refit_workdir = None if workdir is None else run.get_refit_directory(workdir)
    refit = train(run.data, run.refit_config(), refit_workdir, init_from=init_from, controls=controls, devices=devices)
    return dataclasses.replace(run, refit=refit)


def _train_from(
    source: Run,
    data: Interactions,
    config: Config,
    workdir: PathLike | None,
    controls: Controls | None,
    devices: Sequence[jax.Device] | None,
) -> Run:
    """`train` with a warm start from `source`."""
    data = data.align_event_types(source.data.event_type_names)
    split = split_interactions(data, config.splitting)
    trained_lengths = compute_known_lengths(data, source.data, source.split.train)
    if trained_lengths is None:
        trained_lengths = data.histories.lengths
    if not can_hold_out(split, trained_lengths):
        config = config.change(splitting=NO_SPLIT_SETTINGS)
    job = create_job(split_interactions(data, config.splitting, trained_lengths), config, devices)
    check_same_architecture(source.model, job.model)
    return run_job(job, data, workdir, controls=controls, init_from=source, warm_start_lengths=trained_lengths)


def run_job(
    job: Job,
    data: Interactions,
    workdir: PathLike | None,
    *,
    controls: Controls | None = None,
    init_from: Run | None = None,
    warm_start_lengths: np.ndarray | None = None,
) -> Run:
    """Fits a job and tests the result. A checkpoint that has been tested is not tested again.

    Args:
        job: the job to fit.
        data: the dataset that `job.split` divides.
        workdir: the run directory, or None to save nothing.
        controls: time limits and callbacks.
        init_from: the run that supplies the initial weights, if any.
        warm_start_lengths: the `min_train_lengths` that `job.split` was made with.

    Returns:
        The finished run.
    """
    warm_start = None if init_from is None else _make_warm_start(job, data, init_from)
    with contextlib.ExitStack() as stack:
        directory = None
        if workdir is not None:
            fingerprint = None if init_from is None else init_from.fingerprint
            directory = stack.enter_context(RunDirectory(workdir, data, job.config, fingerprint, warm_start_lengths))
        variables, progress = job.fit(controls, directory, warm_start)
        metrics = None if directory is None else directory.read_metrics()
        if metrics is None:
            metrics = _compute_run_metrics(job, variables, progress, controls or Controls())
            if directory is not None:
                directory.finalize(metrics)
    explicit_config = dataclasses.replace(job.config, default_values={})  # as `Run.load` returns it
    return Run(explicit_config, data, variables, metrics, warm_start_lengths)


def _make_warm_start(job: Job, data: Interactions, source: Run) -> WarmStart:
    return functools.partial(
        transfer_variables,
        model=job.model,
        data=data,
        source_variables=source.variables,
        source_data=source.data,
        shrink_factor=job.config.training.carry_over,
    )


def _compute_run_metrics(job: Job, variables: Variables, progress: TrainingProgress, controls: Controls) -> RunMetrics:
    """Returns the contents of `metrics.json`. This is the only code of a run that reads the test targets."""
    metrics: RunMetrics
    if job.has_validation:
        test_evaluator = Evaluator(job.split, job.split.test, job.config.evaluation, job.devices)
        test_result = test_evaluator(job.model, variables)
        validated_count = len(job.evaluator.held_out)
        metrics = {
            "test": test_result.means(),
            "validation": progress.best_metrics,
            "slices": test_result.compute_slices(),
            "protocol": test_evaluator.describe_protocol(),
            "validated_on": {"users": validated_count, "is_sample": validated_count < len(job.split.validation)},
        }
        if controls.evaluate_baselines:
            metrics["baselines"] = evaluate_baselines(test_evaluator, job.train)
    else:
        metrics = {"protocol": job.split.metadata | {"exclude_seen": job.evaluator.exclude_seen}}
    metrics |= cast(RunMetrics, get_stored_fields(progress, PROGRESS_METRICS_KEYS))
    metrics["stopped_by"] = job.get_stop_reason(progress) or "max_minutes"
    return metrics
