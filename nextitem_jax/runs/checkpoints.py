"""Orbax checkpoints. Each holds one snapshot: the train state, the best variables so far, and the progress."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from nextitem_jax.errors import UserError
from nextitem_jax.models.base import Variables
from nextitem_jax.storage_format import (
    ARRAY_PATH_SEPARATOR,
    BEST_VARIABLES_ITEM,
    CHECKSUMS_ITEM,
    OPTIMIZER_ITEM,
    PROGRESS_ITEM,
    PROGRESS_KEYS,
    TRAIN_STATE_KEYS,
    VARIABLES_ITEM,
    get_attribute_values,
    get_stored_fields,
)
from nextitem_jax.training.progress import TrainingProgress
from nextitem_jax.training.snapshots import Snapshot
from nextitem_jax.training.step import TrainState


class Checkpoints:
    """The numbered checkpoints of one run. Saving is atomic, and the previous checkpoint is kept meanwhile.

    Args:
        directory: the existing checkpoints directory.
        is_writer: whether this process saves. Only a writer deletes old or incomplete checkpoints.
    """

    def __init__(self, directory: epath.Path, *, is_writer: bool = False) -> None:
        self._directory = directory
        self._manager = _create_manager(directory, is_writer)

    @property
    def exists(self) -> bool:
        """Whether the directory holds a complete checkpoint."""
        return self._manager.latest_step() is not None

    def save_snapshot(self, snapshot: Snapshot) -> None:
        """Saves `snapshot` as the next checkpoint, with a checksum for each array."""
        trees = {
            VARIABLES_ITEM: snapshot.state.variables,
            OPTIMIZER_ITEM: get_stored_fields(snapshot.state, TRAIN_STATE_KEYS),
        }
        if _has_separate_best_variables(snapshot.progress):
            trees[BEST_VARIABLES_ITEM] = snapshot.best_variables or {}
        array_items = {name: _flatten_by_path(tree) for name, tree in jax.device_get(trees).items()}
        progress = get_stored_fields(snapshot.progress, PROGRESS_KEYS)
        checksums = {name: _compute_checksums(item) for name, item in (array_items | {PROGRESS_ITEM: progress}).items()}
        arguments: dict[str, Any] = {name: ocp.args.PyTreeSave(item) for name, item in array_items.items() if item}
        arguments[PROGRESS_ITEM] = ocp.args.JsonSave(progress)
        arguments[CHECKSUMS_ITEM] = ocp.args.JsonSave(checksums)
        next_step = (self._manager.latest_step() or 0) + 1
        try:
            self._manager.save(next_step, args=ocp.args.Composite(**arguments))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = str(error).partition(" [")[0][:200]
            raise UserError(
                f"Cannot save a checkpoint in {self._directory} ({cause}). Any earlier checkpoint is kept: "
                "check the free space and the permissions, then train again to resume."
            ) from error

    def delete_all_but_latest(self) -> None:
        """Deletes the older checkpoint, which is needed only while training can still fail."""
        for step in sorted(self._manager.all_steps())[:-1]:
            self._manager.delete(step)

    def restore_progress(self) -> TrainingProgress:
        """Returns the progress of the latest checkpoint."""
        stored = self._restore_item(PROGRESS_ITEM, ocp.args.JsonRestore())
        with self._translate_read_errors(PROGRESS_ITEM):
            return TrainingProgress(**get_attribute_values(stored, PROGRESS_KEYS))

    def restore_snapshot(self, state_shapes: TrainState) -> Snapshot:
        """Returns the latest snapshot as NumPy arrays. Its state must match `state_shapes`."""
        progress = self.restore_progress()
        variables = self._restore_tree(VARIABLES_ITEM, state_shapes.variables)
        stored_fields = self._restore_tree(OPTIMIZER_ITEM, get_stored_fields(state_shapes, TRAIN_STATE_KEYS))
        state = TrainState(variables, **get_attribute_values(stored_fields, TRAIN_STATE_KEYS))
        best_variables = None
        if _has_separate_best_variables(progress):
            best_variables = self._restore_tree(BEST_VARIABLES_ITEM, state_shapes.variables)
        elif progress.scheduled_validations:
            best_variables = jax.tree.map(np.copy, variables)  # the train step overwrites the state's buffers
        return Snapshot(progress, state, best_variables)

    def restore_selected_variables(self, shapes: Variables, *, check_param_shapes: bool) -> Variables:
        """Returns `Snapshot.selected_variables` of the latest checkpoint, without reading the rest.

        Args:
            shapes: the expected structure and shapes.
            check_param_shapes: false if the shapes of the "params" depend on the training events.
        """
        item_name = VARIABLES_ITEM if self.restore_progress().selects_latest_variables else BEST_VARIABLES_ITEM
        return self._restore_tree(item_name, shapes, check_param_shapes)

    def _restore_tree(self, item_name: str, shapes: Any, check_param_shapes: bool = True) -> Any:
        stored = self._restore_item(item_name, ocp.args.PyTreeRestore())
        expected = _flatten_by_path(shapes)
        for path in sorted(stored.keys() | expected.keys()):
            stored_shape = stored[path].shape if path in stored else None
            expected_shape = expected[path].shape if path in expected else None
            may_differ = not check_param_shapes and path.startswith(f"params{ARRAY_PATH_SEPARATOR}")
            if stored_shape != expected_shape and (not may_differ or None in (stored_shape, expected_shape)):
                raise UserError(
                    f"The checkpoint in {self._directory} does not match its model: {path} has shape {stored_shape}, "
                    f"expected {expected_shape}. Restore the run directory, or the model's code."
                )
        return jax.tree.unflatten(jax.tree.structure(shapes), [stored[path] for path in expected])

    def _restore_item(self, item_name: str, arguments: ocp.args.CheckpointArgs) -> Any:
        """Reads one item of the latest checkpoint, and verifies its checksums if it has any."""
        step = self._manager.latest_step()
        with self._translate_read_errors(item_name):
            item = self._manager.restore(step, args=ocp.args.Composite(**{item_name: arguments}))[item_name]
        if not (self._directory / str(step) / CHECKSUMS_ITEM).exists():
            return item
        with self._translate_read_errors(CHECKSUMS_ITEM):
            checksum_arguments = ocp.args.Composite(**{CHECKSUMS_ITEM: ocp.args.JsonRestore()})
            expected = self._manager.restore(step, args=checksum_arguments)[CHECKSUMS_ITEM][item_name]
        actual = _compute_checksums(item)
        corrupt_keys = [key for key in actual.keys() | expected.keys() if actual.get(key) != expected.get(key)]
        if corrupt_keys:
            raise self._make_corruption_error(item_name, f"{min(corrupt_keys)} does not match its checksum")
        return item

    @contextlib.contextmanager
    def _translate_read_errors(self, item_name: str) -> Iterator[None]:
        try:
            yield
        # Orbax reports a corrupt file with anything from KeyError to a bare Exception.
        except Exception as error:
            raise self._make_corruption_error(item_name, "it cannot be read") from error

    def _make_corruption_error(self, item_name: str, cause: str) -> UserError:
        *earlier_steps, latest_step = sorted(self._manager.all_steps())
        checkpoint_path = self._directory / str(latest_step)
        if earlier_steps:
            fix = f"delete {checkpoint_path} to resume from the previous checkpoint"
        else:
            fix = "restore it from a backup, or train into a new `workdir`"
        return UserError(f"The checkpoint {checkpoint_path / item_name} is corrupt ({cause}): {fix}.")


def _create_manager(directory: epath.Path, is_writer: bool) -> ocp.CheckpointManager:
    """Returns a synchronous manager that involves no other process."""
    single_process = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2 if is_writer else None,
        create=False,
        cleanup_tmp_directories=is_writer,
        # A synchronous save needs no copy of the state, and reports an error at once.
        enable_async_checkpointing=False,
        multiprocessing_options=single_process,
    )
    type_handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but Orbax logs a warning without it
    )
    handlers: dict[str, Any] = {}
    for name in (VARIABLES_ITEM, OPTIMIZER_ITEM, BEST_VARIABLES_ITEM):
        handlers[name] = ocp.PyTreeCheckpointHandler(
            type_handler_registry=type_handlers, multiprocessing_options=single_process
        )
    for name in (PROGRESS_ITEM, CHECKSUMS_ITEM):
        handlers[name] = ocp.JsonCheckpointHandler(multiprocessing_options=single_process)
    return ocp.CheckpointManager(directory, options=options, item_handlers=handlers)


def _has_separate_best_variables(progress: TrainingProgress) -> bool:
    """Returns whether the best scheduled variables differ from the latest, and so need an item of their own."""
    return progress.best_scheduled_epoch not in (None, progress.fractional_epoch)


def _flatten_by_path(tree: Any) -> dict[str, Any]:
    """Returns the leaves of `tree` by path, so that the format does not depend on the classes that hold them."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=ARRAY_PATH_SEPARATOR): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _compute_checksums(item: dict[str, Any]) -> dict[str, int]:
    """Returns the CRC-32 of each value of `item`: of an array's bytes, or else of its JSON encoding."""
    checksums = {}
    for key, value in item.items():
        if isinstance(value, np.ndarray):
            checksums[key] = zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)
        else:
            checksums[key] = zlib.crc32(json.dumps(value, sort_keys=True).encode())
    return checksums
