"""Writes the report files of a study, and keeps them from replacing any other file.

An earlier report is recognized by its contents. That needs no separate record, which a crash could leave out of date.
"""

import re
from collections.abc import Sequence

from etils import epath

from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, open_atomic_writer
from nextitem_jax.reporting.plots import PNG_SOFTWARE
from nextitem_jax.reporting.tables import Table

_HEADER_BYTES = 2**16
_FIRST_TABLE_PHRASE = rb".*(interval over users and (seeds|folds)\. p tests|Table VI: attention on the last four items)"
# What each kind of report starts with, by suffix. These must keep matching the reports of every earlier release.
_SIGNATURES = {
    ".md": rb"### " + _FIRST_TABLE_PHRASE,
    ".tex": rb"\\begin\{table\}\n\\centering\n\\caption\{" + _FIRST_TABLE_PHRASE,
    ".csv": rb"model,hr@[^\n]*,coverage,(novelty,diversity,)?seconds,error(,fold)?\n",
    ".gin": rb"# Validation \S+ [\d.]+\. Trials: \d+ complete",
    ".png": rb"\x89PNG.{,64}tEXtSoftware\x00" + re.escape(PNG_SOFTWARE.encode()),
}
# The plots of release 0.1.0 are only marked as Matplotlib's, with 4724 pixels per meter (120 per inch).
_UNMARKED_PLOT_SIGNATURE = rb"\x89PNG.{,64}tEXtSoftware\x00Matplotlib.{,128}pHYs\x00\x00\x12\x74"


def resolve_report_path(directory: PathLike, file_name: str) -> epath.Path:
    """Returns the path of a report file in `directory`.

    Raises:
        UserError: if the path exists and is not an earlier report.
    """
    path = as_path(directory) / file_name
    if path.exists() and not _is_report(path):
        raise UserError(
            f"{path} is not a report of an earlier study, so it will not be replaced: "
            "move it and repeat, or choose a new `workdir`."
        )
    return path


def write_report(tables: Sequence[Table], path: PathLike, name: str) -> None:
    """Writes `tables` as `NAME.md` and `NAME.tex` in the directory `path`, which is created if necessary."""
    contents = {
        resolve_report_path(path, f"{name}.md"): [table.to_markdown() for table in tables],
        resolve_report_path(path, f"{name}.tex"): [table.to_latex() for table in tables],
    }
    as_path(path).mkdir(parents=True, exist_ok=True)
    for file_path, sections in contents.items():
        with open_atomic_writer(file_path) as file:
            file.write("\n".join(sections).encode())


def _is_report(path: epath.Path) -> bool:
    if _has_signature(path, _SIGNATURES[path.suffix]):
        return True
    # A user's own plot could match too, so an unmarked plot counts only beside a study's tables.
    return _has_signature(path, _UNMARKED_PLOT_SIGNATURE) and any(
        _has_signature(table_path, _SIGNATURES[".md"]) for table_path in path.parent.glob("*.md")
    )


def _has_signature(path: epath.Path, signature: bytes) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return re.match(signature, file.read(_HEADER_BYTES), re.DOTALL) is not None
