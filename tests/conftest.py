"""Configures JAX for the test suite: four CPU devices, and a compilation cache that subprocesses share.

With NEXTITEM_TEST_PLATFORM=cuda, the tests run on the GPUs instead.
"""

import os
import tempfile

import pytest

# These are set in the environment before JAX starts, so that subprocesses inherit them. Compilation takes most of the
# suite's time, and the tests of one model compile the same programs.
_CACHE_DIRECTORY = tempfile.TemporaryDirectory(prefix="nextitem-tests-")
_PLATFORM = os.environ.get("NEXTITEM_TEST_PLATFORM", "cpu")
os.environ["JAX_PLATFORMS"] = _PLATFORM if _PLATFORM == "cpu" else f"{_PLATFORM},cpu"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _CACHE_DIRECTORY.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
if _PLATFORM == "cpu":
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
else:
    # The tests compare with float32 references, and expect equal bits from equal runs.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax  # noqa: E402

from nextitem_jax.devices import limit_compilation_cache  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)


def pytest_unconfigure():
    _CACHE_DIRECTORY.cleanup()


@pytest.fixture(autouse=True)
def limit_compiled_programs():
    """Keeps the compiled programs of all tests under the process's limit on memory mappings."""
    limit_compilation_cache()


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Makes `tmp_path` the working directory, and returns it."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
