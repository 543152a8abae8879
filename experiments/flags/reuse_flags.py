"""Reads `--data` with the columns and filters that an earlier run stored."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from absl import flags

import nextitem_jax as nx
from nextitem_jax.data.store import is_store, read_store_manifest
from nextitem_jax.filesystem import as_path
from nextitem_jax.storage_format import VERSION_1_REASON_PREFIXES, StoreManifest

from .. import command, report
from ..parameters import format_flag, get_given_fields
from . import data_flags

REUSE_READ_OPTIONS = flags.DEFINE_bool(
    "reuse_read_options", True, "Reads --data with the run's columns and filters, except where a flag replaces one."
)

ALL_FILTERS = tuple(field.name for field in dataclasses.fields(nx.Filters))

# The run's `Filters.until` would drop exactly the newer events.
_NEWER_DATA_FILTERS = tuple(name for name in ALL_FILTERS if name != "until")


@dataclasses.dataclass(frozen=True)
class StoredOptions:
    """How a run's dataset was read.

    Attributes:
        columns: the fields of `Columns`; None for a run of format 1.
        filters: the fields of `Filters`; None for a run of format 1.
        dropped: `Interactions.dropped`.
    """

    columns: Mapping[str, Any] | None
    filters: Mapping[str, Any] | None
    dropped: Mapping[str, int]

    @classmethod
    def from_dataset(cls, data: nx.Interactions) -> Self:
        """Returns the options of a loaded dataset."""
        columns = None if data.columns is None else dataclasses.asdict(data.columns)
        filters = None if data.filters is None else dataclasses.asdict(data.filters)
        return cls(columns, filters, data.dropped)

    @classmethod
    def from_manifest(cls, manifest: StoreManifest) -> Self:
        """Returns the options of an event store."""
        return cls(manifest["columns"], manifest["filters"], manifest["dropped"])


class ReadResult(NamedTuple):
    """A dataset, and the status lines that say which stored options it was read with."""

    data: nx.Interactions
    remarks: list[str]


def read_like_run(stored: StoredOptions | None, filter_names: Collection[str] = ALL_FILTERS) -> ReadResult:
    """Reads the dataset that the flags describe, with a run's options as defaults. It prints nothing.

    Args:
        stored: the run's options, or None if there is no run.
        filter_names: the fields of `Filters` to reuse.

    Returns:
        The dataset, and remarks that name the reused options.
    """
    # A named dataset determines its own columns and filters.
    if stored is None or not REUSE_READ_OPTIONS.value or data_flags.is_named_dataset():
        return ReadResult(data_flags.read_with_defaults({}, {}), [])
    columns, filters = _select_reusable_options(stored, filter_names)
    try:
        data = data_flags.read_with_defaults(columns, filters)
    except nx.UserError as error:
        if not columns and not filters:
            raise
        if any(f"`Columns.{name}" in str(error) for name in columns):
            with contextlib.suppress(nx.UserError):
                return _read_other_layout(filters)
        raise nx.UserError(
            f"{error} (The run's {_format_options(columns, filters)} applied; --noreuse_read_options omits them.)"
        ) from None
    # Column numbers from a file without a header say nothing about a file that has one.
    if columns.get("user", "").isdecimal() and data.columns and not (data.columns.user or "").isdecimal():
        return _read_other_layout(filters)
    return ReadResult(data, _describe_reuse(columns, filters))


def read_newer_data(saved_run: nx.Run) -> nx.Interactions | None:
    """Reads `--data` with the run's options and protocol. Returns None if it is the run's own dataset."""
    data, remarks = read_like_run(StoredOptions.from_dataset(saved_run.data), _NEWER_DATA_FILTERS)
    stored_until = saved_run.data.filters and saved_run.data.filters.until
    if stored_until and "until" not in get_given_fields(nx.Filters):
        remarks.append(f"The run's --until={stored_until} is not applied, because it would drop the newer events.")
    prepared_data, status = report.prepare_dataset(data, saved_run.config.splitting)
    command.print_status("\n".join([*remarks, status]))
    if prepared_data.fingerprint == saved_run.data.fingerprint:
        command.print_status(f"{data_flags.DATA.value} is the run's own data, so its test events are used.")
        return None
    return prepared_data


def reuse_run_dataset(data: nx.Interactions) -> ReadResult:
    """Returns a run's own dataset, for a command without `--data`. Raises for a flag that would have changed it."""
    stored = StoredOptions.from_dataset(data)
    given_filters = get_given_fields(nx.Filters)
    if stored.filters is None:
        remarks = [f"Without --data, {_format_options({}, given_filters)} has no effect."] if given_filters else []
        return ReadResult(data, remarks)
    requested_filters = dataclasses.asdict(nx.Filters(**given_filters))
    changed = {name: value for name, value in given_filters.items() if requested_filters[name] != stored.filters[name]}
    if changed:
        arguments = _format_options({}, changed)
        raise nx.UserError(f"{arguments} differs from how the run's dataset was read: pass --data to read it again.")
    return ReadResult(data, [])


