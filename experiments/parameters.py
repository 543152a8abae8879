"""Links flags to the library's parameters, in both directions: flag values to arguments, and error messages to flags.

A library error names a parameter in backticks, optionally with a value, as in `Splitting.method='time'`. A parameter
corresponds to the flag that `bind_flag` gives it, or else to the running command's flag of the same name.
"""

import ast
import re
import sys
from typing import Any, NamedTuple

from absl import flags

_PARAMETER_PATTERN = re.compile(r"`(?P<name>[A-Za-z_][\w.]*)(?:=(?P<value>[^`]*))?`")
_SETTING_PATTERN = re.compile(r"[A-Z]\w*\.\w+")  # a gin name, such as Optimizer.learning_rate


class _Binding(NamedTuple):
    flag_name: str
    value_prefix: str = ""


_bindings: dict[str, _Binding] = {}


def bind_flag[Holder: flags.FlagHolder](parameter: str, flag: Holder, *, value_prefix: str = "") -> Holder:
    """Declares that a flag supplies a library parameter.

    Args:
        parameter: an argument's name, or `Class.field`.
        flag: the result of a `flags.DEFINE_*` function.
        value_prefix: the text that precedes the parameter's value on the command line.

    Returns:
        `flag`.
    """
    _bindings[parameter] = _Binding(flag.name, value_prefix)
    return flag


def bind_model_file_flag[Holder: flags.FlagHolder](flag: Holder) -> Holder:
    """Declares that `flag` supplies the `own_classes` of `Run.load`, each as `FILE.py:CLASS`. Returns `flag`."""
    return bind_flag("own_classes", flag, value_prefix="FILE.py:")


def get_given_fields(dataclass: type) -> dict[str, Any]:
    """Returns the value of each flag that the user passed for a field of `dataclass`, by field name."""
    prefix = f"{dataclass.__name__}."
    values = {
        parameter.removeprefix(prefix): flags.FLAGS[binding.flag_name].value
        for parameter, binding in _bindings.items()
        if parameter.startswith(prefix)
    }
    return {field: value for field, value in values.items() if value is not None}


def list_flag_modules() -> list[str]:
    """Returns the modules that define the running command's flags, excluding those of libraries."""
    # absl lists the flags of the main module under the program's path.
    return [name for name in flags.FLAGS.flags_by_module_dict() if name.startswith((f"{__package__}.", sys.argv[0]))]


def format_flag(parameter: str, value: Any) -> str:
    """Returns the command-line argument that sets the bound `parameter` to `value`."""
    return _format_argument(_bindings[parameter], value)


def replace_parameter_names(message: str) -> str:
    """Returns a library error's `message` with flags for its parameters. A setting with no flag keeps its gin name."""
    own_flags = [flag for module in list_flag_modules() for flag in flags.FLAGS.get_flags_for_module(module)]
    bindings = {flag.name: _Binding(flag.name) for flag in own_flags} | _bindings

    def replace(match: re.Match[str]) -> str:
        binding = bindings.get(match["name"])
        if binding is None:
            return match.group().strip("`") if _SETTING_PATTERN.fullmatch(match["name"]) else match.group()
        if match["value"] is None:
            return f"--{binding.flag_name}"
        return _format_argument(binding, _parse_value(match["value"]))

    return _PARAMETER_PATTERN.sub(replace, message)


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text  # a placeholder or a class name


def _format_argument(binding: _Binding, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{binding.flag_name}" if value else f"--no{binding.flag_name}"
    if isinstance(value, dict):
        value = [f"{key}:{entry}" for key, entry in value.items()]
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return f"--{binding.flag_name}={binding.value_prefix}{value}"
