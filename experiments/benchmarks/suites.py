"""The benchmark suites. Each measures one quantity, and yields the rows of its table."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

import nextitem_jax as nx
from nextitem_jax.filesystem import as_path, read_json
from nextitem_jax.storage_format import METRICS_FILE, RunMetrics

from .cases import ACCURACY_BASELINES, CASES, PEER_READERS, BenchmarkCase
from .context import BenchmarkContext
from .synthetic import DatasetSize, make_synthetic_dataset, write_shuffled_csv
from .workers import LibraryConfig, Measurement, start_worker

Rows = Iterator[dict[str, str]]

_ACCURACY_EPOCHS = 10
_PEER_TIME_FACTOR = 20
_READING_SIZE = DatasetSize(num_users=10**6, num_items=10**5, num_events=10**7)
_SERVING_SIZES = [DatasetSize(num_users=10**4, num_items=count, num_events=10**5) for count in (10**4, 10**5, 10**6)]
_MAX_LENGTHS = (50, 200, 1000)
_SCALE_SIZES = {
    "few-items": DatasetSize(num_users=200_000, num_items=10**4, num_events=10**7),
    "many-items": DatasetSize(num_users=200_000, num_items=10**6, num_events=10**7),
    "many-events": DatasetSize(num_users=2_000_000, num_items=10**6, num_events=10**8),
}
_COMMAND_HISTORY_LENGTH = 5
_TIES_FLAG = "--ties=file-order"  # the protocol of the peers, and of every published timing


def time_models(context: BenchmarkContext) -> Rows:
    """Times an epoch and a full ranking of every model, with each of --losses if given."""
    for name in context.select_names(nx.MODELS):
        if context.losses and nx.MODELS[name].is_gradient_trained:
            variants = {f"`{name}`, {loss}": {"loss": {"name": loss}} for loss in context.losses}
        else:
            variants = {f"`{name}`": {}}
        for label, overrides in variants.items():
            config = LibraryConfig("nextitem", name, overrides)
            epoch, ranking = context.measure_tasks(config, context.prepare_store(), "time_epoch", "time_ranking")
            yield {
                "Model": label,
                "Epoch, s": f"{epoch['seconds']:.2f}",
                "Events/s": _format_throughput(epoch, "events"),
                "Compiling, s": f"{epoch['compile_seconds']:.1f}",
                "Ranking, s": f"{ranking['seconds']:.2f}",
                "Users/s": _format_throughput(ranking, "users"),
                "Peak, GiB": _format_peak_memory(ranking),
            }


def time_against_peers(context: BenchmarkContext) -> Rows:
    """Times each of `CASES` in this package and in its peers."""
    context.check_has_peers()
    for name in context.select_names(CASES):
        case = CASES[name]
        our_seconds, *seconds_by_peer = _time_case(context, case).T
        fastest_index = int(np.argmin(np.median(seconds_by_peer, axis=1)))
        peer_seconds = seconds_by_peer[fastest_index]
        median_ratio = np.median(peer_seconds) / np.median(our_seconds)
        ratios = peer_seconds / our_seconds
        yield {
            "Case": f"`{name}`",
            "Ours, s": f"{np.median(our_seconds):.3f}",
            "Fastest peer": case.peers[fastest_index].label,
            "Peer, s": f"{np.median(peer_seconds):.3f}",
            "Ratio (range)": f"{median_ratio:.1f} ({ratios.min():.1f} to {ratios.max():.1f})",
        }


def measure_accuracy(context: BenchmarkContext) -> Rows:
    """Times a `train` process with the default model, and then trains each peer for a multiple of that time."""
    context.check_has_peers()
    store_path = context.prepare_store()
    workdir = as_path(context.temporary_directory / "run")
    flags = [f"--data={store_path}", _TIES_FLAG, f"--epochs={_ACCURACY_EPOCHS}", f"--workdir={workdir}"]
    seconds = context.time_command("train", *flags, cache_name="accuracy")
    metrics: RunMetrics = read_json(workdir / METRICS_FILE)
    result = {"best_epoch": metrics["best_epoch"], "ndcg": metrics["test"]["ndcg@10"]}
    yield _make_accuracy_row("`auto`", result | {"seconds": seconds, "epochs": _ACCURACY_EPOCHS})
    for name in context.select_names(ACCURACY_BASELINES):
        config = dataclasses.replace(ACCURACY_BASELINES[name], training_minutes=_PEER_TIME_FACTOR * seconds / 60)
        with start_worker(config, store_path, context.peers_directory) as worker:
            yield _make_accuracy_row(config.label, worker.run_task("measure_accuracy"))


def time_reading(context: BenchmarkContext) -> Rows:
    """Times reading, sorting and splitting a shuffled CSV file with text IDs."""
    csv_path = context.temporary_directory / "events.csv"
    write_shuffled_csv(make_synthetic_dataset(_READING_SIZE), csv_path)
    peer_configs = PEER_READERS if context.peers_directory else ()
    for config in (LibraryConfig("nextitem"), *peer_configs):
        with start_worker(config, csv_path, context.peers_directory, tune_allocator=False) as worker:
            reading = worker.run_task("time_reading")
        yield {
            "Library": config.library,
            "Seconds": f"{reading['seconds']:.1f}",
            "Peak, GiB": _format_peak_memory(reading),
        }


def time_serving(context: BenchmarkContext) -> Rows:
    """Times one top-10 request to a warm `Recommender`."""
    names = context.select_names(nx.MODELS, ["atm", "attention-cnn"])
    for name, size in itertools.product(names, _SERVING_SIZES):
        (request,) = context.measure_tasks(LibraryConfig("nextitem", name), context.prepare_store(size), "time_request")
        yield {"Model": f"`{name}`", "Items": f"{size.num_items:,}", "Median, ms": f"{1000 * request['seconds']:.1f}"}


def time_sequence_lengths(context: BenchmarkContext) -> Rows:
    """Times an epoch over 200,000 events, in histories that average twice the model's `max_length`."""
    sequential_names = [name for name, model_class in nx.MODELS.items() if hasattr(model_class, "max_length")]
    names = context.select_names(sequential_names, ["attention-cnn", "gru4rec"])
    for name, max_length in itertools.product(names, _MAX_LENGTHS):
        config = LibraryConfig("nextitem", name, {"model": {"max_length": max_length}})
        size = DatasetSize(num_users=100_000 // max_length, num_items=10_000, num_events=200_000)
        (epoch,) = context.measure_tasks(config, context.prepare_store(size), "time_epoch")
        yield {
            "Model": f"`{name}`",
            "Length": f"{max_length:,}",
            "Events/s": _format_throughput(epoch, "events"),
            "Peak, GiB": _format_peak_memory(epoch),
        }


def time_large_datasets(context: BenchmarkContext) -> Rows:
    """Times `train` with `atm` for one epoch, with a validation pass and a checkpoint."""
    for name in context.select_names(_SCALE_SIZES):
        size = _SCALE_SIZES[name]
        with start_worker(LibraryConfig("nextitem", "atm"), context.prepare_store(size)) as worker:
            epoch = worker.run_task("time_first_epoch_of_run")
        yield {
            "Users": f"{size.num_users:,}",
            "Items": f"{size.num_items:,}",
            "Events": f"{size.num_events:,}",
            "Epoch, s": f"{epoch['seconds']:.1f}",
            "Per event, ns": f"{1e9 * epoch['seconds'] / epoch['events']:.0f}",
            "Total, s": f"{epoch['total_seconds']:.0f}",
            "Peak, GiB": _format_peak_memory(epoch),
        }


def time_commands(context: BenchmarkContext) -> Rows:
    """Times whole processes, with an empty compilation cache and then with a warm one."""
    store_path = context.prepare_store()
    history = nx.read_interactions(store_path).item_ids[:_COMMAND_HISTORY_LENGTH].to_pylist()
    command_lines = {
        "describe": ["describe", f"--data={store_path}", _TIES_FLAG],
        "train --epochs=1": ["train", f"--data={store_path}", _TIES_FLAG, "--epochs=1"],
        "evaluate": ["evaluate"],
        "recommend --history": ["recommend", f"--history={','.join(history)}"],
        "recommend --all_users": ["recommend", "--all_users"],
    }
    for label, (name, *flags) in command_lines.items():
        row = {"Command": f"`{label}`"}
        for cache_state in ("Cold", "Warm"):
            workdir_flags = [] if name == "describe" else [f"--workdir={context.temporary_directory / cache_state}"]
            seconds = context.time_command(name, *flags, *workdir_flags, cache_name="commands")
            row[f"{cache_state}, s"] = f"{seconds:.1f}"
        yield row


# The keys are the values of --suite.
SUITES: dict[str, Callable[[BenchmarkContext], Rows]] = {
    "models": time_models,
    "races": time_against_peers,
    "accuracy": measure_accuracy,
    "reading": time_reading,
    "serving": time_serving,
    "lengths": time_sequence_lengths,
    "scale": time_large_datasets,
    "commands": time_commands,
}


def _time_case(context: BenchmarkContext, case: BenchmarkCase) -> np.ndarray:
    """Returns seconds `[rounds, 1 + peers]`. Workers are interleaved, so a change in machine speed affects all."""
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(start_worker(config, context.prepare_store(), context.peers_directory))
            for config in (case.ours, *case.peers)
        ]
        for worker in workers:
            worker.run_task(case.task)  # warm-up
        rounds = [[worker.run_task(case.task)["seconds"] for worker in workers] for _ in range(context.round_count)]
    return np.array(rounds)


def _make_accuracy_row(label: str, result: Measurement) -> dict[str, str]:
    return {
        "Model": label,
        "Seconds": f"{result['seconds']:.0f}",
        "Epochs": f"{result['epochs']:.0f}",
        "Best epoch": f"{result['best_epoch']:.0f}",
        "Test NDCG@10": f"{result['ndcg']:.4f}",
    }


def _format_throughput(measurement: Measurement, count_key: str) -> str:
    return f"{measurement[count_key] / measurement['seconds']:,.0f}"


def _format_peak_memory(measurement: Measurement) -> str:
    return f"{measurement['peak_bytes'] / 2**30:.2f}"
