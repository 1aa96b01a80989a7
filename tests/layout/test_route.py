import pytest

from spmdplan.layout.route import Placement, When, route_of
from spmdplan.layout.strategy import Strategy


def legs(trained=True, **choices):
    """Of a stack of float32 weights that the model reads in bfloat16."""
    strategy = Strategy.of(**choices)
    held = strategy.active(["fsdp"])
    specs = ((), ()), ((), held), ((), held + strategy.zero_axes)
    place = Placement(("layers", "mlp"), (4, 64), *specs, "float32", "bfloat16", stacked=True, trained=trained)
    route = route_of(place, strategy, strategy.active(["dp", "fsdp"]), "float32")
    moves = [(move.when, *move.axes) for move in route.moves]
    return moves, [(own.when, *own.axes, "scatter" if own.is_scatter else "sum") for own in route.sums], route.is_copied


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"fsdp": 2}, ([(When.USE, "fsdp")], [(When.USE, "fsdp", "scatter")], False)),
        ({"fsdp": 2, "trained": False}, ([(When.USE, "fsdp")], [], False)),
        ({"dp": 2, "microbatches": 2}, ([(When.STEP,), (When.USE,)], [(When.STEP, "dp", "sum")], True)),
        (
            {"dp": 2, "zero": 1},
            ([(When.STEP,), (When.FIRST_USE, "dp"), (When.USE,)], [(When.USE, "dp", "scatter")], True),
        ),
        (
            {"dp": 2, "fsdp": 2, "zero": 1, "microbatches": 2},
            (
                [(When.STEP, "dp"), (When.USE, "fsdp")],
                [(When.USE, "fsdp", "scatter"), (When.STEP, "dp", "scatter")],
                True,
            ),
        ),
        (
            {"dp": 2, "zero": 2, "microbatches": 2},
            ([(When.STEP, "dp"), (When.USE,)], [(When.USE, "dp", "scatter")], True),
        ),
    ],
    ids=str,
)
def test_a_route_gathers_and_sums_when_the_strategy_says(choices, expected):
    assert legs(**choices) == expected
