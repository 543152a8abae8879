"""The flags of the evaluation protocol."""

from typing import Any

from absl import flags

import nextitem_jax as nx

from ..parameters import bind_flag, get_given_fields

CUTOFFS = bind_flag("Evaluation.cutoffs", flags.DEFINE_list("k", None, "The cutoffs of the metrics, such as 10,50."))
bind_flag(
    "Evaluation.negatives",
    flags.DEFINE_integer(
        "negatives", None, "Ranks each held-out item against this many sampled items, not the whole catalogue."
    ),
)


def get_evaluation_settings() -> dict[str, Any]:
    """Returns the fields of `Evaluation` that the flags set."""
    settings = get_given_fields(nx.Evaluation)
    if CUTOFFS.value is not None:
        if not all(cutoff.isdecimal() for cutoff in CUTOFFS.value):
            raise nx.UserError(f"--k must be positive integers, such as --k=10,50, got {','.join(CUTOFFS.value)!r}.")
        settings["cutoffs"] = [int(cutoff) for cutoff in CUTOFFS.value]
    return settings
