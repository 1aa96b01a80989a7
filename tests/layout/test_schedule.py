import itertools
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spmdplan.layout.schedule import IDLE, Schedule
from spmdplan.runtime.ticks import ticks_of


@st.composite
def schedules(draw):
    stages, chunks = draw(st.integers(1, 8)), draw(st.integers(1, 4))
    chunks = chunks if stages > 1 else 1
    microbatches = draw(st.integers(1, 20)) if chunks == 1 else stages * draw(st.integers(1, 4))
    return Schedule(stages, chunks, microbatches, gpipe=stages > 1 and draw(st.booleans()))


@st.composite
def stacks(draw):
    """The schedules of a model with one to three stacks."""
    alone, count = draw(schedules()), draw(st.integers(1, 3))
    return [replace(alone, stacks_before=index, stacks_after=count - 1 - index) for index in range(count)]


def tick_of_each_unit(schedule, half):
    """By microbatch and place in the model. It fails on a unit that runs twice."""
    ticks = {}
    for tick, stage in np.argwhere(half.microbatch != IDLE):
        unit = half.microbatch[tick, stage], half.chunk[tick, stage] * schedule.stages + stage
        assert unit not in ticks
        ticks[unit] = tick
    return ticks


@given(schedules())
def test_each_unit_runs_once_and_in_the_tick_after_the_one_that_feeds_it(schedule):
    forward, backward = (tick_of_each_unit(schedule, half) for half in schedule.halves)
    places = schedule.stages * schedule.chunks
    assert forward.keys() == backward.keys() == set(itertools.product(range(schedule.microbatches), range(places)))
    for microbatch, place in forward:
        assert backward[microbatch, place] >= forward[microbatch, place]
        if place:  # Exactly one tick: what a stage is handed is kept no longer.
            assert forward[microbatch, place] == forward[microbatch, place - 1] + 1
            assert backward[microbatch, place - 1] == backward[microbatch, place] + 1
    assert max(forward.values()) == schedule.ticks_each_way - 1
    assert (min(backward.values()), max(backward.values())) == (schedule.first_backward_tick, schedule.ticks - 1)


@given(stacks())
def test_a_microbatch_passes_from_each_stack_to_the_next_in_one_tick(each):
    passing = 1 if each[0].stages > 1 else 0  # one stage runs all its stacks within a tick
    for before, after in itertools.pairwise(map(ticks_of, each)):
        np.testing.assert_array_equal(np.roll(before.leaves, passing), after.enters)
        np.testing.assert_array_equal(np.roll(after.finishes, passing), before.returns)
    for ticks in map(ticks_of, each):
        for unit, runs in ((ticks.forward, ticks.runs_forward), (ticks.backward, ticks.runs_backward)):
            assert (unit.microbatch[runs == IDLE] == IDLE).all()
            assert (unit.microbatch != IDLE).sum() == each[0].units * each[0].stages


@given(stacks())
def test_in_a_steady_tick_a_stage_is_idle_only_before_it_starts_and_such_ticks_are_marked(each):
    forward_ends = each[-1].first_forward_tick + each[-1].ticks_each_way
    for schedule in each:
        steady, ticks = slice(schedule.first_backward_tick, forward_ends), ticks_of(schedule)
        is_busy = schedule.halves[1].microbatch[steady] != IDLE
        assert len(is_busy) == schedule.steady_ticks
        np.testing.assert_array_equal(is_busy, np.maximum.accumulate(is_busy))
        np.testing.assert_array_equal(ticks.starts_backward[steady] != IDLE, ~is_busy.all(1))


@given(stacks())
def test_no_ring_slot_is_overwritten_while_it_is_needed(each):
    for schedule, stage in itertools.product(each, range(each[0].stages)):
        (forward, backward), runs_forward = schedule.halves, ticks_of(schedule).runs_forward
        ring = [None] * schedule.ring_slots
        for at in itertools.product(range(schedule.ticks), [stage]):
            if runs_forward[at[0]] != IDLE:  # an idle stage writes too
                ring[forward.slot[at]] = forward.microbatch[at], forward.chunk[at]
            if backward.microbatch[at] != IDLE:
                assert ring[backward.slot[at]] == (backward.microbatch[at], backward.chunk[at])


@given(schedules())
def test_each_microbatch_passes_each_end_once_and_its_gradient_waits_unharmed(schedule):
    ticks = ticks_of(schedule)
    for column in (ticks.enters, ticks.leaves, ticks.returns, ticks.finishes):
        assert column[column != IDLE].tolist() == list(range(schedule.microbatches))
    waiting = {}
    for leaves, returns in zip(ticks.leaves, ticks.returns):
        if leaves != IDLE:
            waiting[leaves % schedule.waiting_slots] = leaves
        if returns != IDLE:
            assert waiting[returns % schedule.waiting_slots] == returns


@given(schedules(), st.integers(1, 130))
def test_the_stages_hold_every_layer_once_and_in_order(schedule, layers):
    in_order = schedule.layer_table(layers).swapaxes(0, 1).ravel()
    assert in_order[in_order != IDLE].tolist() == list(range(layers))


def test_the_ring_of_1f1b_does_not_grow_with_the_microbatches():
    assert [Schedule(4, 1, count).ring_slots for count in (8, 64)] == [7, 7]
    assert [Schedule(4, 3, count).ring_slots for count in (8, 64)] == [15, 15]
    assert Schedule(4, 1, 64, gpipe=True).ring_slots == 65
