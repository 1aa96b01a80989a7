"""Turns the winning price into the layout that the runtime takes."""

from spmdplan.config.schema import Pins
from spmdplan.graph.linearity import nonlinearity
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import BATCH, axes_that_split
from spmdplan.layout.cluster import GIB, Options
from spmdplan.layout.layout import Layout, Pace
from spmdplan.layout.route import COMPILER_FUSES_SLICES
from spmdplan.layout.rules import Rules, axes_of
from spmdplan.layout.strategy import Strategy
from spmdplan.ops.stock_attention import STOCK_CUDNN, STOCK_HEADS, STOCK_PLAIN
from spmdplan.planner.cost import timing
from spmdplan.planner.cost.pricing import Price, Pricer

_SCHEDULERS_SHARE = 0.8  # of a card. The slop factor is a percentage of what the step's arguments leave of that.
_NEAR_THE_LIMIT = 0.8


def layout_for(pricer: Pricer, price: Price, pins: Pins) -> Layout:
    graph, strategy = pricer.graph, price.strategy
    refusal = graph.cuts.refusal(BATCH, strategy.microbatches)
    redraws = bool(refusal) and not pins.microbatches
    caveat = refusal and f"the pinned microbatches may change the result: {refusal}"
    if redraws:
        caveat = (
            f"nothing else fits, so the batch is cut into {strategy.microbatches} microbatches although the loss draws "
            "random numbers for it as a whole; each gets its own key, so dropout masks and other draws depend on "
            "the number of microbatches"
        )
    return Layout(
        strategy=strategy,
        mesh_order=price.mesh_order,
        rules=_with_stock_heads(pricer.book.rules(strategy), graph),
        routes=pricer.state(strategy).routes,
        replica_axes=pricer.parts.replica_axes(strategy),
        gradient_dtype=graph.objective.gradient_dtype.name,
        pace=_pace(pricer, price),
        block_parts=pricer.block_parts(strategy),
        batch_dimensions=tuple(tensor.names for tensor in graph.batch),
        stream_dimensions=tuple(leaf.names for leaf in graph.stream),
        unnamed_sequences=_unnamed_sequences(graph, strategy),
        entry_reads=tuple(graph.entry.weights) if graph.entry else (),
        exit_reads=tuple(graph.exit.weights),
        exit_gives_aux=bool(graph.exit.aux),
        blocks_give_aux=any(layer.aux for layer in graph.layers()),
        attention_kernels=frozenset(own.kernel for own in graph.attentions.values()),
        masks_documents=all(own.masks_documents for own in graph.attentions.values()),
        chooses_experts=bool(graph.experts.counts),
        narrow_dtypes=graph.narrow_dtypes,
        groups_convolutions=any(op.whole or strategy.pp > 1 for op in graph.convolutions),
        has_linear_backward=not any(map(nonlinearity, graph.segments)),
        block_reads=graph.block_reads,
        caveat=caveat,
        redraws=redraws,
        compiler_options=_compiler_options(pricer, price),
    )


def _compiler_options(pricer: Pricer, price: Price) -> Options:
    """The hardware file's, and those that a plan needs on a GPU unless the file sets them."""
    hardware = pricer.cluster.hardware
    options: Options = {}
    if pricer.graph.scaled and hardware.has_fp8:  # or Triton's kernels take the matmuls from cuBLAS, whose are priced
        options["xla_gpu_enable_triton_gemm"] = False
    if COMPILER_FUSES_SLICES and any(route.adds_in_matmul for route in pricer.state(price.strategy).routes.values()):
        # Only cuBLAS adds in place, and only a matmul that has one weight's gradient for its result.
        options |= {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
    if hardware.platform == "gpu" and hardware.memory_gib and hardware.compiler_options:
        # The scheduler overlaps nothing once the step is over its own limit, which is less than the pool.
        state = price.memory_bytes["parameters"] + price.memory_bytes["optimizer"]
        limit = price.memory_bytes["capacity"] - price.memory_bytes["reserve"] / 2
        usual = _SCHEDULERS_SHARE * hardware.memory_gib * GIB - state
        if usual > 0 and price.memory_bytes["peak"] - state > _NEAR_THE_LIMIT * usual:
            options["xla_gpu_memory_limit_slop_factor"] = int(100 * (limit - state) / usual)
    return options | hardware.compiler_options


def _with_stock_heads(rules: Rules, graph: Graph) -> Rules:
    """Tells the model's own calls of cuDNN whether tp splits their heads."""
    kernels = ((op, op.kernel.attention) for segment in graph.segments for op in segment.forward if op.kernel)
    heads = [op.names.get("h") for op, own in kernels if own and own.kernel in (STOCK_CUDNN, STOCK_PLAIN)]
    axes = tuple(axis for axis in axes_that_split(None) if axis in axes_of(rules.spec(heads)))
    return Rules((*rules.pairs, (STOCK_HEADS, axes))) if axes and STOCK_HEADS not in dict(rules.pairs) else rules


def _unnamed_sequences(graph: Graph, strategy: Strategy) -> frozenset[int]:
    if not strategy.sequence_parallel or strategy.tp == 1 or (graph.names_length and graph.lengths):
        return frozenset()
    return frozenset(size // strategy.cp for size in graph.sequence.values())


def _pace(pricer: Pricer, price: Price) -> Pace | None:
    strategy, hardware = price.strategy, pricer.cluster.hardware
    if not hardware.orders_collectives:
        return None
    links, axes = timing.Links(pricer.cluster, strategy.sizes, price.mesh_order), strategy.active()
    return Pace(
        (timing.peak_flops(pricer.cluster, 1) if pricer.graph.scaled else pricer.peak_flops)
        * hardware.matmul_efficiency,
        pricer.peak_flops * hardware.attention_efficiency,
        call_seconds={axis: links.seconds("all-gather", (axis,), 0) for axis in axes},
        byte_seconds={axis: links.seconds("all-gather", (axis,), 1, calls=0) for axis in axes},
    )
