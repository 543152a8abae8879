"""The options and the temporary files of one benchmark invocation."""

import dataclasses
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence

import nextitem_jax as nx
from nextitem_jax.errors import check_known_names

from .synthetic import DatasetSize, make_synthetic_dataset
from .workers import LibraryConfig, Measurement, start_worker


@dataclasses.dataclass(frozen=True)
class BenchmarkContext:
    """What every suite receives.

    Attributes:
        read_dataset: reads the dataset that the flags name.
        temporary_directory: holds event stores, runs and compilation caches.
        peers_directory: the value of --peers.
        selected_names: the value of --only.
        losses: the value of --losses.
        round_count: the number of measurements of each task, after one for warm-up.
    """

    read_dataset: Callable[[], nx.Interactions]
    temporary_directory: pathlib.Path
    peers_directory: pathlib.Path | None
    selected_names: Sequence[str] | None
    losses: Sequence[str] | None
    round_count: int

    def select_names(self, known_names: Collection[str], default_names: Sequence[str] | None = None) -> Sequence[str]:
        """Returns `selected_names`, which must be known, or else `default_names`, or else all `known_names`."""
        check_known_names(self.selected_names or (), known_names, "--only cannot be")
        return self.selected_names or default_names or list(known_names)

    def check_has_peers(self) -> None:
        """Raises a `UserError` unless --peers was given."""
        if not self.peers_directory:
            raise nx.UserError(
                "This suite needs other libraries: run install_peers, and pass its directory as --peers."
            )

    def prepare_store(self, size: DatasetSize | None = None) -> pathlib.Path:
        """Returns the path of an event store of the dataset or, with a `size`, of a synthetic one. It is saved once."""
        path = self.temporary_directory / "-".join(["events", *map(str, size or ())])
        if not path.exists():
            nx.save_interactions(self.read_dataset() if size is None else make_synthetic_dataset(size), path)
        return path

    def time_command(self, name: str, *flags: str, cache_name: str) -> float:
        """Returns the seconds that a command's process takes. The named compilation cache is empty at first."""
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(self.temporary_directory / f"cache-{cache_name}"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        commands_package, _, _ = __package__.rpartition(".")
        command_line = [sys.executable, "-m", f"{commands_package}.{name}", *flags]
        start_time = time.perf_counter()
        subprocess.run(command_line, env=environment, capture_output=True, check=True)
        return time.perf_counter() - start_time

    def measure_tasks(self, config: LibraryConfig, data_path: pathlib.Path, *tasks: str) -> list[Measurement]:
        """Runs `tasks` in one worker, and returns each one's median round, with the peak memory after its last."""
        medians = []
        with start_worker(config, data_path) as worker:
            for task in tasks:
                worker.run_task(task)  # warm-up
                rounds = [worker.run_task(task) for _ in range(self.round_count)]
                median = sorted(rounds, key=lambda measurement: measurement["seconds"])[len(rounds) // 2]
                medians.append(median | {"peak_bytes": rounds[-1]["peak_bytes"]})
        return medians
