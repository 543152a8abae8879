"""Local and `gs://` paths, and atomic file writes."""

import contextlib
import json
import os
import signal
import stat
import threading
from collections.abc import Collection, Iterator
from typing import IO, Any

from etils import epath

from nextitem_jax.errors import UserError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
SIGNAL_EXIT_STATUS_BASE = 128  # a shell reports death by signal N as the status 128 + N

_partial_paths: set[epath.Path] = set()  # the temporary files of the open atomic writers


def is_remote(path: PathLike) -> bool:
    """Returns whether `path` is a URL, such as `gs://bucket/name`."""
    return "://" in os.fspath(path)


def as_path(path: PathLike) -> epath.Path:
    """Returns `path` as an absolute path, which Orbax requires, with symbolic links resolved."""
    return epath.Path(path if is_remote(path) else os.path.realpath(os.path.expanduser(path)))


@contextlib.contextmanager
def open_atomic_writer(target: PathLike) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `target` when the block ends without an exception.

    Args:
        target: the file to write. If it exists, it keeps its permissions.

    Yields:
        A binary file. An exception or a SIGTERM deletes it, and leaves `target` unchanged.
    """
    path = as_path(target)
    replaces_local_file = not is_remote(path) and path.exists()
    if replaces_local_file and not os.path.isfile(path):
        raise UserError(f"{path} is not a regular file: give the path of a file to write.")
    partial_path = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    with _delete_on_exit(partial_path):
        with partial_path.open("wb") as file:
            if replaces_local_file:
                _copy_permissions(path, partial_path)  # before any content is readable
            yield file
        partial_path.replace(path)


def find_unexpected_entry(directory: epath.Path, expected_names: Collection[str] = ()) -> epath.Path | None:
    """Returns an entry of `directory` that is not expected, hidden or a partial file, or else None."""
    if not directory.exists():
        return None
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory: choose a new path.")
    for entry in sorted(directory.iterdir()):
        if entry.name not in expected_names and not entry.name.startswith(".") and entry.suffix != PARTIAL_SUFFIX:
            return entry
    return None


def check_directory_empty(directory: epath.Path, detail: str = "") -> None:
    """Raises a `UserError` unless `directory` is missing or empty. `detail` extends the cause in the message."""
    if find_unexpected_entry(directory) is not None:
        raise UserError(f"{directory} is not an empty directory{detail}: choose a new one.")


def make_overwrite_error(path: PathLike, expected_content: str) -> UserError:
    """Returns the error for an existing `path` that is not `expected_content`, such as "an earlier export"."""
    return UserError(f"{path} exists and is not {expected_content}: choose another path, or pass `overwrite=True`.")


def write_json(path: PathLike, value: Any) -> None:
    """Writes `value` atomically as JSON."""
    with open_atomic_writer(path) as file:
        file.write(encode_json(value))


def encode_json(value: Any) -> bytes:
    """Returns the contents of the file that `write_json` writes."""
    return json.dumps(value, indent=1).encode() + b"\n"


def read_json(path: epath.Path) -> Any:
    """Returns the value in a JSON file. Invalid JSON raises a `UserError`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is corrupt: restore it from a backup.") from None


def _copy_permissions(source: epath.Path, target: epath.Path) -> None:
    source_status = os.stat(source)
    # Only root may change a file's owner, and only a member of a group may assign that group.
    with contextlib.suppress(OSError):
        os.chown(target, -1, source_status.st_gid)
        os.chown(target, source_status.st_uid, -1)
    if os.stat(target).st_mode != source_status.st_mode:  # some mounts have one fixed mode and reject chmod
        os.chmod(target, stat.S_IMODE(source_status.st_mode))


@contextlib.contextmanager
def _delete_on_exit(path: epath.Path) -> Iterator[None]:
    """Deletes `path` when the block ends, or when SIGTERM ends the process, which runs no `finally` clause."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    # An existing handler belongs to the application, or to an enclosing writer.
    installs_handler = is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    _partial_paths.add(path)
    if installs_handler:
        signal.signal(signal.SIGTERM, _delete_partial_files_and_terminate)
    try:
        yield
    finally:
        try:
            path.unlink(missing_ok=True)
        finally:
            _partial_paths.discard(path)
            if installs_handler:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _delete_partial_files_and_terminate(signal_number: int, _frame: object) -> None:
    for path in list(_partial_paths):
        with contextlib.suppress(OSError):
            path.unlink()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(SIGNAL_EXIT_STATUS_BASE + signal_number)  # process 1 of a container ignores the default action
