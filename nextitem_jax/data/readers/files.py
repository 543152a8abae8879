"""Finds the files of a dataset, and opens them as decompressed bytes or as UTF-8 text."""

import contextlib
import dataclasses
import glob
import io
import re
from collections.abc import Iterator

import charset_normalizer
import pyarrow as pa
from etils import epath

from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, is_remote

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def find_files(source: PathLike) -> list[epath.Path]:
    """Returns the file `source`, the files in that directory, or those that match that pattern, in natural order."""
    path = as_path(source)
    if path.exists():
        files = list(_iterate_files(path))
    else:
        # Only local patterns may have wildcards in their directories.
        matches = path.parent.glob(path.name) if is_remote(path) else map(epath.Path, glob.glob(str(path)))
        files = [file for match in matches if _is_data_file(match) for file in _iterate_files(match)]
    if not files:
        cause = "contains no files" if path.exists() else "is missing"
        raise UserError(f"{source} {cause}: pass the path of a file, or a directory or pattern of files.")
    return sorted(files, key=_get_natural_sort_key)


def _get_natural_sort_key(path: epath.Path) -> list[int | str]:
    """Sorts `part-2` before `part-10`."""
    return [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", str(path))]


def _is_data_file(path: epath.Path) -> bool:
    return not path.name.startswith((".", "_"))  # Spark and others write such files beside the data


def _iterate_files(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        yield path
        return
    for child in filter(_is_data_file, path.iterdir()):
        yield from _iterate_files(child)


@contextlib.contextmanager
def open_input_stream(path: epath.Path) -> Iterator[pa.NativeFile]:
    """Opens the bytes of a file, decompressed if its suffix says so. Read errors become `UserError`."""
    try:
        with (
            path.open("rb") if is_remote(path) else contextlib.nullcontext(str(path)) as source,
            pa.input_stream(source, _COMPRESSIONS.get(path.suffix.lower())) as stream,
        ):
            yield stream
    except (UnicodeError, pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise make_unreadable_file_error(path, error) from error


def make_unreadable_file_error(path: epath.Path, cause: object) -> UserError:
    """Returns the error for a file that cannot be decoded."""
    summary = " ".join(str(cause).split())[:120]
    return UserError(f"Cannot read {path} ({summary}): save it again, as UTF-8 text or as Parquet.")


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A text file.

    Attributes:
        path: the file's path.
        encoding: the name of its codec.
        head: its first lines, decoded.
    """

    path: epath.Path
    encoding: str
    head: str

    @classmethod
    def from_head(cls, path: epath.Path, head: bytes) -> TextFile:
        """Identifies the encoding of the file at `path` from its first bytes, which must end on a whole character."""
        # These settings turn the language statistics off, since they misjudge short files. The result is the
        # encoding of the byte order mark, or else the first one that decodes.
        match = charset_normalizer.from_bytes(
            head,
            steps=1,
            chunk_size=2,
            threshold=100,
            cp_isolation=_ENCODINGS,
            preemptive_behaviour=False,
            language_threshold=2,
        ).best()
        if match is None or "\0" in str(match).partition("\n")[0]:
            raise make_unreadable_file_error(path, "it is not UTF-8, UTF-16 with a byte order mark, or Windows-1252")
        return cls(path, match.encoding, str(match).removeprefix("\N{BOM}"))

    @property
    def notes(self) -> tuple[str, ...]:
        """The entry for `RawTable.notes` about an encoding other than UTF-8."""
        return () if self.encoding == "utf_8" else (f"encoding: {self.encoding.replace('_', '-')}",)

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[pa.NativeFile]:
        """Opens the file as UTF-8 bytes."""
        with open_input_stream(self.path) as stream:
            yield pa.transcoding_input_stream(stream, self.encoding, "utf_8")

    @contextlib.contextmanager
    def open_text(self, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
        """Opens the file as text with universal newlines. `errors` is as in `open`."""
        encoding = "utf_8_sig" if self.encoding == "utf_8" else self.encoding
        with open_input_stream(self.path) as stream:
            yield io.TextIOWrapper(stream, encoding, errors)
