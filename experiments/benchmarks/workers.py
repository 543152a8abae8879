"""Starts the scripts in `runners` as worker processes, and requests measurements from them."""

import contextlib
import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import nextitem_jax as nx

Measurement = dict[str, Any]

# Retaining freed memory makes the PyTorch peers up to a quarter faster, so every library gets these settings.
_ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
_VIRTUAL_ENVIRONMENTS = {"recbole": "recbole", "rectools": "rectools", "cornac": "rectools", "topk": "rectools"}
_MAX_ERROR_LENGTH = 300


@dataclasses.dataclass(frozen=True)
class LibraryConfig:
    """The settings of one worker.

    Attributes:
        library: selects the script `runners/run_LIBRARY.py`.
        model: the library's name for the model.
        overrides: the settings that differ from the library's defaults.
        training_minutes: the training time before our ranking is timed, or before a peer's accuracy is measured.
    """

    library: str
    model: str = ""
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    training_minutes: float = 0.01

    @property
    def label(self) -> str:
        """The name in tables and messages."""
        return f"{self.library} {self.model}"

    def add_overrides(self, **overrides: Any) -> LibraryConfig:
        """Returns a copy with more overrides."""
        return dataclasses.replace(self, overrides=self.overrides | overrides)


@dataclasses.dataclass(frozen=True)
class Worker:
    """A running script, with its standard streams. `start_worker` creates one."""

    config: LibraryConfig
    stdin: IO[str]
    stdout: IO[str]
    stderr: IO[str]

    def run_task(self, task: str) -> Measurement:
        """Runs one round of a task, and returns its measurement, with the process's `peak_bytes` so far."""
        print(task, file=self.stdin, flush=True)
        response = self.stdout.readline()
        if not response:
            self.stderr.seek(0)
            raise nx.UserError(f"The worker for {self.config.label} exited: {self.stderr.read()[-_MAX_ERROR_LENGTH:]}")
        return json.loads(response)


@contextlib.contextmanager
def start_worker(
    config: LibraryConfig,
    data_path: pathlib.Path,
    peers_directory: pathlib.Path | None = None,
    *,
    tune_allocator: bool = True,
) -> Iterator[Worker]:
    """Runs a worker process, in a temporary working directory, until the block ends.

    Args:
        config: the library and its settings.
        data_path: the event store or file that the tasks read.
        peers_directory: the directory that `install_peers` filled, if peers take part.
        tune_allocator: whether to retain freed memory when peers take part. Without peers, the allocator always
            keeps its defaults, so that memory is measured as users experience it.

    Yields:
        The worker.
    """
    environment = dict(os.environ)
    if peers_directory and tune_allocator:
        environment |= _ALLOCATOR_VARIABLES
    if peers_directory and config.library in _VIRTUAL_ENVIRONMENTS:
        python = str(peers_directory.absolute() / _VIRTUAL_ENVIRONMENTS[config.library] / "bin" / "python")
    else:
        python = sys.executable
        environment["PYTHONPATH"] = str(pathlib.Path(nx.__file__).parents[1])
    script = pathlib.Path(__file__).parent / "runners" / f"run_{config.library}.py"
    settings = json.dumps({"data_path": str(data_path), **vars(config)})
    with (
        tempfile.TemporaryDirectory() as working_directory,
        tempfile.TemporaryFile("w+") as stderr,
        subprocess.Popen(
            [python, str(script), settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            cwd=working_directory,
            env=environment,
            text=True,
        ) as process,
    ):
        assert process.stdin is not None
        assert process.stdout is not None
        yield Worker(config, process.stdin, process.stdout, stderr)
