"""The description in `run.json`: reading it, naming a run by it, and reconciling it with a request to resume."""

import json
import os
from typing import Any

from etils import epath

from nextitem_jax.config import Config
from nextitem_jax.data.histories import WEIGHT_FEATURE
from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.protocol import apply_protocol
from nextitem_jax.errors import UserError
from nextitem_jax.filesystem import PathLike, as_path, read_json
from nextitem_jax.models.registry import get_model_name
from nextitem_jax.multihost import run_on_primary_host
from nextitem_jax.storage_format import (
    METRICS_FILE,
    MODEL_NAME_KEY,
    RUN_DESCRIPTION_FILE,
    Json,
    RunDescription,
    RunMetrics,
    decode_run_description,
    hash_run_identity,
    upgrade_run_metrics,
)

_SettingKey = tuple[str, str]  # a section and one of its settings
_EPOCHS_KEY = ("training", "epochs")


def describe_run(data: Interactions, config: Config, warm_start_fingerprint: str | None) -> RunDescription:
    """Returns the description of a run of `config` on `data`."""
    reads_features = (
        config.splitting.ties == "basket"
        or config.splitting.target_events
        or config.training.event_weights
        or config.model.required_features
        or WEIGHT_FEATURE in data.histories.event_features
    )
    feature_fingerprint = data.feature_fingerprint if reads_features else None
    return RunDescription(
        _encode_config(config), data.fingerprint, feature_fingerprint, data.source, warm_start_fingerprint
    )


def prepare_inputs(data: Interactions, config: Config) -> tuple[Interactions, Config]:
    """Returns the dataset as a run of `config` stores it, and `config` with `Splitting.ties` resolved."""
    config = config.change(splitting={"ties": config.splitting.resolve_ties(data).ties})
    return apply_protocol(data, config.splitting), config


def has_run(directory: epath.Path) -> bool:
    """Returns whether `directory` holds a run, finished or not."""
    return (directory / RUN_DESCRIPTION_FILE).exists()


def read_description(directory: epath.Path) -> RunDescription:
    """Reads the description of the run in `directory`, upgraded to the current format."""
    if not has_run(directory):
        raise UserError(f"{directory} holds no run: give the directory that training saved into.")
    path = directory / RUN_DESCRIPTION_FILE
    return decode_run_description(read_json(path), path)


def read_metrics(directory: epath.Path) -> RunMetrics | None:
    """Reads the metrics of the run in `directory`, upgraded to the current format; None if it is unfinished."""
    path = directory / METRICS_FILE
    return upgrade_run_metrics(read_json(path)) if path.exists() else None


def read_stored_config(workdir: PathLike) -> Json | None:
    """Returns the serialized config of the run in `workdir`, or None if it holds no run. Every host must call it."""
    directory = as_path(workdir)
    return run_on_primary_host(lambda: read_description(directory).config if has_run(directory) else None)


def apply_stored_settings(config: Config, workdir: PathLike | None) -> Config:
    """Makes a config resume the run in `workdir`, even if that run has other defaults.

    Args:
        config: the requested settings.
        workdir: a run directory, which need not exist.

    Returns:
        `config`, with the stored value of each setting that is not explicit. A section in which an explicit setting
        conflicts with the stored one is left unchanged, and opening the directory then reports the conflict.
    """
    stored = None if workdir is None else read_stored_config(workdir)
    if stored is None or stored[MODEL_NAME_KEY] != get_model_name(config.model):
        return config
    stored = _fill_missing_settings(stored, config)
    requested = _encode_config(config)
    conflicting_sections = {
        section
        for section, setting in _find_conflicts(stored, requested)
        # None is a request for a data-dependent default, which is compared once it is filled.
        if config.is_explicit(section, setting) and requested[section][setting] is not None
    }
    changes = {
        section: {name: value for name, value in stored[section].items() if not config.is_explicit(section, name)}
        for section in config.sections
        if section not in conflicting_sections
    }
    return config.apply_stored_values(**changes)


def list_differences(stored: RunDescription, requested: RunDescription, config: Config) -> list[str]:
    """Returns a phrase for each reason why `requested`, whose settings are `config`, cannot resume `stored`."""
    differences = []
    if stored.data_fingerprint != requested.data_fingerprint:
        differences.append("its data differs")
    elif stored.feature_fingerprint != requested.feature_fingerprint:
        differences.append("its event features differ")
    if stored.warm_start_fingerprint != requested.warm_start_fingerprint:
        differences.append("it started from other weights")
    stored_name = stored.config[MODEL_NAME_KEY]
    requested_name = requested.config[MODEL_NAME_KEY]
    if stored_name != requested_name:
        return [*differences, f"its model is {stored_name}, not {requested_name}"]
    stored_config = _fill_missing_settings(stored.config, config)
    conflicts = _find_conflicts(stored_config, requested.config)
    for section, setting in sorted(conflicts, key=lambda key: not config.is_explicit(*key)):
        stored_value = stored_config[section].get(setting)
        differences.append(f"its {section}.{setting} is {stored_value!r}, not {requested.config[section][setting]!r}")
    return differences


def select_default_workdir(
    data: Interactions, config: Config, warm_start_fingerprint: str | None = None, parent: PathLike = "runs"
) -> tuple[str, Config]:
    """Names a run directory after its contents.

    Args:
        data: the dataset.
        config: the requested settings.
        warm_start_fingerprint: `Run.fingerprint` of the run that supplies the initial weights, if any.
        parent: the directory that holds the run directories.

    Returns:
        The path `PARENT/MODEL-HASH`, and the config to train with. The hash ignores `Training.epochs`, so a shorter
        run is extended; the config makes that setting explicit. If the directory holds a longer run, the path ends
        in the number of epochs.
    """
    epochs = config.training.epochs
    data, config = prepare_inputs(data, config)
    identity_hash = hash_run_identity(describe_run(data, config, warm_start_fingerprint))
    workdir = f"{os.fspath(parent)}/{get_model_name(config.model)}-{identity_hash}"
    stored = read_stored_config(workdir)
    if stored is not None and stored["training"]["epochs"] > epochs:
        workdir = f"{workdir}-{epochs}"
    return workdir, config.change(training={"epochs": epochs})


def _encode_config(config: Config) -> Json:
    """Returns `config.to_dict()` as JSON decodes it, with lists for tuples."""
    return json.loads(json.dumps(config.to_dict()))


def _fill_missing_settings(stored: Json, config: Config) -> Json:
    """Returns `stored` with defaults for the settings that it lacks, such as a new field of a user's own model."""
    model_classes = [type(model) for model in (config.model, *config.model.member_models)]
    try:
        return _encode_config(Config.from_dict(stored, *model_classes))
    except UserError:
        return stored  # it needs other classes or fields, so it describes another run


def _find_conflicts(stored: Json, requested: Json) -> list[_SettingKey]:
    """Returns the settings of two serialized configs of one model that differ. More epochs are no conflict."""

    def is_compatible(key: _SettingKey, stored_value: Any, requested_value: Any) -> bool:
        return requested_value >= stored_value if key == _EPOCHS_KEY else requested_value == stored_value

    return [
        (section, setting)
        for section, settings in requested.items()
        if section != MODEL_NAME_KEY
        for setting, value in settings.items()
        if not is_compatible((section, setting), stored[section].get(setting), value)
    ]
