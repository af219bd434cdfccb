"""If, Loop and Scan, and the sequences and optionals that go with them.

ONNX lets shapes change between branches and rounds, and Sparcel's control flow does not. So each op tries that
first, and otherwise settles its predicate while lowering. A body is a function from its inputs to a list.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from sparcel.graph import control
from sparcel.graph.errors import GraphError, TraceError
from sparcel.graph.onnx.shapes import pieces
from sparcel.graph.onnx.table import LOWERINGS, ints, number, op, static
from sparcel.graph.recorder import active
from sparcel.graph.tracer import is_traced
from sparcel.graph.types import INDEX, Array

Body = Callable[..., list[Any]]
Values = tuple[Any, ...]

_SHORT = 8  # rounds that are unrolled
MAX_UNROLLED = 100_000


def scanned(
    step: Callable[[Values, Values], tuple[Values, Values]], state: Values, xs: Values
) -> tuple[Values, Values]:
    """`control.scan`, unrolled if it is short or its body does not keep its types."""
    if not 0 < len(xs[0]) <= _SHORT:
        with suppress(GraphError, TraceError):
            return control.scan(step, state, xs)
    rounds = []
    for now in zip(*xs, strict=True):
        state, ys = step(state, now)
        rounds.append(ys)
    return state, tuple(map(np.stack, zip(*rounds, strict=True)))


@op("If")
def _if(pred: Array, *, then_branch: Body, else_branch: Body) -> Values:
    if is_traced(pred):
        with suppress(GraphError, TraceError):
            return tuple(control.cond(pred, then_branch, else_branch))
    return tuple(then_branch() if number(pred) else else_branch())


@op("Loop")
def _loop(most: Array = None, going: Array = None, *state: Any, body: Body, outputs: int) -> Values:
    heeded, width = going is not None, len(state)

    def step(round_: Array, state: Values) -> tuple[Array, Values, Values]:
        again, *made = body(round_, np.asarray(True), *state)
        return again.reshape(()) if heeded else np.True_, tuple(made[:width]), tuple(made[width:])

    def counted(carried: Values, _: Any) -> tuple[Values, Values]:
        again, state, ys = step(*carried)
        if is_traced(again) or not again:
            raise GraphError("the loop may end early")
        return (carried[0] + 1, state), ys

    most = np.iinfo(INDEX).max if most is None else most.reshape(())
    going = going.reshape(()) if heeded else np.True_
    first, short = np.zeros((), INDEX), not is_traced(most) and most <= _SHORT
    if active() and not is_traced(most, going) and going and not short:
        with suppress(GraphError, TraceError):
            (_, last), ys = control.scan(counted, (first, state), length=int(most))
            return *last, *ys
    if active() and outputs <= width:
        with suppress(GraphError, TraceError):
            return control.while_loop(
                lambda c: (c[0] < most) & c[1], lambda c: (c[0] + 1, *step(c[0], c[2])[:2]), (first, going, state)
            )[2]
    return _unrolled(step, number(most), going, state, outputs > width)


def _unrolled(step: Callable[..., Any], most: int, going: Array, state: Values, collects: bool) -> Values:
    rounds = []
    for round_ in count():
        if is_traced(going) and round_:  # or each round would compute all those before it again
            state = tuple(static(x) if is_traced(x) else x for x in state)
        if round_ >= most or not number(going):
            break
        if round_ == MAX_UNROLLED:
            raise ValueError(f"a loop whose shapes change or depend on values may take {MAX_UNROLLED} rounds at most")
        going, state, ys = step(np.asarray(round_), state)
        rounds.append(ys)
    if collects and not rounds:  # one round, only to learn the outputs' types
        return *state, *(np.zeros((0, *y.shape), y.dtype) for y in step(np.asarray(0), state)[2])
    return *state, *map(np.stack, zip(*rounds, strict=True))


@op("Scan")
def _scan(
    *xs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Values:
    width = len(xs) - num_scan_inputs

    def step(state: Values, now: Values) -> tuple[Values, Values]:
        made = body(*state, *now)
        return tuple(made[:width]), tuple(made[width:])

    def each(arrays: Values, axes: Sequence[int], backwards: Sequence[int]) -> Any:
        return zip(arrays, axes or [0] * len(arrays), backwards or [0] * len(arrays), strict=True)

    inputs = each(xs[width:], scan_input_axes, scan_input_directions)
    state, ys = scanned(step, xs[:width], tuple(np.moveaxis(x, k, 0)[:: -1 if back else 1] for x, k, back in inputs))
    results = each(ys, scan_output_axes, scan_output_directions)
    return *state, *(np.moveaxis(y[:: -1 if back else 1], 0, k) for y, k, back in results)


@op("SequenceInsert")
def _insert(items: list[Array], x: Array, position: Array = None) -> list[Array]:
    k = len(items) if position is None else number(position)
    return [*items[:k], x, *items[k:]]


@op("SequenceErase")
def _erase(items: list[Array], position: Array = None) -> list[Array]:
    k = range(len(items))[-1 if position is None else number(position)]
    return [*items[:k], *items[k + 1 :]]


@op("SplitToSequence")
def _split_to_sequence(x: Array, split: Array = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    if split is not None and split.ndim:
        return pieces(x, ints(split), axis)
    size, width = x.shape[axis], 1 if split is None else number(split)
    parts = pieces(x, [min(width, size - start) for start in range(0, size, width)], axis)
    return parts if keepdims or split is not None else [np.squeeze(part, axis) for part in parts]


@op("SequenceMap")
def _sequence_map(*xs: Any, body: Body, outputs: int) -> Values:
    rounds = [body(*(x[k] if isinstance(x, list) else x for x in xs)) for k in range(len(xs[0]))]
    return tuple([made[k] for made in rounds] for k in range(outputs))


LOWERINGS.update(
    Call=lambda *xs, body: tuple(body(*xs)),  # of one of the model's own functions
    ConcatFromSequence=lambda items, *, axis, new_axis=0: (np.stack if new_axis else np.concatenate)(items, axis),
    Optional=lambda x=None, *, type=None: x,
    OptionalGetElement=lambda x: x,
    OptionalHasElement=lambda x=None: np.asarray(x is not None),
    SequenceAt=lambda items, position: items[number(position)],
    SequenceConstruct=lambda *xs: list(xs),
    SequenceEmpty=lambda *, dtype=1: [],
    SequenceLength=lambda items: np.asarray(len(items), INDEX),
)
