"""Search spaces over settings, and their translation to Optuna's distributions and parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from optuna import distributions

from nextitem_jax.config import Config
from nextitem_jax.errors import UserError
from nextitem_jax.validation import get_settings

_TUNABLE_SECTIONS = ("model", "loss", "optimizer", "training")
_MIN_LOG_SCALE_RATIO = 10
_PENALTY_CHOICES = (0.0, 0.001, 0.01, 0.1)  # for a config without a penalty
# The choices for any model with a field of that name. They are not ranges, because each value is compiled.
_MODEL_CHOICES: dict[str, Sequence[Any]] = {
    "order": (1, 2, 3, 4, 5, 6, 10),
    "dropout": (0.1, 0.2, 0.3, 0.5, 0.7),
    "input_dropout": (0.0, 0.25, 0.5, 0.7),
    "output_dropout": (0.0, 0.3, 0.5),
    "alpha": (0.1, 0.2, 0.4, 0.6, 0.8),
    "decay": (0.4, 0.6, 0.8, 0.9),
    "backward": (0.0, 0.25, 0.5, 1.0),
    "damping": (0.0, 0.25, 0.5, 1.0),
}


@dataclasses.dataclass(frozen=True)
class SearchRange:
    """A closed range: of integers if both bounds are, and log-scaled if it is positive and spans a factor of ten."""

    low: float
    high: float


Domain = SearchRange | Sequence[Any]  # a sequence lists the choices
Space = Mapping[str, Domain]  # by "section.setting"


def make_default_space(config: Config) -> dict[str, Domain]:
    """Returns a space over the learning rate, the penalty, and the model's order, dropout and mixing weights."""
    model_settings = get_settings(config.model)
    space: dict[str, Domain] = {
        f"model.{name}": choices for name, choices in _MODEL_CHOICES.items() if model_settings.get(name) in choices
    }
    if config.model.is_gradient_trained:
        learning_rate = config.optimizer.learning_rate
        penalty = config.optimizer.penalty
        space["optimizer.learning_rate"] = SearchRange(learning_rate / 3, learning_rate * 5)
        space["optimizer.penalty"] = SearchRange(penalty / 10, penalty * 10) if penalty else _PENALTY_CHOICES
    return space


def check_space(space: Space, config: Config) -> None:
    """Raises a `UserError` unless `space` is non-empty and holds only valid values of tunable settings."""
    if not space:
        raise UserError("The search space of this model is empty: name the settings to tune in `space`.")
    for name, domain in space.items():
        section, _, _ = name.partition(".")
        if section not in _TUNABLE_SECTIONS or name == "training.seed":
            raise UserError(
                f"{name} cannot be tuned: `space` takes settings of the model, loss, optimizer and training, "
                "except the seed."
            )
        if isinstance(domain, SearchRange) and not domain.low < domain.high:
            raise UserError(f"The range of {name} in `space` must be increasing, got {domain.low} to {domain.high}.")
        values = (domain.low, domain.high) if isinstance(domain, SearchRange) else domain
        if len(values) == 0:
            raise UserError(f"The choices for {name} in `space` are empty: give at least one.")
        for value in values:
            apply_settings(config, {name: value})


def apply_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Returns a copy of `config` with `settings`, whose keys have the form "section.setting"."""
    changes: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        section, _, setting = name.partition(".")
        changes.setdefault(section, {})[setting] = value
    return config.change(**changes)


def make_distributions(space: Space) -> dict[str, distributions.BaseDistribution]:
    """Returns the Optuna distribution of each setting."""
    return {name: _make_distribution(domain) for name, domain in space.items()}


def encode_params(config: Config, space: Space) -> dict[str, Any]:
    """Returns the Optuna parameters for those settings of `config` whose values lie in `space`."""
    sections = config.to_dict()
    params = {}
    for name, domain in space.items():
        section, _, setting = name.partition(".")
        value = sections[section][setting]
        if isinstance(domain, SearchRange):
            if value is not None and domain.low <= value <= domain.high:
                params[name] = value
        elif value in domain:
            params[name] = repr(domain[domain.index(value)])  # equal values can differ in repr, as 1 and 1.0 do
    return params


def decode_params(params: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """Returns the settings that the Optuna parameters of a trial stand for."""
    return {
        name: params[name] if isinstance(domain, SearchRange) else _index_choices(domain)[params[name]]
        for name, domain in space.items()
    }


def _make_distribution(domain: Domain) -> distributions.BaseDistribution:
    if not isinstance(domain, SearchRange):
        return distributions.CategoricalDistribution([repr(choice) for choice in domain])
    is_log_scaled = 0 < _MIN_LOG_SCALE_RATIO * domain.low <= domain.high
    if isinstance(domain.low, int) and isinstance(domain.high, int):
        return distributions.IntDistribution(domain.low, domain.high, log=is_log_scaled)
    return distributions.FloatDistribution(domain.low, domain.high, log=is_log_scaled)


def _index_choices(choices: Sequence[Any]) -> dict[str, Any]:
    """Returns the choices by their repr. Optuna stores only scalars, and a choice may be a tuple of layers."""
    return {repr(choice): choice for choice in choices}
