"""Reads Excel workbooks (`.xlsx`)."""

import functools
import io
import re
import zipfile
import zlib

import pyarrow as pa
import pyarrow.compute as pc
from etils import epath

from nextitem_jax.data.readers.files import make_unreadable_file_error, open_input_stream
from nextitem_jax.data.readers.header import TableLayout, find_known_header, has_multiple_columns, infer_layout
from nextitem_jax.data.readers.raw_table import HeaderPredicate, RawColumns, RawTable, name_columns, select_columns
from nextitem_jax.data.text_values import SAMPLE_SIZE
from nextitem_jax.errors import UserError

MAX_WORKBOOK_BYTES = 2**30  # decompressed
MAX_CELL_COUNT = 2**26  # in the bounding rectangle of one worksheet, which the parser allocates

_LAYOUT_ROW_COUNT = 100
_TIME_OF_DAY_PREFIX = r"^1899-12-3[01] "  # the date that a cell with only a time gets
_ALPHABET_SIZE = 26


def open_workbook(path: epath.Path, is_header: HeaderPredicate) -> list[RawTable]:
    """Opens every worksheet whose header satisfies `is_header`, or else the first one that has a table."""
    import fastexcel  # only workbooks need it

    with open_input_stream(path) as stream:
        content = stream.read()
    try:
        _check_size(path, content)
        workbook = fastexcel.read_excel(content)
        worksheets = {
            name: workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string", eager=True)
            for name in workbook.sheet_names
        }
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise make_unreadable_file_error(path, f"it is not a valid workbook: {error}") from error
    heads = {name: _get_first_rows(cells) for name, cells in worksheets.items()}
    layouts = {name: layout for name, rows in heads.items() if (layout := find_known_header(rows, is_header))}
    table_names = [name for name, rows in heads.items() if has_multiple_columns(rows)]
    if not layouts:
        layouts = {name: infer_layout(heads[name]) for name in table_names[:1]}
    notes = tuple(f"worksheet {name!r} skipped" for name in table_names if name not in layouts)
    return [
        _make_table(f"{path.name} [{name}]", worksheets[name], layout, notes + layout.describe_title_rows(heads[name]))
        for name, layout in layouts.items()
    ]


def _check_size(path: epath.Path, content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{path.name} decompresses to over {MAX_WORKBOOK_BYTES:,} bytes: save it as CSV.")
        for name in archive.namelist():
            if "worksheets/" in name and _count_cells(archive.read(name)) > MAX_CELL_COUNT:
                raise UserError(
                    f"A worksheet of {path.name} spans over {MAX_CELL_COUNT:,} cells: "
                    "delete the cells outside the table, or save it as CSV."
                )


def _count_cells(worksheet_xml: bytes) -> int:
    """Returns the area from A1 to the last row and column that hold a value."""
    column_labels = {match[1] for match in re.finditer(rb'<c r="([A-Z]{2,3})\d[^>/]*>', worksheet_xml)}
    column_count = max(map(_parse_column_label, column_labels), default=_ALPHABET_SIZE)
    last_row = re.match(rb'<row r="(\d{1,9})', worksheet_xml[worksheet_xml.rfind(b"<row ") :])
    return column_count * int(last_row[1]) if last_row else 0


def _parse_column_label(label: bytes) -> int:
    return functools.reduce(lambda number, letter: number * _ALPHABET_SIZE + letter - ord("A") + 1, label, 0)


def _get_first_rows(cells: pa.RecordBatch) -> list[list[str]]:
    rows = cells.slice(0, _LAYOUT_ROW_COUNT).to_pylist()
    return [[(value or "").strip() for value in row.values()] for row in rows]


def _make_table(name: str, cells: pa.RecordBatch, layout: TableLayout, notes: tuple[str, ...]) -> RawTable:
    names = name_columns(layout.header, layout.column_count)
    data = cells.slice(layout.first_row_index)
    columns = {
        column_name: pa.chunked_array(pc.replace_substring_regex(values.cast(pa.string()), _TIME_OF_DAY_PREFIX, ""))
        for column_name, values in zip(names, data.columns, strict=True)
    }
    first_row_number = layout.first_row_index + 1
    loaded = RawColumns(columns, lambda index: first_row_number + index)
    return RawTable(
        name=name,
        format_name="Excel",
        sample={column_name: values.slice(0, SAMPLE_SIZE) for column_name, values in columns.items()},
        read_columns=functools.partial(select_columns, loaded),
        has_header=layout.header is not None,
        notes=notes,
    )
