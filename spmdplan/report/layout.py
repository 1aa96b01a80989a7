"""A strategy in a few words."""

from spmdplan.layout.axes import AXIS_NAMES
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
    parts.append(f"remat {strategy.remat}")
    if strategy.offload != "none":
        parts.append(f"offload {strategy.offload}")
    count, whole = strategy.remat_layers, strategy.stage_layers
    if count is not None and count < (whole or 0) and (strategy.remat != "none" or strategy.offloads_activations):
        share = f"{count} of a stage's {whole} layers" if strategy.pp > 1 else f"{count} of {whole} layers"
        parts[-2 if strategy.offload == "optimizer" else -1] += f" in {share}"
    return ", ".join(parts)
