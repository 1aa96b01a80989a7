"""Several processes as one machine: joining them, and the little that they tell each other outside the step."""

import glob
import hashlib
import importlib.util
import itertools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from spmdplan.errors import HostLostError, InputError, SpmdplanError
from spmdplan.layout.mesh import Device

HEARTBEAT_SECONDS = 30  # of silence, after which a host counts as dead and the others end
_LEAVING_SECONDS = 10
_PATIENCE_SECONDS = 7 * 86400  # a host that has died ends the wait sooner
_MESSAGE_BYTES, _FAILURE_LENGTH = 2**14, 1000  # JSON spells a character in up to 12 bytes
_MEETINGS = itertools.count()
_is_settled = False  # the user has said that there is one process, so no launcher is looked for

T = TypeVar("T")


def join(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Joins the hosts that are named, or those of a launcher that has started several. Alone, it does nothing."""
    global _is_settled
    if processes == 1 and not process_id:
        _is_settled = True
        return
    given = {"--coordinator": coordinator, "--processes": processes, "--process-id": process_id}
    if missing := [flag for flag, value in given.items() if value is None]:
        if len(missing) < len(given):
            raise InputError(f"{missing[0]} is missing; give all of {', '.join(given)}, or none")
        if not _is_settled and not jax.distributed.is_initialized() and is_launched_with_others(os.environ):
            _initialize()
        return
    assert coordinator is not None and processes is not None and process_id is not None
    if not (address := re.fullmatch(r"(\S+):(\d{1,5})", coordinator)) or not 0 < int(address[2]) < 2**16:
        raise InputError(f"--coordinator {coordinator} is not HOST:PORT")
    if not 0 <= process_id < processes:
        raise InputError(f"--process-id {process_id} must be from 0 to --processes less 1, and that is {processes}")
    bound = coordinator if address[1] in ("localhost", "127.0.0.1", "[::1]") else None
    _initialize(
        coordinator, processes, process_id, cluster_detection_method="deactivate", coordinator_bind_address=bound
    )


def _initialize(*arguments: Any, **options: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM, and do nothing with it
    options["heartbeat_timeout_seconds"] = HEARTBEAT_SECONDS
    try:
        jax.distributed.initialize(*arguments, **options)
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0][:300]
        if "must be called before" in cause and jax.default_backend() == "tpu" and jax.process_count() == 1:
            return  # in a notebook on one TPU machine, where JAX has started already
        raise InputError(f"cannot join the other hosts: {cause} To run alone, give --processes 1.") from None


def is_launched_with_others(environment: Mapping[str, str]) -> bool:
    """JAX's own detection asks servers and waits for peers, so it is called only where this finds a launcher."""
    counts = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "MEGASCALE_NUM_SLICES")
    if any(environment.get(name, "").isdigit() and int(environment[name]) > 1 for name in counts):
        return True
    if {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= environment.keys():
        return True
    if "TPU_WORKER_HOSTNAMES" in environment:
        return "," in environment["TPU_WORKER_HOSTNAMES"]
    # A Cloud TPU machine learns of its slice only from the metadata server, which its libtpu asks in any case.
    has_chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    return (
        bool(has_chips) and importlib.util.find_spec("libtpu") is not None and environment.get("JAX_PLATFORMS") != "cpu"
    )


def is_first() -> bool:
    return jax.process_index() == 0


def gathered(own: np.ndarray) -> jax.Array:
    """Every host's array, stacked, on every host. The gather is queued like other work, so the call returns at once."""
    mesh, gather = _one_device_each()
    piece = jax.device_put(own[None], mesh.local_devices[0])
    whole = (mesh.size, *own.shape)
    return gather(jax.make_array_from_single_device_arrays(whole, NamedSharding(mesh, PartitionSpec("hosts")), [piece]))


def exchanged(message: Any) -> list[Any]:
    """Every host's message, which must be short JSON."""
    if not jax.distributed.is_initialized():  # counting the processes would start a backend
        return [message]
    text = json.dumps(message).encode().ljust(_MESSAGE_BYTES)
    assert len(text) == _MESSAGE_BYTES
    return [json.loads(row.tobytes()) for row in np.asarray(gathered(np.frombuffer(text, np.uint8)))]


def together(work: Callable[[], T]) -> T:
    """Runs `work` on each host. If it fails on any host, every host raises an error with that cause."""
    try:
        result = work()
    except SpmdplanError as error:
        own = str(error)[:_FAILURE_LENGTH]
        if other := _other_failure(own):  # which may be the cause of this one
            error.args = (f"{error} (and {other})",)
        raise
    if other := _other_failure(None):
        raise InputError(other)
    return result


def _other_failure(own: str | None) -> str | None:
    others = (f"on host {host}: {text}" for host, text in enumerate(exchanged(own)) if text not in (None, own))
    return next(others, None)


def on_first(work: Callable[[], object]) -> None:
    together(lambda: work() if is_first() else None)


def patiently(work: Callable[[], T]) -> T:
    """Like `together`, for slow work such as tokenizing, where a host may wait longer than a collective allows."""

    def then_meet() -> T:
        try:
            return work()
        finally:
            _meet()

    return together(then_meet)


def _meet() -> None:
    if jax.distributed.is_initialized():
        from orbax.checkpoint import multihost  # JAX's own barrier is not public

        multihost.get_barrier_sync_fn()(key=f"spmdplan-{next(_MEETINGS)}", timeout_ms=_PATIENCE_SECONDS * 1000)


@contextmanager
def watching() -> Iterator[None]:
    """Names the cause where a collective fails because its peer has gone."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        found = re.search(r"(?i).*(gloo|nccl|connection (closed|reset)|unavailable|heartbeat).*", str(error))
        if isinstance(error, SpmdplanError) or not found or not jax.distributed.is_initialized():
            raise
        raise HostLostError(
            f"another host has ended or cannot be reached, and its own output says why ({found[0][-300:].strip()}). "
            "Start all hosts again to go on from the last checkpoint."
        ) from None


def leave(code: int, at_once: bool) -> None:
    """Forces this process to end. JAX's own exit waits for every host, and after an error here they never come."""
    if jax.distributed.is_initialized():
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if at_once:
            os._exit(code)
        timer = threading.Timer(_LEAVING_SECONDS, os._exit, [code])
        timer.daemon = True
        timer.start()


def require_same(settings: Mapping[str, Any]) -> None:
    def short(text: str) -> str:
        return text if len(text) <= 80 else f"{text[:60]}... ({hashlib.sha256(text.encode()).hexdigest()[:12]})"

    first, *others = exchanged({key: short(repr(value)) for key, value in settings.items()})
    for host, other in enumerate(others, 1):
        if key := next((key for key in {**first, **other} if first.get(key) != other.get(key)), None):
            raise InputError(
                f"the hosts differ: {key} is {first.get(key)} on host 0, and {other.get(key)} on host {host}"
            )


def own_rows(rows: jax.ShapeDtypeStruct) -> list[int]:
    """The rows of a batch that this host's devices hold."""
    parts = rows.sharding.addressable_devices_indices_map(rows.shape).values()
    return sorted({row for index in parts for row in range(rows.shape[0])[index[0]]})


def from_own_rows(values: np.ndarray, own: Sequence[int], whole: jax.ShapeDtypeStruct) -> jax.Array:
    def piece(index: Any) -> np.ndarray:
        wanted = range(whole.shape[0])[index[0]]
        start = own.index(wanted[0])
        return values[start : start + len(wanted)]

    return jax.make_array_from_callback(whole.shape, whole.sharding, piece)


@cache
def _one_device_each() -> tuple[Mesh, Callable[[jax.Array], jax.Array]]:
    firsts: dict[int, Device] = {}
    for device in jax.devices():
        firsts.setdefault(device.process_index, device)
    mesh = Mesh(np.array([firsts[host] for host in sorted(firsts)]), ("hosts",))
    return mesh, jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
