"""Resuming a run after an interrupt, a crash or a full disk; and the locks on a run directory."""

import errno
import json
import random
import re
import signal
import subprocess
import time

import pytest
from helpers import (
    assert_trees_equal,
    get_command_output,
    make_command_environment,
    make_command_line,
    make_quick_config,
    make_random_sequences,
    train,
)

import nextitem_jax as nx
from nextitem_jax.filesystem import as_path
from nextitem_jax.runs.locks import FencingTokenLock

pytestmark = pytest.mark.xdist_group("resuming")

SEQUENCES = make_random_sequences()
CONFIG = make_quick_config("attention-cnn", training={"epochs": 6, "validate_every": 2, "batch_size": 20})
SHORTEST_MINUTES = 1e-9  # an interval that has passed after every chunk


class SimulatedCrashError(Exception):
    pass


@pytest.fixture(autouse=True)
def use_several_chunks_per_epoch(monkeypatch):
    monkeypatch.setattr("nextitem_jax.data.chunks._POSITIONS_PER_CHUNK", 72)


def make_controls(from_epoch, callback, **options):
    """Returns controls that call `callback(controls)` after each chunk from `from_epoch` on."""

    def observe(progress):
        if progress.fractional_epoch >= from_epoch:
            callback(controls)

    controls = nx.Controls(observe=observe, **options)
    return controls


def simulate_crash(_controls):
    raise SimulatedCrashError


def drop_durations(metrics):
    return {name: value for name, value in metrics.items() if "seconds" not in name}


