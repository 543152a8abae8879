"""The plots of a study. Each takes the results of the models that have a finished run, by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from nextitem_jax.filesystem import PathLike
from nextitem_jax.reporting.plots import add_legend, get_line_style, open_figure, truncate_label
from nextitem_jax.storage_format import EPOCH_KEY, RunMetrics
from nextitem_jax.studies.results import ModelResults
from nextitem_jax.studies.statistics import compute_margin_of_error


def plot_means(models: Mapping[str, ModelResults], metric: str, path: PathLike) -> None:
    """Saves a bar chart of the mean of a test metric, with confidence intervals."""
    names = sorted(models, key=lambda name: models[name].compute_mean(metric))
    means = [models[name].compute_mean(metric) for name in names]
    margins = [compute_margin_of_error(models[name].stack_metric(metric)) for name in names]
    with open_figure(path, inches=(7, 1.2 + 0.3 * len(names))) as axes:
        axes.barh(range(len(names)), means, height=0.6, xerr=margins)
        axes.set_yticks(range(len(names)), [truncate_label(name) for name in names])
        axes.set_xlabel(f"Test {metric.upper()}, with 95% intervals")


def plot_means_by_fold(folds: Sequence[Mapping[str, ModelResults]], metric: str, path: PathLike) -> None:
    """Saves a plot of the mean of a test metric against the fold, with one line for each model."""
    numbers = range(1, len(folds) + 1)
    with open_figure(path, inches=(8, 4.5)) as axes:
        lines = {}
        for index, name in enumerate(folds[0]):
            means = [models[name].compute_mean(metric) for models in folds]
            (lines[name],) = axes.plot(numbers, means, **get_line_style(index))
        axes.set(xlabel="Fold, oldest first", ylabel=f"Test {metric.upper()}", xticks=numbers)
        add_legend(axes, lines)


def plot_learning_curves(models: Mapping[str, ModelResults], path: PathLike) -> None:
    """Saves a plot of each run's selection metric on validation, by epoch."""
    with open_figure(path, inches=(8, 4.5)) as axes:
        lines = {}
        for index, (name, model) in enumerate(models.items()):
            # A run that trained on every event has no validation passes.
            for result in filter(lambda result: result.metrics["validations"], model.results):
                lines[name] = _draw_learning_curve(axes, result.metrics, get_line_style(index))
                axes.set(xlabel="Epoch", ylabel=f"Validation {result.metrics['selected_by'].upper()}")
        add_legend(axes, lines)


def plot_metrics_by_cutoff(models: Mapping[str, ModelResults], cutoffs: Sequence[int], path: PathLike) -> None:
    """Saves plots of the test HR and NDCG against the cutoff, with one line for each model."""
    metrics = ("hr", "ndcg")
    with open_figure(path, inches=(10, 4), columns=len(metrics)) as subplots:
        lines = {}
        for axes, metric in zip(subplots, metrics, strict=True):
            for index, (name, model) in enumerate(models.items()):
                means = [model.compute_mean(f"{metric}@{cutoff}") for cutoff in cutoffs]
                (lines[name],) = axes.plot(cutoffs, means, **get_line_style(index))
            axes.set(xlabel="N", ylabel=f"Test {metric.upper()}@N", xticks=cutoffs)
        add_legend(subplots[-1], lines)


def plot_metrics_by_model(models: Mapping[str, ModelResults], metrics: Sequence[str], path: PathLike) -> None:
    """Saves one plot for each of two or more test metrics, with the models in order along the x-axis."""
    with open_figure(path, inches=(8, 3.2), columns=len(metrics)) as subplots:
        for axes, metric in zip(subplots, metrics, strict=True):
            means = [model.compute_mean(metric) for model in models.values()]
            margins = [compute_margin_of_error(model.stack_metric(metric)) for model in models.values()]
            axes.errorbar(list(models), means, margins, marker="o")
            axes.set_ylabel(f"Test {metric.upper()}, with 95% intervals")


def _draw_learning_curve(axes: Any, metrics: RunMetrics, style: Mapping[str, str]) -> Any:
    """Returns the drawn line. A closed-form model has no losses and one validation pass, so its line is horizontal."""
    epochs = [validation[EPOCH_KEY] for validation in metrics["validations"]]
    values = [validation[metrics["selected_by"]] for validation in metrics["validations"]]
    if not metrics["losses"]:
        return axes.axhline(values[0], linestyle=":", color=style["color"])
    (line,) = axes.plot(epochs, values, markersize=3, linewidth=1, **style)
    return line
