"""Compares models on one dataset under one protocol, with confidence intervals and paired tests."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, override

import numpy as np
import pyarrow as pa

from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.errors import UserError
from nextitem_jax.evaluation.results import format_protocol
from nextitem_jax.filesystem import PathLike
from nextitem_jax.reporting.tables import Table
from nextitem_jax.reporting.writers import write_tables
from nextitem_jax.runs.run import Run
from nextitem_jax.storage_format import EvaluationProtocol
from nextitem_jax.studies import plots, statistics
from nextitem_jax.studies.reports import resolve_report_path, write_report
from nextitem_jax.studies.results import ModelResults, RunResult, add_baselines, train_grid, unify_protocol
from nextitem_jax.studies.summary import Summary

_QUARTILES = (0.25, 0.5, 0.75)


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison(Summary):
    """The test results of several models. Construction rejects results from different data or protocols.

    Attributes:
        models: the results of each model, by name.
    """

    models: Mapping[str, ModelResults]

    _RUN_COUNT_HEADER = "Seeds"
    _RANDOM_EFFECTS = "users and seeds"

    def __post_init__(self) -> None:
        if not self.finished_models:
            first_model = next(iter(self.models.values()))
            raise UserError(f"Every run failed. The first: {first_model.failures[0]}")
        for name, model in self.finished_models.items():
            for result in model.results:
                self._check_comparable(name, result)

    @classmethod
    def from_runs(
        cls, runs: Iterable[tuple[str, Run]], data: Interactions | None = None, *, cutoffs: Sequence[int] | None = None
    ) -> Self:
        """Tests finished runs.

        Args:
            runs: pairs of a name and a run. Runs with the same name count as seeds of one model.
            data: a newer dataset. Each run's `serving_run` is then tested, by full ranking, on the targets that none
                of the runs has seen. The runs may differ in their data, but not in ties or target events.
            cutoffs: the k of the metrics; by default each run's own or, with `data`, the first run's.

        Returns:
            The comparison.
        """
        results: Iterator[tuple[str, RunResult]]
        if data is None:
            results = ((name, RunResult.from_run(run, cutoffs=cutoffs)) for name, run in runs)
        else:
            results = _test_on_newer_data(list(runs), data, cutoffs)
        models: dict[str, ModelResults] = {}
        for name, result in results:
            models.setdefault(name, ModelResults()).results.append(result)
        if not models:
            raise UserError("`runs` is empty, so there is nothing to compare: give at least one run.")
        return cls(models)

    @property
    def protocol(self) -> EvaluationProtocol:
        """The protocol of the first result."""
        return self._first_result.protocol

    @property
    def protocol_key(self) -> dict[str, Any]:
        """The `RunResult.protocol_key` of every result."""
        return self._first_result.protocol_key

    @override
    def compute_mean(self, name: str, metric: str) -> float:
        return self.models[name].compute_mean(metric)

    @override
    def compute_margin_of_error(self, name: str, metric: str) -> float:
        return statistics.compute_margin_of_error(self.models[name].stack_metric(metric))

    def make_tables(self, *, include_pairs: bool = True) -> list[Table]:
        """Returns the means, their slices and, with `include_pairs`, the test of each pair of models."""
        label = self.metric.upper()
        result = self._first_result
        history_lengths = np.repeat(result.history_lengths, np.diff(result.test.target_offsets))
        tables = [
            self.make_summary_table(),
            *self._make_multi_target_tables(),
            self._make_slice_table(
                f"{label} by the length of the history", _group_by_quartile(history_lengths, result.history_lengths)
            ),
            self._make_slice_table(
                f"{label} by the training events of the target",
                _group_by_quartile(result.target_counts, result.target_counts),
            ),
        ]
        return tables + self._make_pair_tables() if include_pairs else tables

    def to_arrow(self) -> pa.Table:
        """Returns one row for each run. A failed run has only its model's name and its error."""
        rows: list[dict[str, Any]] = []
        for name, model in self.finished_models.items():
            for result in model.results:
                statistics_columns = {**result.list_metrics, "seconds": result.training_seconds}
                rows.append({"model": name, **result.test.means(), **statistics_columns, "error": ""})
        for name, model in self.models.items():
            rows += [{"model": name, "error": failure} for failure in model.failures]
        return pa.Table.from_pylist(rows)

    def write(self, path: PathLike) -> None:
        """Writes the tables as Markdown and LaTeX, each run's metrics as CSV, and two plots, in the directory `path`.

        Raises:
            UserError: before anything is written, if a file would be replaced that is not an earlier report.
        """
        csv_path = resolve_report_path(path, "comparison.csv")
        means_path = resolve_report_path(path, "comparison.png")
        curves_path = resolve_report_path(path, "curves.png")
        write_report(self.make_tables(), path, "comparison")
        write_tables([self.to_arrow()], csv_path)
        plots.plot_means(self.finished_models, self.metric, means_path)
        plots.plot_learning_curves(self.finished_models, curves_path)

    @override
    def _compute_p_value(self, first_name: str, second_name: str) -> float:
        values = [self.models[name].stack_metric(self.metric) for name in (first_name, second_name)]
        return statistics.compute_paired_p_value(*values)

    @override
    def _describe_protocol(self) -> list[str]:
        # On newer data, the runs can differ in their catalogues and in whether they exclude seen items.
        names_by_description: dict[str, list[str]] = {}
        for name, model in self.finished_models.items():
            names_by_description.setdefault(format_protocol(model.results[0].protocol), []).append(name)
        if len(names_by_description) == 1:
            return list(names_by_description)
        return [f"{', '.join(names)}: {description}" for description, names in names_by_description.items()]

    def _check_comparable(self, name: str, result: RunResult) -> None:
        for key in self.protocol_key | result.protocol_key:
            expected = self.protocol_key.get(key)
            actual = result.protocol_key.get(key)
            if actual != expected:
                raise UserError(
                    f"{name} is not comparable with {next(iter(self.finished_models))}: its {key} is {actual}, "
                    f"not {expected}. Compare runs of one dataset and protocol, or test them on newer `data`."
                )

    def _make_slice_table(self, title: str, masks: Mapping[str, np.ndarray]) -> Table:
        """Returns the tested metric for each mask `[targets]`. A user counts in every slice with a target of theirs."""
        rows = []
        for name, model in self.finished_models.items():
            row = {"Model": name}
            for label, mask in masks.items():
                means = [result.test.select_targets(mask).means()[self.metric] for result in model.results]
                row[label] = f"{np.mean(means):.4f}"
            rows.append(row)
        test = self._first_result.test
        user_counts = {label: f"{len(test.select_targets(mask).users):,}" for label, mask in masks.items()}
        notes = []
        if self.protocol["split"] == "newer":
            notes.append(f"The groups follow the catalogue and the events of {next(iter(self.finished_models))}.")
        return Table(title, [*rows, {"Model": "(users)"} | user_counts], tuple(notes))


