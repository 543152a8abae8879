"""Opens the Optuna study of a directory, and recovers its journal after a crash or a full disk."""

import json
import os
import re
from collections.abc import Generator
from typing import Any, override

import filelock
import optuna
from etils import epath
from optuna.storages import journal

from nextitem_jax.config import Config
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, is_remote, open_atomic_writer
from nextitem_jax.runs.description import describe_run
from nextitem_jax.storage_format import (
    ADDED_SETTINGS,
    BEST_CONFIG_FILE,
    SEARCH_RANGE_FORMAT,
    STUDY_JOURNAL_FILE,
    STUDY_LOCK_FILE,
    STUDY_NAME,
    Json,
    drop_added_settings,
)
from nextitem_jax.studies.reports import resolve_report_path
from nextitem_jax.studies.search_space import SearchRange, Space

_RECORD_PREFIX = b'{"op_code":'  # Optuna starts each line of a journal with this


def encode_identity(data: Interactions, config: Config, space: Space) -> Json:
    """Returns the values that must be equal for a study to resume."""
    entries = []
    for name, domain in space.items():
        is_range = isinstance(domain, SearchRange)
        entries.append(f"{name!r}: {SEARCH_RANGE_FORMAT.format_map(vars(domain)) if is_range else repr(domain)}")
    identity = {
        "settings": drop_added_settings(config.to_dict()),  # stored first, for `read_stored_ties`
        "data": data.fingerprint,
        "space": "{" + ", ".join(entries) + "}",
    }
    feature_fingerprint = describe_run(data, config, None).feature_fingerprint
    return identity if feature_fingerprint is None else identity | {"event features": feature_fingerprint}


def read_stored_ties(workdir: PathLike | None) -> str | None:
    """Returns the `Splitting.ties` of the study in `workdir`, or None if it holds no study."""
    if workdir is None or is_remote(workdir) or not (as_path(workdir) / STUDY_JOURNAL_FILE).exists():
        return None
    studies = _open_storage(workdir).get_all_studies()
    identity = next((study.user_attrs for study in studies if study.study_name == STUDY_NAME), {})
    if not identity:
        return None
    return identity.get("settings", {}).get("splitting", {}).get("ties", ADDED_SETTINGS["splitting", "ties"])


def open_study(workdir: PathLike | None, identity: Json, pruner: optuna.pruners.BasePruner) -> optuna.Study:
    """Creates or resumes a study that maximizes its objective.

    Args:
        workdir: the study directory, or None to keep the study in memory.
        identity: the result of `encode_identity`.
        pruner: the pruner of its trials.

    Raises:
        UserError: if `workdir` is remote, holds another study, or holds a file that the study would replace.
    """
    storage = None if workdir is None else _open_storage(workdir)
    study = optuna.create_study(
        storage=storage, study_name=STUDY_NAME, direction="maximize", pruner=pruner, load_if_exists=True
    )
    stored_identity = study.user_attrs
    conflicting_keys = [key for key, value in identity.items() if stored_identity.get(key, value) != value]
    if conflicting_keys:
        raise UserError(
            f"{workdir} holds another study, with different {' and '.join(conflicting_keys)}: choose a new `workdir`."
        )
    for key, value in identity.items():
        if key not in stored_identity:
            study.set_user_attr(key, value)
    return study


def _open_storage(workdir: PathLike) -> journal.JournalStorage:
    if is_remote(workdir):
        raise UserError(f"`workdir` must be a local or mounted directory, which workers can lock, got {workdir}.")
    directory = as_path(workdir)
    journal_path = directory / STUDY_JOURNAL_FILE
    # The tune command writes this file at the end. Checking it now reports a conflict before any trial runs.
    resolve_report_path(directory, BEST_CONFIG_FILE)
    _check_is_journal(journal_path)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return journal.JournalStorage(_RecoveringJournalBackend(journal_path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{journal_path} is corrupt: restore it from a backup, or choose a new `workdir`.") from error


def _check_is_journal(path: epath.Path) -> None:
    """Raises if `path` exists and does not start as a journal does. Its first record may be incomplete."""
    if not path.exists():
        return
    with path.open("rb") as file:
        header = file.read(len(_RECORD_PREFIX))
    if not _RECORD_PREFIX.startswith(header):
        raise UserError(f"{path} is not the journal of a study: move it, or choose a new `workdir`.")


class _RecoveringJournalBackend(journal.JournalFileBackend):
    """A journal file that discards incomplete records, with a lock that cannot go stale.

    Optuna's backend appends to an incomplete last line, and then cannot parse the file. Its lock is a symbolic link,
    which outlives a killed process; the operating system releases this advisory lock.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._file_lock = filelock.FileLock(path.with_name(STUDY_LOCK_FILE))
        super().__init__(os.fspath(path), lock_obj=self._file_lock)  # type: ignore[arg-type]
        with self._file_lock:
            self._remove_embedded_fragments()

    @override
    def read_logs(self, log_number_from: int) -> Generator[dict[str, Any]]:
        with self._file_lock:  # another worker may be truncating the file
            records = list(super().read_logs(log_number_from))
        yield from records

    @override
    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._file_lock:
            self._truncate_incomplete_record()
            super().append_logs(logs)

    def _truncate_incomplete_record(self) -> None:
        with open(self._path, "r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            if file.read() in (b"", b"\n"):
                return
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)

    def _remove_embedded_fragments(self) -> None:
        """Removes each incomplete record that has a later one on the same line, as Optuna's own backend leaves it."""
        contents = self._path.read_bytes()
        repaired = re.sub(rb"(?m)^.+(?=" + re.escape(_RECORD_PREFIX) + rb")", b"", contents)
        if repaired != contents:
            with open_atomic_writer(self._path) as file:
                file.write(repaired)
