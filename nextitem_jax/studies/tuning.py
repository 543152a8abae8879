"""Tunes settings with Optuna, on validation only: no trial ranks a test event."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import optuna
from optuna.trial import TrialState

from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.splits import Split, split_interactions
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike
from nextitem_jax.runs.description import prepare_inputs
from nextitem_jax.storage_format import EPOCH_KEY, TRIAL_MINUTES_KEY
from nextitem_jax.studies import search_space
from nextitem_jax.studies.search_space import SearchRange, Space
from nextitem_jax.studies.study_storage import encode_identity, open_study, read_stored_ties
from nextitem_jax.training.controls import Controls
from nextitem_jax.training.job import Job
from nextitem_jax.training.job_factory import create_job
from nextitem_jax.training.progress import TrainingProgress

__all__ = ["SearchRange", "Space", "TuningResult", "tune"]

_DEFAULT_TRIAL_COUNT = 20
_RANDOM_TRIAL_COUNT = 5  # before the TPE sampler starts
_UNPRUNED_TRIAL_COUNT = 3
_MIN_VALIDATIONS_BEFORE_PRUNING = 4  # because learning curves have early plateaus
# A killed worker leaves its trial in the state RUNNING, so that trial counts toward neither budget.
_FINISHED_STATES = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)


@dataclasses.dataclass(frozen=True)
class TuningResult:
    """The best trial of a study.

    Attributes:
        config: its settings.
        metric: the name of the validation metric that was maximized.
        score: its value of that metric.
        trials: the number of trials of all workers, by final state: "complete", "pruned" and "fail".
    """

    config: Config
    metric: str
    score: float
    trials: dict[str, int]


def tune(
    data: Interactions,
    config: Config,
    workdir: PathLike | None = None,
    *,
    space: Space | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    report: Callable[[str], object] = lambda line: None,
) -> TuningResult:
    """Evaluates `config`, and then other settings from `space`, until either budget is spent.

    Both budgets include all finished trials in `workdir`, so a repeated call resumes the study, and several workers
    can run it together.

    Args:
        data: the dataset, from `read_interactions`.
        config: the settings of the first trial, and those that `space` does not vary. If its `Splitting.ties` is
            None, a resumed study keeps its own.
        workdir: the study directory, local or mounted; by default nothing is saved.
        space: a `SearchRange` or a sequence of choices for each setting, under keys such as "model.dropout". The
            default covers the learning rate, the penalty, and the model's order, dropout and mixing weights.
        trials: the budget in trials; 20 if `minutes` is None too.
        minutes: the budget in minutes, summed over trials.
        report: a callback that gets one status line for each trial.

    Returns:
        The best settings, with their validation score.

    Raises:
        UserError: for an invalid `space`, a `workdir` that holds another study, or if no trial completes.
    """
    config = config.change(splitting={"ties": config.splitting.ties or read_stored_ties(workdir)})
    data, config = prepare_inputs(data, config)
    split = split_interactions(data, config.splitting)
    config = config.apply_data_defaults(split)
    if space is None:
        space = search_space.make_default_space(config)
    search_space.check_space(space, config)
    if not create_job(split, config).has_validation:
        raise UserError("`Splitting.method='none'` holds out no validation events to tune on: remove it.")
    max_trial_count = trials or (math.inf if minutes else _DEFAULT_TRIAL_COUNT)

    study = _prepare_study(data, config, space, workdir)
    while True:
        finished_trials = study.get_trials(deepcopy=False, states=_FINISHED_STATES)
        spent_minutes = sum(trial.user_attrs[TRIAL_MINUTES_KEY] for trial in finished_trials)
        remaining_minutes = (minutes or math.inf) - spent_minutes
        if len(finished_trials) >= max_trial_count or remaining_minutes <= 0:
            return _summarize_study(study, config, space)
        report(_run_trial(study, split, config, space, remaining_minutes))


def _prepare_study(data: Interactions, config: Config, space: Space, workdir: PathLike | None) -> optuna.Study:
    """Opens the study, and queues `config` as the next trial if no trial has finished."""
    pruner = optuna.pruners.MedianPruner(
        n_startup_trials=_UNPRUNED_TRIAL_COUNT, n_warmup_steps=_MIN_VALIDATIONS_BEFORE_PRUNING
    )
    study = open_study(workdir, encode_identity(data, config, space), pruner)
    # Later workers and resumed studies start from other trial counts, so this seed keeps their samples distinct.
    study.sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIAL_COUNT, seed=len(study.trials), constant_liar=True
    )
    if not study.get_trials(deepcopy=False, states=(*_FINISHED_STATES, TrialState.WAITING)):
        study.enqueue_trial(search_space.encode_params(config, space))
    return study


def _run_trial(study: optuna.Study, split: Split, config: Config, space: Space, max_minutes: float) -> str:
    """Runs and records the next trial of `study`, and returns its status line."""
    start_time = time.monotonic()
    trial = study.ask(search_space.make_distributions(space))
    settings = search_space.decode_params(trial.params, space)
    score = None
    try:
        job = create_job(split, search_space.apply_settings(config, settings))
        score = _fit_with_pruning(job, trial, max_minutes)
    except optuna.TrialPruned:
        state = TrialState.PRUNED
        status = "pruned"
    except UserError as error:
        state = TrialState.FAIL
        status = f"failed. {error}"
    else:
        state = TrialState.COMPLETE
        status = f"validation {config.evaluation.selection_metric} {score:.4f}"
    # The duration is stored first, so that every finished trial has one even after a crash.
    trial.set_user_attr(TRIAL_MINUTES_KEY, (time.monotonic() - start_time) / 60)
    study.tell(trial, score, state)
    return f"Trial {trial.number} ({_format_settings(settings)}): {status}"


def _fit_with_pruning(job: Job, trial: optuna.Trial, max_minutes: float) -> float:
    """Returns the best validation score of `job`, or raises `optuna.TrialPruned`."""
    metric = job.config.evaluation.selection_metric

    def report_validation(progress: TrainingProgress) -> None:
        validations = progress.scheduled_validations
        has_just_validated = bool(validations) and validations[-1][EPOCH_KEY] == progress.fractional_epoch
        if has_just_validated and job.get_stop_reason(progress) is None:
            trial.report(progress.best_metrics[metric], step=len(validations))
            if trial.should_prune():
                raise optuna.TrialPruned

    _, progress = job.fit(Controls(max_minutes=max_minutes, observe=report_validation))
    return progress.best_metrics[metric]


def _summarize_study(study: optuna.Study, config: Config, space: Space) -> TuningResult:
    trial_counts = {state.name.lower(): len(study.get_trials(states=[state])) for state in _FINISHED_STATES}
    if trial_counts["complete"] == 0:
        raise UserError(
            f"No trial completed, and {trial_counts['fail']} failed: raise `trials` or `minutes`, "
            "or lower the learning rates in `space`."
        )
    best_config = search_space.apply_settings(config, search_space.decode_params(study.best_params, space))
    return TuningResult(best_config, config.evaluation.selection_metric, study.best_value, trial_counts)


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}" for name, value in settings.items()
    )
