"""Creates and saves Matplotlib plots in one style."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, open_atomic_writer

PNG_SOFTWARE = "nextitem-jax"  # in the metadata of each PNG file, so that it can be recognized as an earlier output

_FILE_FORMATS = ("png", "svg", "pdf")
_DOTS_PER_INCH = 120
_COLOR_COUNT = 10  # in Matplotlib's default cycle
_MARKERS = "os^D"
# Labels hold user-supplied text, which must not be parsed as TeX.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}


@contextlib.contextmanager
def open_figure(path: PathLike, inches: tuple[float, float], columns: int = 1) -> Iterator[Any]:
    """Creates a Matplotlib figure, and saves it atomically when the block ends.

    Args:
        path: the output file. Its suffix selects the format: `.png`, `.svg` or `.pdf`.
        inches: the width and the height.
        columns: the number of subplots.

    Yields:
        The axes, or an array `[columns]` of axes if there are several.
    """
    import matplotlib.figure  # deferred, because the import takes half a second

    file_format = as_path(path).suffix.removeprefix(".").lower()
    if file_format not in _FILE_FORMATS:
        raise UserError(f"Cannot infer the plot format of {path}: end its name with .png, .svg or .pdf.")
    metadata = {"Software": PNG_SOFTWARE} if file_format == "png" else None
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = matplotlib.figure.Figure(inches, dpi=_DOTS_PER_INCH, layout="constrained")
        yield figure.subplots(1, columns)
        with open_atomic_writer(path) as file:
            figure.savefig(file, format=file_format, metadata=metadata)


def truncate_label(text: str, width: int = 40) -> str:
    """Returns `text` on one line of at most `width` characters."""
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def get_line_style(line_index: int) -> dict[str, str]:
    """Returns the color and the marker of a line. The marker changes each time the colors repeat."""
    cycle_index, color_index = divmod(line_index, _COLOR_COUNT)
    return {"color": f"C{color_index}", "marker": _MARKERS[cycle_index % len(_MARKERS)]}


def add_legend(axes: Any, lines: Mapping[str, Any]) -> None:
    """Adds a legend to the right of `axes`. `lines` maps each label to its Matplotlib artist."""
    # The labels are set afterward, because Matplotlib would skip one that starts with an underscore.
    placeholders = ["label"] * len(lines)
    legend = axes.legend(list(lines.values()), placeholders, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set_text(truncate_label(label))
