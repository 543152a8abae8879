"""The flags that name a saved run."""

from absl import flags

import nextitem_jax as nx

from .. import command, run_notes
from ..outputs import mark_run_input
from ..parameters import bind_model_file_flag

WORKDIR = mark_run_input(flags.DEFINE_string("workdir", None, "The run directory."))
MODEL = bind_model_file_flag(
    flags.DEFINE_multi_string("model", [], "FILE.py:CLASS, for a run of your own model; for a blend, one for each.")
)


def open_run() -> nx.Run:
    """Returns the finished run that the flags name."""
    if not WORKDIR.value:
        raise nx.UserError("--workdir is required: pass the run directory that train printed.")
    run = command.load_finished_run(WORKDIR.value, *MODEL.value)
    command.check_run_uses_models(run, *MODEL.value)
    return run


def print_refit_status(run: nx.Run) -> None:
    """Says whether the refit of the run from `open_run` is used, if one was ever started."""
    if note := run_notes.describe_refit(run, str(WORKDIR.value)):
        command.print_status(note)
