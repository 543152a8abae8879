"""Generates docs/api.md from the docstrings of the public names: `python docs/generate_api.py`.

griffe reads the source without importing it, and parses the Google-style sections. This module only formats them.
"""

import itertools
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import griffe

ROOT = pathlib.Path(__file__).parents[1]
OUTPUT_PATH = ROOT / "docs" / "api.md"
PUBLIC_MODULES = (
    "nextitem_jax",
    "nextitem_jax.losses",
    "nextitem_jax.metrics",
    "nextitem_jax.ranking",
    "nextitem_jax.sampling",
    "nextitem_jax.models.windows",
    "nextitem_jax.models.recurrent",
    "nextitem_jax.models.scoring",
    "nextitem_jax.studies.tuning",
    "nextitem_jax.studies.comparison",
    "nextitem_jax.studies.folds",
    "nextitem_jax.studies.papers",
)

_HEADER = "# API reference\n\nGenerated from the docstrings. To update it, run `python docs/generate_api.py`."
_MAX_SIGNATURE_WIDTH = 100
_LIST_ITEM_START = re.compile(r"\n(?=- |\d+\. )")
# An underscore between two letters or digits is not markup.
_CODE_SPAN_OR_MARKUP = re.compile(r"(`[^`]*`)|([*<\\~$]|(?<![^\W_])_|_(?![^\W_]))")


def render_reference(search_path: pathlib.Path = ROOT, module_paths: tuple[str, ...] = PUBLIC_MODULES) -> str:
    """Returns the Markdown reference of `module_paths`. The first is their package, which is in `search_path`."""
    package = griffe.load(module_paths[0], search_paths=[search_path], try_relative_path=False, allow_inspection=False)
    modules = [package.modules_collection[path] for path in module_paths]
    contents = "\n".join(f"- [`{path}`](#{path.replace('.', '')})" for path in module_paths)
    blocks = [_HEADER, contents]
    for module in modules:
        blocks.append(f"## `{module.path}`")
        blocks.extend(_render_docstring(module))
        for name, member in _list_public_members(module):
            blocks.extend(_render_member(member, name, heading="###"))
    return "\n\n".join(blocks) + "\n"


def _list_public_members(module: griffe.Module) -> list[tuple[str, Any]]:
    """Returns the names in `__all__` or, without one, the public functions and classes that `module` defines."""
    if module.exports is not None:
        return [(str(name), module[str(name)]) for name in module.exports if not module[str(name)].is_module]
    return [(name, member) for name, member in module.members.items() if _is_own_public_member(member)]


def _is_own_public_member(member: Any) -> bool:
    return not member.is_alias and (member.name == "__call__" or not member.name.startswith("_"))


def _render_member(member: Any, name: str, heading: str) -> Iterator[str]:
    yield f"{heading} `{name}`"
    yield _format_code_block(_format_declaration(member))
    yield from _render_docstring(member)
    if member.is_class:
        target = member.final_target if member.is_alias else member
        for child in target.members.values():
            # A method without a docstring overrides one that its base class documents.
            if _is_own_public_member(child) and child.docstring:
                yield from _render_member(child, f"{name}.{child.name}", heading + "#")


def _format_declaration(member: Any) -> str:
    if member.is_function:
        return_annotation = f" -> {member.returns}" if member.returns else ""
        return _format_call(member.name, _list_parameters(member), return_annotation)
    if member.is_class:
        has_own_constructor = "__init__" in member.members and "dataclass" not in member.labels
        parameters = _list_parameters(member["__init__"]) if has_own_constructor else _list_fields(member)
        public_bases = [base.name for base in member.resolved_bases if base.name in member.package.exports]
        comment = f"  # extends {', '.join(public_bases)}" if public_bases else ""
        # Without parameters, the constructor is that of a built-in base class, such as Exception.
        return _format_call(member.name, parameters, comment) if parameters else f"class {member.name}{comment}"
    is_long = len(str(member.value)) > _MAX_SIGNATURE_WIDTH
    return _format_variable(member.name, member.annotation, "..." if is_long else member.value)


