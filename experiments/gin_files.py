"""Applies gin files and bindings to a `Config`. Gin is read once, here, before anything is compiled."""

import functools
import importlib.resources
import pathlib
import re
import tokenize
from collections.abc import Callable, Collection, Sequence
from typing import Any

import gin

import nextitem_jax as nx
from nextitem_jax.errors import suggest_choices
from nextitem_jax.validation import get_settings

# The value of `--model` for each class name that gin may use for a registered model.
_MODEL_NAMES_BY_CLASS = {"Hybrid": "attention-cnn"} | {model.__name__: name for name, model in nx.MODELS.items()}
_SECTION_NAMES_BY_CLASS = {
    section_class.__name__: section_class.__name__.lower()
    for section_class in (nx.Loss, nx.Optimizer, nx.Training, nx.Evaluation, nx.Splitting)
}

_Bindings = dict[str, dict[str, Any]]  # settings by class name


def apply_gin(
    config: nx.Config, files: Sequence[str], bindings: Sequence[str], *, skip_inapplicable: bool = False
) -> nx.Config:
    """Applies gin files in order, and then bindings.

    Args:
        config: the initial settings. Gin names its model by its class, as `Model`, or as `Hybrid` if it is one.
        files: paths of gin files, or names of shipped ones.
        bindings: statements such as "Atm.order = 3".
        skip_inapplicable: whether to ignore the settings of other models, and of sections that this model lacks.

    Returns:
        The changed settings.
    """
    section_names = get_section_names(config)
    class_names = list(section_names | _MODEL_NAMES_BY_CLASS)
    for class_name in class_names:
        _register_class(class_name)
    sources = [(file, functools.partial(gin.parse_config_file, _find_gin_file(file))) for file in files]
    sources += [(repr(binding), functools.partial(gin.parse_config, binding)) for binding in bindings]
    gin.clear_config()
    changes: dict[str, dict[str, Any]] = {section: {} for section in section_names.values()}
    for source, parse in sources:
        for class_name, settings in _parse_bindings(source, parse, class_names).items():
            section = section_names.get(class_name)
            if skip_inapplicable and section not in config.sections:
                continue
            if section is None:
                raise nx.UserError(
                    f"{source} is for {class_name}, not the model being trained: "
                    f"pass --model={_MODEL_NAMES_BY_CLASS[class_name]}."
                )
            changes[section] |= settings
    return config.change(**changes)


def get_section_names(config: nx.Config) -> dict[str, str]:
    """Returns the section of `config` for each class name that gin may use."""
    model_classes = [base for base in (nx.Model, nx.Hybrid, type(config.model)) if isinstance(config.model, base)]
    return {model_class.__name__: "model" for model_class in model_classes} | _SECTION_NAMES_BY_CLASS


def format_gin(config: nx.Config, model_name: str) -> str:
    """Returns a gin file with every setting of `config`, below a comment with `--model=model_name`."""
    lines = [f"# --model={model_name}"]
    for section in config.sections.values():
        lines.append("")
        lines += [f"{type(section).__name__}.{name} = {value!r}" for name, value in get_settings(section).items()]
    return "\n".join(lines) + "\n"


def read_model_name(file: str) -> str:
    """Returns the model that a gin file is for: the `--model` in a comment, or else the first class that it sets."""
    text = pathlib.Path(_find_gin_file(file)).read_text(errors="replace")
    comment = re.search(r"^#.*--model=(?P<name>\S+)", text, re.MULTILINE)
    if comment:
        return comment["name"]
    for class_name in re.findall(r"^(\w+)[.:]", text, re.MULTILINE):
        if class_name in _MODEL_NAMES_BY_CLASS:
            return _MODEL_NAMES_BY_CLASS[class_name]
    raise nx.UserError(f"{file} does not say which model it is for: add a line such as '# --model=atm'.")


def _parse_bindings(source: str, parse: Callable[[], object], class_names: Collection[str]) -> _Bindings:
    """Returns only what `parse` adds or changes, so a later source takes precedence under any of a model's names."""
    previous = _get_bindings(class_names)
    try:
        parse()
        current = _get_bindings(class_names)
    except (SyntaxError, tokenize.TokenError) as error:
        location = f"{source}, line {error.lineno}" if isinstance(error, SyntaxError) else source
        raise nx.UserError(f"Cannot parse {location}: write Class.setting = value, with text in quotes.") from None
    except (ValueError, TypeError, OSError, ImportError) as error:
        raise nx.UserError(f"Cannot apply {source}. {_explain_gin_error(error, class_names)}") from None
    scoped = re.search(r"^(?P<scope>\S+)/\S+\.\w+ =", gin.config_str(), re.MULTILINE)
    if scoped:
        raise nx.UserError(f"{source} uses the scope {scoped['scope']!r}, which nothing reads: remove it.")
    changes = {
        class_name: {
            name: value for name, value in settings.items() if (name, value) not in previous[class_name].items()
        }
        for class_name, settings in current.items()
    }
    return {class_name: settings for class_name, settings in changes.items() if settings}


def _get_bindings(class_names: Collection[str]) -> _Bindings:
    return {class_name: gin.get_bindings(class_name) for class_name in class_names}


def _explain_gin_error(error: Exception, class_names: Collection[str]) -> str:
    unknown = re.search(r"No configurable matching '(?P<name>.*?)'", str(error))
    if unknown is None:
        return str(error)
    return f"Nothing is called {unknown['name']}: {suggest_choices(unknown['name'], class_names)}"


@functools.cache
def _register_class(class_name: str) -> None:
    """Makes gin accept any setting of this class. `Config.change` validates them, as it does for Python callers."""
    gin.register(class_name, module="nextitem")(lambda **settings: settings)


def _find_gin_file(name: str) -> str:
    """Returns the path of the file `name`, or else of the shipped file of that name."""
    if pathlib.Path(name).is_file():
        return name
    shipped_directory = importlib.resources.files(__package__) / "configs"
    if not (shipped_directory / name).is_file():
        shipped_names = ", ".join(sorted(file.name for file in shipped_directory.iterdir()))
        raise nx.UserError(f"The gin file {name} is missing: give its path, or one of {shipped_names}.")
    return str(shipped_directory / name)
