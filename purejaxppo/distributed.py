"""One program as several processes. In a single process, no function here communicates."""

import builtins
import contextlib
import json
import os
import socket
import sys
import zlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS")


def initialize(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    local_device_ids: int | Sequence[int] | None = None,
    heartbeat_seconds: int = 100,
) -> None:
    """Join the other processes. Call it in each, after `tune_cpu` and before any other use of JAX.

    Under Slurm, Open MPI or on a TPU pod, JAX detects the first three arguments.

    Args:
        coordinator: "host:port" of process 0.
        num_processes: Number of processes on all hosts.
        process_id: Index of this process.
        local_device_ids: GPUs that this process opens. By default, processes that see the same
            GPUs of one host open one each, and a process that shares its GPUs with none opens all.
        heartbeat_seconds: Timeout after which the others exit if a process does not respond.

    Raises:
        ValueError: If `coordinator` is malformed, or an omitted argument cannot be detected.
    """
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdigit()):
        raise ValueError(f"the coordinator must be process 0's HOST:PORT, not {coordinator!r}")
    is_explicit = None not in (coordinator, num_processes, process_id)
    _set_batch_scheduler()
    # JAX assigns GPUs only under a launcher. Otherwise each process preallocates most of each GPU.
    is_unassigned = sys.platform == "linux" and local_device_ids is None and _sees_all_gpus()
    if is_unassigned and process_id is not None:
        _announce_gpus(port, process_id)
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            local_device_ids=local_device_ids,
            cluster_detection_method="deactivate" if is_explicit else None,
            heartbeat_timeout_seconds=heartbeat_seconds,
            # JAX would listen on every interface, even for processes on one host.
            coordinator_bind_address=coordinator if host in LOOPBACK_HOSTS else None,
        )
    except ValueError as error:
        if is_explicit:
            raise
        raise ValueError(
            "found no Slurm, Open MPI or TPU launcher; give the coordinator (HOST:PORT), the "
            f"number of processes and this process's id ({error})"
        ) from error
    if is_unassigned and process_id is not None and num_processes is not None:
        _assign_gpu(port, process_id, num_processes)  # all have joined, so all have announced


def _sees_all_gpus() -> bool:
    """Whether neither the launcher nor the user has selected GPUs through JAX."""
    return jax.config.values["jax_cuda_visible_devices"] == "all"


def _get_marker_address(port: str, process_id: int) -> str:
    """The address that `process_id` binds if it sees the same GPUs as this process."""
    visible_gpus = repr([socket.gethostname(), *map(os.environ.get, _GPU_VARIABLES)])
    return f"\0purejaxppo/{port}/{zlib.crc32(visible_gpus.encode())}/{process_id}"


def _announce_gpus(port: str, process_id: int) -> None:
    """Bind an abstract Unix socket, which only this host sees, until this process exits.

    JAX's collectives would not do, since they open the GPUs.
    """
    # The address is taken if the process that this one replaces is still exiting.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as marker, contextlib.suppress(OSError):
        marker.bind(_get_marker_address(port, process_id))
        marker.detach()


def _assign_gpu(port: str, process_id: int, num_processes: int) -> None:
    """Restrict this process to one GPU if other processes have announced the same GPUs."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        other_ids = set(range(num_processes)) - {process_id}
        peer_ids = [i for i in other_ids if probe.connect_ex(_get_marker_address(port, i)) == 0]
    if peer_ids and _sees_all_gpus():
        for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
            jax.config.update(name, str(sum(peer_id < process_id for peer_id in peer_ids)))


def _set_batch_scheduler() -> None:
    """Keep the threads that JAX is about to start from preempting one another as they wake.

    With no idle core, Gloo's socket thread preempts the sender whose lock it needs, and spins for
    a whole time slice: 4 ms for an all-reduce that otherwise takes 0.2.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # some sandboxes allow no other policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def is_writer() -> bool:
    """Return whether this is process 0, the only one that logs and writes files."""
    return jax.process_index() == 0


def all_gather(*values: int) -> np.ndarray:
    """Return every process's `values`, as [processes, len(values)]. All processes must call it."""
    local = np.array(values, np.int32)
    return local[None] if jax.process_count() == 1 else multihost_utils.process_allgather(local)


def call_on_writer(function: Callable[[], bytes | None]) -> bytes:
    """Call `function` in the writer alone. Every process returns its bytes, or raises its error."""
    if jax.process_count() == 1:
        return function() or b""
    content, failure = b"", None
    if is_writer():
        try:
            content = function() or b""
        except Exception as error:
            base = next(x for x in (ValueError, OSError, Exception) if isinstance(error, x))
            content, failure = json.dumps([base.__name__, str(error)]).encode(), error
    # In two parts, since the size can exceed an int32.
    header = all_gather(failure is not None, *divmod(len(content), 1024))[0]
    has_failed, kibibytes, remainder = header.tolist()
    if size := 1024 * kibibytes + remainder:
        buffer = np.frombuffer(content.ljust(size), np.uint8)
        content = multihost_utils.broadcast_one_to_all(buffer).astype(np.uint8).tobytes()
    if has_failed:
        name, message = json.loads(content)
        raise failure or getattr(builtins, name)(message)
    return content


def to_local[T](tree: T, *, gather_shards: bool = True) -> T:
    """Return `tree` with its arrays that span processes copied into this one.

    All processes must call it, unless the arrays are replicated or `gather_shards` is False.
    """

    def copy_leaf(leaf: jax.Array) -> jax.Array:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            return leaf
        if not (leaf.is_fully_replicated or gather_shards):
            return leaf
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = copy_leaf(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        if not leaf.is_fully_replicated:
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        return jax.device_put(np.asarray(leaf))

    return tree if jax.process_count() == 1 else jax.tree.map(copy_leaf, tree)
