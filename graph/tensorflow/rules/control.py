"""Conditionals, loops, calls, and the ops that only hand values on.

A conditional or a loop becomes an If or a While where its types allow. Where they do not, as when a loop's value
changes shape, its predicate is computed while lowering: one branch is kept, and the loop is unrolled. If it cannot be
computed, as when it reads a variable, a size in which the branches differ is left to depend on the data.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from sparcel.graph.bodies import Loop, branch, inner
from sparcel.graph.dataflow.order import kind
from sparcel.graph.errors import GraphError, TraceError
from sparcel.graph.ir import Graph
from sparcel.graph.partial_shapes import with_fixed_entries
from sparcel.graph.recorder import recording
from sparcel.graph.specialize import NotStatic
from sparcel.graph.tensorflow.rules.lists import Items
from sparcel.graph.tensorflow.rules.sizes import known
from sparcel.graph.tensorflow.rules.table import DONE, Cell, Either, Opaque, check, read, rule, rules, walk
from sparcel.graph.tracer import Tracer, current, dims
from sparcel.graph.types import INDEX, Array, Type

MAX_UNROLLED = 10_000
_NOTHING = Opaque("a value of the branch that was not taken")
_UNFIT = (GraphError, TraceError, ValueError)
Branch = Callable[[], list[Any]]


def _truth(pred: Any) -> Array:
    pred = read(pred)
    if pred.ndim:
        return np.asarray(pred.size > 0)
    return pred if pred.dtype == bool else pred != 0


@contextmanager
def _undone() -> Iterator[dict[Cell, Any]]:
    """Writes to variables within are taken back afterwards, and listed in the dict."""
    before, written = {cell: cell.value for cell in walk().cells}, dict[Cell, Any]()
    try:
        yield written
    finally:
        written.update({cell: cell.value for cell, old in before.items() if cell.value is not old})
        for cell, old in before.items():
            cell.value = old


def _or_while_lowering(in_graph: Branch, while_lowering: Branch) -> list[Any]:
    try:
        return in_graph()
    except _UNFIT as unfit:
        try:
            return while_lowering()
        except NotStatic:
            raise unfit from None


def _conditional(pred: Array, if_true: Branch, if_false: Branch) -> list[Any]:
    def decided() -> list[Any]:
        return if_true() if known(pred) else if_false()

    if not isinstance(pred, Tracer):
        return decided()
    return _or_while_lowering(partial(_add_if, pred, if_true, if_false), decided)


@rule("OptionalGetValue", counted_by="output_types", passes=True)
def _kept(optional: Any) -> list[Any]:
    while isinstance(optional, Either):
        side = walk().sides.get(id(optional.pred))
        optional = optional.if_true if (known(optional.pred) if side is None else side) else optional.if_false
    return list(optional)


def _add_if(pred: Array, *branches: Branch) -> list[Any]:
    join, results, writes = _Join(pred), [], []
    for side, recorder, run in zip((True, False), join.recorders, branches, strict=True):
        with _undone() as written, recording(recorder), walk().within(pred, side):
            results.append([(x, read(x)) for x in run()])
        writes.append(written)
    finders = [
        join(a, b) if a is b or a is _NOTHING or b is _NOTHING else join(in_a, in_b)  # a variable stays one if it can
        for (a, in_a), (b, in_b) in zip(*results, strict=True)
    ]
    cells = {cell: join(*(side.get(cell, cell.value) for side in writes)) for cell in writes[0] | writes[1]}
    made = join.outputs()
    for cell, find in cells.items():
        cell.value = find(made)
    return [find(made) for find in finders]


class _Join:
    """The outputs of an If in the making. What is the same on both sides need not pass through it."""

    def __init__(self, pred: Array) -> None:
        self.pred, self.recorders = pred, [inner(), inner()]
        self.pairs: dict[tuple[int, int], list[Array]] = {}  # by the ids of what the two sides gave

    def __call__(self, a: Any, b: Any) -> Callable[[dict[Any, Array]], Any]:
        """What finds, among the outputs, the value that is `a` on the true side and `b` on the false one."""
        given, one_sided = b if a is _NOTHING else a, a is _NOTHING or b is _NOTHING
        if isinstance(given, tuple) and a is not b:
            if one_sided:
                parts = [self(*((a, x) if a is _NOTHING else (x, b))) for x in given]
            else:
                parts = [lambda made: self.pred, self(a, _NOTHING), self(_NOTHING, b)]
            build: Any = tuple if one_sided and type(given) is tuple else Either._make
            return lambda made: build(part(made) for part in parts)
        local = given.recorder in self.recorders if isinstance(given, Tracer) else isinstance(given, Items)
        if a is b or (one_sided and not local):
            return lambda made: given
        if (key := (id(a), id(b))) not in self.pairs:
            self.pairs[key] = _as_arrays((a, b), self.recorders)
        return itemgetter(key)

    def outputs(self) -> dict[Any, Array]:
        sides = list(zip(*self.pairs.values(), strict=True))
        made = branch(self.pred, self.recorders, sides, [None] * len(self.pairs)) if sides else []
        return {
            key: with_fixed_entries(x, [y for y, given in zip(pair, key, strict=True) if given != id(_NOTHING)])
            for (key, pair), x in zip(self.pairs.items(), made, strict=True)
        }


def _is_array(x: Any) -> bool:
    return isinstance(x, (Tracer, np.ndarray))


def _as_arrays(pair: Sequence[Any], recorders: Sequence[Any]) -> list[Array]:
    """Both sides' values as arrays of one type. What is blank on one side takes its shape from the other."""
    made = list(pair)
    for side in sorted((0, 1), key=lambda k: pair[k] is _NOTHING or getattr(pair[k], "is_blank", False)):
        x, other = pair[side], made[1 - side]
        with recording(recorders[side]):
            if isinstance(x, Items):
                made[side] = x.stacked(dims(other)[1:] if _is_array(other) else None)
            elif x is _NOTHING:
                made[side] = np.zeros([size or 0 for size in dims(other)], other.dtype)
    if not all(map(_is_array, made)):
        raise ValueError("its branches must give arrays of numbers")
    if _type(made[0]) != _type(made[1]) and not any(None in dims(x) for x in made):
        walk().has_uneven_branches = True
        if not walk().uneven_branches:
            raise ValueError(f"one branch gives {_type(made[0])}, and the other {_type(made[1])}")
    return made