def compare(
    data: Interactions,
    configs: Mapping[str, Config],
    workdir: PathLike | None = None,
    *,
    seeds: int = 3,
    baselines: bool = True,
    report: Callable[[str], object] = lambda line: None,
) -> Comparison:
    """Trains several models with several seeds, and compares them on the test events.

    Args:
        data: the dataset, from `read_interactions`.
        configs: the settings of each model, by name. All must have the same `evaluation` and `splitting`, but a
            `Splitting.ties` that only some of them set applies to all.
        workdir: the parent of the run directories; by default nothing is saved. A repeated call resumes them.
        seeds: the number of runs of each gradient-trained model.
        baselines: whether to add `popular`, `recent-popular`, `user-frequency` and `markov`.
        report: a callback that gets one status line for each run.

    Returns:
        The comparison, which includes the error of each run that failed.
    """
    configs = unify_protocol(configs)
    if seeds < 1:
        raise UserError(f"`seeds` must be a positive integer, got {seeds}.")
    if baselines:
        configs = add_baselines(configs)
    return Comparison(train_grid(data, configs, workdir, seeds=seeds, report=report))


def _test_on_newer_data(
    runs: Sequence[tuple[str, Run]], data: Interactions, cutoffs: Sequence[int] | None
) -> Iterator[tuple[str, RunResult]]:
    if not runs:
        return
    first_name, first_run = runs[0]
    expected_settings = _get_target_settings(first_run)
    for name, run in runs:
        for setting, value in _get_target_settings(run).items():
            if value != expected_settings[setting]:
                raise UserError(
                    f"{name} and {first_name} would get different targets, because `Splitting.{setting}` is {value!r} "
                    f"and {expected_settings[setting]!r}: compare runs that were trained with the same value."
                )
    # Only a run's dataset decides which events it has seen.
    compared_runs = list({run.data.fingerprint: run for _, run in runs}.values())
    for name, run in runs:
        yield name, RunResult.from_newer_data(run, data, compared_runs, cutoffs or first_run.config.evaluation.cutoffs)


def _get_target_settings(run: Run) -> dict[str, Any]:
    """Returns the fields of `Splitting` that decide the targets in newer data."""
    settings = run.config.splitting.resolve_ties(run.data)
    return {
        "ties": settings.ties,
        "target_events": sorted({name.lower() for name in settings.target_events}),
        "drop_outliers": settings.drop_outliers and settings.ties == "basket",
    }


def _group_by_quartile(counts: np.ndarray, population: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a mask of `counts` `[targets]` for each quartile of `population`, by label. Zero is a separate group."""
    quartile_ends = np.quantile(population, _QUARTILES, method="lower") + 1
    boundaries = np.unique([counts.min(), max(counts.min(), 1), *quartile_ends, counts.max() + 1])
    masks = {}
    for start, end in itertools.pairwise(boundaries):
        mask = (start <= counts) & (counts < end)
        label = f"{start}" if end == start + 1 else f"{start} to {end - 1}"
        if mask.any():
            masks[label] = mask
    return masks
