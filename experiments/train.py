"""Trains a model with validation and early stopping, then tests its best epoch once."""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

import jax
from absl import flags

import nextitem_jax as nx
from nextitem_jax.data.store import is_store, load_interactions, read_store_manifest
from nextitem_jax.filesystem import SIGNAL_EXIT_STATUS_BASE, as_path
from nextitem_jax.models.registry import get_model_label
from nextitem_jax.multihost import run_on_primary_host
from nextitem_jax.runs.description import apply_stored_settings, read_stored_config, select_default_workdir
from nextitem_jax.runs.train import add_refit
from nextitem_jax.storage_format import BLEND_MODEL_NAME, EVENTS_DIRECTORY, MODEL_NAME_KEY, StoreManifest
from nextitem_jax.validation import get_settings

from . import command, metric_tables, report, run_notes
from .flags import config_flags, data_flags, host_flags, reuse_flags
from .parameters import bind_flag, bind_model_file_flag, get_given_fields

MODEL = bind_model_file_flag(flags.DEFINE_string("model", None, f"One of {', '.join(nx.MODELS)}; or FILE.py:CLASS."))
WORKDIR = flags.DEFINE_string("workdir", None, "The run directory; by default runs/MODEL-HASH.")
REFIT = flags.DEFINE_string("refit", None, "A run to train again on every event, with its settings and best epoch.")
INIT_FROM = flags.DEFINE_string("init_from", None, "A run whose settings and weights to start from, on newer --data.")
FINAL_REFIT = flags.DEFINE_bool(
    "final_refit", False, "After the test, trains again on every event. Recommendations then use that model."
)
bind_flag(
    "Controls.max_minutes",
    flags.DEFINE_float("max_minutes", None, "Stops training after this long, then validates and tests."),
)
bind_flag(
    "Controls.checkpoint_minutes",
    flags.DEFINE_float("checkpoint_minutes", nx.Controls.checkpoint_minutes, "The maximum time between checkpoints."),
)
bind_flag(
    "Controls.profile", flags.DEFINE_string("profile", None, "A directory for a profiler trace of one chunk of steps.")
)


class _TrainingInputs(NamedTuple):
    data: nx.Interactions
    config: nx.Config
    workdir: str
    heading: str  # the status text to print when training starts


def _load_source_runs() -> tuple[nx.Run | None, nx.Run | None]:
    """Returns the run that supplies the settings, and the run that supplies the initial weights."""
    model_names = [MODEL.value] if MODEL.value else []
    refit_run = command.load_finished_run(REFIT.value, *model_names) if REFIT.value else None
    init_from = command.load_finished_run(INIT_FROM.value, *model_names) if INIT_FROM.value else None
    if refit_run and refit_run.warm_start_lengths is not None and init_from is None:
        # Its few epochs would leave newly initialized weights undertrained.
        raise nx.UserError(f"{REFIT.value} had a warm start: pass its --init_from beside --refit.")
    source_run = refit_run or init_from
    if source_run:
        command.check_run_uses_models(source_run, *model_names)
    return source_run, init_from


def _select_model_name() -> str:
    """Returns `--model`, or else the model of the run in `--workdir`, or else the default."""
    if MODEL.value:
        return MODEL.value
    stored_config = read_stored_config(WORKDIR.value) if WORKDIR.value else None
    if stored_config is None:
        return command.DEFAULT_MODEL
    name = stored_config[MODEL_NAME_KEY]
    if name == BLEND_MODEL_NAME:
        raise nx.UserError(f"{WORKDIR.value} holds a blend, which cannot be trained: choose a new --workdir.")
    if name not in nx.MODELS:
        raise nx.UserError(f"{WORKDIR.value} holds a run of the model class {name}: pass --model=FILE.py:{name}.")
    return name


def _build_config(source_run: nx.Run | None) -> nx.Config:
    """Returns the model's defaults or the settings of `source_run`, changed by gin and the flags."""
    if source_run is None:
        config = nx.Config.for_model(command.load_model_class(_select_model_name()))
    elif REFIT.value:
        config = source_run.refit_config()
    else:
        config = source_run.update_config()
    return config_flags.apply_config_flags(config)


def _read_resumed_manifest() -> StoreManifest | None:
    """Returns the manifest of the dataset of the run in `--workdir`, or None if there is none."""
    if not WORKDIR.value:
        return None
    directory = as_path(WORKDIR.value) / EVENTS_DIRECTORY
    return run_on_primary_host(lambda: read_store_manifest(directory) if is_store(directory) else None)


def _read_dataset(source_run: nx.Run | None) -> reuse_flags.ReadResult:
    """Reads `--data` as the resumed run, or else `source_run`, read its own. Without the flag, returns theirs."""
    resumed_manifest = _read_resumed_manifest()
    if data_flags.DATA.value and resumed_manifest:
        return reuse_flags.read_like_run(reuse_flags.StoredOptions.from_manifest(resumed_manifest))
    if data_flags.DATA.value:
        return reuse_flags.read_like_run(
            reuse_flags.StoredOptions.from_dataset(source_run.data) if source_run else None
        )
    if source_run:
        return reuse_flags.reuse_run_dataset(source_run.data)
    if WORKDIR.value and resumed_manifest and jax.process_count() == 1:  # other hosts may lack the directory
        return reuse_flags.reuse_run_dataset(load_interactions(as_path(WORKDIR.value) / EVENTS_DIRECTORY))
    return reuse_flags.read_like_run(None)


