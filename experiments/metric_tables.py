"""The tables of held-out metrics that train, blend and evaluate print."""

import statistics
import textwrap
from collections.abc import Mapping, Sequence

import tabulate

from nextitem_jax.evaluation.results import format_protocol
from nextitem_jax.storage_format import EvaluationProtocol, RunMetrics

_LINE_WIDTH = 100
_MULTI_TARGET_METRICS = ("recall", "precision", "map")  # with one target per user, they follow from HR and MRR
_USER_COUNT_KEY = "user_count"

_Rows = Mapping[str, Mapping[str, float]]  # metrics by row label


def format_run_summary(metrics: RunMetrics) -> str:
    """Returns the metrics, best epoch and timings of a finished run."""
    if "test" in metrics:
        last_epoch = metrics["validations"][-1]["epoch"]
        lines = [format_held_out_metrics(metrics), f"Best epoch {metrics['best_epoch']:.4g} of {last_epoch:.4g}."]
    else:
        lines = [
            f"Trained on every event for {metrics['best_epoch']:.4g} epochs, so there is no held-out metric.",
            f"Ties: {metrics['protocol']['timestamp_ties']}.",
        ]
    if metrics["epoch_seconds"]:
        epoch_seconds = statistics.median(metrics["epoch_seconds"])
        lines[-1] += f" {epoch_seconds:.2f} s per epoch, and {metrics['compile_seconds']:.1f} s to compile."
    if metrics["stopped_by"] == "max_minutes":
        lines.append("--max_minutes stopped training: repeat the command to resume.")
    return "\n".join(lines)


def format_held_out_metrics(metrics: RunMetrics, *, all_baselines: bool = False) -> str:
    """Returns the table of held-out metrics, between its protocol and its notes.

    Args:
        metrics: `test`, `protocol` and `selected_by` and, if present, `validation`, `slices` and `baselines`.
        all_baselines: whether every baseline gets a row, and not only the best one.

    Returns:
        Lines of at most 100 columns.
    """
    protocol = metrics["protocol"]
    rows = _collect_model_rows(metrics)
    notes = []
    if baselines := metrics.get("baselines"):
        ranked_names = sorted(baselines, key=lambda name: -baselines[name][metrics["selected_by"]])
        best_name = ranked_names[0]
        for name in ranked_names if all_baselines else [best_name]:
            rows[name] = baselines[name]
        notes.append(_compare_with_baseline(metrics, best_name))
    if "validated_on" in metrics and metrics["validated_on"]["is_sample"]:
        notes.append(f"Validation used a fixed sample of {metrics['validated_on']['users']:,} users.")
    return format_metrics_table(rows, protocol, notes)


def format_metrics_table(rows: _Rows, protocol: EvaluationProtocol, notes: Sequence[str] = ()) -> str:
    """Returns a table of metrics, after the protocol that they follow.

    Args:
        rows: the metrics by row label. The first row decides the columns. `user_count` defaults to the test's.
        protocol: the protocol of the test.
        notes: sentences to print below the table.

    Returns:
        Lines of at most 100 columns.
    """
    protocol_sentences = format_protocol(protocol).replace(". ", ".\n").splitlines()
    counted_rows = {label: {_USER_COUNT_KEY: protocol["users"], **row} for label, row in rows.items()}
    table = _format_rows(counted_rows, _select_metric_names(rows, protocol))
    all_notes = [*notes, *_list_protocol_notes(protocol)]
    return "\n".join([*map(wrap_text, protocol_sentences), table, *map(wrap_text, all_notes)])


def wrap_text(text: str) -> str:
    """Returns `text` in lines no wider than a table. Paths and flags stay whole."""
    return textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _collect_model_rows(metrics: RunMetrics) -> dict[str, Mapping[str, float]]:
    rows: dict[str, Mapping[str, float]] = {}
    if "validation" in metrics:
        rows["validation"] = {**metrics["validation"], _USER_COUNT_KEY: metrics["validated_on"]["users"]}
    rows["test"] = metrics["test"]
    return rows | {f"test: {name}": values for name, values in metrics.get("slices", {}).items()}


def _select_metric_names(rows: _Rows, protocol: EvaluationProtocol) -> list[str]:
    names = [name for name in next(iter(rows.values())) if name != _USER_COUNT_KEY]
    if protocol["targets"] > protocol["users"]:
        return names
    return [name for name in names if not name.startswith(_MULTI_TARGET_METRICS)]


def _format_rows(rows: _Rows, metric_names: Sequence[str]) -> str:
    """Returns one table or, if that would be too wide, one table per cutoff."""
    table = _format_columns(rows, metric_names)
    if max(map(len, table.splitlines())) <= _LINE_WIDTH:
        return table
    names_by_cutoff: dict[str, list[str]] = {}
    for name in metric_names:
        _, _, cutoff = name.partition("@")
        names_by_cutoff.setdefault(cutoff, []).append(name)
    return "\n\n".join(_format_columns(rows, names) for names in names_by_cutoff.values())


def _format_columns(rows: _Rows, metric_names: Sequence[str]) -> str:
    cells = [[label, *map(row.get, metric_names), row[_USER_COUNT_KEY]] for label, row in rows.items()]
    headers = ["", *map(str.upper, metric_names), "Users"]
    return tabulate.tabulate(cells, headers, tablefmt="plain", floatfmt=".4f", intfmt=",", missingval="-")


def _compare_with_baseline(metrics: RunMetrics, name: str) -> str:
    metric = metrics["selected_by"]
    model_value = metrics["test"][metric]
    baseline_value = metrics["baselines"][name][metric]
    if baseline_value > model_value:
        return (
            f"The simple baseline {name} beats this model: "
            f"test {metric.upper()} {baseline_value:.4f} against {model_value:.4f}."
        )
    verb = "equals" if baseline_value == model_value else "beats"
    return (
        f"This model {verb} the best simple baseline, {name}: "
        f"test {metric.upper()} {model_value:.4f} against {baseline_value:.4f}."
    )


def _list_protocol_notes(protocol: EvaluationProtocol) -> list[str]:
    notes = [f"{protocol['unseen_target_share']:.1%} of test targets never occur in training."]
    if protocol["exclude_seen"] and protocol["repeated_target_share"]:
        notes.append(f"{protocol['repeated_target_share']:.1%} repeat a seen item, and count as misses.")
    if protocol["targets"] > protocol["users"]:
        notes.append(f"The test has {protocol['targets']:,} targets, because a user's basket can hold several.")
    if protocol.get("train_only_users"):
        notes.append(f"{protocol['train_only_users']:,} users have no held-out event, and only train.")
    if protocol.get("test_users_without_history"):
        notes.append(f"{protocol['test_users_without_history']:,} new users have no history, and are not scored.")
    return notes