def assert_resumes_to_uninterrupted_result(workdir, min_start_epoch, max_start_epoch):
    epochs = []
    controls = nx.Controls(observe=lambda progress: epochs.append(progress.fractional_epoch))
    train(SEQUENCES, CONFIG, workdir, controls=controls)
    assert min_start_epoch <= epochs[0] <= max_start_epoch
    resumed = nx.Run.load(workdir)
    uninterrupted = train(SEQUENCES, CONFIG)
    assert_trees_equal(resumed.variables, uninterrupted.variables)
    assert drop_durations(resumed.metrics) == drop_durations(uninterrupted.metrics)
    log_rows = [json.loads(line) for line in (workdir / "log.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in log_rows] == [1, 2, 3, 4, 5, 6]
    assert [row["epoch"] for row in log_rows if "validation/hr@10" in row] == [2, 4, 6]


def start_train_command(*flags):
    return subprocess.Popen(
        make_command_line("train", *flags),
        env=make_command_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until(predicate, process):
    """Polls `predicate` while `process` runs. Fails if the process exits first."""
    while not predicate():
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


@pytest.mark.parametrize(("checkpoint_minutes", "start_epoch_range"), [(5, (2, 2)), (SHORTEST_MINUTES, (2.1, 2.9))])
def test_train_resumes_after_crash(tmp_path, checkpoint_minutes, start_epoch_range):
    controls = make_controls(2.1, simulate_crash, checkpoint_minutes=checkpoint_minutes)
    with pytest.raises(SimulatedCrashError):
        train(SEQUENCES, CONFIG, tmp_path, controls=controls)
    assert_resumes_to_uninterrupted_result(tmp_path, *start_epoch_range)


def test_train_resumes_after_interrupt_inside_epoch(tmp_path):
    with pytest.raises(nx.TrainingInterruptedError):
        train(SEQUENCES, CONFIG, tmp_path, controls=make_controls(3, lambda controls: controls.interrupt.set()))
    assert_resumes_to_uninterrupted_result(tmp_path, 3.1, 3.9)


def test_train_resumes_with_more_epochs(tmp_path):
    shorter_run = train(SEQUENCES, CONFIG.change(training={"epochs": 3}), tmp_path)
    assert [metrics["epoch"] for metrics in shorter_run.metrics["validations"]] == [2, 3]
    assert_trees_equal(nx.Run.load(tmp_path).variables, shorter_run.variables)
    assert_resumes_to_uninterrupted_result(tmp_path, 3, 3)


def test_train_resumes_after_time_limit(tmp_path):
    limited_run = train(SEQUENCES, CONFIG, tmp_path, controls=nx.Controls(max_minutes=SHORTEST_MINUTES))
    assert limited_run.metrics["stopped_by"] == "max_minutes"
    assert 0 < limited_run.metrics["best_epoch"] < 1
    result, _ = nx.Run.load(tmp_path).test()
    assert result.means() == limited_run.metrics["test"]
    assert_resumes_to_uninterrupted_result(tmp_path, 0.1, 0.9)


def test_train_resumes_from_previous_checkpoint_once_corrupt_one_is_removed(tmp_path):
    controls = make_controls(1, simulate_crash, checkpoint_minutes=SHORTEST_MINUTES)
    with pytest.raises(SimulatedCrashError):
        train(SEQUENCES, CONFIG, tmp_path, controls=controls)
    latest_path = max((tmp_path / "checkpoints").iterdir())
    for path in latest_path.glob("optimizer/**/d/*"):
        path.write_bytes(path.read_bytes()[:40])
    escaped_path = re.escape(str(latest_path))
    with pytest.raises(nx.UserError, match=f"{escaped_path}/optimizer is corrupt .*: delete {escaped_path} "):
        train(SEQUENCES, CONFIG, tmp_path)
    latest_path.rename(tmp_path / ".corrupt")
    assert_resumes_to_uninterrupted_result(tmp_path, 0.1, 0.9)


def test_train_resumes_after_full_disk(tmp_path, monkeypatch):
    def raise_no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        controls = make_controls(2, lambda _: patch.setattr(type(as_path(".")), "write_text", raise_no_space))
        with pytest.raises(nx.UserError, match=r"No space left.*free space"):
            train(SEQUENCES, CONFIG, tmp_path, controls=controls)
    assert_resumes_to_uninterrupted_result(tmp_path, 2, 2)


def test_local_lock_rejects_second_job(tmp_path):
    controls = make_controls(0, lambda _: train(SEQUENCES, CONFIG, tmp_path))
    with pytest.raises(nx.UserError, match="Another job"):
        train(SEQUENCES, CONFIG, tmp_path, controls=controls)


def test_fencing_token_lock_rejects_stale_writer(tmp_path):
    stale_lock = FencingTokenLock(as_path(tmp_path))
    current_lock = FencingTokenLock(as_path(tmp_path))
    current_lock.check_held()
    with pytest.raises(nx.UserError, match="newer job"):
        stale_lock.check_held()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_train_command_saves_and_exits_on_signal(tmp_path, signal_number):
    process = start_train_command(
        "--model=fmc", f"--workdir={tmp_path}", "--epochs=9999", "--gin_bindings=Training.validate_every=999"
    )
    next(line for line in process.stderr if "Training into" in line)
    process.send_signal(signal_number)
    stdout, stderr = process.communicate(timeout=120)
    assert stdout == ""
    assert stderr == "Interrupted, and saved: repeat the command to resume.\n"
    assert process.returncode == 128 + signal_number
    assert nx.Run.load(tmp_path).metrics == {}


@pytest.mark.slow
def test_train_command_is_bit_identical_after_twenty_kills(tmp_path):
    flags = ["--model=atm", "--epochs=120", "--checkpoint_minutes=1e-9", "--gin_bindings=Training.patience=999"]
    killed_flags = [*flags, f"--workdir={tmp_path / 'killed'}"]
    checkpoints_path = tmp_path / "killed" / "checkpoints"
    rng = random.Random(0)

    def is_saving():
        return any(checkpoints_path.glob("*tmp*"))

    def start_and_kill(wait_for_save):
        previous_paths = set(checkpoints_path.glob("*"))
        process = start_train_command(*killed_flags)
        wait_until(lambda: set(checkpoints_path.glob("*")) - previous_paths, process)
        time.sleep(rng.uniform(0, 1))
        if wait_for_save:
            wait_until(is_saving, process)
        assert process.poll() is None
        process.kill()
        process.communicate()

    interrupted_save_count = 0
    for attempt in range(20):
        start_and_kill(wait_for_save=attempt % 2 == 1)
        interrupted_save_count += is_saving()
    assert interrupted_save_count >= 3
    get_command_output("train", *killed_flags)
    get_command_output("train", *flags, f"--workdir={tmp_path / 'uninterrupted'}")
    killed = nx.Run.load(tmp_path / "killed")
    uninterrupted = nx.Run.load(tmp_path / "uninterrupted")
    assert_trees_equal(killed.variables, uninterrupted.variables)
    for key in ("test", "losses", "validations"):
        assert killed.metrics[key] == uninterrupted.metrics[key]
