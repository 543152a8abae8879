"""Searches a model's settings on validation, and writes the best as a gin file. Repeat it to resume."""

import ast

import optuna
from absl import flags

import nextitem_jax as nx
from nextitem_jax.filesystem import as_path, open_atomic_writer
from nextitem_jax.runs.description import select_default_workdir
from nextitem_jax.studies.study_storage import read_stored_ties
from nextitem_jax.studies.tuning import SearchRange, Space, tune

from . import command, outputs
from .flags import config_flags, data_flags
from .flags.output_flags import OVERWRITE
from .gin_files import format_gin, get_section_names
from .parameters import bind_flag

MODEL = flags.DEFINE_string("model", command.DEFAULT_MODEL, "A model's name, or FILE.py:CLASS.")
WORKDIR = flags.DEFINE_string("workdir", None, "The study's directory; by default studies/MODEL-HASH.")
TRIALS = flags.DEFINE_integer("trials", None, "The budget in trials; 20 if there is no other.", lower_bound=1)
MINUTES = flags.DEFINE_float("minutes", None, "The budget in minutes, summed over workers.", lower_bound=1e-3)
SEARCH = bind_flag(
    "space",
    flags.DEFINE_multi_string(
        "search", [], "Replaces the default space: 'Atm.order = [2, 3, 4]' or 'Optimizer.penalty = 1e-4 to 0.1'."
    ),
)

_BEST_SETTINGS_FILE = "best.gin"


def _parse_search_space(config: nx.Config) -> Space | None:
    """Returns the space that `--search` gives, or None for the default space."""
    section_names = get_section_names(config)
    space = {}
    for statement in SEARCH.value:
        gin_name, _, values = statement.partition("=")
        class_name, _, setting = gin_name.strip().partition(".")
        try:
            space[f"{section_names[class_name]}.{setting}"] = _parse_search_values(values.strip())
        except ValueError, SyntaxError, TypeError, KeyError:
            raise nx.UserError(
                f"Cannot read --search={statement!r}: "
                "write 'Model.width = [32, 64]' or 'Optimizer.penalty = 1e-4 to 0.1'."
            ) from None
    return space or None


def _parse_search_values(text: str) -> SearchRange | list:
    """Parses a list of choices, or `LOW to HIGH`."""
    if text.startswith("["):
        return ast.literal_eval(text)
    bounds = [ast.literal_eval(bound.strip()) for bound in text.split(" to ")]
    if not all(isinstance(bound, int | float) for bound in bounds):
        raise TypeError(f"The bounds of a range must be numbers, got {bounds}.")
    return SearchRange(*bounds)


def _select_default_study(data: nx.Interactions, config: nx.Config) -> str:
    """Returns the default directory. Without --ties, a study under "file-order" is resumed if there is no other."""
    workdir, _ = select_default_workdir(data, config, parent="studies")
    if config.splitting.ties or read_stored_ties(workdir):
        return workdir
    file_order_config = config.change(splitting={"ties": "file-order"})
    file_order_workdir, _ = select_default_workdir(data, file_order_config, parent="studies")
    if not read_stored_ties(file_order_workdir):
        return workdir
    command.print_status(f"Resuming {file_order_workdir}, with --ties=file-order. --ties=basket starts a new study.")
    return file_order_workdir


def _main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    config = config_flags.apply_config_flags(nx.Config.for_model(command.load_model_class(MODEL.value)))
    space = _parse_search_space(config)
    config = config.change(splitting={"ties": config.splitting.ties or read_stored_ties(WORKDIR.value or None)})
    data = data_flags.read_dataset(config.splitting)
    workdir = WORKDIR.value
    if not workdir:
        workdir = _select_default_study(data, config)
    outputs.prepare_study_files(workdir, [_BEST_SETTINGS_FILE], overwrite=OVERWRITE.value)
    result = tune(
        data, config, workdir, space=space, trials=TRIALS.value, minutes=MINUTES.value, report=command.print_status
    )
    trial_counts = ", ".join(f"{count} {state}" for state, count in result.trials.items())
    ties = result.config.splitting.ties
    summary = f"Validation {result.metric} {result.score:.4f}. Trials: {trial_counts}. Ties: {ties}."
    with open_atomic_writer(as_path(workdir) / _BEST_SETTINGS_FILE) as file:
        file.write(f"# {summary}\n{format_gin(result.config, MODEL.value)}".encode())
    print(summary)
    print(f"Train it with --model={MODEL.value} --gin_file={workdir}/{_BEST_SETTINGS_FILE}")


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
