"""The flag that weights event types in the loss."""

from absl import flags

import nextitem_jax as nx

from ..parameters import bind_flag

EVENT_WEIGHTS = bind_flag(
    "Training.event_weights",
    flags.DEFINE_list("event_weights", None, "The weight of each event type in the loss, such as view:1,purchase:5."),
)


def get_weight_settings() -> dict[str, dict[str, float]]:
    """Returns `Training.event_weights` by its field name, if the flag sets it."""
    if EVENT_WEIGHTS.value is None:
        return {}
    weights: dict[str, float] = {}
    for entry in EVENT_WEIGHTS.value:
        event_type, weight = _parse_entry(entry)
        if event_type in weights:
            raise nx.UserError(f"--event_weights has two weights for {event_type!r}: remove one.")
        weights[event_type] = weight
    return {"event_weights": weights}


def _parse_entry(entry: str) -> tuple[str, float]:
    format_error = nx.UserError(
        f"--event_weights must be TYPE:NUMBER pairs, such as --event_weights=view:1,purchase:5, got {entry!r}."
    )
    event_type, _, weight = entry.rpartition(":")
    if not event_type.strip():
        raise format_error
    try:
        return event_type.strip().lower(), float(weight)
    except ValueError:
        raise format_error from None
