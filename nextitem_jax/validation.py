"""Validates the fields of frozen dataclasses against their annotations, since gin and JSON check no types."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from nextitem_jax.errors import UserError, check_known_names, suggest_choices

Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Size = Annotated[int, msgspec.Meta(ge=1, le=16_384)]
Seed = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
DropoutRate = Annotated[float, msgspec.Meta(ge=0, lt=1)]

# Linen or the dataset sets these fields of a model, so they are not settings.
_INTERNAL_MODEL_FIELDS = ("parent", "name", "num_items", "num_users")


class Validated:
    """The base class of the frozen dataclasses that hold settings."""

    def __post_init__(self) -> None:
        validate_fields(self)


def get_field_values(section: Any) -> dict[str, Any]:
    """Returns the value of each field of the dataclass `section` that a user may set."""
    return {field.name: getattr(section, field.name) for field in _get_public_fields(section)}


def get_settings(section: Any) -> dict[str, Any]:
    """Returns `get_field_values` without callables, such as an activation function or a dtype."""
    return {name: value for name, value in get_field_values(section).items() if not callable(value)}


def build_settings[Section](section_type: type[Section], settings: Mapping[str, Any]) -> Section:
    """Returns `section_type(**settings)`, or raises a `UserError` for an unknown setting."""
    field_names = [field.name for field in _get_public_fields(section_type)]
    check_known_names(settings, field_names, f"{section_type.__name__} has no setting")
    return section_type(**settings)


def check_serializable(section: Any) -> None:
    """Raises a `UserError` if a field of `section` holds a callable other than its default.

    Callables are not saved, so a reloaded run would silently use the default.
    """
    for field in _get_public_fields(section):
        value = getattr(section, field.name)
        if callable(value) and value is not field.default:
            raise UserError(
                f"`{type(section).__name__}.{field.name}` is the callable {getattr(value, '__name__', value)!r}, "
                "which cannot be saved: make it the field's default."
            )


def validate_fields(section: Any) -> None:
    """Converts each setting of `section` in place to its annotated type, such as a list to a tuple or 1 to 1.0.

    Raises:
        UserError: if a value has the wrong type or is out of range.
    """
    annotations = {field.name: field.type for field in dataclasses.fields(section)}
    for name, value in get_settings(section).items():
        annotation = annotations[name]
        if isinstance(annotation, str):
            annotation = typing.get_type_hints(type(section), include_extras=True)[name]
        try:
            converted = msgspec.convert(value, annotation)
        except msgspec.ValidationError as error:
            choices = _get_literal_choices(annotation)
            fix = suggest_choices(value, choices) if choices else f"{error}."
            raise UserError(f"`{type(section).__name__}.{name}` cannot be {value!r}: {fix}") from None
        object.__setattr__(section, name, converted)


def _get_public_fields(section: Any) -> list[dataclasses.Field]:
    is_model = hasattr(section, "num_items")
    internal_names = _INTERNAL_MODEL_FIELDS if is_model else ()
    return [field for field in dataclasses.fields(section) if field.name not in internal_names]


def _get_literal_choices(annotation: Any) -> tuple[str, ...]:
    """Returns the values of a `Literal[...]` or `Literal[...] | None` annotation, and none for any other."""
    if typing.get_origin(annotation) is typing.Union:
        annotation, *_ = typing.get_args(annotation)
    return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()
