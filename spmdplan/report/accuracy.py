"""How far off a predicted time has been. docs/accuracy.md gives the method, and a test holds it to these figures."""

ERROR = 0.189  # the 90th percentile of |real time / predicted time - 1|
RUNS = 37
SCORED_ON = ("a100", "h100", "tpu-v5e", "tpu-v5p")


def likely_range(predicted: float) -> tuple[float, float]:
    """For a time, or for a cost that grows with it."""
    return predicted * (1 - ERROR), predicted * (1 + ERROR)
