"""Writes item embeddings and a query function for a vector index, without the items of very few users."""

from absl import flags

import nextitem_jax as nx
from nextitem_jax.serving.export import DEFAULT_MIN_USERS, ITEMS_FILE, QUERY_FILE

from . import command, outputs
from .flags import run_flags
from .flags.output_flags import OVERWRITE

OUTPUT = flags.DEFINE_string("output", None, "The output directory.")
WITHOUT_BOOSTS = flags.DEFINE_bool("without_boosts", False, "Exports auto without its sparse score offsets.")
MIN_USERS = flags.DEFINE_integer(
    "min_users", DEFAULT_MIN_USERS, "Excludes items with fewer distinct users; 1 exports every item."
)


def _main() -> None:
    if not OUTPUT.value:
        raise nx.UserError("--output is required: pass a directory for the export.")
    outputs.check_not_input(OUTPUT.value)
    saved_run = run_flags.open_run()
    excluded_count = nx.export(
        nx.Recommender(saved_run),
        OUTPUT.value,
        without_boosts=WITHOUT_BOOSTS.value,
        min_users=MIN_USERS.value,
        overwrite=OVERWRITE.value,
    )
    run_flags.print_refit_status(saved_run)
    print(
        f"Excluded {excluded_count:,} of {saved_run.data.num_items:,} items "
        f"for having fewer than {MIN_USERS.value} users (--min_users)."
    )
    print(f"Saved {ITEMS_FILE} and {QUERY_FILE} in {OUTPUT.value}")


def run() -> None:
    """Runs the command with the process's arguments."""
    command.run_command(_main, __doc__)


if __name__ == "__main__":
    run()
