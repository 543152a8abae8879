"""Trains a grid of configs and seeds, and keeps only the results that a comparison needs."""

import dataclasses
import errno
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.errors import UserError
from nextitem_jax.evaluation.baselines import BASELINE_NAMES
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.evaluation.list_metrics import LIST_LENGTH
from nextitem_jax.evaluation.results import EvaluationResult
from nextitem_jax.filesystem import PathLike
from nextitem_jax.runs.description import select_default_workdir
from nextitem_jax.runs.run import Run
from nextitem_jax.runs.train import train
from nextitem_jax.settings import Evaluation
from nextitem_jax.storage_format import EvaluationProtocol, RunMetrics
from nextitem_jax.training.controls import Controls

_MAX_FAILURE_LENGTH = 300
_HASH_LENGTH = 12
_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclasses.dataclass(frozen=True, eq=False)
class RunResult:
    """The test result of one run.

    Attributes:
        test: the rank of each test target.
        protocol: the protocol that `test` was measured under.
        protocol_key: the protocol, the cutoffs, and hashes of the data and the targets. Only results with equal keys
            are comparable.
        metrics: the run's own metrics, with its learning curves.
        list_metrics: the "coverage", "novelty" and "diversity" of `Evaluator.compute_list_metrics`.
        history_lengths: `[users]`, the number of events before each user's targets.
        target_counts: `[targets]`, the number of training events of each target item.
    """

    test: EvaluationResult
    protocol: EvaluationProtocol
    protocol_key: dict[str, Any]
    metrics: RunMetrics
    list_metrics: dict[str, float]
    history_lengths: np.ndarray
    target_counts: np.ndarray

    @classmethod
    def from_run(cls, run: Run, *, cutoffs: Sequence[int] | None = None, negatives: int | None = None) -> Self:
        """Tests a finished run on its test targets. `cutoffs` and `negatives` are by default its own."""
        if negatives is None:
            negatives = run.config.evaluation.negatives
        evaluator = run.create_test_evaluator(cutoffs=cutoffs, negatives=negatives)
        target_indices = evaluator.held_out.starts + evaluator.held_out.lengths
        protocol_key = {
            "data": run.data.fingerprint[:_HASH_LENGTH],
            **evaluator.describe_protocol(),
            "cutoffs": evaluator.settings.cutoffs,
            "target_hash": hashlib.sha256(target_indices.tobytes()).hexdigest()[:_HASH_LENGTH],
        }
        return cls._evaluate(run, evaluator, protocol_key, run.metrics)

    @classmethod
    def from_newer_data(
        cls, run: Run, data: Interactions, compared_runs: Sequence[Run], cutoffs: Sequence[int]
    ) -> Self:
        """Tests `run.serving_run` on the targets of `data` that none of `compared_runs` has seen."""
        evaluator = run.serving_run.create_test_evaluator(data, cutoffs=cutoffs, compared_runs=compared_runs)
        # The rest of the protocol depends on the run's vocabulary.
        protocol_key = {
            "data": data.fingerprint[:_HASH_LENGTH],
            "cutoffs": evaluator.settings.cutoffs,
            "target_hash": hashlib.sha256(evaluator.held_out.targets.offsets.tobytes()).hexdigest()[:_HASH_LENGTH],
        }
        return cls._evaluate(run.serving_run, evaluator, protocol_key, run.metrics)

    @classmethod
    def _evaluate(cls, run: Run, evaluator: Evaluator, protocol_key: dict[str, Any], metrics: RunMetrics) -> Self:
        list_metrics = evaluator.compute_list_metrics(run.model, run.variables)
        return cls(
            test=evaluator(run.model, run.variables),
            protocol=evaluator.describe_protocol(),
            protocol_key=protocol_key,
            metrics=metrics,
            list_metrics={name.removesuffix(f"@{LIST_LENGTH}"): value for name, value in list_metrics.items()},
            history_lengths=evaluator.held_out.lengths,
            target_counts=evaluator.split.item_counts[evaluator.held_out.targets.values],
        )

    @property
    def training_seconds(self) -> float:
        """The summed duration of all epochs."""
        return sum(self.metrics["epoch_seconds"])


@dataclasses.dataclass
class ModelResults:
    """The runs of one model, which differ only in their seeds.

    Attributes:
        results: the result of each run that finished.
        failures: the error message of each run that failed.
    """

    results: list[RunResult] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    def stack_metric(self, metric: str) -> np.ndarray:
        """Returns the values `[seeds, users]` of a test metric, such as `hr@10`."""
        return np.stack([result.test.per_user()[metric] for result in self.results])

    def compute_mean(self, metric: str) -> float:
        """Returns the mean of a test metric over seeds and users."""
        return float(self.stack_metric(metric).mean())


