"""Shows the attention weight on each recent item of one history, as CSV and as a plot."""

import sys

from absl import flags

import nextitem_jax as nx
from nextitem_jax.reporting.writers import write_csv

from . import command, outputs
from .flags import run_flags
from .flags.history_flags import HISTORY, TITLES, USER
from .flags.output_flags import OVERWRITE
from .parameters import bind_flag

PLOT = bind_flag("path", flags.DEFINE_string("plot", None, "A .png, .svg or .pdf file for a bar chart."))


def _format_heading(recommender: nx.Recommender) -> str:
    """Returns a line that names the top recommendation, or empty text if there is none."""
    rows = recommender.recommend(HISTORY.value, 1, user=USER.value).table.to_pylist()
    if not rows:
        return ""
    (row,) = rows
    return f"Recommended: {row.get('title') or row['item']}"


def _main() -> None:
    if PLOT.value:
        outputs.check_parent_exists(PLOT.value)
        outputs.check_output_file(
            PLOT.value, outputs.is_own_plot, "an earlier attention plot", overwrite=OVERWRITE.value
        )
    saved_run = run_flags.open_run()
    recommender = nx.Recommender(saved_run, TITLES.value)
    weights = nx.attention_weights(recommender, HISTORY.value, user=USER.value)
    heading = _format_heading(recommender)
    if PLOT.value:
        nx.plot_attention(weights, PLOT.value, heading)
    run_flags.print_refit_status(saved_run)
    command.print_status(heading)
    write_csv([weights], sys.stdout.buffer)


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
