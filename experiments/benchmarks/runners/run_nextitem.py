"""Times this package, through the same code that its commands run."""

import contextlib
import os
import time
from typing import cast

import jax
import numpy as np
from harness import SETTINGS, TOP_K, Measurements, make_random_vectors, serve_tasks, time_call, time_repeatedly

import nextitem_jax as nx
from nextitem_jax.devices import map_blocks
from nextitem_jax.models.base import Variables
from nextitem_jax.models.scoring import inner_product
from nextitem_jax.shapes import ceil_divide
from nextitem_jax.training.gradient_job import GradientJob
from nextitem_jax.training.job import ClosedFormJob, Job
from nextitem_jax.training.job_factory import create_job

_REQUEST_COUNT = 300
_MAX_REQUEST_LENGTH = 100
_TILE_SIZE = 1024


def describe_hardware() -> Measurements:
    """Yields a description of the devices."""
    yield {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}, with {os.cpu_count()} CPU cores"}


def time_epoch() -> Measurements:
    """Times successive training epochs, or the fit of a closed-form model."""
    job = _create_job(_read_dataset())
    event_count = int(job.split.train.lengths.sum())
    if job.model.is_gradient_trained:
        return _time_gradient_epochs(cast(GradientJob, job), event_count)
    return time_repeatedly(lambda: _create_initial_variables(job), events=event_count, compile_seconds=0)


def time_ranking() -> Measurements:
    """Times a full ranking with a trained model. A better model is slower, because fewer users exit early."""
    job = _create_job(_read_dataset())
    variables, _ = job.fit(nx.Controls(max_minutes=SETTINGS["training_minutes"]))
    evaluator = nx.Evaluator(job.split, job.split.test, nx.Evaluation())
    return time_repeatedly(lambda: evaluator(job.model, variables).means(), users=len(job.split.test))


def time_reading() -> Measurements:
    """Times reading and splitting the dataset."""
    return time_repeatedly(lambda: nx.leave_one_out(_read_dataset()))


def time_first_epoch_of_run() -> Measurements:
    """Times `train` for one epoch, with a validation pass and a checkpoint. It is interrupted before the test."""
    start_time = time.perf_counter()
    observed_progress = []

    def interrupt_before_last_chunk(progress: nx.TrainingProgress) -> None:
        observed_progress.append(progress)
        if progress.chunk_count == progress.chunks_per_epoch - 1:
            controls.interrupt.set()

    controls = nx.Controls(observe=interrupt_before_last_chunk, evaluate_baselines=False)
    data = _read_dataset()
    with contextlib.suppress(nx.TrainingInterruptedError):
        nx.train(data, _create_config().change(training={"validate_every": 1}), "run", controls=controls)
    progress = observed_progress[-1]
    assert progress.validations
    (epoch_seconds,) = progress.epoch_seconds
    yield {
        "seconds": epoch_seconds,
        "events": data.num_events - 2 * data.num_users,  # each user has a validation event and a test event
        "total_seconds": time.perf_counter() - start_time,
    }


def time_request() -> Measurements:
    """Yields the median latency of `recommend`, over histories of different lengths."""
    data = _read_dataset()
    job = _create_job(data)
    recommender = nx.Recommender(nx.Run(job.config, data, _create_initial_variables(job), metrics={}))
    rng = np.random.default_rng(0)
    lengths = np.arange(_REQUEST_COUNT) % _MAX_REQUEST_LENGTH + 1
    histories = [data.item_ids.take(rng.integers(data.num_items, size=length)).to_pylist() for length in lengths]
    while True:
        latencies = [time_call(recommender.recommend, history) for history in histories]
        yield {"seconds": float(np.median(latencies))}


def time_top_k() -> Measurements:
    """Times the top k of random vectors."""
    queries, keys = make_random_vectors()
    scorer = jax.tree_util.Partial(_score_items, jax.device_put(keys))
    return time_repeatedly(lambda: nx.ranking.top_k(scorer, queries, TOP_K, num_items=len(keys)))


def time_target_ranks() -> Measurements:
    """Times the ranks of targets among random vectors. The model "product" times only the tiled matrix product."""
    queries, keys = make_random_vectors()
    if SETTINGS["model"] == "product":
        query_tiles = _split_into_tiles(queries)
        key_tiles = _split_into_tiles(keys)
        return time_repeatedly(lambda: list(map_blocks(_multiply_tiles, key_tiles, query_tiles, tuple(jax.devices()))))
    scorer = jax.tree_util.Partial(_score_items, jax.device_put(keys))
    targets = np.arange(len(queries)) % len(keys) + 1
    return time_repeatedly(lambda: nx.ranking.target_ranks(scorer, queries, targets, num_items=len(keys)))


def _read_dataset() -> nx.Interactions:
    return nx.read_interactions(SETTINGS["data_path"])


def _create_config() -> nx.Config:
    return nx.Config.for_model(SETTINGS["model"], **SETTINGS["overrides"]).change(splitting={"ties": "file-order"})


def _create_job(data: nx.Interactions) -> Job:
    return create_job(nx.leave_one_out(data), _create_config())


def _create_initial_variables(job: Job) -> Variables:
    """Returns the variables before the first step. Those of a closed-form model are final."""
    if job.model.is_gradient_trained:
        return cast(GradientJob, job).create_state().variables
    return cast(ClosedFormJob, job).compute_variables()


def _time_gradient_epochs(job: GradientJob, event_count: int) -> Measurements:
    progress = job.create_progress()
    for _ in job.train_chunks(job.create_state(), progress):
        if progress.chunk_count == 0:
            seconds = progress.epoch_seconds[-1]
            yield {"seconds": seconds, "events": event_count, "compile_seconds": progress.compile_seconds}


def _score_items(keys: jax.Array, queries: jax.Array, items: jax.Array) -> jax.Array:
    return inner_product(queries, keys[items - 1])


def _split_into_tiles(vectors: np.ndarray) -> np.ndarray:
    """Returns `[tiles, tile size, width]`. The last tile is filled with repeats."""
    vector_count, width = vectors.shape
    return np.resize(vectors, (ceil_divide(vector_count, _TILE_SIZE), _TILE_SIZE, width))


def _multiply_tiles(key_tiles: jax.Array, queries: jax.Array) -> jax.Array:
    # The barrier keeps XLA from computing only the one element that is returned.
    return jax.lax.map(lambda keys: jax.lax.optimization_barrier(queries @ keys.T)[0, 0], key_tiles)


if __name__ == "__main__":
    serve_tasks(
        describe_hardware,
        time_epoch,
        time_ranking,
        time_reading,
        time_first_epoch_of_run,
        time_request,
        time_top_k,
        time_target_ranks,
    )
