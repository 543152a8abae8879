"""`Config`, which holds all settings of a run, tracks which are defaults, and serializes them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from nextitem_jax.data.protocol import Splitting
from nextitem_jax.data.splits import Split
from nextitem_jax.errors import UserError, check_known_names
from nextitem_jax.models.base import Model
from nextitem_jax.models.registry import SAVED_MODELS, find_model, get_model_name, is_registered
from nextitem_jax.settings import Evaluation, Loss, Optimizer, Training
from nextitem_jax.storage_format import BLEND_MODEL_NAME, MODEL_MEMBERS_KEY, MODEL_NAME_KEY, MODEL_SETTINGS_KEY
from nextitem_jax.validation import (
    build_settings,
    check_serializable,
    get_field_values,
    get_settings,
)

_SECTION_NAMES = ("model", "loss", "optimizer", "training", "evaluation", "splitting")
_GRADIENT_SECTION_NAMES = ("loss", "optimizer")


_STORED = "<stored>"  # in `Config.default_values`, marks a setting whose default a resumed run has replaced


@dataclasses.dataclass(frozen=True)
class Config:
    """All settings of a run, by section. Create one with `Config.for_model`, which applies the model's defaults.

    Attributes:
        model: the model, whose fields are its settings.
        loss: the loss function and its negative sampling.
        optimizer: the optimizer and the L2 coefficients.
        training: the training schedule.
        evaluation: the evaluation protocol.
        splitting: the data split.
        default_values: by (section, setting), the values that came from a default and not from the caller. For these
            settings, a resumed run keeps its stored value.
    """

    model: Model
    loss: Loss
    optimizer: Optimizer
    training: Training
    evaluation: Evaluation
    splitting: Splitting
    default_values: Mapping[tuple[str, str], Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def for_model(cls, model: Model | type[Model] | str, /, **changes: Mapping[str, Any]) -> Self:
        """Builds the default config of a model.

        Args:
            model: a model's name, its class, or an instance, whose fields then all count as explicit settings.
            **changes: settings by section, as in `change`.

        Returns:
            The general defaults, overridden by the model's `recipe` and then by `changes`.

        Examples:
            >>> Config.for_model("atm", model={"order": 3}, training={"epochs": 10}).loss.name
            'bpr'
        """
        instance = model if isinstance(model, Model) else (find_model(model) if isinstance(model, str) else model)()
        config = cls(instance, Loss(), Optimizer(), Training(), Evaluation(), Splitting()).change(**instance.recipe)
        default_values = {
            (section, setting): value
            for section, settings in config.sections.items()
            for setting, value in get_settings(settings).items()
        }
        config = dataclasses.replace(config, default_values=default_values)
        # The caller wrote the fields of an instance, and also the fields and the recipe of their own class.
        if isinstance(model, Model) or not is_registered(instance):
            config = config.change(model=get_settings(instance))
        if not is_registered(instance):
            config = config.change(**instance.recipe)
        return config.change(**changes)

    @property
    def sections(self) -> dict[str, Any]:
        """The sections that have an effect, by name. A closed-form model has no loss and no optimizer."""
        unused_names = () if self.model.is_gradient_trained else _GRADIENT_SECTION_NAMES
        return {name: getattr(self, name) for name in _SECTION_NAMES if name not in unused_names}

    def change(self, **changes: Mapping[str, Any]) -> Self:
        """Returns a copy with some settings replaced, by section, as in `change(loss={"name": "softmax"})`."""
        check_known_names(changes, _SECTION_NAMES, "Config has no section")
        new_sections = {}
        default_values = dict(self.default_values)
        for name, settings in changes.items():
            if not settings:
                continue
            if name not in self.sections:
                raise UserError(
                    f"{get_model_name(self.model)} is not trained by gradients, so it has no {name} settings, "
                    f"got {dict(settings)}."
                )
            if name == "optimizer" and settings.get("name", self.optimizer.name) != self.optimizer.name:
                settings = {"options": {}, **settings}  # the previous options belong to the previous optimizer
            section = self.sections[name]
            new_sections[name] = build_settings(type(section), get_field_values(section) | dict(settings))
            for setting in settings:
                default_values.pop((name, setting), None)
        return dataclasses.replace(self, default_values=default_values, **new_sections)

    def is_explicit(self, section: str, setting: str) -> bool:
        """Returns whether the caller chose the value of a setting, even if it equals the default."""
        key = (section, setting)
        return key not in self.default_values or self.default_values[key] != getattr(self.sections[section], setting)

    def apply_stored_values(self, **stored: Mapping[str, Any]) -> Self:
        """Like `change`, for the values of a resumed run. `apply_data_defaults` keeps them, even if they are None."""
        config = self.change(**stored)
        markers = {(section, setting): _STORED for section, settings in stored.items() for setting in settings}
        return dataclasses.replace(config, default_values={**config.default_values, **markers})

    def apply_data_defaults(self, split: Split) -> Self:
        """Returns a copy in which the model's `settings_for` fills the settings that are None."""

        def is_unset(section: str, setting: str) -> bool:
            is_stored = self.default_values.get((section, setting)) == _STORED
            return getattr(getattr(self, section), setting) is None and not is_stored

        data_defaults = self.model.settings_for(split, exclude_seen=self.evaluation.excludes_seen(split))
        changes = {
            section: {name: value for name, value in settings.items() if is_unset(section, name)}
            for section, settings in data_defaults.items()
        }
        return self.change(**changes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the model's name, and the settings of each of `sections`, in a form that JSON can encode."""
        other_sections = {name: get_settings(section) for name, section in self.sections.items() if name != "model"}
        return _serialize_model(self.model) | other_sections

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], *own_classes: type[Model]) -> Self:
        """Inverts `to_dict`. The class of a model that is not registered must be among `own_classes`."""
        sections = {name: value for name, value in stored.items() if name not in (MODEL_NAME_KEY, MODEL_SETTINGS_KEY)}
        return cls.for_model(_deserialize_model(stored, own_classes), **sections)


def _serialize_model(model: Model) -> dict[str, Any]:
    check_serializable(model)
    settings = get_settings(model)
    if model.member_models:
        settings[MODEL_MEMBERS_KEY] = [_serialize_model(member) for member in model.member_models]
    return {MODEL_NAME_KEY: get_model_name(model), MODEL_SETTINGS_KEY: settings}


def _deserialize_model(stored: Mapping[str, Any], own_classes: Sequence[type[Model]]) -> Model:
    name = stored[MODEL_NAME_KEY]
    model_classes = SAVED_MODELS | {get_model_name(model_class): model_class for model_class in own_classes}
    if name not in model_classes:
        raise UserError(f"This run needs the model class {name}: pass it as `own_classes={name}`.")
    settings = dict(stored[MODEL_SETTINGS_KEY])
    if name == BLEND_MODEL_NAME:
        members = settings[MODEL_MEMBERS_KEY]
        settings[MODEL_MEMBERS_KEY] = tuple(_deserialize_model(member, own_classes) for member in members)
    return build_settings(model_classes[name], settings)
