"""The checks, made before any work, that keep a command's output from destroying a file."""

import glob
import os
import pathlib
import re
import zlib
from collections.abc import Callable, Iterator, Sequence

from absl import flags
from etils import epath

import nextitem_jax as nx
from nextitem_jax import storage_format
from nextitem_jax.filesystem import PathLike, as_path, is_remote, make_overwrite_error
from nextitem_jax.reporting.plots import PNG_SOFTWARE
from nextitem_jax.runs.run import list_refit_directories
from nextitem_jax.studies.reports import resolve_report_path

_RUN_ENTRIES = (
    storage_format.RUN_DESCRIPTION_FILE,
    storage_format.METRICS_FILE,
    storage_format.METRIC_LOG_FILE,
    storage_format.WARM_START_LENGTHS_FILE,
    storage_format.EVENTS_DIRECTORY,
    storage_format.CHECKPOINTS_DIRECTORY,
    storage_format.TENSORBOARD_DIRECTORY,
)
_MAX_INSPECTED_BYTES = 2**22
_MAX_PATH_LENGTH = 4000

_PNG_MARKER = b"tEXtSoftware\0" + PNG_SOFTWARE.encode()
_ATTENTION_AXIS_LABEL = b"Attention weight"
_ITEM_AXIS_LABEL_PREFIX = b"Newest "  # a PDF encodes the "fi" of "first" as a ligature

# Each flag, with the function that lists the inputs that one of its values names.
_input_flags: list[tuple[flags.FlagHolder, Callable[[str], list[str]]]] = []


def mark_input[Holder: flags.FlagHolder](flag: Holder) -> Holder:
    """Declares that the values of `flag` may be input files, directories or patterns. Returns `flag`."""
    _input_flags.append((flag, lambda path: [path]))
    return flag


def mark_run_input[Holder: flags.FlagHolder](flag: Holder) -> Holder:
    """Declares that the values of `flag` are run directories, in which only the run's own entries are inputs."""
    _input_flags.append((flag, _list_run_entries))
    return flag


def check_not_input(output: PathLike) -> None:
    """Raises if the file or directory `output` is an input, contains one, or would be read as part of one."""
    output_path = as_path(output)
    for flag_name, source in _list_inputs():
        if _overlaps(output_path, source):
            raise nx.UserError(f"The output {output} overlaps the input --{flag_name}={source}: choose another path.")


def check_output_file(
    output: PathLike, is_earlier_output: Callable[[epath.Path], bool], content: str, *, overwrite: bool
) -> None:
    """Raises unless the command may write a file.

    Args:
        output: the file's path.
        is_earlier_output: decides from an existing file's contents whether this command wrote it.
        content: what the file would then be, for the error message.
        overwrite: whether any file that is not an input may be replaced.
    """
    check_not_input(output)
    path = as_path(output)
    if path.is_dir():
        raise nx.UserError(f"The output {output} is a directory: give the path of a file.")
    holds_data = path.exists() and path.stat().length > 0
    if holds_data and not overwrite and not is_earlier_output(path):
        raise make_overwrite_error(output, content)


def check_parent_exists(output: PathLike) -> None:
    """Raises if the directory of the local file `output` is missing."""
    directory = as_path(output).parent
    if not is_remote(output) and not directory.is_dir():
        raise nx.UserError(f"The directory {directory} of the output {output} is missing: create it first.")


def prepare_study_files(workdir: PathLike, names: Sequence[str], *, overwrite: bool) -> None:
    """Raises unless a study may write the named reports in `workdir`.

    The library never replaces a file that is not an earlier report, so with `overwrite` such files are deleted here.
    """
    for name in names:
        check_not_input(os.path.join(workdir, name))
    for name in names:
        try:
            resolve_report_path(workdir, name)
        except nx.UserError as error:
            if not overwrite:
                raise nx.UserError(f"{error} To replace it, pass --overwrite.") from None
            (as_path(workdir) / name).unlink()


def is_own_plot(path: epath.Path) -> bool:
    """Returns whether the file `path` is a PNG plot of this library, or an attention plot in SVG or PDF."""
    with path.open("rb") as file:
        content = file.read(_MAX_INSPECTED_BYTES)
    if content.startswith(b"\x89PNG"):
        return _PNG_MARKER in content
    text = _extract_pdf_text(content) if content.startswith(b"%PDF") else content
    return b"Matplotlib" in content and _ATTENTION_AXIS_LABEL in text and _ITEM_AXIS_LABEL_PREFIX in text


def _list_inputs() -> Iterator[tuple[str, str]]:
    """Yields the flag name and the path or pattern of each input."""
    for flag, list_paths in _input_flags:
        for value in flag.value if isinstance(flag.value, list) else [flag.value]:
            if value and len(value) < _MAX_PATH_LENGTH:  # a longer value is a list of IDs
                yield from ((flag.name, path) for path in list_paths(value))


def _list_run_entries(workdir: str) -> list[str]:
    refit_names = [directory.name for directory in list_refit_directories(workdir)]
    return [os.path.join(workdir, name) for name in (*_RUN_ENTRIES, *refit_names)]


def _overlaps(output: epath.Path, source: str) -> bool:
    source_path = as_path(source)
    if source_path.exists() if is_remote(source) else os.path.exists(source_path):
        matches = [source_path]
    elif glob.has_magic(source):
        # An output that matches the pattern would be an input of the next call, even if it does not exist yet.
        if any(pathlib.PurePath(path).match(os.fspath(source_path)) for path in (output, *output.parents)):
            return True
        matches = [] if is_remote(source) else list(map(as_path, glob.glob(os.fspath(source_path))))
    else:
        return False
    paths = [*matches, *(target for match in matches for target in _list_link_targets(match))]
    return any(output.is_relative_to(path) or path.is_relative_to(output) for path in paths)


def _list_link_targets(directory: epath.Path) -> Iterator[epath.Path]:
    """Yields the targets of the symbolic links below a local `directory`."""
    for parent, directory_names, file_names in os.walk(directory):
        paths = [os.path.join(parent, name) for name in directory_names + file_names]
        yield from map(as_path, filter(os.path.islink, paths))


def _extract_pdf_text(content: bytes) -> bytes:
    """Returns the concatenated string operands in the first stream of a PDF, which is Matplotlib's page."""
    _, _, stream = content.partition(b"stream\n")
    try:
        page = zlib.decompressobj().decompress(stream, _MAX_INSPECTED_BYTES)
    except zlib.error:
        return b""
    return b"".join(re.findall(rb"\(([^()]*)\)", page))
