"""The storage format of runs, event stores and studies: every stored name, and the upgrades between versions.

Python identifiers may change freely, because other modules read and write stored data only through this one. Three
groups of stored names are public API, and are stored as users write them: the names of settings, the names of
models, and the paths of a model's variables. The format tests pin them.

To change the format, increment `FORMAT_VERSION` and add a step to `upgrade_run_description` or
`upgrade_store_manifest`. To add a setting, add it to `ADDED_SETTINGS`. docs/runs.md describes the format.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from nextitem_jax.errors import UserError

FORMAT_VERSION = 2

type Json = dict[str, Any]

# Entries of a run directory.
RUN_DESCRIPTION_FILE = "run.json"
METRICS_FILE = "metrics.json"
METRIC_LOG_FILE = "log.jsonl"
WARM_START_LENGTHS_FILE = "inherited.npy"
LOCK_FILE = ".lock"
EVENTS_DIRECTORY = "events"
CHECKPOINTS_DIRECTORY = "checkpoints"
TENSORBOARD_DIRECTORY = "tensorboard"
REFIT_DIRECTORY_PREFIX = "refit-"  # followed by the start of the fingerprint of the run that was refitted

# Entries of an event store.
STORE_MANIFEST_FILE = "store.json"
USER_IDS_FILE = "user_ids.parquet"
ITEM_IDS_FILE = "item_ids.parquet"
ID_COLUMN = "id"
SPLIT_OFFSETS_ARRAY = "cuts"
EVENT_FEATURE_ARRAY_PREFIX = "feature_"
FILTERED_EVENTS_ARRAY_PREFIX = "filtered_"  # followed by each of `HISTORIES_KEYS`

# Entries of a study directory, and names inside its journal.
TRIAL_MINUTES_KEY = "minutes"
STUDY_JOURNAL_FILE = "trials.jsonl"
STUDY_LOCK_FILE = ".trials.lock"
BEST_CONFIG_FILE = "best.gin"
STUDY_NAME = "nextitem"
SEARCH_RANGE_FORMAT = "Between(low={low!r}, high={high!r})"

# Orbax items of a checkpoint.
VARIABLES_ITEM = "variables"
OPTIMIZER_ITEM = "optimizer"
BEST_VARIABLES_ITEM = "best"
PROGRESS_ITEM = "record"
CHECKSUMS_ITEM = "checksums"  # absent in version 1
ARRAY_PATH_SEPARATOR = ":"

# Keys of a serialized config, beside one key for each other section.
MODEL_NAME_KEY = "name"
MODEL_SETTINGS_KEY = "model"
MODEL_MEMBERS_KEY = "members"  # among the settings of a blend
BLEND_MODEL_NAME = "blend"

# Keys of a row of the metric log.
EPOCH_KEY = "epoch"
LOSS_KEY = "loss"
SECONDS_KEY = "seconds"
VALIDATION_KEY_PREFIX = "validation/"

# Each of these maps a Python attribute to its stored key.
HISTORIES_KEYS = {"users": "users", "offsets": "offsets", "items": "items", "times": "times"}
TRAIN_STATE_KEYS = {
    "optimizer_state": "optimizer_state",
    "step": "step",
    "seed": "seed",
    "raw_variables": "unaveraged",
    "average_normalizer": "averaged_weight",
}
PROGRESS_KEYS = {
    "selection_metric": "selected_by",
    "chunks_per_epoch": "chunks_per_epoch",
    "losses": "losses",
    "epoch_seconds": "epoch_seconds",
    "scheduled_validations": "scheduled",
    "final_validation": "closing",
    "chunk_count": "chunks",
    "chunk_loss_sum": "chunk_losses",
    "chunk_seconds": "chunk_seconds",
    "compile_seconds": "compile_seconds",
}
PROGRESS_METRICS_KEYS = {
    "selection_metric": "selected_by",
    "best_epoch": "best_epoch",
    "losses": "losses",
    "epoch_seconds": "epoch_seconds",
    "validations": "validations",
    "compile_seconds": "compile_seconds",
}

# Version 1 stores no filters, but each one that dropped a row left a reason that starts with one of these.
VERSION_1_REASON_PREFIXES = {
    "min_rating": ("a rating under", "a blank rating"),
    "event_types": ("another type of event",),
    "since": ("a time before",),
    "until": ("a time from",),
    "duplicates": ("a duplicate",),
    "min_user_events": ("a user of under",),
    "min_item_events": ("an item of under",),
}

# Settings that version 1 lacks, by (section, setting), each with the value that reproduces version 1's behavior.
# A model's section is its registered name.
ADDED_SETTINGS: dict[tuple[str, str], Any] = {
    ("splitting", "ties"): "file-order",
    ("splitting", "target_events"): [],
    ("splitting", "drop_outliers"): True,
    ("training", "event_weights"): {},
    ("auto", "event_types"): None,
    ("auto", "ratings"): False,
    ("auto", "time_gaps"): False,
}


class EvaluationProtocol(TypedDict, total=False):
    """The `protocol` of `metrics.json`. A run without held-out events lacks the counts and the ranking."""

    split: str  # "leave-one-out", "time", "ready-made", "none" or, for an evaluation on newer data, "newer"
    timestamp_ties: str  # `Splitting.ties`
    target_events: list[str]
    validation_from: str
    test_from: str
    train_only_users: int
    test_users_without_history: int
    ranking: str  # "full" or "sampled"
    negatives: int | None
    exclude_seen: bool
    ties: str  # how equal scores are ranked
    items: int
    users: int
    targets: int
    unseen_target_share: float
    repeated_target_share: float


class ValidationSample(TypedDict):
    """The `validated_on` of `metrics.json`."""

    users: int
    is_sample: bool


class RunMetrics(TypedDict, total=False):
    """The contents of `metrics.json`. A run without held-out events has no metrics of held-out events."""

    test: dict[str, float]
    validation: dict[str, float]
    slices: dict[str, dict[str, float]]  # of the test; absent in version 1
    baselines: dict[str, dict[str, float]]  # their test metrics; absent in version 1
    protocol: EvaluationProtocol
    validated_on: ValidationSample
    selected_by: str
    best_epoch: float
    losses: list[float]
    epoch_seconds: list[float]
    validations: list[dict[str, float]]
    compile_seconds: float
    stopped_by: str  # "patience", "epochs" or "max_minutes"


class StoreManifest(TypedDict):
    """The contents of `store.json`."""

    arrays: list[str]  # the names of the `.npy` files, without the suffix
    fingerprint: str
    feature_fingerprint: str | None
    source: str
    dropped: dict[str, int]
    positional_user_ids: bool
    columns: Json | None  # the fields of `Columns`; None if unknown
    filters: Json | None  # the fields of `Filters`; None if unknown
    event_type_names: list[str]
    ties: Literal["basket", "file-order"] | None


@dataclasses.dataclass(frozen=True)
class RunDescription:
    """The contents of `run.json`.

    Attributes:
        config: the result of `Config.to_dict`, with JSON types.
        data_fingerprint: `Interactions.fingerprint`.
        feature_fingerprint: `Interactions.feature_fingerprint`, or None if the run reads no features.
        data_source: `Interactions.source`.
        warm_start_fingerprint: `Run.fingerprint` of the run that supplied the initial weights, if any.
    """

    config: Json
    data_fingerprint: str
    feature_fingerprint: str | None
    data_source: str
    warm_start_fingerprint: str | None


def get_stored_fields(instance: object, keys: Mapping[str, str]) -> Json:
    """Returns the attributes of `instance` that `keys` lists, under their stored keys."""
    return {key: getattr(instance, attribute) for attribute, key in keys.items()}


def get_attribute_values(stored: Mapping[str, Any], keys: Mapping[str, str]) -> Json:
    """Inverts `get_stored_fields`: returns the values of `stored` under their Python attribute names."""
    return {attribute: stored[key] for attribute, key in keys.items() if key in stored}


def encode_run_description(description: RunDescription) -> Json:
    """Returns the JSON object of `run.json`."""
    return {
        "format_version": FORMAT_VERSION,
        "config": description.config,
        "data": {
            "fingerprint": description.data_fingerprint,
            "feature_fingerprint": description.feature_fingerprint,
            "source": description.data_source,
        },
        "origin": description.warm_start_fingerprint,
    }


def decode_run_description(stored: Any, path: object) -> RunDescription:
    """Parses the JSON value of `run.json`, of any released version. `path` is for error messages."""
    _check_version(stored, path)
    try:
        stored = upgrade_run_description(stored)
        return RunDescription(
            config=stored["config"],
            data_fingerprint=stored["data"]["fingerprint"],
            feature_fingerprint=stored["data"]["feature_fingerprint"],
            data_source=stored["data"]["source"],
            warm_start_fingerprint=stored["origin"],
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is corrupt ({error!r}): restore it from a backup.") from None


def upgrade_run_description(stored: Json) -> Json:
    """Returns the JSON object of `run.json` in the current version, with every setting that it lacks added."""
    data = {"feature_fingerprint": None} | stored["data"]
    return stored | {"format_version": FORMAT_VERSION, "config": _fill_added_settings(stored["config"]), "data": data}


def upgrade_run_metrics(stored: RunMetrics) -> RunMetrics:
    """Returns the contents of `metrics.json` with the protocol entries that version 1 implies."""
    protocol = stored["protocol"].copy()
    protocol.setdefault("timestamp_ties", "file-order")
    if "users" in protocol:
        protocol.setdefault("targets", protocol["users"])
    return stored | {"protocol": protocol}


def encode_store_manifest(manifest: StoreManifest) -> Json:
    """Returns the JSON object of `store.json`."""
    return {"format_version": FORMAT_VERSION, **manifest}


def upgrade_store_manifest(stored: Any, path: object) -> StoreManifest:
    """Returns the JSON value of `store.json` in the current version. `path` is for error messages."""
    _check_version(stored, path)
    if stored["format_version"] == 1:
        # Version 1 marks positional user IDs only by the source text that `Interactions.from_sequences` sets.
        is_positional = stored["source"] == "lists in memory"
        stored = stored | {"positional_user_ids": is_positional, "event_type_names": []}
        stored |= dict.fromkeys(["columns", "filters", "feature_fingerprint", "ties"])
    return stored | {"format_version": FORMAT_VERSION}


def hash_run_identity(description: RunDescription) -> str:
    """Returns the eight hexadecimal digits in the name of a default run directory.

    The hash ignores `Training.epochs`, which may be raised, and every added setting that has its version 1 value.
    Adding a setting therefore renames no directory.
    """
    config = drop_added_settings(description.config)
    config["training"]["epochs"] = 1
    identity = [description.data_fingerprint, config, description.warm_start_fingerprint]
    if description.feature_fingerprint is not None:
        identity.append(description.feature_fingerprint)
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]


def drop_added_settings(config: Json) -> Json:
    """Returns a serialized config, or a member of a blend, without the added settings that have version 1 values."""
    config = json.loads(json.dumps(config))
    for section, setting, value in _list_added_settings(config):
        if config[section].get(setting) == value:
            config[section].pop(setting, None)
    if config[MODEL_NAME_KEY] == BLEND_MODEL_NAME:
        model_settings = config[MODEL_SETTINGS_KEY]
        model_settings[MODEL_MEMBERS_KEY] = list(map(drop_added_settings, model_settings[MODEL_MEMBERS_KEY]))
    return config


def _fill_added_settings(config: Json) -> Json:
    """Returns a serialized config, or a member of a blend, with the version 1 value of each setting that it lacks."""
    config = json.loads(json.dumps(config))
    for section, setting, value in _list_added_settings(config):
        config[section].setdefault(setting, value)
    if config[MODEL_NAME_KEY] == BLEND_MODEL_NAME:
        model_settings = config[MODEL_SETTINGS_KEY]
        model_settings[MODEL_MEMBERS_KEY] = list(map(_fill_added_settings, model_settings[MODEL_MEMBERS_KEY]))
    return config


def _list_added_settings(config: Json) -> list[tuple[str, str, Any]]:
    """Returns the section, name and version 1 value of each added setting that applies to `config`."""
    applicable = []
    for (owner, setting), value in ADDED_SETTINGS.items():
        section = MODEL_SETTINGS_KEY if owner == config[MODEL_NAME_KEY] else owner
        if section in config:
            applicable.append((section, setting, value))
    return applicable


def _check_version(stored: Any, path: object) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so it was not written by nextitem: choose another directory.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, from a newer release; this one reads up to {FORMAT_VERSION}: "
            "upgrade nextitem-jax."
        )
