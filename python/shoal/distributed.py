"""One program in many processes, on one host or many. A `timeout` is in seconds."""

from collections.abc import Callable
from typing import Any

from shoal import _core
from shoal._convert import flatten_arrays
from shoal._core import Array
from shoal.tree import Tree


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    initialization_timeout: float | None = None,
    heartbeat_timeout_seconds: float | None = None,
    min_workers: int | None = None,
) -> None:
    """Joins the job that `shoal launch`, mpirun, srun, torchrun or TF_CONFIG describes, or the arguments.

    From then on pmap, shard_sum and the Trainer span its processes. Without a launcher it does nothing. Call
    it once, before making any array. In a parameter server it does not return.
    """
    _core.initialize(
        coordinator_address or "",
        process_id,
        num_processes,
        heartbeat_timeout_seconds,
        min_workers,
        initialization_timeout,
    )


def is_initialized() -> bool:
    """Whether this process has joined a job."""
    return _core.is_initialized()


def barrier(timeout: float | None = None) -> None:
    """Returns once every process has called it."""
    _core.barrier(timeout)


def _exchange(op: Callable[[list[Array], float | None], list[Array]], x: Tree, timeout: float | None) -> Any:
    leaves, structure = flatten_arrays(x)
    return structure.unflatten(op(leaves, timeout))


def all_sum(x: Tree, timeout: float | None = None) -> Any:
    """The sum over the processes, outside any transform."""
    return _exchange(_core.sum_over_processes, x, timeout)


def all_gather(x: Tree, timeout: float | None = None) -> Any:
    """Gives each leaf a first axis with one row for each process."""
    return _exchange(_core.gather_from_processes, x, timeout)


def broadcast(x: Tree, timeout: float | None = None) -> Any:
    """The tree of process 0."""
    return _exchange(_core.broadcast_to_processes, x, timeout)
