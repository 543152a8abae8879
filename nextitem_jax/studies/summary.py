"""The tables of means, intervals and paired tests that every kind of comparison reports."""

import abc
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from nextitem_jax.evaluation.list_metrics import LIST_LENGTH
from nextitem_jax.reporting.tables import Table
from nextitem_jax.settings import Evaluation
from nextitem_jax.studies.results import ModelResults, RunResult
from nextitem_jax.studies.statistics import apply_holm_correction

_MIN_DISPLAYED_P_VALUE = 0.001
_LIST_METRIC_FORMATS = {"coverage": ".1%", "novelty": ".1f", "diversity": ".3f"}


class Summary(abc.ABC):
    """Formats the results of several models. A subclass supplies the estimates.

    Attributes:
        models: the results of each model, by name.
    """

    models: Mapping[str, ModelResults]

    _RUN_COUNT_HEADER: ClassVar[str]
    _RANDOM_EFFECTS: ClassVar[str]

    @abc.abstractmethod
    def compute_mean(self, name: str, metric: str) -> float:
        """Returns the mean of a test metric, such as `hr@10`, for the finished model `name`."""

    @abc.abstractmethod
    def compute_margin_of_error(self, name: str, metric: str) -> float:
        """Returns the half-width of the 95% confidence interval for `compute_mean`."""

    @abc.abstractmethod
    def _compute_p_value(self, first_name: str, second_name: str) -> float:
        """Returns the uncorrected p-value for equal means of `metric`."""

    @abc.abstractmethod
    def _describe_protocol(self) -> list[str]:
        """Returns the notes that state the evaluation protocol."""

    @property
    def finished_models(self) -> dict[str, ModelResults]:
        """The models that have results."""
        return {name: model for name, model in self.models.items() if model.results}

    @property
    def metric(self) -> str:
        """The metric that is tested and sliced: the selection metric."""
        return Evaluation(self._first_result.test.cutoffs).selection_metric

    @functools.cached_property
    def p_values(self) -> dict[frozenset[str], float]:
        """The p-value of each pair of finished models, corrected for the number of pairs by Holm's method."""
        pairs = list(itertools.combinations(self.finished_models, 2))
        corrected = apply_holm_correction(np.array([self._compute_p_value(*pair) for pair in pairs]))
        return dict(zip(map(frozenset, pairs), corrected.tolist(), strict=True))

    def make_summary_table(self, title: str = "Test metrics", metrics: Sequence[str] | None = None) -> Table:
        """Returns a table with one row for each model. `metrics` are by default HR and NDCG at every cutoff."""
        metrics = metrics or self._add_cutoffs("hr", "ndcg")
        best_name = max(self.finished_models, key=lambda name: self.compute_mean(name, self.metric))
        rows = [self._make_summary_row(name, metrics, best_name) for name in self.models]
        notes = [
            *self._describe_protocol(),
            f"± is a 95% interval over {self._RANDOM_EFFECTS}. p tests {self.metric.upper()} against the best, paired "
            f"by user and corrected for {len(self.p_values)} pairs.",
            f"Coverage, novelty (in bits) and intra-list diversity are of the top {LIST_LENGTH}.",
        ]
        for name, model in self.models.items():
            notes += [f"{name} failed: {failure}" for failure in dict.fromkeys(model.failures)]
        return Table(title, rows, tuple(notes))

    @property
    def _first_result(self) -> RunResult:
        return next(iter(self.finished_models.values())).results[0]

    def _make_multi_target_tables(self) -> list[Table]:
        """Returns no table if each user has one target, because recall then equals HR and MAP equals MRR."""
        results = next(iter(self.finished_models.values())).results
        if all(len(result.test.ranks) == len(result.test.users) for result in results):
            return []
        metrics = self._add_cutoffs("recall", "precision", "map")
        rows = [{"Model": name} | self._format_estimates(name, metrics) for name in self.finished_models]
        return [Table("Test metrics for several targets per user", rows)]

    def _make_pair_tables(self) -> list[Table]:
        """Returns the table of paired tests, or no table for a single model."""
        means = {name: self.compute_mean(name, self.metric) for name in self.finished_models}
        rows = [
            {
                "Pair": f"{first} against {second}",
                "Difference": f"{means[first] - means[second]:+.4f}",
                "p": self._format_p_value(first, second),
            }
            for first, second in itertools.combinations(means, 2)
        ]
        return [Table(f"Paired tests of {self.metric.upper()}, corrected by Holm's method", rows)] if rows else []

    def _add_cutoffs(self, *metric_names: str) -> list[str]:
        return [f"{name}@{cutoff}" for cutoff in self._first_result.test.cutoffs for name in metric_names]

    def _make_summary_row(self, name: str, metrics: Sequence[str], best_name: str) -> dict[str, str]:
        model = self.models[name]
        row = {"Model": name, self._RUN_COUNT_HEADER: str(len(model.results))}
        if model.failures:
            row[self._RUN_COUNT_HEADER] += f", {len(model.failures)} failed"
        if not model.results:
            return row | {metric.upper(): "failed" for metric in metrics}
        row |= self._format_estimates(name, metrics)
        row["p"] = "best" if name == best_name else self._format_p_value(name, best_name)
        for metric, format_spec in _LIST_METRIC_FORMATS.items():
            mean = np.mean([result.list_metrics[metric] for result in model.results])
            row[metric.title()] = format(mean, format_spec)
        row["Training, s"] = f"{np.mean([result.training_seconds for result in model.results]):.0f}"
        return row

    def _format_estimates(self, name: str, metrics: Sequence[str]) -> dict[str, str]:
        return {
            metric.upper(): f"{self.compute_mean(name, metric):.4f} ± {self.compute_margin_of_error(name, metric):.4f}"
            for metric in metrics
        }

    def _format_p_value(self, first_name: str, second_name: str) -> str:
        p_value = self.p_values[frozenset((first_name, second_name))]
        return f"<{_MIN_DISPLAYED_P_VALUE}" if p_value < _MIN_DISPLAYED_P_VALUE else f"{p_value:.3f}"