def _read_other_layout(filters: Mapping[str, Any]) -> ReadResult:
    """Reads a file that the run's columns do not fit, with inferred columns and the run's `filters`."""
    data = data_flags.read_with_defaults({}, filters)
    remark = "The run's columns do not fit this data, so its columns were inferred."
    return ReadResult(data, [remark, *_describe_reuse({}, filters)])


def _describe_reuse(columns: Mapping[str, Any], filters: Mapping[str, Any]) -> list[str]:
    return [f"Reusing the run's {_format_options(columns, filters)}"] if columns or filters else []


def _select_reusable_options(
    stored: StoredOptions, filter_names: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the stored fields of `Columns` and of `Filters` that `--data` needs and that no flag replaces."""
    source = _read_source_options()
    if stored.filters is None and not data_flags.PREPARE.value:
        _check_format_1_filters_given(stored, source, filter_names)
    columns = _drop_replaced_fields(nx.Columns, stored.columns or {})
    filters = _drop_replaced_fields(nx.Filters, stored.filters or {})
    filters = {name: value for name, value in filters.items() if name in filter_names}
    if source is None:
        return columns, filters
    # An event store has no columns to choose. Filtering it twice would drop more events.
    applied_filters = dataclasses.asdict(nx.Filters(**(source.filters or {})))
    return {}, {name: value for name, value in filters.items() if value != applied_filters[name]}


def _read_source_options() -> StoredOptions | None:
    """Returns the options that `--data` was saved with, or None if it is not an event store."""
    if not data_flags.DATA.value or not is_store(as_path(data_flags.DATA.value)):
        return None
    return StoredOptions.from_manifest(read_store_manifest(as_path(data_flags.DATA.value)))


def _drop_replaced_fields(dataclass: type, stored_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored fields that differ from their defaults and that no flag sets."""
    default_values = dataclasses.asdict(dataclass())
    given_fields = get_given_fields(dataclass)
    return {
        name: value
        for name, value in dataclasses.asdict(dataclass(**stored_fields)).items()
        if value != default_values[name] and name not in given_fields
    }


def _check_format_1_filters_given(
    stored: StoredOptions, source: StoredOptions | None, filter_names: Collection[str]
) -> None:
    """Raises if the run evidently used a filter, whose value it did not store, and nothing applies that filter now."""
    used_filters = _infer_filter_names(stored.dropped)
    applied_filters = [*get_given_fields(nx.Filters), *_infer_filter_names({} if source is None else source.dropped)]
    missing_flags = [f"--{name}" for name in used_filters if name in filter_names and name not in applied_filters]
    if missing_flags:
        raise nx.UserError(
            f"The run dropped {report.format_dropped_rows(stored.dropped)}, but its format stores no filters: "
            f"repeat its {' and '.join(missing_flags)}, or pass --noreuse_read_options."
        )


def _infer_filter_names(dropped: Mapping[str, int]) -> list[str]:
    return [
        name
        for name, prefixes in VERSION_1_REASON_PREFIXES.items()
        if any(reason.startswith(prefixes) for reason in dropped)
    ]


def _format_options(columns: Mapping[str, Any], filters: Mapping[str, Any]) -> str:
    """Returns the command-line arguments for fields of `Columns` and `Filters`."""
    arguments = [format_flag(f"Columns.{name}", value) for name, value in columns.items()]
    arguments += [format_flag(f"Filters.{name}", value) for name, value in filters.items()]
    return " ".join(arguments)
