"""Reports how a dataset was read and what it holds."""

import json
from typing import Any

import tabulate
from absl import flags

import nextitem_jax as nx
from nextitem_jax.data.event_types import find_type_indices
from nextitem_jax.data.protocol import apply_protocol

from . import command, outputs, report
from .flags import data_flags, split_flags, weight_flags
from .flags.output_flags import OVERWRITE
from .parameters import replace_parameter_names

JSON = flags.DEFINE_bool("json", False, "Prints JSON.")
SAVE = flags.DEFINE_string("save", None, "A directory for the filtered dataset, which --data then memory-maps.")

_TIED_EVENT_TREATMENTS = {"basket": "are predicted together, as one basket", "file-order": "keep the file's order"}


def _format_outliers(event_counts: dict[str, int], data: nx.Interactions, splitting: nx.Splitting) -> str:
    """Returns the outlier users of `data`, each with their event count and whether the protocol drops them."""
    if not event_counts:
        return "none"
    dropped_ids = report.list_dropped_users(data, apply_protocol(data, splitting))
    text = ", ".join(
        f"{user_id!r} ({count:,} events, {'dropped' if user_id in dropped_ids else 'kept'})"
        for user_id, count in event_counts.items()
    )
    return f"{text}; --nodrop_outliers keeps them" if dropped_ids else text


def _format_summary(summary: dict[str, Any], data: nx.Interactions, splitting: nx.Splitting) -> str:
    """Returns the result of `nx.describe(data, splitting)` as a table."""
    ties = str(splitting.resolve_ties(data).ties)

    def format_fraction(key: str, meaning: str) -> str | None:
        return None if summary[key] is None else f"{summary[key]:.1%} {meaning}"

    rows = {
        "Read": summary["source"],
        **{key.title(): f"{summary[key]:,}" for key in ("users", "items", "events")},
        "Dropped": report.format_dropped_rows(summary["dropped"]),
        "Outlier users": _format_outliers(summary["outlier_users"], data, splitting),
        "Event types": ", ".join(f"{name} {count:,}" for name, count in summary["event_types"].items()),
        "Period": " to ".join(summary["period"] or ()),
        "History lengths": ", ".join(f"{name} {length:,}" for name, length in summary["history_lengths"].items()),
        "Repeats": format_fraction("repeat_share", "of events repeat one of the user's items at a later time"),
        "Tied times": format_fraction(
            "tied_time_share", f"of steps are between events at one time, which {_TIED_EVENT_TREATMENTS[ties]}"
        ),
        "Ties": ties,
        "Split": replace_parameter_names(summary["split"]),
        "Target events": ", ".join(splitting.target_events),
        "Test users": f"{summary['test_users']:,}",
        "Test targets": f"{summary['test_targets']:,}",
        "Unseen targets": format_fraction("unseen_target_share", "of test targets never occur in training"),
    }
    cells = [(label, value) for label, value in rows.items() if value]
    return tabulate.tabulate(cells, tablefmt="plain", disable_numparse=True)


def _main() -> None:
    splitting = nx.Splitting(**split_flags.get_split_settings())
    training = nx.Training(event_weights=weight_flags.get_weight_settings().get("event_weights", {}))
    if SAVE.value:
        outputs.check_not_input(SAVE.value)
    data = data_flags.read_with_defaults({}, {})
    find_type_indices(splitting.target_events, data.event_type_names, "Splitting.target_events")
    find_type_indices(training.event_weights, data.event_type_names, "Training.event_weights")
    if SAVE.value:
        nx.save_interactions(data, SAVE.value, overwrite=OVERWRITE.value)
    summary = nx.describe(data, splitting)
    print(json.dumps(summary, indent=1) if JSON.value else _format_summary(summary, data, splitting))


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
