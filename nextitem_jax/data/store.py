"""The event store: a dataset as a directory of arrays, which are memory-mapped instead of loaded."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from etils import epath

from nextitem_jax import storage_format
from nextitem_jax.data.histories import Histories
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.read_options import Columns, Filters
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import (
    PathLike,
    as_path,
    encode_json,
    find_unexpected_entry,
    is_remote,
    make_overwrite_error,
    open_atomic_writer,
    read_json,
)

_CORRUPTION_ERRORS = (OSError, EOFError, ValueError, KeyError, TypeError)


def is_store(directory: epath.Path) -> bool:
    """Returns whether `directory` holds a complete event store."""
    return directory.is_dir() and (directory / storage_format.STORE_MANIFEST_FILE).exists()


def save_interactions(data: Interactions, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes a dataset as an event store, which `read_interactions` opens.

    Every file is written before any is moved into position, so a full disk leaves an earlier store intact.

    Args:
        data: the dataset.
        path: the output directory.
        overwrite: whether to write into a directory that holds anything other than a complete or partial store of
            `data`. Files with other names than the store's are never changed.
    """
    directory = as_path(path)
    arrays = _get_stored_arrays(data)
    contents = {f"{name}.npy": array for name, array in arrays.items()}
    contents[storage_format.USER_IDS_FILE] = data.user_ids
    contents[storage_format.ITEM_IDS_FILE] = data.item_ids
    if not overwrite:
        _check_replaceable(directory, data, contents)
    manifest = storage_format.StoreManifest(
        arrays=list(arrays),
        fingerprint=data.fingerprint,
        feature_fingerprint=data.feature_fingerprint,
        source=data.source,
        dropped=dict(data.dropped),
        positional_user_ids=data.has_positional_user_ids,
        columns=None if data.columns is None else dataclasses.asdict(data.columns),
        filters=None if data.filters is None else dataclasses.asdict(data.filters),
        event_type_names=list(data.event_type_names),
        ties=data.ties,
    )
    directory.mkdir(parents=True, exist_ok=True)
    # The writers close in reverse order, so a new directory that has a manifest is complete.
    with contextlib.ExitStack() as stack:
        manifest_file = stack.enter_context(open_atomic_writer(directory / storage_format.STORE_MANIFEST_FILE))
        manifest_file.write(encode_json(storage_format.encode_store_manifest(manifest)))
        manifest_file.flush()
        for name, values in contents.items():
            _write_values(stack.enter_context(open_atomic_writer(directory / name)), values)


def read_store_manifest(directory: epath.Path) -> storage_format.StoreManifest:
    """Returns the manifest of the event store in `directory`, in the current format. It reads no event."""
    path = directory / storage_format.STORE_MANIFEST_FILE
    return storage_format.upgrade_store_manifest(read_json(path), path)


def load_interactions(path: PathLike) -> Interactions:
    """Opens the event store in the directory `path`, and verifies its fingerprint."""
    directory = as_path(path)
    corruption_error = UserError(f"The event store {directory} is missing or corrupt: restore it from a backup.")
    try:
        manifest = read_store_manifest(directory)
        data = _load_files(directory, manifest)
        is_intact = _describes_data(manifest, data)
    except UserError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise corruption_error from error
    if not is_intact:
        raise corruption_error
    return data


def save_array(path: epath.Path, array: np.ndarray) -> None:
    """Writes `array` atomically as a `.npy` file."""
    with open_atomic_writer(path) as file:
        np.save(file, array)


def load_array(path: epath.Path) -> np.ndarray:
    """Opens a `.npy` file, memory-mapped if it is local."""
    if not is_remote(path):
        return np.asarray(np.load(path, mmap_mode="r"))
    with path.open("rb") as file:
        return np.load(file)


