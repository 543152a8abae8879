"""Reads JSON Lines, lines of Python literals, and JSON documents.

A nested field is a column with a dotted name, such as `context.timestamp`. A field inside an array is a column of
lists. Values become text, so an ID may be a number in some records and a string in others.
"""

import ast
import contextlib
import functools
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from nextitem_jax.data.readers.files import TextFile
from nextitem_jax.data.readers.raw_table import (
    MAX_NESTING_DEPTH,
    MAX_ROW_BYTES,
    RawColumns,
    RawTable,
    format_location,
    name_columns,
)
from nextitem_jax.data.text_values import SAMPLE_SIZE
from nextitem_jax.data.vocabulary import format_value
from nextitem_jax.errors import UserError

MAX_FIELD_COUNT = 2000

_RECORD_START = re.compile(r"""[\s\[]*\{\s*(u?["']|$)""")  # not an ID in braces
_DETECTION_LINE_COUNT = 5
_RECORDS_PER_BATCH = 2**14
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)

type _Record = dict[str, Any]


class _Field(NamedTuple):
    keys: tuple[str, ...]
    list_depth: int  # the number of arrays on the way to the value

    @property
    def arrow_type(self) -> pa.DataType:
        return functools.reduce(lambda inner, _: pa.list_(inner), range(self.list_depth), pa.string())


def is_json(file: TextFile) -> bool:
    """Returns whether one of the first lines of `file` starts a record."""
    lines = file.head.lstrip().split("\n", _DETECTION_LINE_COUNT)[:_DETECTION_LINE_COUNT]
    return any(map(_RECORD_START.match, lines))


def open_json(file: TextFile) -> RawTable:
    """Opens a JSON file. Its columns are the fields of its first records."""
    name = file.path.name
    first_line = file.head.lstrip().partition("\n")[0].strip()
    is_document = first_line.startswith("[") or (first_line.startswith("{") and first_line.endswith(("{", "[", ",")))
    iterate_records: Callable[[], Iterator[_Record]]
    if is_document:
        iterate_records = functools.partial(_iterate_array, name, _load_document(file))
    else:
        iterate_records = functools.partial(_iterate_lines, file)
    sample_records = list(itertools.islice(iterate_records(), SAMPLE_SIZE))
    fields = _find_fields(name, sample_records)
    return RawTable(
        name=name,
        format_name="JSON" if is_document else "JSON Lines",
        sample={column: _convert_sample(sample_records, field) for column, field in fields.items()},
        read_columns=functools.partial(_read_columns, name, iterate_records, fields),
        notes=file.notes,
    )


def _iterate_lines(file: TextFile) -> Iterator[_Record]:
    with file.open_text() as text:
        for row_number, line in enumerate(iter(functools.partial(text.readline, MAX_ROW_BYTES), ""), 1):
            record = _parse_record(line) if line.strip() else {}
            if not isinstance(record, dict):
                cause = "is over 4 MiB long" if len(line) == MAX_ROW_BYTES else "is not one complete record"
                location = format_location(file.path.name, row_number)
                raise UserError(f"{location} {cause}: save one JSON object on each line.")
            yield record


def _parse_record(text: str) -> Any:
    """Returns the value of `text`, or None if it is invalid."""
    # msgspec is by far the fastest, but rejects the NaN that Python's own writer emits.
    try:
        return msgspec.json.decode(text)
    except _PARSE_ERRORS:
        pass
    with contextlib.suppress(*_PARSE_ERRORS):
        return json.loads(text)
    with contextlib.suppress(*_PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text.strip())
    return None


def _load_document(file: TextFile) -> list[Any]:
    """Returns the records of a JSON array. Any other document is one record."""
    with file.open_text() as text:
        content = text.read()
    with contextlib.suppress(*_PARSE_ERRORS):
        return msgspec.json.decode(content, type=list[msgspec.Raw])  # parsed later, one record at a time
    try:
        document = json.loads(content)
    except _PARSE_ERRORS as error:
        raise UserError(f"{file.path.name} is not valid JSON ({error}): correct it.") from None
    return document if isinstance(document, list) else [document]


def _iterate_array(table_name: str, elements: list[Any]) -> Iterator[_Record]:
    for row_number, element in enumerate(elements, 1):
        record = _parse_record(bytes(element).decode()) if isinstance(element, msgspec.Raw) else element
        if not isinstance(record, dict):
            raise UserError(f"{format_location(table_name, row_number)} is not a JSON object: save one per event.")
        yield record


