"""The flags that locate a dataset, choose its columns and filter its events."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from absl import flags

import nextitem_jax as nx
from nextitem_jax.data.datasets import DATASETS, pin_paper_protocol, resolve_dataset
from nextitem_jax.filesystem import as_path

from .. import command, report
from ..outputs import mark_input
from ..parameters import bind_flag, get_given_fields

_DEMO_NAME = "demo"


def _define_source_flag(parameter: str, name: str, description: str) -> flags.FlagHolder[str | None]:
    return mark_input(bind_flag(parameter, flags.DEFINE_string(name, None, description)))


DATA = _define_source_flag("source", "data", f"A file, directory or pattern; 'demo'; or one of {', '.join(DATASETS)}.")
VALIDATION_DATA = _define_source_flag("validation", "validation_data", "Pre-split validation events.")
TEST_DATA = _define_source_flag("test", "test_data", "Pre-split test events; --data is then the training events.")
PREPARE = flags.DEFINE_string("prepare", None, "Filters a raw file as the named dataset's paper does.")
bind_flag("raw_file", DATA)
bind_flag("load_data_set.name", PREPARE)

for _flag in (
    flags.DEFINE_string("user_column", None, "The user column: its name, or its index from 1."),
    flags.DEFINE_string("item_column", None, "The item column."),
    flags.DEFINE_string("time_column", None, "The timestamp column, or 'none' to keep the file's order."),
    flags.DEFINE_string("time_format", None, "The strptime format of dates, such as %d/%m/%Y."),
    flags.DEFINE_string("rating_column", None, "The column for --min_rating."),
    flags.DEFINE_string("event_column", None, "The column of event types, or 'none' to read none."),
    flags.DEFINE_string("weight_column", None, "The column of each event's weight in the loss, such as a quantity."),
):
    bind_flag(f"Columns.{_flag.name.removesuffix('_column')}", _flag)

_FILTER_FLAGS: list[flags.FlagHolder] = [
    flags.DEFINE_float("min_rating", None, "Drops events with a lower rating."),
    flags.DEFINE_list("event_types", None, "Keeps only these types of event, such as cart,purchase."),
    flags.DEFINE_string("since", None, "Drops events before this date."),
    flags.DEFINE_string("until", None, "Drops events from this date on."),
    flags.DEFINE_string("duplicates", None, "keep, exact, consecutive, first or last."),
    flags.DEFINE_integer("min_user_events", None, "Drops users with fewer events."),
    flags.DEFINE_integer("min_item_events", None, "Drops items with fewer events."),
    flags.DEFINE_bool("k_core", None, "Repeats those two filters until both hold."),
]
for _flag in _FILTER_FLAGS:
    bind_flag(f"Filters.{_flag.name}", _flag)


def read_dataset(splitting: nx.Splitting) -> nx.Interactions:
    """Returns the dataset that the flags describe. Prints how it was read, and what `splitting` will drop from it."""
    data = read_with_defaults({}, {})
    _, status = report.prepare_dataset(data, splitting)
    command.print_status(status)
    return data


def read_with_defaults(columns: Mapping[str, Any], filters: Mapping[str, Any]) -> nx.Interactions:
    """Reads the dataset that the flags describe, and prints nothing.

    Args:
        columns: values for the fields of `Columns` that no flag sets.
        filters: values for the fields of `Filters` that no flag sets.

    Returns:
        The dataset; without `--data`, the synthetic one. A named dataset and `--prepare` pin the papers' protocol.
    """
    source, preset_columns, preset_filters = _resolve_source()
    data = nx.read_interactions(
        source,
        dataclasses.replace(preset_columns, **{**columns, **get_given_fields(nx.Columns)}),
        dataclasses.replace(preset_filters, **{**filters, **get_given_fields(nx.Filters)}),
        validation=VALIDATION_DATA.value,
        test=TEST_DATA.value,
    )
    return pin_paper_protocol(data) if is_named_dataset() or PREPARE.value else data


def is_named_dataset() -> bool:
    """Returns whether `--data` names a published dataset. A file takes precedence over a dataset of its name."""
    return DATA.value is not None and DATA.value.lower() in DATASETS and not as_path(DATA.value).exists()


def _resolve_source() -> tuple[Any, nx.Columns, nx.Filters]:
    """Returns the `source` of `read_interactions`, and the columns and filters of a named dataset or `--prepare`."""
    name = DATA.value or _DEMO_NAME
    if is_named_dataset():
        return resolve_dataset(name, progress=sys.stderr.isatty())
    source = nx.demo_data() if name == _DEMO_NAME and not as_path(name).exists() else name
    if PREPARE.value:
        return resolve_dataset(PREPARE.value, source)
    return source, nx.Columns(), nx.Filters()
