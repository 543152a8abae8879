"""Writes recommendations as user,rank,item,score. Pass --history, --user, --all_users or histories in --data."""

import collections
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import tqdm
from absl import flags
from etils import epath

import nextitem_jax as nx
from nextitem_jax.devices import select_devices
from nextitem_jax.filesystem import as_path
from nextitem_jax.reporting.writers import get_table_format, has_columns, write_csv

from . import command, outputs, report
from .flags import data_flags, reuse_flags, run_flags
from .flags.history_flags import HISTORY, TITLES, USER
from .flags.output_flags import OVERWRITE
from .parameters import bind_flag

ALL_USERS = flags.DEFINE_bool("all_users", False, "Recommends to every user of the run.")
K = flags.DEFINE_integer("k", 10, "The number of items per user.", lower_bound=1)
OUTPUT = bind_flag(
    "path", flags.DEFINE_string("output", None, "A .csv, .csv.gz or .parquet file; by default CSV on stdout.")
)
ALLOW = outputs.mark_input(
    flags.DEFINE_string("allow", None, "The only items to recommend: a,b,c or a file with one ID per line.")
)
DENY = outputs.mark_input(flags.DEFINE_string("deny", None, "Items never to recommend, in the same form."))

_OUTPUT_COLUMNS = ("user", "rank", "item", "score")
_OUTPUT_CONTENT = "an earlier output of recommend"
_ITEM_FILE_SUFFIXES = (".txt", ".csv", ".tsv")
_MAX_FILE_NAME_LENGTH = 250

# These filters define what an event is. The others select training data, and would drop new users and new events.
_HISTORY_FILTERS = ("min_rating", "event_types", "duplicates")


def _read_item_ids(flag: flags.FlagHolder[str | None]) -> list[str] | None:
    """Returns the IDs that `--allow` or `--deny` gives, directly or in a file."""
    value = flag.value
    if value is None:
        return None
    if 0 < len(value) < _MAX_FILE_NAME_LENGTH and as_path(value).exists():
        return _read_item_file(value)
    # A mistyped path must not count as one unknown item, which would deny nothing.
    parent = os.path.dirname(value).rstrip("/")
    if "," not in value and (value.lower().endswith(_ITEM_FILE_SUFFIXES) or os.path.isdir(parent)):
        raise nx.UserError(f"--{flag.name}={value} is missing: give a file with one item ID per line.")
    return flags.ListParser().parse(value)


def _read_item_file(path: str) -> list[str]:
    try:
        lines = as_path(path).read_bytes().decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise nx.UserError(f"Cannot read {path}: save it as UTF-8 text, with one item ID per line.") from None
    item_ids = (line.strip().rstrip(",;").strip('"') for line in lines)
    return [item_id for item_id in item_ids if item_id]


def _check_allowed_items(allow: list[str], data: nx.Interactions) -> None:
    """Raises if no item could be recommended, because the empty result would replace an earlier output."""
    if not allow:
        raise nx.UserError(f"--allow={ALLOW.value} holds no item ID: give one ID per line, or remove the flag.")
    if not data.item_vocabulary.encode(allow).any():
        raise nx.UserError(f"The run knows no item of --allow, such as {allow[0][:60]!r}: give one ID per line.")


def _check_output(output: str, data: nx.Interactions) -> None:
    def is_earlier_output(path: epath.Path) -> bool:
        # The run stores only the name of its source file, which may itself have the columns of an output.
        is_run_source = data.source.startswith((f"{path.name},", f"{path.name} and "))
        return has_columns(path, _OUTPUT_COLUMNS) and not is_run_source

    outputs.check_output_file(output, is_earlier_output, _OUTPUT_CONTENT, overwrite=OVERWRITE.value)
    get_table_format(output)
    outputs.check_parent_exists(output)


def _recommend_for_dataset(
    recommender: nx.Recommender, saved_run: nx.Run, **options: Any
) -> Iterable[nx.Recommendations]:
    """Recommends to every user of `--data`, including those whose events the run's filters all drop."""
    run_data = saved_run.data
    stored = reuse_flags.StoredOptions.from_dataset(run_data)
    histories, remarks = reuse_flags.read_like_run(stored, _HISTORY_FILTERS)
    # An outlier user also gets recommendations.
    splitting = nx.Splitting(ties=saved_run.config.splitting.ties, drop_outliers=False)
    prepared_histories, status = report.prepare_dataset(histories, splitting)
    command.print_status("\n".join([*remarks, status]))
    batches = recommender.recommend_many(prepared_histories, **options)
    if not (histories.dropped and run_data.filters and run_data.filters.extra_columns):
        return batches
    unfiltered_data = reuse_flags.read_like_run(stored, filter_names=()).data
    dropped_user_ids = report.list_dropped_users(unfiltered_data, histories)
    if not dropped_user_ids:
        return batches
    command.print_status(
        f"{len(dropped_user_ids):,} users have no event that passes the run's filters. "
        "Their history in the run is used, or else the most popular items."
    )
    return itertools.chain(batches, recommender.recommend_many(users=dropped_user_ids, **options))


def _write_batches(batches: Iterable[nx.Recommendations], *, show_progress: bool) -> None:
    """Writes all batches to `--output` or stdout, and then prints the counts of unknown IDs."""
    ignored_counts: collections.Counter[str] = collections.Counter()

    def iterate_tables() -> Iterator[pa.Table]:
        # With `disable=None`, the bar appears only on a terminal.
        with tqdm.tqdm(unit=" rows", unit_scale=True, leave=False, disable=None if show_progress else True) as bar:
            for batch in batches:
                ignored_counts.update(batch.ignored)
                bar.update(len(batch.table))
                yield batch.table

    if OUTPUT.value:
        nx.write_tables(iterate_tables(), OUTPUT.value, overwrite=OVERWRITE.value)
    else:
        write_csv(iterate_tables(), sys.stdout.buffer)
    if ignored_counts:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in ignored_counts.items())
        command.print_status(f"Unknown to the run: {counts}.")


def _main() -> None:
    is_single_request = HISTORY.value is not None or USER.value is not None
    if [is_single_request, ALL_USERS.value, bool(data_flags.DATA.value)].count(True) != 1:
        raise nx.UserError("Say whom to recommend to: pass one of --history=a,b,c, --user, --all_users or --data.")
    allow = _read_item_ids(ALLOW)
    options: dict[str, Any] = {"k": K.value, "allow": allow, "deny": _read_item_ids(DENY)}
    saved_run = run_flags.open_run()
    if OUTPUT.value:
        _check_output(OUTPUT.value, saved_run.data)
    if allow is not None:
        _check_allowed_items(allow, saved_run.data)
    recommender = nx.Recommender(saved_run, TITLES.value, None if is_single_request else select_devices(None))
    run_flags.print_refit_status(saved_run)
    batches: Iterable[nx.Recommendations]
    if is_single_request:
        batches = [recommender.recommend(HISTORY.value, user=USER.value, **options)]
    elif ALL_USERS.value:
        batches = recommender.recommend_many(**options)
    else:
        batches = _recommend_for_dataset(recommender, saved_run, **options)
    _write_batches(batches, show_progress=not is_single_request)


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
