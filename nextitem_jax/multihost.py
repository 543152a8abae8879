"""Agreement between the processes of a multi-host job. Every process must call these functions in the same order."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from nextitem_jax.errors import UserError
from nextitem_jax.shapes import round_up_to_power_of_two

_MIN_MESSAGE_BYTES = 1024


def is_primary_host() -> bool:
    """Returns whether this is the one process that reads and writes the run directory."""
    return jax.process_index() == 0


def run_on_primary_host[Result](function: Callable[[], Result]) -> Result:
    """Calls `function` on the primary host only.

    Returns:
        Its result, in every process. The result must be JSON-serializable.

    Raises:
        UserError: in every process, if `function` raised a `UserError` or an `OSError`.
    """
    if jax.process_count() == 1:
        return function()
    try:
        outcome: dict[str, Any] = {"result": function() if is_primary_host() else None}
    except (UserError, OSError) as error:
        outcome = {"error": str(error)}
    outcome = _broadcast_json(outcome)
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def broadcast_from_primary_host(tree: Any) -> Any:
    """Returns the primary host's `tree`. The other processes pass arbitrary arrays of the same shapes."""
    if jax.process_count() == 1:
        return tree
    return multihost_utils.broadcast_one_to_all(tree)


def reduce_any_across_hosts(*flags: bool) -> list[bool]:
    """Returns, for each flag, whether it is true in any process.

    A process that stopped on its own clock or signal would leave the others blocked in a collective.
    """
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def _broadcast_json(value: Any) -> Any:
    message = json.dumps(value).encode()
    message_size = int(broadcast_from_primary_host(np.int32(len(message))))
    # Each distinct size is compiled, so sizes are rounded up. JSON ignores the trailing spaces.
    padded_size = round_up_to_power_of_two(max(message_size, _MIN_MESSAGE_BYTES))
    received = broadcast_from_primary_host(np.frombuffer(message.ljust(padded_size), np.uint8))
    return json.loads(received.astype(np.uint8).tobytes())
