"""Compares models on rolling temporal folds, so that a conclusion does not rest on one test period."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import override

import numpy as np
import pyarrow as pa

from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.errors import UserError
from nextitem_jax.evaluation.results import format_protocol
from nextitem_jax.filesystem import PathLike, as_path
from nextitem_jax.reporting.tables import Table
from nextitem_jax.reporting.writers import write_tables
from nextitem_jax.studies import plots, statistics
from nextitem_jax.studies.comparison import Comparison, compare
from nextitem_jax.studies.fold_splits import make_folds
from nextitem_jax.studies.reports import resolve_report_path, write_report
from nextitem_jax.studies.results import ModelResults, unify_protocol
from nextitem_jax.studies.summary import Summary


class FoldComparison(Summary):
    """The test results of several models on each fold. Every fold has the same weight in a mean.

    Args:
        folds: the comparison on each fold, oldest first.
        users: for each fold, `[users]`: the indices of its test users in the whole dataset.
    """

    _RUN_COUNT_HEADER = "Runs"
    _RANDOM_EFFECTS = "users and folds"

    def __init__(self, folds: Sequence[Comparison], users: Sequence[np.ndarray]) -> None:
        self.folds = folds
        self.users = users
        self.models = {name: _merge_folds([fold.models[name] for fold in folds]) for name in folds[0].models}
        if not self.finished_models:
            raise UserError(f"No model finished every fold: {next(iter(self.models.values())).failures[0]}")

    @override
    def compute_mean(self, name: str, metric: str) -> float:
        return float(np.mean([fold.compute_mean(name, metric) for fold in self.folds]))

    @override
    def compute_margin_of_error(self, name: str, metric: str) -> float:
        return statistics.compute_fold_margin_of_error(self._average_seeds(name, metric), self.users)

    def make_tables(self, *, include_pairs: bool = True) -> list[Table]:
        """Returns the means over the folds, the tested metric on each fold and, with `include_pairs`, the tests."""
        tables = [
            self.make_summary_table(f"Test metrics, mean of {len(self.folds)} folds"),
            *self._make_multi_target_tables(),
            self._make_fold_table(),
        ]
        return tables + self._make_pair_tables() if include_pairs else tables

    def to_arrow(self) -> pa.Table:
        """Returns the rows of each fold's `Comparison.to_arrow`, with the column `fold`, from 1."""
        tables = {number: fold.to_arrow() for number, fold in enumerate(self.folds, start=1)}
        return pa.concat_tables(
            table.append_column("fold", pa.repeat(number, len(table))) for number, table in tables.items()
        )

    def write(self, path: PathLike) -> None:
        """Writes the tables, each run's metrics and a plot in the directory `path`, and each fold's report in `fold-N`.

        Raises:
            UserError: if a file would be replaced that is not an earlier report.
        """
        csv_path = resolve_report_path(path, "comparison.csv")
        plot_path = resolve_report_path(path, "comparison.png")
        write_report(self.make_tables(), path, "comparison")
        write_tables([self.to_arrow()], csv_path)
        folds = [{name: fold.models[name] for name in self.finished_models} for fold in self.folds]
        plots.plot_means_by_fold(folds, self.metric, plot_path)
        for number, fold in enumerate(self.folds, start=1):
            fold.write(as_path(path) / f"fold-{number}")

    @override
    def _compute_p_value(self, first_name: str, second_name: str) -> float:
        first_values = self._average_seeds(first_name, self.metric)
        second_values = self._average_seeds(second_name, self.metric)
        differences = [first - second for first, second in zip(first_values, second_values, strict=True)]
        return statistics.compute_fold_p_value(differences, self.users)

    @override
    def _describe_protocol(self) -> list[str]:
        return [
            f"Fold {number} tests from {_format_timestamp(fold.protocol['test_from'])}. "
            + format_protocol(fold.protocol)
            for number, fold in enumerate(self.folds, start=1)
        ]

    def _average_seeds(self, name: str, metric: str) -> list[np.ndarray]:
        """Returns the values `[users]` of a metric on each fold."""
        return [fold.models[name].stack_metric(metric).mean(axis=0) for fold in self.folds]

    def _make_fold_table(self) -> Table:
        rows = []
        for name in self.models:
            row = {"Model": name}
            for number, fold in enumerate(self.folds, start=1):
                is_finished = name in fold.finished_models
                row[f"Fold {number}"] = f"{fold.compute_mean(name, self.metric):.4f}" if is_finished else "failed"
            rows.append(row)
        return Table(f"{self.metric.upper()} by fold", rows)


def compare_folds(
    data: Interactions,
    configs: Mapping[str, Config],
    workdir: PathLike | None = None,
    *,
    folds: int = 3,
    seeds: int = 3,
    baselines: bool = True,
    report: Callable[[str], object] = lambda line: None,
) -> FoldComparison:
    """Calls `compare` on each of several rolling temporal folds.

    A fold's test period is the validation period of the next fold, and its data ends with its test period.

    Args:
        data: the dataset, which must have timestamps.
        configs: the settings of each model, by name. The folds replace their `Splitting.method`.
        workdir: the parent of the run directories; by default nothing is saved. A repeated call resumes them.
        folds: the number of folds, at least 2.
        seeds: the number of runs of each gradient-trained model on each fold.
        baselines: whether to add the simple baselines.
        report: a callback that gets one status line for each run.

    Returns:
        The comparison on each fold, and the means over the folds.

    Raises:
        UserError: before any training, if `data` has no timestamps or if a fold would have no targets.
    """

    def report_fold(number: int, line: str) -> None:
        report(f"Fold {number} of {folds}: {line}")

    configs = unify_protocol(configs)
    comparisons = []
    users = []
    for number, fold in enumerate(make_folds(data, next(iter(configs.values())).splitting, folds), start=1):
        fold_configs = {name: config.change(splitting=vars(fold.settings)) for name, config in configs.items()}
        report_run = functools.partial(report_fold, number)
        comparisons.append(
            compare(
                fold.select_events(data), fold_configs, workdir, seeds=seeds, baselines=baselines, report=report_run
            )
        )
        users.append(fold.test_users)
    return FoldComparison(comparisons, users)


def _merge_folds(folds: Sequence[ModelResults]) -> ModelResults:
    """Returns one model's runs on all folds. It has no results if a fold has none, so that all means are comparable."""
    failures = [failure for fold in folds for failure in fold.failures]
    if not all(fold.results for fold in folds):
        return ModelResults(failures=failures)
    return ModelResults([result for fold in folds for result in fold.results], failures)


def _format_timestamp(iso_text: str) -> str:
    return str(np.datetime_as_string(np.datetime64(iso_text.removesuffix("Z"), "s"), timezone="UTC"))
