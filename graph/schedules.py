"""Learning rates that are functions of an optimiser's step count, which only the devices hold.

Where a step adds one to that count, the driver follows it, calls the function and feeds the result. Where a step skips
or repeats updates, the function is traced.
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from sparcel.graph.errors import StepError, warn
from sparcel.graph.ir import Graph, Value
from sparcel.graph.recorder import active
from sparcel.graph.tracer import Tracer, asarray, bind, current, lift, traced
from sparcel.graph.tracing import root_input
from sparcel.graph.types import Array

Schedule = Callable[[Any], Any]
_WANTED = "a schedule must give a number that is not negative"


def scheduled(schedule: Schedule, step: Array) -> Array:
    """A float64 while tracing, and else a Python float."""
    if active() is None:
        return rate_at(schedule, int(step))
    root, step = current().root, asarray(step)
    if root.follows_counters:
        return _fed(schedule, step.value)
    failures = []
    for given in step.astype(np.float64), step:  # NumPy's integers have no negative powers, and its floats cannot index
        try:
            rate = schedule(given)
        except Exception as error:
            root.refusal = None
            failures.append(error)
            continue
        if not isinstance(rate, Tracer):
            return _fed(schedule)
        return bind("Require", rate.astype(np.float64), (rate >= 0) & np.isfinite(rate), message=_WANTED)
    warning = "a schedule cannot be traced, so it gets the job's step count, which is not the optimiser's here"
    warn(f"{warning}: {failures[-1]}")
    return _fed(schedule)


def rate_at(schedule: Schedule, step: int) -> float:
    rate = np.asarray(given := schedule(step))[()]
    if not (isinstance(rate, Real) and 0 <= float(rate) < math.inf):
        raise StepError(f"{_WANTED}, and gave {given!r} for step {step}")
    return float(rate)


def counts_steps(graph: Graph, counter: Value) -> bool:
    """Whether it is a variable to which each step adds one."""
    if counter.node.op != "Variable" or counter.name not in graph.updates:
        return False
    after = graph.updates[counter.name].node
    return (
        after.op == "Add"
        and after.inputs[0] is counter
        and np.array_equal(after.inputs[1].node.attrs.get("value", 0), 1)
    )


def _fed(schedule: Schedule, counter: Value | None = None) -> Tracer:
    known = current().root.per_step
    same = (name for name, (other, its) in known.items() if other is schedule and its is counter)
    name = next(same, f"$schedule_{len(known)}")
    known[name] = schedule, counter
    return traced(lift(root_input(name, np.float64)))
