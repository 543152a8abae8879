"""The flags that select the data split and its targets."""

from typing import Any

from absl import flags

import nextitem_jax as nx

from ..parameters import bind_flag, get_given_fields

bind_flag(
    "Splitting.method",
    flags.DEFINE_string("split", None, "leave-one-out (the default), time, or none to train on every event."),
)
bind_flag(
    "Splitting.validation_from",
    flags.DEFINE_string("validation_from", None, "With --split=time, the date at which validation starts."),
)
bind_flag(
    "Splitting.test_from",
    flags.DEFINE_string("test_from", None, "With --split=time, the date at which the test starts."),
)
bind_flag(
    "Splitting.ties",
    flags.DEFINE_string(
        "ties", None, "basket or file-order, for events at one timestamp; by default basket, except on named datasets."
    ),
)
bind_flag(
    "Splitting.target_events",
    flags.DEFINE_list("target_events", None, "The event types to predict, such as purchase. The others are inputs."),
)
bind_flag(
    "Splitting.drop_outliers",
    flags.DEFINE_bool(
        "drop_outliers", None, "With --ties=basket, drops users with far more events than the others; on by default."
    ),
)


def get_split_settings() -> dict[str, Any]:
    """Returns the fields of `Splitting` that the flags set."""
    return get_given_fields(nx.Splitting)
