"""Several devices, several hosts, accelerators and large datasets."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_trees_close,
    make_command_environment,
    make_command_line,
    make_quick_config,
    make_random_sequences,
    make_small_model,
    record_compilations,
    train,
)

import nextitem_jax as nx
from nextitem_jax import model_checks
from nextitem_jax.devices import DEVICE_AXIS
from nextitem_jax.inference.scorers import ModelScorer
from nextitem_jax.ranking import ranks, tiles, top_items
from nextitem_jax.training.job_factory import create_job
from nextitem_jax.training.objective import make_training_sampler

SEQUENCES = make_random_sequences()
# Seven users do not divide evenly among two or four devices.
UNEVEN_SEQUENCES = make_random_sequences(users=7, items=60, shortest=6, longest=30)

HOST_PROGRAM = """
import sys
import jax

address, process_id, directory, *model_names = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(process_id), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
from test_devices import train_one_sgd_step

for name in model_names:
    train_one_sgd_step(name, 4, f"{directory}/{process_id}/{name}")
"""


def train_one_sgd_step(model_name, device_count, workdir=None):
    """Trains with learning rate 1, so that the weights differ wherever the gradients do."""
    optimizer = {} if model_name == "markov" else {"name": "sgd", "learning_rate": 1.0}
    config = make_quick_config(model_name, optimizer=optimizer, training={"epochs": 1, "batch_size": 999})
    return train(UNEVEN_SEQUENCES, config, workdir, device_count)


def find_free_loopback_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        host, port = listener.getsockname()
    return f"{host}:{port}"


def run_on_two_hosts(make_arguments):
    """Runs `make_arguments(address, process_id)` in two processes with two devices each, which must both succeed."""
    address = find_free_loopback_address()
    environment = make_command_environment() | {"JAX_NUM_CPU_DEVICES": "2"}
    environment["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests'}"
    del environment["JAX_COMPILATION_CACHE_DIR"]
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(make_arguments(address, process_id), **options) for process_id in range(2)]
    results = []
    try:
        for process in processes:
            stdout, stderr = process.communicate(timeout=400)
            results.append(subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr))
    finally:
        for process in processes:
            process.kill()
    assert [result.returncode for result in results] == [0, 0], [result.stderr for result in results]
    return results


def assert_lowers_for_accelerators(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)
    assert exported.platforms == ("cuda", "tpu")


@pytest.mark.parametrize(
    "model_names",
    [["atm", "attention-cnn"], pytest.param(["gru4rec", "caser", "fpmc", "markov"], marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_train_agrees_on_one_device_four_devices_and_two_hosts(tmp_path, model_names):
    run_on_two_hosts(
        lambda address, process_id: [
            sys.executable,
            "-c",
            HOST_PROGRAM,
            address,
            str(process_id),
            tmp_path,
            *model_names,
        ]
    )
    assert not (tmp_path / "1").exists()
    for name in model_names:
        expected = train_one_sgd_step(name, 1)
        for run in (train_one_sgd_step(name, 4), nx.Run.load(tmp_path / "0" / name)):
            assert_trees_close(run.variables, expected.variables, rtol=1e-3, atol=1e-5)
            assert run.metrics["protocol"]["users"] == len(UNEVEN_SEQUENCES)
            for key in ("test", "validation", "losses"):
                assert run.metrics[key] == pytest.approx(expected.metrics[key], rel=1e-5)


def test_train_command_on_two_hosts_resumes_run_from_one_host(tmp_path):
    data = nx.demo_data()
    config = nx.Config.for_model("fmc", training={"epochs": 5})
    train(data, config, tmp_path)
    flags = ["--model=fmc", "--epochs=7", f"--workdir={tmp_path}", "--num_processes=2"]
    primary, secondary = run_on_two_hosts(
        lambda address, process_id: make_command_line(
            "train", *flags, f"--coordinator={address}", f"--process_id={process_id}"
        )
    )
    assert "from epoch 5" in primary.stderr
    assert "Saved in" in primary.stdout
    assert "Saved in" not in secondary.stdout
    expected_losses = train(data, config.change(training={"epochs": 7})).metrics["losses"]
    assert json.loads((tmp_path / "metrics.json").read_text())["losses"] == pytest.approx(expected_losses, rel=1e-4)


@pytest.mark.parametrize("name", [name for name, model_class in nx.MODELS.items() if model_class.is_gradient_trained])
def test_train_step_lowers_for_gpu_and_tpu(name):
    split = nx.leave_one_out(nx.Interactions.from_sequences(UNEVEN_SEQUENCES))
    job = create_job(split, make_quick_config(name), jax.devices()[:1])
    run_chunk = jax.vmap(job.trainer.run_chunk, in_axes=(None, None, 0), axis_name=DEVICE_AXIS)
    sampler = make_training_sampler(split, job.config.loss, exclude_seen=True)
    assert_lowers_for_accelerators(run_chunk, jax.eval_shape(job.trainer.init, 0), sampler, job.chunks[0])


@pytest.mark.parametrize("name", nx.MODELS)
def test_ranking_kernels_lower_for_gpu_and_tpu(name):
    model, variables, histories = model_checks.make_example_inputs(make_small_model(name))
    row = nx.training_rows(histories, regime=model.regime, max_history=model.max_history).batch(np.array(0))
    query_count = len(row.items)
    tiling = tiles.Tiling(model.num_items, query_count, query_count)
    excluded = next(tiles.iterate_excluded_cells(None, query_count, tiling))

    def run_kernels(variables, excluded, item_order, tile_range):
        scorer = ModelScorer(model, variables)
        queries = model.apply(variables, row, method="encode")
        thresholds = np.zeros(query_count, np.float32)
        return (
            ranks._rank_block((scorer, item_order), ((queries, row.targets, thresholds), excluded, tile_range), tiling),
            top_items._find_block_top_items((scorer, None), (queries, excluded), tiling, 3),
        )

    assert_lowers_for_accelerators(run_kernels, variables, excluded, np.arange(1, model.num_items + 1), np.arange(2))


@pytest.mark.parametrize("negatives", [0, 5])
def test_train_makes_no_implicit_transfer_and_compiles_each_function_once(tmp_path, negatives):
    unique_width = 6 + negatives  # no other test has compiled these programs
    config = make_quick_config(
        "atm", model={"width": unique_width}, training={"epochs": 3}, evaluation={"negatives": negatives}
    )
    with jax.transfer_guard("disallow"), record_compilations() as function_names:
        train(make_random_sequences(users=31), config, tmp_path, devices=4)
    # Initialization, the step, encoding and ranking. Candidate sampling has other shapes for validation and test.
    assert len([name for name in function_names if name != "_sample_candidates"]) == 4


@pytest.mark.parametrize("name", ["atm", "attention-lstm"])
def test_bfloat16_compute_keeps_float32_weights_and_nearly_equal_losses(name):
    float32_run = train(SEQUENCES, make_quick_config(name, training={"compute": "float32"}))
    bfloat16_run = train(SEQUENCES, make_quick_config(name, training={"compute": "bfloat16"}))
    assert {leaf.dtype for leaf in jax.tree.leaves(bfloat16_run.variables)} == {np.dtype("float32")}
    assert bfloat16_run.metrics["losses"] == pytest.approx(float32_run.metrics["losses"], rel=0.02)
    assert bfloat16_run.metrics["losses"] != float32_run.metrics["losses"]


def test_validation_sample_is_labeled_and_test_ranks_every_user():
    metrics = train(SEQUENCES, make_quick_config("popular", evaluation={"validation_users": 10})).metrics
    assert metrics["validated_on"] == {"users": 10, "is_sample": True}
    assert metrics["protocol"]["users"] == len(SEQUENCES)


@pytest.mark.parametrize("negatives", [0, 5])
def test_train_gives_same_metrics_when_data_is_read_in_blocks(monkeypatch, negatives):
    config = make_quick_config(evaluation={"negatives": negatives})
    expected = train(SEQUENCES, config).metrics
    monkeypatch.setattr("nextitem_jax.data.histories._EVENTS_PER_BLOCK", 16)
    monkeypatch.setattr("nextitem_jax.evaluation.evaluator._TARGETS_PER_GROUP", 15)
    actual = train(SEQUENCES, config).metrics
    for key in ("test", "validations", "losses", "protocol"):
        assert actual[key] == expected[key]


def test_train_writes_profiler_trace_and_tensorboard_scalars(tmp_path):
    train(SEQUENCES, make_quick_config(), tmp_path / "run", controls=nx.Controls(profile=str(tmp_path / "trace")))
    trace_path = next((tmp_path / "trace").rglob("*.xplane.pb"))
    summary_path = next((tmp_path / "run" / "tensorboard").iterdir())
    assert b"run_chunk" in trace_path.read_bytes()
    assert summary_path.read_bytes().count(b"validation/hr_at_10") == 2
