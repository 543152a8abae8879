"""Renders a table of strings as plain text, Markdown or LaTeX, with markup characters escaped."""

import dataclasses
import re
from collections.abc import Mapping

import tabulate

_MARKDOWN_ESCAPES = {character: "\\" + character for character in "\\`*_[]<>|$&~"}
_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these two would be parsed as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
}


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of formatted values. The first column is left-aligned, and the others are right-aligned.

    Attributes:
        title: the heading or caption.
        rows: each row's cells, by column name. A missing cell is rendered empty.
        notes: sentences that follow the table.
    """

    title: str
    rows: list[dict[str, str]]
    notes: tuple[str, ...] = ()

    def to_text(self) -> str:
        """Returns the table as plain text."""
        return "\n".join([self.title, self._render_body("simple", {}), *self.notes])

    def to_markdown(self) -> str:
        """Returns the table as a Markdown section."""
        heading = f"### {_escape(self.title, _MARKDOWN_ESCAPES)}"
        notes = [_escape(note, _MARKDOWN_ESCAPES) for note in self.notes]
        return "\n\n".join([heading, self._render_body("pipe", _MARKDOWN_ESCAPES), *notes]) + "\n"

    def to_latex(self) -> str:
        """Returns the table as a LaTeX float, with the notes in its caption."""
        caption = _escape(" ".join([f"{self.title}.", *self.notes]), _LATEX_ESCAPES)
        body = self._render_body("latex_raw", _LATEX_ESCAPES)
        return f"\\begin{{table}}\n\\centering\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n"

    def _render_body(self, table_format: str, escapes: Mapping[str, str]) -> str:
        column_names = list(dict.fromkeys(name for row in self.rows for name in row))
        header = [_escape(name, escapes) for name in column_names]
        cells = [[_escape(row.get(name, ""), escapes) for name in column_names] for row in self.rows]
        alignments = ["left"] + ["right"] * (len(column_names) - 1)
        return tabulate.tabulate(cells, header, table_format, disable_numparse=True, colalign=alignments)


def _escape(text: str, escapes: Mapping[str, str]) -> str:
    single_line = re.sub(r"[\s\x00-\x1f]+", " ", text)
    return single_line.translate(str.maketrans(dict(escapes)))
