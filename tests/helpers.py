"""Small datasets, small models, and shortcuts for training and for running commands."""

import contextlib
import dataclasses
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

import nextitem_jax as nx

ROOT = pathlib.Path(__file__).parents[1]
PUBLIC_DATA = ROOT.parent / "shared" / "data"
requires_public_data = pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public datasets are not available")

_SMALL_SIZES = {"width": 16, "max_length": 12, "blocks": 1, "depth": 1, "hidden": 16}
_AUTO_SETTINGS = {"prior": 0.28, "dropout": 0.5}  # without data, these would stay None


def make_small_model(name, **settings):
    """Returns a registered model that is small enough to compile and train quickly."""
    model_class = nx.MODELS[name]
    defaults = {
        setting: size
        for setting, size in _SMALL_SIZES.items()
        if hasattr(model_class, setting) and isinstance(getattr(model_class, setting), int | None)
    }
    if name == "auto":
        defaults |= _AUTO_SETTINGS
    return model_class(**(defaults | settings))


def make_random_sequences(users=30, items=40, shortest=3, longest=12, seed=0):
    """Returns one list of distinct item IDs per user, with a length from `shortest` to `longest`."""
    rng = np.random.default_rng(seed)
    return [rng.permutation(items)[: rng.integers(shortest, longest + 1)].tolist() for _ in range(users)]


def make_quick_config(name="transrec", **changes):
    """Returns the config of a small model that trains for two epochs, with `changes` applied."""
    schedule = {"epochs": 2, "validate_every": 1, "batch_size": 100}
    return nx.Config.for_model(make_small_model(name), training=schedule).change(**changes)


def train(data, config, workdir=None, devices=1, *, controls=None, evaluate_baselines=False, **options):
    """Calls `nextitem_jax.train` on a dataset or on lists of item IDs, with `devices` as a device count.

    `evaluate_baselines` overrides that field of `controls`, because the baselines cost several compilations.
    """
    if not isinstance(data, nx.Interactions):
        data = nx.Interactions.from_sequences(data)
    controls = dataclasses.replace(controls or nx.Controls(), evaluate_baselines=evaluate_baselines)
    return nx.train(data, config, workdir, controls=controls, devices=jax.devices()[:devices], **options)


def get_item_sequences(data):
    """Returns the item IDs of each history of `data`, by user ID."""
    item_ids = data.item_ids.to_pylist()
    sequences = np.split(data.histories.items, data.histories.offsets[1:-1])
    return {
        user_id: [item_ids[item - 1] for item in items]
        for user_id, items in zip(data.user_ids.to_pylist(), sequences, strict=True)
    }


def read_directory_contents(directory):
    """Returns the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_trees_close(actual, expected, rtol=1e-4, atol=1e-6):
    jax.tree.map(lambda *leaves: np.testing.assert_allclose(*leaves, rtol, atol), actual, expected)


def make_command_line(name, *flags):
    return [sys.executable, "-m", f"experiments.{name}", *map(str, flags)]


def make_command_environment():
    return os.environ | {"PYTHONPATH": str(ROOT)}


def run_command(name, *flags):
    """Runs a command in a new process, in the working directory."""
    return subprocess.run(
        make_command_line(name, *flags), env=make_command_environment(), capture_output=True, text=True
    )


def get_command_output(name, *flags):
    """Runs a command that must succeed, and returns its standard output."""
    result = run_command(name, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextlib.contextmanager
def record_compilations():
    """Yields a list that collects the name of each function that is compiled, or loaded from the disk cache."""
    function_names = []

    def record_event(event, _duration, fun_name="", **_metadata):
        if event.endswith("backend_compile_duration"):
            function_names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield function_names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
