"""Reproduces a paper's experiments: `reproduce atm` or `reproduce hybrids`. Repeat it to resume."""

import optuna
from absl import flags

import nextitem_jax as nx
from nextitem_jax.errors import check_known_names
from nextitem_jax.studies.papers import PAPERS, Paper, Reproduction
from nextitem_jax.studies.reports import write_report

from . import command
from .flags import data_flags
from .parameters import bind_flag, get_given_fields

PAPER = flags.DEFINE_string("paper", None, "atm or hybrids; it may also be the first argument.")
WORKDIR = flags.DEFINE_string(
    "workdir", None, "A directory for the runs, tables and plots; by default studies/PAPER-HASH."
)
EXPERIMENTS = flags.DEFINE_list(
    "parts", None, "atm: methods, aggregations, orders, attention. hybrids: methods, ablations."
)
MODELS = flags.DEFINE_list("models", None, "Keeps only these methods in the main table.")
REFERENCE_DATASET = flags.DEFINE_string(
    "like", None, "The paper's dataset whose published metrics are printed beside those of your --data."
)
SEEDS = flags.DEFINE_integer("seeds", 3, "The number of runs of each method.", lower_bound=1)
bind_flag("Training.epochs", flags.DEFINE_integer("epochs", None, "The maximum number of epochs of each run."))
TUNE_MINUTES = flags.DEFINE_float("tune_minutes", 0, "Tunes each method for this long first.", lower_bound=0)
QUICK = flags.DEFINE_bool("quick", False, "Small models, a sample of users, 5 epochs and one seed.")


def _select_reference_dataset(paper: Paper) -> str | None:
    """Returns `--like`, or else the paper's dataset that `--data` or `--prepare` names, if any."""
    if REFERENCE_DATASET.value:
        check_known_names([REFERENCE_DATASET.value], paper.datasets, "--like cannot be")
        return REFERENCE_DATASET.value
    for name in (data_flags.DATA.value, data_flags.PREPARE.value):
        if name in paper.datasets:
            return name
    return None


def _main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if PAPER.value not in PAPERS:
        raise nx.UserError(f"Name the paper to reproduce: {' or '.join(PAPERS)}.")
    paper = PAPERS[PAPER.value]
    check_known_names(EXPERIMENTS.value or (), paper.parts, "--parts cannot be")
    check_known_names(MODELS.value or (), paper.methods, "--models cannot be")
    reference_dataset = _select_reference_dataset(paper)
    data = data_flags.read_dataset(nx.Splitting(ties="file-order"))
    mode_suffix = "-quick" if QUICK.value else ""
    workdir = WORKDIR.value or f"studies/{PAPER.value}-{data.fingerprint[:8]}{mode_suffix}"
    report_name = "-".join([PAPER.value, *(EXPERIMENTS.value or ())])
    reproduction = Reproduction(
        data,
        workdir,
        reference_dataset,
        SEEDS.value,
        TUNE_MINUTES.value,
        QUICK.value,
        {"training": get_given_fields(nx.Training)},
        MODELS.value,
        command.print_status,
    )
    tables = []
    for table in paper.run_experiments(reproduction, EXPERIMENTS.value or paper.parts):
        tables.append(table)
        write_report(tables, workdir, report_name)
        print(table.to_text(), end="\n\n", flush=True)
    print(f"Saved tables and plots in {workdir}")


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__, PAPER)


if __name__ == "__main__":
    run()
