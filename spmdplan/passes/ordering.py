"""Tells the compiler which matmul each of a layer's collectives runs beside.

The GPU's scheduler is greedy, and leaves many collectives with no work beside them. So the layer's program is cut into
rounds, with an optimization barrier between each and the next. A barrier returns its operands, so no result changes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from spmdplan.layout.layout import Pace
from spmdplan.layout.rules import AxisSizes
from spmdplan.passes.jaxprs import Equation, Jaxpr, inlined, opened, run_edited, with_equations
from spmdplan.passes.rounds import Round, pack
from spmdplan.passes.tasks import PIN, UPDATE, Fetch, Tasks

_MOST_TASKS = 160  # packing takes the fourth power of their number, and a larger block is left to the compiler


def in_rounds(function: Callable[..., Any], pace: Pace, sizes: AxisSizes) -> Callable[..., Any]:
    """The same function. It must not be differentiated."""
    return lambda *arguments: run_edited(function, arguments, lambda program: _ordered(program, pace, sizes))


def _ordered(program: Jaxpr, pace: Pace, sizes: AxisSizes) -> Jaxpr:
    if opened(program).effects:  # whose order is the program's own
        return program
    equations, results = _tidied(inlined(program))
    tasks = Tasks(equations, results, pace, sizes)
    found = tasks.found
    if len(found) > _MOST_TASKS or not (tasks.fetches or any(task.is_transfer for task in found)):
        return program

    writer, ended = _Writer(equations), list[Var]()
    rounds = pack([task.task for task in found])
    for (work, transfers, _), fetches in zip(rounds, _shared_out(tasks.fetches, rounds)):
        starts = [e for i in (*work, *transfers) if found[i].needs.isdisjoint(work) for e in found[i].equations]
        if ended and starts:
            # Two barriers, or the elementwise work between two rounds could take a matmul's place beside a collective.
            writer.tie(ended)
            inputs = [var for equation in starts for var in _latest_inputs(equation, tasks)]
            writer.tie([*ended, *inputs, *(var for fetch in fetches for var in fetch.indices)])
            ended = []
        ended += [fetch.result for fetch in fetches]
        writer.write([fetch.result for fetch in fetches])
        for index in (*work, *transfers):
            writer.write([*(var for e in found[index].equations for var in e.outvars), *found[index].results])
            ended += found[index].results
    # In mid-layer, the sum of a small gradient would queue behind a large one, and the work would wait for both.
    if late := [var for own in tasks.small_sums if writer.is_left(own) for var in _latest_inputs(own, tasks)]:
        writer.tie([*ended, *late])
    results = writer.write(results)
    return with_equations(program, writer.equations, results)


def _shared_out(fetches: Sequence[Fetch], rounds: Sequence[Round]) -> list[list[Fetch]]:
    """The fetches of each round. The largest go first, each to the round with the most time left."""
    seconds_per_byte = sum(own.seconds for own in rounds) / (sum(own.size for own in fetches) or 1)
    left, shares = [own.seconds for own in rounds], [list[Fetch]() for _ in rounds]
    for fetch in sorted(fetches, key=lambda own: -own.size) if rounds else ():
        at = left.index(max(left))
        left[at] -= fetch.size * seconds_per_byte
        shares[at].append(fetch)
    return shares


def _tidied(program: Jaxpr) -> tuple[list[Equation], list[Any]]:
    """Without the equations that nothing reads, and with equal constraints on one value merged, as XLA does."""
    jaxpr, equations = opened(program), []
    first: dict[tuple[int, Any], Var] = {}
    same: dict[int, Var] = {}
    for equation in jaxpr.eqns:
        inputs = [same.get(id(atom), atom) for atom in equation.invars]
        if equation.primitive.name == PIN:
            [result], key = equation.outvars, (id(inputs[0]), equation.params["sharding"])
            same[id(result)] = first.setdefault(key, result)
        equations.append(equation.replace(invars=inputs))
    results = [same.get(id(atom), atom) for atom in jaxpr.outvars]
    read, kept = set(map(id, results)), []
    for equation in reversed(equations):
        if not read.isdisjoint(map(id, equation.outvars)):
            read.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1], results


def _latest_inputs(equation: Equation, tasks: Tasks) -> list[Var]:
    """Those to hold back. A barrier keeps them from fusing into the matmul, which costs least if they are new."""
    ages = {atom: max(tasks.after.get(atom) or [-1]) for atom in equation.invars if isinstance(atom, Var)}
    latest = [var for var, age in ages.items() if age == max(ages.values())]
    return latest if max(ages.values()) >= 0 else latest[:1]


class _Writer:
    """Writes a program's equations in a new order, each when its result is first asked for."""

    def __init__(self, equations: Sequence[Equation]) -> None:
        self.equations: list[Equation] = []
        self._left = {id(var): (at, equation) for at, equation in enumerate(equations) for var in equation.outvars}
        self._pins = {id(e.outvars[0]): e for e in equations if e.primitive.name == PIN}
        self._updated = {id(e.outvars[0]) for e in equations if e.primitive.name == UPDATE}
        self._tied: dict[int, Var] = {}  # what stands for a value since its last barrier

    def write(self, atoms: Sequence[Any]) -> list[Any]:
        due, wanted = {}, list(atoms)
        while wanted:
            if entry := self._left.get(id(wanted.pop())):
                at, equation = entry
                due[at] = equation
                wanted += equation.invars
                for var in equation.outvars:
                    del self._left[id(var)]
        self.equations += [due[at].replace(invars=self._now(due[at].invars)) for at in sorted(due)]
        return self._now(atoms)

    def is_left(self, equation: Equation) -> bool:
        return id(equation.outvars[0]) in self._left

    def tie(self, values: Sequence[Var]) -> None:
        """From here on, none of these values can be used until all are made."""
        values = list(dict.fromkeys(values))
        inputs = self.write(values)
        [barrier] = jax.make_jaxpr(jax.lax.optimization_barrier)([var.aval for var in inputs]).eqns
        outputs = [Var(var.aval) for var in inputs]
        self.equations.append(barrier.replace(invars=inputs, outvars=outputs))
        for value, output in zip(values, outputs):
            if id(value) in self._updated:  # which is updated in place only if it leaves the loop as it is
                continue
            self._tied[id(value)] = output
            if pin := self._pins.get(id(value)):  # again, or a later constraint could spread back through the barrier
                self._tied[id(value)] = Var(output.aval)
                self.equations.append(pin.replace(invars=[output], outvars=[self._tied[id(value)]]))

    def _now(self, atoms: Sequence[Any]) -> list[Any]:
        return [self._tied.get(id(atom), atom) for atom in atoms]
