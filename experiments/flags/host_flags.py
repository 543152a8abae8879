"""The flags that join several hosts into one job."""

import os
import sys

import jax
from absl import flags

import nextitem_jax as nx
from nextitem_jax.multihost import is_primary_host

DISTRIBUTED = flags.DEFINE_bool(
    "distributed", False, "Joins the other hosts that JAX finds, as on a TPU slice or Slurm."
)
COORDINATOR = flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, to join hosts manually instead.")
NUM_PROCESSES = flags.DEFINE_integer("num_processes", None, "With --coordinator, the number of processes.")
PROCESS_ID = flags.DEFINE_integer("process_id", None, "With --coordinator, the index of this process, from 0.")


def join_hosts() -> None:
    """Initializes distributed JAX if the flags ask for it. Only the primary host then prints results."""
    if any(flag.value is not None for flag in (COORDINATOR, NUM_PROCESSES, PROCESS_ID)):
        _join_coordinator(COORDINATOR.value, NUM_PROCESSES.value, PROCESS_ID.value)
    elif DISTRIBUTED.value:
        _join_detected_cluster()
    else:
        return
    if not is_primary_host():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def _join_coordinator(address: str | None, process_count: int | None, process_id: int | None) -> None:
    if address is None or process_count is None or process_id is None or not 0 <= process_id < process_count:
        raise nx.UserError("Pass all of --coordinator, --num_processes and a --process_id below that number.")
    # Without the keyword arguments, JAX would listen on every interface and query the cloud's metadata server.
    jax.distributed.initialize(
        address, process_count, process_id, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def _join_detected_cluster() -> None:
    try:
        jax.distributed.initialize()
    except ValueError:
        raise nx.UserError("JAX found no cluster: pass --coordinator, --num_processes and --process_id.") from None