def add_baselines(configs: Mapping[str, Config], names: Sequence[str] = BASELINE_NAMES) -> dict[str, Config]:
    """Returns `configs` followed by the baselines that it lacks, with the protocol and event weights of its first."""
    first_config = next(iter(configs.values()))
    baselines = {name: make_baseline_config(name, first_config) for name in names if name not in configs}
    return {**configs, **baselines}


def make_baseline_config(name: str, config: Config) -> Config:
    """Returns the default settings of the model `name`, with the protocol and the event weights of `config`."""
    return Config.for_model(
        name,
        training={"event_weights": config.training.event_weights},
        evaluation=vars(config.evaluation),
        splitting=vars(config.splitting),
    )


def unify_protocol(configs: Mapping[str, Config]) -> dict[str, Config]:
    """Returns `configs` with one protocol: a `Splitting.ties` that some of them set applies to all.

    Raises:
        UserError: if `configs` is empty, or if two of them have conflicting `evaluation` or `splitting`.
    """
    if not configs:
        raise UserError("`configs` is empty, so there is nothing to compare: give at least one model.")
    names_by_ties = {config.splitting.ties: name for name, config in configs.items() if config.splitting.ties}
    if len(names_by_ties) > 1:
        conflict = " and ".join(f"{name} pins {ties!r}" for ties, name in names_by_ties.items())
        raise UserError(f"The models differ in their ties, as {conflict}: set one `Splitting.ties` for all.")
    shared_ties = next(iter(names_by_ties), None)
    unified = {name: config.change(splitting={"ties": shared_ties}) for name, config in configs.items()}
    first_name, first_config = next(iter(unified.items()))
    for name, config in unified.items():
        if config.evaluation != first_config.evaluation or config.splitting != first_config.splitting:
            raise UserError(
                f"{first_name} and {name} have different protocols: give both the same Evaluation and Splitting."
            )
    return unified


def train_grid(
    data: Interactions,
    configs: Mapping[str, Config],
    workdir: PathLike | None = None,
    *,
    seeds: int = 3,
    evaluation: Evaluation | None = None,
    report: Callable[[str], object] = lambda line: None,
) -> dict[str, ModelResults]:
    """Trains and tests each config with several seeds. A failed run stops the others only if the disk is full.

    Args:
        data: the dataset.
        configs: the settings of each model, by name, which `unify_protocol` must accept.
        workdir: the parent of the run directories; by default nothing is saved. Unfinished runs in it are resumed,
            and finished ones are only tested.
        seeds: the number of consecutive seeds, from each config's own. A closed-form model is fitted once.
        evaluation: the cutoffs and the negatives of the test; by default those of the configs.
        report: a callback that gets one status line for each run.

    Returns:
        The results of each model, by name.
    """
    configs = unify_protocol(configs)
    evaluation = evaluation or next(iter(configs.values())).evaluation
    models = {name: ModelResults() for name in configs}
    for name, config in configs.items():
        first_seed = config.training.seed
        seed_count = seeds if config.model.is_gradient_trained else 1
        for seed in range(first_seed, first_seed + seed_count):
            seeded_config = config.change(training={"seed": seed})
            try:
                run = train_in_subdirectory(data, seeded_config, workdir)
                result = RunResult.from_run(run, cutoffs=evaluation.cutoffs, negatives=evaluation.negatives)
            except Exception as error:  # a user's own model can raise any exception
                if _is_out_of_space(error):
                    raise
                failure = _summarize_error(error)
                models[name].failures.append(failure)
                status = f"failed. {failure}"
            else:
                models[name].results.append(result)
                metric = config.evaluation.selection_metric
                status = f"validation {metric} {result.metrics['validation'][metric]:.4f}"
            report(f"{name}, seed {seed}: {status}")
    return models


def train_in_subdirectory(data: Interactions, config: Config, parent: PathLike | None) -> Run:
    """Trains or resumes a run in its default directory under `parent`. If `parent` is None, nothing is saved."""
    controls = Controls(evaluate_baselines=False)  # a comparison has them once, as rows
    if parent is None:
        return train(data, config, controls=controls)
    workdir, config = select_default_workdir(data, config, parent=parent)
    return train(data, config, workdir, controls=controls)


def _is_out_of_space(error: Exception) -> bool:
    """Matches by text, because TensorStore reports an OS error as a `ValueError` without an errno."""
    messages = f"{error} {error.__cause__}"
    return any(os.strerror(number) in messages for number in _OUT_OF_SPACE_ERRNOS)


def _summarize_error(error: Exception) -> str:
    message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    first_line, _, _ = message.partition("\n")
    return first_line[:_MAX_FAILURE_LENGTH]
