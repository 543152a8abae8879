"""Blends finished runs into one run, with weights that are fitted on validation."""

from absl import flags

import nextitem_jax as nx
from nextitem_jax.models.registry import get_model_label
from nextitem_jax.runs.blending import make_blend_config
from nextitem_jax.runs.description import select_default_workdir

from . import command, metric_tables
from .parameters import bind_model_file_flag

RUNS = flags.DEFINE_list("runs", [], "Directories of finished runs on one dataset and split.")
MODEL = bind_model_file_flag(
    flags.DEFINE_multi_string("model", [], "FILE.py:CLASS, once for each model of your own among them.")
)
WORKDIR = flags.DEFINE_string("workdir", None, "The blend's run directory; by default runs/blend-HASH.")


def _main() -> None:
    if not RUNS.value:
        raise nx.UserError("There is nothing to blend: pass --runs=DIRECTORY,DIRECTORY.")
    members = [command.load_finished_run(directory, *MODEL.value) for directory in RUNS.value]
    workdir = WORKDIR.value
    if not workdir:
        workdir, _ = select_default_workdir(members[0].data, make_blend_config(members))
    blended = nx.blend(members, workdir)
    weights = blended.variables["params"]["mixing"]["weights"]
    for directory, member, weight in zip(RUNS.value, members, weights, strict=True):
        metric = member.metrics["selected_by"]
        print(
            f"{directory}: {get_model_label(member.config.model)}, weight {weight:.3g}, "
            f"validation {metric} {member.metrics['validation'][metric]:.4f} alone"
        )
    print(metric_tables.format_held_out_metrics(blended.metrics))
    print(f"Saved in {workdir}")


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