def _type(x: Array) -> Type:
    return Type(dims(x), x.dtype)


@rule("If StatelessIf", counted_by="Tout", passes=True)
def _if(pred: Array, *operands: Any, then_branch: Graph, else_branch: Graph) -> list[Any]:
    return _conditional(_truth(pred), *(partial(walk().call, graph, operands) for graph in (then_branch, else_branch)))


@rule("Case StatelessCase", counted_by="Tout", passes=True)
def _case(index: Array, *operands: Any, branches: Sequence[Graph]) -> list[Any]:
    """An index out of range takes the last branch."""
    index = np.where(read(index) < 0, len(branches), read(index))

    def among(low: int, high: int) -> list[Any]:
        middle = (low + high) // 2
        if middle == low:
            return walk().call(branches[low], operands)
        return _conditional(index < middle, partial(among, low, middle), partial(among, middle, high))

    return among(0, len(branches))


@rule("While StatelessWhile", counted_by="T", passes=True)
def _while(*inputs: Any, cond: Graph, body: Graph) -> list[Any]:
    def unrolled() -> list[Any]:
        values = list(inputs)
        for _ in range(MAX_UNROLLED):
            if not known(_truth(walk().call(cond, values)[0])):
                return values
            values[: len(body.outputs)] = walk().call(body, values)
        raise GraphError(f"a loop whose values change shape is unrolled, and one has more than {MAX_UNROLLED} rounds")

    return _or_while_lowering(partial(_add_while, inputs, cond, body), unrolled)


