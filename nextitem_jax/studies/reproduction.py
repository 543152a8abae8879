"""The settings and the steps that the experiments of both papers have in common."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.filesystem import PathLike, as_path
from nextitem_jax.reporting.tables import Table
from nextitem_jax.reporting.writers import write_tables
from nextitem_jax.runs.description import select_default_workdir
from nextitem_jax.settings import Evaluation
from nextitem_jax.shapes import ceil_divide
from nextitem_jax.studies.comparison import Comparison
from nextitem_jax.studies.reports import resolve_report_path
from nextitem_jax.studies.results import train_grid
from nextitem_jax.studies.search_space import make_default_space
from nextitem_jax.studies.tuning import tune

BASELINES = ("popular", "markov")
QUICK_WIDTH = 16

_QUICK_EVENT_COUNT = 15_000
_QUICK_MAX_LENGTH = 10
_QUICK_EPOCHS = 5
_SIZE_UNITS = ("users", "items", "events")


@dataclasses.dataclass(frozen=True, eq=False)
class Reproduction:
    """The data and the budget of a paper's experiments.

    Attributes:
        data: the dataset.
        workdir: the directory for runs, tuning studies and reports.
        like: the reference dataset, whose published metrics are shown; by default the paper's first.
        seeds: the number of runs of each method.
        tune_minutes: if positive, each method is first tuned for this long, at width 64 with one seed.
        quick: whether to run a smoke test: a sample of users, small models, few epochs and one seed.
        changes: settings that replace every method's defaults, as in `Config.change`.
        only: the methods to include in the main table; by default all.
        report: a callback that gets one status line for each trial and each run.
    """

    data: Interactions
    workdir: PathLike
    like: str | None = None
    seeds: int = 3
    tune_minutes: float = 0
    quick: bool = False
    changes: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    only: Sequence[str] | None = None
    report: Callable[[str], object] = lambda line: None

    @functools.cached_property
    def sampled_data(self) -> Interactions:
        """The dataset that the experiments use: `data`, or in quick mode an evenly spaced sample of its users."""
        if not self.quick:
            return self.data
        stride = ceil_divide(self.data.num_events, _QUICK_EVENT_COUNT)
        return self.data.filter_events(self.data.histories.owners() % stride == 0, "a user outside the sample")

    @property
    def runs_directory(self) -> epath.Path:
        """The parent of the run directories."""
        return as_path(self.workdir) / "runs"

    def select_methods(self, names: Sequence[str]) -> list[str]:
        """Returns those of `names` that `only` includes."""
        return [name for name in names if not self.only or name in self.only]

    def make_config(self, model_name: str, evaluation: Mapping[str, Any]) -> Config:
        """Returns a method's config with the given `Evaluation` settings, after tuning it if `tune_minutes` is set."""
        # Both papers take every row as one step, and exclude seen items however common repeats are.
        config = Config.for_model(
            model_name, evaluation={**evaluation, "exclude_seen": True}, splitting={"ties": "file-order"}
        )
        if self.quick:
            config = config.change(model={"width": QUICK_WIDTH}, training={"epochs": _QUICK_EPOCHS})
            if hasattr(config.model, "max_length"):
                config = config.change(model={"max_length": _QUICK_MAX_LENGTH})
        config = config.change(**self.changes)
        return self._tune_config(model_name, config) if self.tune_minutes else config

    def run_comparison(
        self, name: str, configs: Mapping[str, Config], evaluation: Evaluation | None = None
    ) -> Comparison:
        """Trains and tests `configs` as `train_grid` does, and writes each run's metrics to `NAME.csv`."""
        csv_path = resolve_report_path(self.workdir, f"{name}.csv")
        seeds = 1 if self.quick else self.seeds
        models = train_grid(
            self.sampled_data, configs, self.runs_directory, seeds=seeds, evaluation=evaluation, report=self.report
        )
        comparison = Comparison(models)
        write_tables([comparison.to_arrow()], csv_path)
        return comparison

    def add_published_metrics(
        self, table: Table, published_metrics: Mapping[str, Sequence[float]], dataset_name: str, size: Sequence[int]
    ) -> Table:
        """Adds a column of published metrics to a summary table.

        Args:
            table: the result of `Comparison.make_summary_table`.
            published_metrics: the values for each row, by model name.
            dataset_name: the dataset that they were measured on.
            size: its numbers of users, items and events, or as many of these as are published.

        Returns:
            The table, with a note that states whether the data has the published size.
        """
        rows = [
            row | {"Published": " / ".join(f"{value:.4f}" for value in published_metrics.get(row["Model"], ()))}
            for row in table.rows
        ]
        notes = [*table.notes, self._describe_reference_dataset(dataset_name, size)]
        if self.quick:
            notes.append("Quick mode: these metrics show only that everything runs.")
        return Table(table.title, rows, tuple(notes))

    def _tune_config(self, model_name: str, config: Config) -> Config:
        workdir, _ = select_default_workdir(self.sampled_data, config, parent=as_path(self.workdir) / "tuning")
        space = make_default_space(config)
        if model_name == "atm":
            # ATM keeps the paper's L. At L = 1 it is TransRec, and its aggregations could not differ.
            space.pop("model.order", None)
        result = tune(self.sampled_data, config, workdir, space=space, minutes=self.tune_minutes, report=self.report)
        return result.config

    def _describe_reference_dataset(self, dataset_name: str, published_size: Sequence[int]) -> str:
        data = self.sampled_data
        actual_size = (data.num_users, data.num_items, data.num_events)
        note = f"Published metrics are for the paper's {dataset_name}"
        if published_size:
            note += f" ({_format_size(published_size)})"
            if tuple(published_size) == actual_size[: len(published_size)]:
                return f"{note}, which has this data's size."
        return f"{note}. This data differs: {_format_size(actual_size)}."


def _format_size(size: Sequence[int]) -> str:
    return ", ".join(f"{count:,} {unit}" for count, unit in zip(size, _SIZE_UNITS, strict=False))