def _find_fields(table_name: str, records: list[_Record]) -> dict[str, _Field]:
    """Returns the scalar fields of `records` by column name."""
    list_depths: dict[tuple[str, ...], int] = {}

    def visit(value: Any, keys: tuple[str, ...], list_depth: int) -> None:
        if len(keys) + list_depth > MAX_NESTING_DEPTH:
            raise UserError(f"{table_name} is nested over {MAX_NESTING_DEPTH} levels deep: flatten its records.")
        if isinstance(value, dict):
            for key, child in value.items():
                if isinstance(key, str):
                    visit(child, (*keys, key), list_depth)
        elif isinstance(value, list):
            for child in value[:SAMPLE_SIZE]:
                visit(child, keys, list_depth + 1)
        else:
            list_depths[keys] = max(list_depth, list_depths.get(keys, 0))

    for record in records:
        visit(record, (), 0)
    # A map with arbitrary keys, such as item attributes, must not displace the top-level fields.
    fields = [_Field(keys, list_depths[keys]) for keys in sorted(list_depths, key=len)[:MAX_FIELD_COUNT]]
    header = [_replace_surrogates(".".join(field.keys)) for field in fields]
    return dict(zip(name_columns(header, len(header)), fields, strict=True))


def _extract_value(value: Any, keys: tuple[str, ...], list_depth: int) -> Any:
    """Returns the text at `keys` in `value`, in `list_depth` nested lists.

    Raises:
        TypeError: if the value is an object, or is in more than `list_depth` arrays.
    """
    while keys and isinstance(value, dict):
        value = value.get(keys[0])
        keys = keys[1:]
    if isinstance(value, list) and list_depth:
        return [_extract_value(child, keys, list_depth - 1) for child in value]
    if isinstance(value, dict | list):
        raise TypeError("has another structure than in the first records")
    if keys or value is None:
        return None
    return [_extract_value(value, (), list_depth - 1)] if list_depth else format_value(value)


def _convert_field(records: Sequence[_Record], field: _Field) -> pa.Array:
    if field == _Field(field.keys[:1], 0):
        [key] = field.keys
        values = [record.get(key) for record in records]
        # Arrow converts a uniform column several times faster than Python does.
        value_types = set(map(type, values))
        if value_types == {str}:
            return pa.array(values, pa.string())
        if value_types == {int}:
            return pa.array(list(map(str, values)), pa.string())
    return pa.array([_extract_value(record, *field) for record in records], field.arrow_type)


def _convert_sample(records: list[_Record], field: _Field) -> pa.ChunkedArray:
    """Converts invalid values to nulls, since they are errors only in a column that is read."""
    with contextlib.suppress(TypeError, ValueError):
        return pa.chunked_array([_convert_field(records, field)])
    valid_records = [{} if _find_problem(record, field) else record for record in records]
    return pa.chunked_array([_convert_field(valid_records, field)])


def _find_problem(record: _Record, field: _Field) -> str | None:
    try:
        _convert_field([record], field)
    except UnicodeEncodeError:
        return "has a lone surrogate, which is not valid Unicode"
    except (TypeError, ValueError) as error:
        return str(error)[:60]
    return None


def _read_columns(
    table_name: str, iterate_records: Callable[[], Iterator[_Record]], fields: dict[str, _Field], names: Sequence[str]
) -> RawColumns:
    chunks: dict[str, list[pa.Array]] = {name: [] for name in names}
    for batch_index, batch in enumerate(itertools.batched(iterate_records(), _RECORDS_PER_BATCH)):  # noqa: B911
        for name in names:
            try:
                chunks[name].append(_convert_field(batch, fields[name]))
            except TypeError, ValueError:
                problems = (_find_problem(record, fields[name]) for record in batch)
                index, problem = next((index, problem) for index, problem in enumerate(problems) if problem)
                location = format_location(table_name, batch_index * _RECORDS_PER_BATCH + index + 1)
                raise UserError(f"{location}: the field {name!r} {problem}: correct it.") from None
    return RawColumns({name: pa.chunked_array(chunks[name], fields[name].arrow_type) for name in names})


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