def _list_parameters(function: Any) -> list[str]:
    kinds = griffe.ParameterKind
    parameters = [parameter for parameter in function.parameters if parameter.name not in ("self", "cls")]
    prefixes = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    formatted = []
    for parameter in parameters:
        prefix = prefixes.get(parameter.kind, "")
        default = None if prefix else parameter.default
        formatted.append(_format_variable(prefix + parameter.name, parameter.annotation, default))
    parameter_kinds = [parameter.kind for parameter in parameters]
    if kinds.keyword_only in parameter_kinds and kinds.var_positional not in parameter_kinds:
        formatted.insert(parameter_kinds.index(kinds.keyword_only), "*")
    if kinds.positional_only in parameter_kinds:
        formatted.insert(parameter_kinds.count(kinds.positional_only), "/")
    return formatted


def _list_fields(documented_class: Any) -> list[str]:
    """Returns the constructor fields, inherited ones first. griffe cannot tell that a Linen module is a dataclass."""
    fields = {}
    for owner in [*reversed(documented_class.mro()), documented_class]:
        for name, attribute in owner.attributes.items():
            is_field = "instance-attribute" in attribute.labels and attribute.annotation is not None
            if is_field and name in owner.members and not name.startswith("_"):
                fields[name] = _format_variable(name, attribute.annotation, _get_field_default(attribute.value))
    return list(fields.values())


def _get_field_default(value: object) -> object:
    """Returns the default of a field that is assigned `value`, which may be a call of `dataclasses.field`."""
    if not (isinstance(value, griffe.ExprCall) and str(value.function).endswith("field")):
        return value
    options = {option.name: option.value for option in value.arguments if isinstance(option, griffe.ExprKeyword)}
    if "default_factory" in options:
        return f"{options['default_factory']}()"
    return options.get("default")


def _format_variable(name: str, annotation: object, value: object) -> str:
    declaration = name if annotation is None else f"{name}: {annotation}"
    return declaration if value is None else f"{declaration} = {value}"


def _format_call(name: str, parameters: list[str], suffix: str) -> str:
    one_line = f"{name}({', '.join(parameters)}){suffix}"
    if len(one_line) <= _MAX_SIGNATURE_WIDTH:
        return one_line
    parameter_lines = "".join(f"    {parameter},\n" for parameter in parameters)
    return f"{name}(\n{parameter_lines}){suffix}"


def _render_docstring(member: Any) -> Iterator[str]:
    if member.docstring is None:
        return
    # With no parent, an entry's annotation comes only from the docstring, and not from the signature.
    docstring = griffe.Docstring(member.docstring.value)
    for section in griffe.parse_google(
        docstring, warnings=False, returns_multiple_items=False, returns_named_value=False
    ):
        match section:
            case griffe.DocstringSectionText():
                yield from _render_paragraphs(section.value)
            case griffe.DocstringSectionAdmonition():
                yield f"**{section.title}**"
                yield from _render_paragraphs(section.value.description)
            case griffe.DocstringSectionExamples():
                yield "**Examples**"
                for _, text in section.value:
                    yield from _render_paragraphs(text)
            case _:
                yield f"**{section.kind.value.capitalize()}**"
                yield "\n".join(_render_entry(entry) for entry in section.value)


def _render_entry(entry: Any) -> str:
    """Returns the list item of one parameter, attribute, return value or exception."""
    name = getattr(entry, "name", "")
    if name:
        return f"- `{name}`: {_escape_prose(entry.description)}"
    # griffe takes any text before a colon for the type of an unnamed entry.
    prefix = f"{entry.annotation}: " if entry.annotation else ""
    return f"- {_escape_prose(prefix + entry.description)}"


def _render_paragraphs(text: str) -> Iterator[str]:
    for paragraph in text.split("\n\n"):
        if paragraph.startswith(">>>"):
            yield _format_code_block(paragraph, "pycon")
            continue
        for is_equation, lines in itertools.groupby(paragraph.splitlines(), lambda line: line.startswith("    ")):
            block = "\n".join(lines)
            if is_equation:
                yield _format_code_block(textwrap.dedent(block))
            else:
                yield "\n".join(_escape_prose(item) for item in _LIST_ITEM_START.split(block))


def _escape_prose(text: str) -> str:
    """Joins the lines of `text`, and escapes what Markdown would take for markup outside code spans."""
    one_line = " ".join(text.split())
    return _CODE_SPAN_OR_MARKUP.sub(lambda match: match[1] or "\\" + match[2], one_line)


def _format_code_block(code: str, language: str = "text") -> str:
    return f"```{language}\n{code}\n```"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
