"""The code that all runners use. A runner is a script that measures one library, in that library's environment.

Its argument is a JSON object of settings. Each line on stdin names a task, and gets one JSON line in response.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

SETTINGS: dict[str, Any] = json.loads(sys.argv.pop())  # removed, because RecBole parses the command line too
VECTOR_WIDTH = 64
TOP_K = 50  # of the top-k kernels
CUTOFF = 10  # of NDCG

_MIN_EVALUATED_LENGTH = 3
_FIRST_TEST_BUDGET_FRACTION = 1 / 16

# Libraries print to stdout, so responses use a private copy of it, and the original is redirected to stderr.
_RESPONSES = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

Measurements = Iterator[dict[str, Any]]


def load_events(held_out_count: int) -> np.ndarray:
    """Returns `[events, 3]`: user, item and position, without each evaluated user's last `held_out_count` events."""
    offsets = np.load(f"{SETTINGS['data_path']}/offsets.npy")
    items = np.load(f"{SETTINGS['data_path']}/items.npy")
    lengths = np.diff(offsets)
    users = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(items)) - offsets[users]
    is_kept = (positions < lengths[users] - held_out_count) | (lengths[users] < _MIN_EVALUATED_LENGTH)
    return np.column_stack([users, items, positions])[is_kept]


def load_evaluated_histories() -> dict[int, np.ndarray]:
    """Returns the items of each evaluated user. The last item is the test target."""
    users, items, _ = load_events(held_out_count=0).T
    histories = np.split(items, np.flatnonzero(np.diff(users)) + 1)
    return {user: history for user, history in enumerate(histories) if len(history) >= _MIN_EVALUATED_LENGTH}


def make_random_vectors() -> tuple[np.ndarray, np.ndarray]:
    """Returns queries `[users, width]` and keys `[items, width]`, which are the same for every library."""
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((SETTINGS["overrides"]["users"], VECTOR_WIDTH), np.float32)
    keys = rng.standard_normal((SETTINGS["overrides"]["items"], VECTOR_WIDTH), np.float32)
    return queries, keys


def time_call(function: Callable[..., object], *args: object) -> float:
    """Returns the seconds that `function(*args)` takes."""
    start_time = time.perf_counter()
    function(*args)
    return time.perf_counter() - start_time


def time_repeatedly(function: Callable[[], object], **extra_fields: float) -> Measurements:
    """Calls `function` once for each measurement, and yields its `seconds` with `extra_fields`."""
    while True:
        yield {"seconds": time_call(function), **extra_fields}


def compute_unseen_rank(scores: np.ndarray, history: np.ndarray | list[int], target: int) -> int:
    """Returns the rank of `target`, from 1, among the items of `scores` that are not in `history`."""
    outranks_target = scores > scores[target]
    outranks_target[history] = False
    return 1 + int(outranks_target.sum())


class TimeBudget:
    """Limits a peer's training time, and keeps its best test NDCG@10. Testing does not count toward the limit.

    The peer is tested each time its training time has doubled, and may finish its last epoch.

    Args:
        compute_test_ranks: returns the rank of each test target under the current weights.
    """

    def __init__(self, compute_test_ranks: Callable[[], np.ndarray]) -> None:
        self.epoch_count = 0
        self._compute_test_ranks = compute_test_ranks
        self._budget_seconds = 60 * SETTINGS["training_minutes"]
        self._spent_seconds = 0.0
        self._next_test_seconds = _FIRST_TEST_BUDGET_FRACTION * self._budget_seconds
        self._best = {"ndcg": -1.0}
        self._epoch_start_time = time.perf_counter()

    @property
    def is_exhausted(self) -> bool:
        """Whether training must stop."""
        return self._spent_seconds >= self._budget_seconds

    @property
    def result(self) -> dict[str, float]:
        """The best `ndcg` with its `best_epoch`, and the total `seconds` and `epochs`."""
        return self._best | {"seconds": self._spent_seconds, "epochs": self.epoch_count}

    def record_epoch(self) -> None:
        """Counts the epoch that has just ended, and tests the model if a test is due."""
        self._spent_seconds += time.perf_counter() - self._epoch_start_time
        self.epoch_count += 1
        if self._spent_seconds >= self._next_test_seconds:
            self._next_test_seconds = min(2 * self._spent_seconds, self._budget_seconds)
            ranks = self._compute_test_ranks()
            ndcg = float(np.mean((ranks <= CUTOFF) / np.log2(ranks + 1)))
            if ndcg > self._best["ndcg"]:
                self._best = {"ndcg": ndcg, "best_epoch": self.epoch_count}
        self._epoch_start_time = time.perf_counter()


def serve_tasks(*tasks: Callable[[], Measurements]) -> None:
    """Answers requests until stdin closes. A task is set up at its first request, and yields once for each."""
    tasks_by_name = {task.__name__: task for task in tasks}
    running_tasks: dict[str, Measurements] = {}
    for name in map(str.strip, sys.stdin):
        if name not in running_tasks:
            running_tasks[name] = tasks_by_name[name]()
        measurement = next(running_tasks[name])
        print(json.dumps(measurement | {"peak_bytes": _get_peak_bytes()}), file=_RESPONSES)


def _get_peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would include the peak of the parent process.
    with open("/proc/self/status") as status:
        _, kibibytes, _ = next(line for line in status if line.startswith("VmHWM")).split()
    return 1024 * int(kibibytes)
