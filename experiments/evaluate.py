"""Scores a saved run on its test events, or on the events of a newer --data that it has never seen."""

import json

from absl import flags

import nextitem_jax as nx
from nextitem_jax.evaluation.baselines import evaluate_baselines
from nextitem_jax.evaluation.evaluator import Evaluator
from nextitem_jax.storage_format import RunMetrics

from . import command, metric_tables
from .flags import data_flags, host_flags, protocol_flags, reuse_flags, run_flags

JSON = flags.DEFINE_bool("json", False, "Prints JSON with the keys test, protocol, slices, baselines and list_metrics.")
BASELINES = flags.DEFINE_bool("baselines", True, "Also scores the simple baselines on the same targets.")


def _get_baselines(scored_run: nx.Run, evaluator: Evaluator, metrics: RunMetrics) -> dict[str, dict[str, float]]:
    """Returns the run's stored baselines if they have the protocol and cutoffs of `metrics`, or else computes them."""
    stored = scored_run.metrics
    is_stored_test = stored["protocol"] == metrics["protocol"] and stored["test"].keys() == metrics["test"].keys()
    if is_stored_test and "baselines" in stored:
        return stored["baselines"]
    return evaluate_baselines(evaluator, scored_run.split.get_weighted_train(scored_run.config.training.event_weights))


def _format_list_metrics(list_metrics: dict[str, float]) -> str:
    values = ", ".join(f"{name} {value:.4f}" for name, value in list_metrics.items())
    return f"Recommendations: {values}."


def _main() -> None:
    host_flags.join_hosts()
    saved_run = run_flags.open_run()
    settings = protocol_flags.get_evaluation_settings()
    newer_data = reuse_flags.read_newer_data(saved_run) if data_flags.DATA.value else None
    scored_run = saved_run if newer_data is None else saved_run.serving_run
    evaluator = scored_run.create_test_evaluator(newer_data, **settings)
    if newer_data is not None:
        run_flags.print_refit_status(saved_run)
    elif saved_run.refit:
        command.print_status("Scoring the tested model, because the refit has trained on the test events.")
    result = evaluator(scored_run.model, scored_run.variables)
    metrics = RunMetrics(test=result.means(), protocol=evaluator.describe_protocol(), slices=result.compute_slices())
    if BASELINES.value:
        metrics["baselines"] = _get_baselines(scored_run, evaluator, metrics)
    list_metrics = evaluator.compute_list_metrics(scored_run.model, scored_run.variables)
    if JSON.value:
        print(json.dumps({**metrics, "list_metrics": list_metrics}, indent=1))
    else:
        metrics["selected_by"] = evaluator.settings.selection_metric
        print(metric_tables.format_held_out_metrics(metrics, all_baselines=True))
        print(_format_list_metrics(list_metrics))


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