def _list_changed_settings(before: nx.Config, after: nx.Config) -> list[tuple[str, object, object]]:
    """Returns the gin name, old value and new value of each setting that differs between two configs of a model."""
    return [
        (f"{type(section).__name__}.{name}", value, getattr(after.sections[section_name], name))
        for section_name, section in before.sections.items()
        for name, value in get_settings(section).items()
        if value != getattr(after.sections[section_name], name)
    ]


@contextlib.contextmanager
def _interrupt_on_signal(interrupt: threading.Event) -> Iterator[None]:
    """Makes the first SIGTERM or SIGINT stop training after a checkpoint. A second one ends the process at once."""
    received_signal: int = signal.SIGTERM  # another host may be the one that receives it

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal received_signal
        received_signal = signal_number
        interrupt.set()
        signal.signal(signal_number, signal.SIG_DFL)

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    except nx.TrainingInterruptedError:
        command.print_status("Interrupted, and saved: repeat the command to resume.")
        sys.exit(SIGNAL_EXIT_STATUS_BASE + received_signal)


def _print_result(config: nx.Config, trained_run: nx.Run, init_from: nx.Run | None) -> None:
    model = get_model_label(config.model)
    if config.model.is_gradient_trained:
        model += f" with {config.loss.name}"
    source_name, _, _ = trained_run.data.source.partition(", ")
    print(f"{model} on {source_name}")
    changes = _list_changed_settings(config, trained_run.config)
    data_defaults = [f"{name} = {value!r}" for name, old_value, value in changes if old_value is None]
    if data_defaults:
        print(metric_tables.wrap_text(f"Chosen from the data: {', '.join(data_defaults)}."))
    if init_from and not REFIT.value:
        note = run_notes.describe_warm_start(trained_run, config.splitting, init_from, str(INIT_FROM.value))
        if note:
            print(metric_tables.wrap_text(note))
    print(metric_tables.format_run_summary(trained_run.metrics), flush=True)


def _train_refit(tested_run: nx.Run, workdir: str, init_from: nx.Run | None, controls: nx.Controls) -> None:
    """Trains or resumes the refit, with its own progress display."""
    if "test" not in tested_run.metrics:
        print("--final_refit has no effect, because this run has trained on every event.")
        return
    heading = f"Refitting on every event into {os.path.join(workdir, tested_run.get_refit_directory(workdir).name)}"
    with contextlib.closing(report.ProgressDisplay(tested_run.refit_config().training, heading)) as display:
        refit_controls = dataclasses.replace(controls, observe=display, profile=None)
        metrics = add_refit(tested_run, workdir, init_from=init_from, controls=refit_controls).serving_run.metrics
    print(f"Refitted on every event for {metrics['best_epoch']:.4g} epochs: recommendations now use the refit.")
    if metrics["stopped_by"] == "max_minutes":
        print("--max_minutes stopped the refit: repeat the command to resume.")


def _describe_stored_settings(requested_config: nx.Config, config: nx.Config, data: nx.Interactions) -> list[str]:
    """Returns a line with the settings in which a resumed run's `config` differs from a new run's, if there are any."""
    changes = _list_changed_settings(_resolve_ties(requested_config, data), config)
    stored_values = [f"{name} = {value!r}" for name, _, value in changes]
    return [f"Keeping the run's stored settings: {', '.join(stored_values)}."] if stored_values else []


def _resolve_ties(config: nx.Config, data: nx.Interactions) -> nx.Config:
    return config.change(splitting={"ties": config.splitting.resolve_ties(data).ties})


def _prepare_training(source_run: nx.Run | None, init_from: nx.Run | None) -> _TrainingInputs:
    """Reads the dataset and applies the protocol, which a resumed run's stored settings may decide."""
    requested_config = _build_config(source_run)
    raw_data, remarks = _read_dataset(source_run)
    config = _resolve_ties(apply_stored_settings(requested_config, WORKDIR.value or None), raw_data)
    data, data_status = report.prepare_dataset(raw_data, config.splitting)
    workdir = WORKDIR.value
    if not workdir:
        workdir, config = select_default_workdir(data, config, init_from.fingerprint if init_from else None)
    stored_settings = _describe_stored_settings(requested_config, config, raw_data)
    heading = "\n".join([*remarks, data_status, *stored_settings, f"Training into {workdir}"])
    return _TrainingInputs(data, config, workdir, heading)


def _main() -> None:
    host_flags.join_hosts()
    source_run, init_from = _load_source_runs()
    data, config, workdir, heading = _prepare_training(source_run, init_from)
    display = report.ProgressDisplay(config.training, heading)
    controls = nx.Controls(observe=display, **get_given_fields(nx.Controls))
    with _interrupt_on_signal(controls.interrupt):
        with contextlib.closing(display):
            trained_run = nx.train(data, config, workdir, init_from=init_from, controls=controls)
        _print_result(config, trained_run, init_from)
        if FINAL_REFIT.value:
            _train_refit(trained_run, workdir, init_from, controls)
        elif refit_note := run_notes.describe_refit(trained_run, workdir):
            command.print_status(refit_note)
    print(f"Saved in {workdir}")


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
