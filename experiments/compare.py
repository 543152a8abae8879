"""Trains models over several seeds, or reads finished runs, and compares them on the test events."""

import functools
import pathlib
from collections.abc import Callable, Iterator, Sequence

from absl import flags

import nextitem_jax as nx
from nextitem_jax.evaluation.baselines import BASELINE_NAMES
from nextitem_jax.filesystem import as_path
from nextitem_jax.models.registry import get_model_label
from nextitem_jax.studies.comparison import Comparison, compare
from nextitem_jax.studies.folds import FoldComparison, compare_folds
from nextitem_jax.studies.results import make_baseline_config, train_in_subdirectory, unify_protocol

from . import command, outputs
from .flags import config_flags, data_flags, protocol_flags, reuse_flags, split_flags
from .flags.output_flags import OVERWRITE
from .gin_files import apply_gin, read_model_name
from .parameters import bind_flag, bind_model_file_flag, format_flag

MODELS = bind_flag(
    "configs", bind_model_file_flag(flags.DEFINE_list("models", [], "Names, gin files, or FILE.py:CLASS."))
)
RUNS = outputs.mark_run_input(
    flags.DEFINE_list(
        "runs",
        [],
        "Directories of finished runs, instead, oldest first. With --data, they are tested on its unseen events. "
        "--models then names only your own classes.",
    )
)
FOLDS = bind_flag(
    "folds", flags.DEFINE_integer("folds", None, "Compares --models on this many rolling temporal folds.")
)
SEEDS = flags.DEFINE_integer("seeds", 3, "The number of runs of each model.", lower_bound=1)
ADD_BASELINES = flags.DEFINE_bool("baselines", True, f"Adds {', '.join(BASELINE_NAMES)}.")
WORKDIR = flags.DEFINE_string(
    "workdir", None, "A directory for the runs, tables and plots; by default studies/compare-HASH."
)

_OUTPUT_FILES = ("comparison.csv", "comparison.md", "comparison.tex", "comparison.png", "curves.png")
_AMBIGUOUS_GIN_STEMS = (*BASELINE_NAMES, "best")


def _build_configs() -> dict[str, nx.Config]:
    """Returns the settings for each entry of `--models`, by the name of its table row."""
    configs = {}
    for entry in dict.fromkeys(MODELS.value):
        if entry.endswith(".gin"):
            config = apply_gin(nx.Config.for_model(command.load_model_class(read_model_name(entry))), [entry], [])
            stem = pathlib.Path(entry).stem
            name = entry if stem in (*_AMBIGUOUS_GIN_STEMS, *MODELS.value) else stem
        else:
            config = nx.Config.for_model(command.load_model_class(entry))
            name = get_model_label(config.model)
        configs[entry if name in configs else name] = config_flags.apply_config_flags(config, skip_inapplicable=True)
    return configs


def _iterate_named_runs(*, has_newer_data: bool) -> Iterator[tuple[str, nx.Run]]:
    """Yields each of `--runs` and then the baselines, with a row name. Runs that differ only in seed have one name."""
    names_by_identity: dict[tuple[str, str], str] = {}
    listed_runs = set()
    for directory in RUNS.value:
        member = command.load_finished_run(directory, *MODELS.value)
        _check_split_flags(member, directory)
        label = get_model_label(member.config.model)
        is_ambiguous = has_newer_data or label in names_by_identity.values()
        identity = (member.data.fingerprint, repr(member.config.change(training={"seed": 0}).to_dict()))
        name = names_by_identity.setdefault(identity, f"{label} ({directory})" if is_ambiguous else label)
        # A run that is listed twice must not count as a second seed.
        if (name, member.fingerprint) not in listed_runs:
            listed_runs.add((name, member.fingerprint))
            yield name, member
    # A warm start has test targets of its own, which a baseline cannot reproduce.
    if ADD_BASELINES.value and (has_newer_data or member.warm_start_lengths is None):
        names = [name for name in BASELINE_NAMES if name not in names_by_identity.values()]
        yield from _fit_baselines(names, member.serving_run if has_newer_data else member)


def _fit_baselines(names: Sequence[str], source: nx.Run) -> Iterator[tuple[str, nx.Run]]:
    """Yields each named baseline, fitted on the data of `source` under its protocol."""
    config = source.config.change(evaluation={"exclude_seen": source.exclude_seen})
    for name in names:
        yield name, train_in_subdirectory(source.data, make_baseline_config(name, config), parent=None)


def _check_split_flags(member: nx.Run, directory: str) -> None:
    """Raises for a flag that asks for another split than the run's, which only training could apply."""
    stored = member.config.splitting
    for name, value in split_flags.get_split_settings().items():
        if member.config.change(splitting={name: value}).splitting != stored:
            flag = format_flag(f"Splitting.{name}", value)
            raise nx.UserError(f"{directory} was not trained with {flag}, and keeps its own split: remove that flag.")


def _select_workdir(data_fingerprint: str, suffix: str = "") -> str:
    """Returns the output directory, after checking that the files in it may be replaced."""
    workdir = WORKDIR.value or f"studies/compare-{data_fingerprint[:8]}{suffix}"
    outputs.prepare_study_files(workdir, _OUTPUT_FILES, overwrite=OVERWRITE.value)
    return workdir


def _compare_runs() -> tuple[Comparison, str]:
    """Returns the comparison of `--runs`, and its output directory."""
    if FOLDS.value is not None:
        raise nx.UserError("--folds trains each model on each fold: pass --models instead of --runs.")
    evaluation_settings = protocol_flags.get_evaluation_settings()
    cutoffs = evaluation_settings.get("cutoffs")
    data = None
    if data_flags.DATA.value:
        data = reuse_flags.read_newer_data(command.load_finished_run(RUNS.value[-1], *MODELS.value))
    if data is not None and evaluation_settings.get("negatives"):
        raise nx.UserError("--negatives would sample other items for each run's catalogue: remove it, or --data.")
    comparison = Comparison.from_runs(_iterate_named_runs(has_newer_data=data is not None), data, cutoffs=cutoffs)
    return comparison, _select_workdir(comparison.protocol_key["data"], "" if data is None else "-newer")


def _compare_models() -> tuple[Comparison | FoldComparison, str]:
    """Returns the comparison of `--models`, and its output directory."""
    configs = unify_protocol(_build_configs())
    method = split_flags.get_split_settings().get("method", "time")
    if FOLDS.value is not None and method != "time":
        raise nx.UserError(f"--folds makes temporal splits: remove --split={method}.")
    data = data_flags.read_dataset(next(iter(configs.values())).splitting)
    if FOLDS.value is None:
        workdir = _select_workdir(data.fingerprint)
        compare_configs: Callable[..., Comparison | FoldComparison] = compare
    else:
        workdir = _select_workdir(data.fingerprint, f"-{FOLDS.value}-folds")
        compare_configs = functools.partial(compare_folds, folds=FOLDS.value)
    comparison = compare_configs(
        data,
        configs,
        as_path(workdir) / "runs",
        seeds=SEEDS.value,
        baselines=ADD_BASELINES.value,
        report=command.print_status,
    )
    return comparison, workdir


def _main() -> None:
    if not RUNS.value and not MODELS.value:
        raise nx.UserError("There is nothing to compare: pass --models=a,b or --runs=DIRECTORY,DIRECTORY.")
    comparison, workdir = _compare_runs() if RUNS.value else _compare_models()
    comparison.write(workdir)
    for table in comparison.make_tables(include_pairs=False):
        print(table.to_text(), end="\n\n")
    print(f"Saved tables and plots in {workdir}")


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
