"""Measures the attached devices, and sets each constant so that the cost model gives what was timed."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from spmdplan.layout.axes import MESH_AXES
from spmdplan.layout.cluster import Cluster, hardware_text, known_hardware
from spmdplan.layout.host_memory import to_device, to_host
from spmdplan.layout.mesh import Device, build_mesh, chip_of, sharding
from spmdplan.layout.strategy import Strategy
from spmdplan.ops.attention import KERNELS, attention_work, choose_kernel
from spmdplan.ops.declared import Attention
from spmdplan.planner.cost import timing
from spmdplan.report.units import printable

SIMULATED = 8  # devices, where there is no accelerator
_REPEATS = 7
_NETWORK_AXIS, _NODE_AXIS = MESH_AXES[0], MESH_AXES[-1]  # the outermost crosses nodes, and the innermost stays in one


class _Scale(NamedTuple):
    """Work that fills a device for a few milliseconds."""

    matmul_side: int
    buffer_bytes: int
    attention_shape: tuple[int, int, int, int]


_ACCELERATOR, _CPU = _Scale(8192, 2**28, (2, 4096, 16, 128)), _Scale(512, 2**23, (1, 256, 4, 64))


def calibrated_text(cluster: Cluster, devices: Sequence[Device]) -> str:
    """A hardware file with the constants that these devices can show. All work at once, as they do in training."""
    bench, start = _Bench(cluster, devices), cluster.hardware
    for part in (bench.memory, bench.host, bench.matmuls, bench.attention, bench.links, bench.network):
        bench.found |= part()
    heading = (
        f"Measured on {len(devices)} x {printable(devices[0].device_kind)} with JAX {jax.__version__}.\n"
        f"A value that is not marked as measured is that of the file for {printable(start.name)}."
    )
    changes = bench.found | {"unchecked": tuple(key for key in start.unchecked if key not in bench.found)}
    return hardware_text(start.model_copy(update=changes), heading, dict.fromkeys(bench.found, "measured"))


class _Bench:
    def __init__(self, cluster: Cluster, devices: Sequence[Device]) -> None:
        self._start = cluster
        self.found: dict[str, float] = {}  # by key of the hardware file
        self._is_cpu = cluster.hardware.platform == "cpu"
        self._scale = _CPU if self._is_cpu else _ACCELERATOR
        node = cluster.hardware.devices_per_node
        in_node = len(devices) if len(devices) % node else node
        self._strategy = Strategy.of(**{_NETWORK_AXIS: len(devices) // in_node, _NODE_AXIS: in_node})
        self._mesh = build_mesh(self._strategy, devices)

    @property
    def _cluster(self) -> Cluster:
        return Cluster(self._start.hardware.model_copy(update=self.found), self._start.devices)

    def memory(self) -> dict[str, float]:
        size, sharing = self._scale.buffer_bytes, self._start.sharing
        launch = self._seconds(jnp.negative, (8,), chained=256)
        passing = self._seconds(jnp.negative, (size // 4,))
        return {"launch_microseconds": launch * 1e6 / sharing, "memory_gb_per_second": 2e-9 * size * sharing / passing}

    def host(self) -> dict[str, float]:
        """There and back, from every device at once."""
        if self._is_cpu:
            return {}
        size, everywhere = self._scale.buffer_bytes, sharding(self._mesh, ())
        x = jax.jit(lambda: jnp.zeros(size, jnp.uint8), out_shardings=everywhere)()
        seconds = min(timeit.repeat(lambda: to_device(to_host(x)).block_until_ready(), number=1, repeat=5))
        return {"host_gb_per_second": 2e-9 * size / seconds}

    def matmuls(self) -> dict[str, float]:
        """Two sizes give the best rate and the ramp, from `seconds / flops = (1 + 3 ramp / side) / rate`."""
        hardware, large = self._start.hardware, self._scale.matmul_side
        small, launch = large // 8, timing.launch_seconds(self._cluster)

        def per_flop(side: int, dtype: Any, chained: int) -> float:
            spent = self._seconds(lambda x: x @ x, (side, side), dtype, chained)
            return max(spent - launch, spent / 2) / (2 * side**3 * self._start.sharing)

        costs = {dtype: per_flop(large, dtype, 4) for dtype in (jnp.bfloat16, jnp.float32)}
        slowdown = min(max(per_flop(small, self._dtype, 64) / costs[self._dtype], 1.01), 6)
        ramp = large * (slowdown - 1) / (3 * (8 - slowdown))
        half, single = (1e-12 * (1 + 3 * ramp / large) / cost for cost in costs.values())
        # MFU is counted against the maker's figure, where there is one.
        is_rated = hardware.name in known_hardware() and not self._is_cpu
        efficiency = min(half / hardware.half_tflops, 1) if is_rated else 1
        return {
            "half_tflops": half / efficiency,
            "float32_tflops": single / efficiency,
            "matmul_efficiency": efficiency,
            "matmul_ramp": ramp,
        }

    def attention(self) -> dict[str, float]:
        shape, dtype, cluster = self._scale.attention_shape, jnp.dtype(self._dtype), self._cluster
        name = choose_kernel(chip_of(self._mesh.devices.flat[0]), dtype, shape[-1])

        def both_ways(x: jax.Array) -> jax.Array:
            out, pullback = jax.vjp(KERNELS[name], x, x, x)
            return sum(pullback(out), x) / 4

        spent = self._seconds(both_ways, shape, dtype, chained=2)
        passes = [
            attention_work(Attention(name, masks_documents=False), 1, dtype.itemsize, back, dict(zip("blhd", shape)), 1)
            for back in (False, True)
        ]
        arithmetic = max(spent - timing.memory_seconds(cluster, sum(work.moved_bytes for work in passes)), spent / 4)
        rate = sum(work.attention_flops for work in passes) / arithmetic
        return {"attention_efficiency": min(rate / timing.peak_flops(cluster, dtype.itemsize), 1)}

    def links(self) -> dict[str, float]:
        if self._strategy.sizes[_NODE_AXIS] == 1:
            return {}
        hardware = self._start.hardware
        latency, slowness = self._beside_model(_NODE_AXIS)
        if hardware.pair_gb_per_second and self._strategy.sizes[_NODE_AXIS] == 2:
            return {"pair_gb_per_second": hardware.pair_gb_per_second / slowness}
        reached = hardware.link_gb_per_second * hardware.link_efficiency / slowness
        rated = max(hardware.link_gb_per_second, reached)
        return {
            "link_gb_per_second": rated,
            "link_efficiency": reached / rated,
            "collective_microseconds": hardware.collective_microseconds * latency,
            "link_hop_microseconds": hardware.link_hop_microseconds * latency,
        }

    def network(self) -> dict[str, float]:
        if self._strategy.sizes[_NETWORK_AXIS] == 1:
            return {}
        hardware = self._start.hardware
        latency, slowness = self._beside_model(_NETWORK_AXIS)
        return {
            "network_gbit": hardware.network_gbit / slowness,
            "network_hop_microseconds": hardware.network_hop_microseconds * latency,
        }

    @property
    def _dtype(self) -> Any:
        return jnp.float32 if self._is_cpu else jnp.bfloat16

    def _beside_model(self, axis: str) -> tuple[float, float]:
        """An all-reduce's latency and its time for each byte, as multiples of the model's."""
        size, model = self._scale.buffer_bytes // 4, timing.Links(self._cluster, self._strategy.sizes)
        small = self._seconds(lambda x: jax.lax.psum(x * 0, axis), (8,), chained=32)
        large = self._seconds(lambda x: jax.lax.psum(x, axis), (size // 4,))
        return (
            small / model.seconds("all-reduce", (axis,), 0),
            max(large - small, large / 2) / model.seconds("all-reduce", (axis,), size, 0),
        )

    def _seconds(
        self, work: Callable[[jax.Array], jax.Array], shape: tuple[int, ...], dtype: Any = jnp.float32, chained: int = 4
    ) -> float:
        """One run's time, from a chain of runs in which each feeds the next, which spreads the cost of the call."""

        def chain(x: jax.Array) -> jax.Array:
            for _ in range(chained):
                x = jax.lax.optimization_barrier(work(x))
            return x

        def values() -> jax.Array:  # random, since a chip runs faster on zeros; and such that `x @ x` keeps their size
            return (jax.random.normal(jax.random.key(0), whole) * shape[-1] ** -0.5).astype(dtype)

        axes, whole = self._mesh.axis_names, (self._mesh.size * shape[0], *shape[1:])
        spec = PartitionSpec(axes)
        run = jax.jit(jax.shard_map(chain, mesh=self._mesh, in_specs=spec, out_specs=spec, check_vma=False))
        x = jax.jit(values, out_shardings=sharding(self._mesh, (axes,)))()
        times = []
        for _ in range(_REPEATS + 1):
            start = time.perf_counter()
            run(x).block_until_ready()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:]) / chained
