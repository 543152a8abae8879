"""Prints tables of timings. Run it on an idle machine."""

import functools
import pathlib
import tempfile
from collections.abc import Iterable

from absl import flags

import nextitem_jax as nx

from .. import command
from ..flags import data_flags
from .context import BenchmarkContext
from .suites import SUITES, Rows
from .workers import LibraryConfig, start_worker

SUITE = flags.DEFINE_multi_enum("suite", ["models"], list(SUITES), "The suite to run; repeat the flag for more.")
PEERS = flags.DEFINE_string("peers", None, "The directory of the environments that install_peers created.")
ONLY = flags.DEFINE_list("only", None, "The suite's models, cases or sizes to run; by default all.")
LOSSES = flags.DEFINE_list("losses", None, "The losses to time each model with; by default its own.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "The number of measurements, after one for warm-up.", lower_bound=1)


def main() -> None:
    """Runs each suite, and prints its table."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(
            read_dataset=functools.partial(data_flags.read_dataset, nx.Splitting(ties="file-order")),
            temporary_directory=pathlib.Path(temporary_directory),
            peers_directory=pathlib.Path(PEERS.value) if PEERS.value else None,
            selected_names=ONLY.value,
            losses=LOSSES.value,
            round_count=ROUNDS.value,
        )
        # A worker lists the devices, because this process would keep the accelerator that the workers need.
        with start_worker(LibraryConfig("nextitem"), context.temporary_directory) as worker:
            print(f"Devices: {worker.run_task('describe_hardware')['devices']}")
        for suite_name in SUITE.value:
            print()
            _print_markdown_table(SUITES[suite_name](context))


def _print_markdown_table(rows: Rows) -> None:
    """Prints each row as soon as it is measured."""
    for index, row in enumerate(rows):
        if index == 0:
            _print_cells(row.keys())
            _print_cells(["---"] * len(row))
        _print_cells(row.values())


def _print_cells(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    command.run_command(main, __doc__)
