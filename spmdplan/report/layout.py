"""A strategy in a few words."""

from spmdplan.layout.axes import AXIS_NAMES
from spmdplan.layout.rules import ceil_div
from spmdplan.layout.strategy import Strategy

_SCHEDULE_NAMES = {"1f1b": "1F1B", "gpipe": "GPipe"}


def layout_text(strategy: Strategy) -> str:
    mesh = " x ".join(f"{axis} {strategy.sizes[axis]}" for axis in strategy.active(AXIS_NAMES))
    parts = [mesh or "one device"]
    if strategy.zero:
        parts.append(f"ZeRO {strategy.zero}")
    if strategy.sequence_parallel:
        parts.append("sequence parallel")
    if strategy.microbatches > 1:
        parts.append(f"{strategy.microbatches} microbatches")
    if strategy.pp > 1:
        parts.append(_SCHEDULE_NAMES[strategy.schedule])
    if strategy.chunks > 1:
        parts.append(f"{strategy.chunks} virtual stages")
    some = _some_layers(strategy)
    parts.append(f"remat {strategy.remat}{some if strategy.remat != 'none' else ''}")
    if some and strategy.remat == "none" and strategy.offloads_activations:
        parts.append(f"offload {'optimizer, and ' if strategy.offloads_state else ''}activations{some}")
    elif strategy.offload != "none":
        parts.append(f"offload {strategy.offload}")
    return ", ".join(parts)


def _some_layers(strategy: Strategy) -> str:
    """Empty where all the layers use the remat policy. Each chunk of a stage has as many that do."""
    whole, chunks = strategy.stage_layers or 0, strategy.chunks
    if strategy.remat_layers is None or (count := ceil_div(strategy.remat_layers, chunks) * chunks) >= whole:
        return ""
    return f" in {count} of a stage's {whole} layers" if strategy.pp > 1 else f" in {count} of {whole} layers"
