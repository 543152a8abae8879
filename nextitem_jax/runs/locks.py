"""Locks that keep two jobs from writing one run directory."""

import uuid

import filelock
from etils import epath

from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import is_remote
from nextitem_jax.storage_format import LOCK_FILE


class LocalLock:
    """An advisory file lock, which rejects a second job. The operating system releases it if its holder is killed."""

    def __init__(self, directory: epath.Path) -> None:
        self._lock = filelock.FileLock(str(directory / LOCK_FILE), timeout=0)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another job is training into {directory}: wait for it, or choose a new `workdir`."
            ) from None

    def check_held(self) -> None:
        """Does nothing, because no other process can take this lock."""

    def release(self) -> None:
        """Releases the lock."""
        self._lock.release()


class FencingTokenLock:
    """A lock for object storage, which has no file locks: the newest job overwrites a token, and older jobs stop.

    A preempted job could not release an exclusive lock, so its successor must be able to take over.
    """

    def __init__(self, directory: epath.Path) -> None:
        self._path = directory / LOCK_FILE
        self._token = uuid.uuid4().hex
        self._path.write_text(self._token)

    def check_held(self) -> None:
        """Raises a `UserError` if a newer job has overwritten the token."""
        if self._path.read_text() != self._token:
            raise UserError(f"A newer job has taken over {self._path.parent}, so this job stops.")

    def release(self) -> None:
        """Does nothing, because the next job overwrites the token."""


def acquire_lock(directory: epath.Path) -> LocalLock | FencingTokenLock:
    """Locks a run directory. Call the result's `check_held` before each write."""
    return FencingTokenLock(directory) if is_remote(directory) else LocalLock(directory)