def _changes(body: Graph, k: int) -> bool:
    value = body.outputs[k]
    while kind(value.node) in ("_Retval", "Identity"):
        value = value.node.inputs[0]
    return value is not body.inputs[k]


def _add_while(inputs: Sequence[Any], cond: Graph, body: Graph) -> list[Any]:
    """A first trace of the body shows which variables it writes and what its lists hold; it is then traced again."""
    firsts: dict[Any, Any] = {k: read(inputs[k]) for k in range(len(body.outputs)) if _changes(body, k)}
    firsts = {k: x.stacked() if isinstance(x, Items) and not x.is_blank else x for k, x in firsts.items()}

    def arguments(carried: dict[Any, Any]) -> list[Any]:
        for cell in carried.keys() - range(len(inputs)):
            cell.value = carried[cell]
        return [carried.get(k, x) for k, x in enumerate(inputs)]

    while True:
        loop = Loop()
        counter = loop.carry(np.zeros((), INDEX))
        numbers = {key: loop.carry(x) for key, x in firsts.items() if _is_array(x)}
        with _undone() as written, recording(loop.recorder):
            loop.recorder.iteration, loop[counter] = loop[counter].value, loop[counter] + 1
            made = walk().call(body, arguments(firsts | {key: loop[k] for key, k in numbers.items()}))
            nexts = {key: read(made[key] if isinstance(key, int) else key) for key in firsts}
            nexts = {
                key: x.stacked() if isinstance(x, Items) and x is not firsts[key] else x for key, x in nexts.items()
            }
        found = {cell: cell.value for cell in written if cell not in firsts}
        found |= {
            k: x.stacked(dims(nexts[k])[1:]) for k, x in firsts.items() if isinstance(x, Items) and nexts[k] is not x
        }
        if not found:
            break
        firsts |= found
    for key, first in firsts.items():
        if key not in numbers and nexts[key] is not first:
            raise ValueError("a loop can change only arrays of numbers")
        if key in numbers and (_type(nexts[key]) != _type(first)):
            raise ValueError(f"a value changes from {_type(first)} to {_type(nexts[key])} in the loop")
    with recording(loop.recorder):
        for key, k in numbers.items():
            loop[k] = nexts[key]

    def goes_on(values: list[Tracer]) -> Array:
        current().iteration = values[counter].value
        with _undone():
            given = arguments({key: values[k] for key, k in numbers.items()})
            with _undone() as written:
                pred = _truth(walk().call(cond, given)[0])
        if written:
            raise ValueError("the loop's condition writes to a variable or holds a check")
        return pred

    lasts = loop.close(goes_on)
    return arguments({key: lasts[k] for key, k in numbers.items()})


@rule("Assert")
def _assert(holds: Array) -> Array:
    check(holds, "an assertion failed")
    return DONE


@rule("Placeholder PlaceholderV2")
def _unusable_input(*, dtype: Any = None) -> None:
    raise ValueError(f"an input of the dtype {dtype} is not supported")


rule("Merge", "output value_index", passes=True)(lambda x: [x, np.int32(0)])  # freezing can leave one side only
rule("IdentityN", counted_by="T", passes=True)(lambda *xs: list(xs))
rule("PartitionedCall StatefulPartitionedCall", counted_by="Tout", passes=True)(lambda *xs, f: walk().call(f, xs))
rules(
    {
        "Identity Print _Retval": lambda x: x,
        "Snapshot PreventGradient DebugGradientIdentity GuaranteeConst DeepCopy": lambda x: read(x),
        "PlaceholderWithDefault": lambda *given: next(x for x in given if x is not None),
        "NoOp PrintV2": lambda: DONE,
        "Const": lambda *, dtype="unknown": Opaque(f"a constant of the dtype {dtype}"),
        "FakeParam OptionalNone": lambda: _NOTHING,
        "OptionalFromValue": lambda *xs: xs,
    },
    passes=True,
)