def _get_stored_arrays(data: Interactions) -> dict[str, np.ndarray]:
    arrays = storage_format.get_stored_fields(data.histories, storage_format.HISTORIES_KEYS)
    arrays[storage_format.SPLIT_OFFSETS_ARRAY] = data.split_offsets
    for name, values in data.histories.event_features.items():
        arrays[storage_format.EVENT_FEATURE_ARRAY_PREFIX + name] = values
    if data.filtered_events is not None:
        for name, array in storage_format.get_stored_fields(
            data.filtered_events, storage_format.HISTORIES_KEYS
        ).items():
            arrays[storage_format.FILTERED_EVENTS_ARRAY_PREFIX + name] = array
    return {name: array for name, array in arrays.items() if array is not None}


def _load_files(directory: epath.Path, manifest: storage_format.StoreManifest) -> Interactions:
    arrays = {name: load_array(directory / f"{name}.npy") for name in manifest["arrays"]}
    event_features = _select_by_prefix(arrays, storage_format.EVENT_FEATURE_ARRAY_PREFIX)
    filtered_arrays = _select_by_prefix(arrays, storage_format.FILTERED_EVENTS_ARRAY_PREFIX)
    return Interactions(
        histories=dataclasses.replace(_make_histories(arrays), event_features=event_features),
        user_ids=_load_ids(directory / storage_format.USER_IDS_FILE),
        item_ids=_load_ids(directory / storage_format.ITEM_IDS_FILE),
        source=manifest["source"],
        dropped=manifest["dropped"],
        split_offsets=arrays.get(storage_format.SPLIT_OFFSETS_ARRAY),
        has_positional_user_ids=manifest["positional_user_ids"],
        columns=None if manifest["columns"] is None else Columns(**manifest["columns"]),
        filters=None if manifest["filters"] is None else Filters(**manifest["filters"]),
        event_type_names=tuple(manifest["event_type_names"]),
        filtered_events=_make_histories(filtered_arrays) if filtered_arrays else None,
        ties=manifest["ties"],
    )


def _select_by_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _make_histories(arrays: Mapping[str, np.ndarray]) -> Histories:
    return Histories(**storage_format.get_attribute_values(arrays, storage_format.HISTORIES_KEYS))


def _check_replaceable(
    directory: epath.Path, data: Interactions, contents: Mapping[str, np.ndarray | pa.Array]
) -> None:
    """Raises unless writing `contents`, by file name, destroys nothing."""
    if is_store(directory):
        if not _holds_data(directory, data):
            raise make_overwrite_error(directory, "an event store of the same dataset")
        return
    unexpected_entry = find_unexpected_entry(directory, contents)
    if unexpected_entry is not None:
        raise make_overwrite_error(unexpected_entry, "part of this event store")
    for name, values in contents.items():
        if (directory / name).exists() and not _has_values(directory / name, values):
            raise make_overwrite_error(directory / name, "part of this event store")


def _describes_data(manifest: storage_format.StoreManifest, data: Interactions) -> bool:
    return manifest["fingerprint"] == data.fingerprint and manifest["feature_fingerprint"] == data.feature_fingerprint


def _holds_data(directory: epath.Path, data: Interactions) -> bool:
    try:
        return _describes_data(read_store_manifest(directory), data)
    except _CORRUPTION_ERRORS:
        return False


def _has_values(path: epath.Path, values: np.ndarray | pa.Array) -> bool:
    try:
        if isinstance(values, np.ndarray):
            return np.array_equal(load_array(path), values)
        return _load_ids(path).equals(values)
    except _CORRUPTION_ERRORS:
        return False


def _write_values(file: IO[bytes], values: np.ndarray | pa.Array) -> None:
    if isinstance(values, np.ndarray):
        np.save(file, values)
    else:
        pyarrow.parquet.write_table(pa.table({storage_format.ID_COLUMN: values}), file)
    file.flush()  # so that a full disk is reported before any file is replaced


def _load_ids(path: epath.Path) -> pa.Array:
    table = pyarrow.parquet.ParquetFile(pa.BufferReader(path.read_bytes())).read()
    return table[storage_format.ID_COLUMN].combine_chunks()
