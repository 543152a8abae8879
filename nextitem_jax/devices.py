"""Data parallelism over devices. A `devices` argument always holds the devices of all processes, in process order."""

import collections
import functools
import gc
import itertools
import pathlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

DEVICE_AXIS = "devices"
Devices = tuple[jax.Device, ...]

_MAX_PENDING_CALLS = 2  # enough to keep the devices busy while the host prepares the next blocks
_MAX_MEMORY_MAPPINGS = 30_000  # Linux allows a process 65,530


def select_devices(devices: Sequence[jax.Device] | None) -> Devices:
    """Returns `devices`, by default all, sorted by process."""
    return tuple(sorted(devices or jax.devices(), key=lambda device: device.process_index))


def get_local_device_slice(devices: Devices) -> slice:
    """Returns the slice of `devices` that belongs to this process."""
    local_indices = [index for index, device in enumerate(devices) if device.process_index == jax.process_index()]
    return slice(min(local_indices), max(local_indices) + 1)


def replicate(tree: Any, devices: Devices) -> Any:
    """Returns `tree` on every local device, with the sharding that `pmap` returns. Any other would recompile a step."""
    sharding = _get_local_sharding(devices)
    is_replicated = all(getattr(leaf, "sharding", None) == sharding for leaf in jax.tree.leaves(tree))
    return tree if is_replicated else jax.device_put(tree, sharding)


def shard(tree: Any, devices: Devices) -> Any:
    """Returns `tree`, whose arrays are `[local devices, ...]`, with one slice on each local device."""
    return jax.device_put(tree, _get_local_sharding(devices, DEVICE_AXIS))


def map_blocks(
    function: Callable[..., Any], shared: Any, blocks: Iterable[Any], devices: Devices, **static: Hashable
) -> Iterator[Any]:
    """Applies a function to each block, with the blocks assigned to devices round-robin.

    Every process must pass the same blocks, and receives every result.

    Args:
        function: called as `function(shared, block, **static)`, at the highest matmul precision.
        shared: a pytree that is replicated on all devices.
        blocks: pytrees with equal shapes.
        devices: the devices to use.
        **static: compile-time arguments of `function`.

    Yields:
        The result for each block in order, as NumPy arrays.
    """
    parallel_function = _parallelize_function(function, devices, **static)
    shared = replicate(shared, devices)
    pending_calls: collections.deque[tuple[Any, int]] = collections.deque()
    for group in itertools.batched(blocks, len(devices), strict=False):
        results = parallel_function(shared, _shard_blocks(group, devices))
        pending_calls.append((results, len(group)))
        if len(pending_calls) > _MAX_PENDING_CALLS:
            yield from _unstack_results(*pending_calls.popleft())
    for results, block_count in pending_calls:
        yield from _unstack_results(results, block_count)


def sum_over_devices(tree: Any) -> Any:
    """Returns the `psum` of `tree` over `DEVICE_AXIS`. On one device it skips the call, which would copy each array."""
    if jax.lax.axis_size(DEVICE_AXIS) == 1:
        return tree
    return jax.lax.psum(tree, DEVICE_AXIS)


def gather_from_devices(tree: Any) -> Any:
    """Returns the `all_gather` of `tree` over `DEVICE_AXIS`, as arrays `[devices, ...]`, with no copy on one device."""
    if jax.lax.axis_size(DEVICE_AXIS) == 1:
        return jax.tree.map(lambda leaf: leaf[None], tree)
    return jax.lax.all_gather(tree, DEVICE_AXIS)


def limit_compilation_cache() -> None:
    """Clears JAX's in-memory caches if the process has too many memory mappings.

    Call it between runs, since each compiled program holds hundreds of mappings.
    """
    mappings_path = pathlib.Path("/proc/self/maps")
    if mappings_path.exists() and mappings_path.read_bytes().count(b"\n") > _MAX_MEMORY_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@functools.cache
def _get_local_sharding(devices: Devices, *axes: str) -> jax.NamedSharding:
    local_devices = devices[get_local_device_slice(devices)]
    mesh = jax.sharding.Mesh(np.array(local_devices), (DEVICE_AXIS,))
    return jax.NamedSharding(mesh, jax.P(*axes))


@functools.lru_cache(maxsize=64)
def _parallelize_function(
    function: Callable[..., Any], devices: Devices, **static: Hashable
) -> Callable[[Any, Any], Any]:
    @jax.default_matmul_precision("highest")
    def on_device(shared: Any, block: Any) -> Any:
        return gather_from_devices(function(shared, block, **static))

    return jax.pmap(on_device, DEVICE_AXIS, in_axes=(None, 0), out_axes=None, devices=devices)


def _shard_blocks(blocks: tuple[Any, ...], devices: Devices) -> Any:
    """Puts one block on each device. Surplus devices repeat the last block."""
    padded_blocks = blocks + blocks[-1:] * (len(devices) - len(blocks))
    local_blocks = padded_blocks[get_local_device_slice(devices)]
    return shard(jax.tree.map(lambda *leaves: np.stack(leaves), *local_blocks), devices)


def _unstack_results(results: Any, block_count: int) -> Iterator[Any]:
    leaves, structure = jax.tree.flatten(jax.device_get(results))
    for index in range(block_count):
        yield jax.tree.unflatten(structure, [leaf[index] for leaf in leaves])
