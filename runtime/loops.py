"""One compiled loop over rows for a run of element-wise ops and reductions: an update rule, or a fused chain.

Within a row a value is wide, with the row's shape, or narrow, with one element. An array that differs from row
to row is passed as a `rows.source`; one that does not is contiguous. The vectors are spelled out, because
LLVM's vectoriser gives up on rows that are short or updated in place. No text from a graph reaches the code.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from sparcel.graph.alignment import drifts
from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.tracing import trace
from sparcel.runtime import native
from sparcel.runtime.codegen import at, counting, fields_of, load, new_function, store, word
from sparcel.runtime.instructions import Kernel
from sparcel.runtime.lanes import (
    INT,
    WORD,
    Emitters,
    Lanes,
    cast,
    element,
    instructions_for,
    neutral,
    reduced,
    shuffled,
    spread,
    total,
)
from sparcel.runtime.pointers import LINE, emit_prefetch, look_ahead

_LANES, _STACK_BYTES = 16, 1 << 17
Repeats = tuple[tuple[int, int], ...]  # for each run of axes: the rows that a step takes, and the steps or 0 for any
_COMPILED: dict[Hashable, Callable[..., None]] = {}


class Loop(NamedTuple):
    """An output may have an input's rows. `totals` take in each row. An array with fewer rows `repeats` them."""

    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    width: int
    varies: Callable[[Value], bool]
    is_wide: Callable[[Value], bool]
    library: Emitters
    totals: Mapping[Value, np.dtype] = {}  # the dtype of each one's array
    repeats: Mapping[Value, Repeats] = {}

    def compiled(self) -> Callable[..., None]:
        """`loop(count, *inputs, *outputs)`, on arrays. Equal loops, as layers and time steps have, share one."""
        numbers = {value: k for k, value in enumerate([*self.inputs, *(node.outputs[0] for node in self.nodes)])}
        form = (
            (self.width, id(self.library), *map(numbers.get, self.outputs)),
            *((v.dtype, self.varies(v), self.is_wide(v), self.totals.get(v), self.repeats.get(v)) for v in numbers),
            *((node.op, node.attrs.get("reducer"), *map(numbers.get, read_inputs(node))) for node in self.nodes),
        )
        return _COMPILED.get(form) or _COMPILED.setdefault(form, _compile(self))


def _compile(loop: Loop) -> Callable[..., None]:
    nodes, inputs, outputs, width, varies, is_wide, library, totals, repeats = loop
    arrays = len(inputs) + len(outputs)
    b, kinds = new_function(arrays), map(varies, [*inputs, *outputs])
    count, *identities = b.function.args
    given, row = [_Array(b, *pair) for pair in zip(identities, kinds, strict=True)], _Row(b, width, library)
    for value, array in zip(inputs, given, strict=False):
        if not varies(value):
            row.read(value, array.first, is_wide(value))
    with counting(b, count) as k:
        for value, array in zip(inputs, given, strict=False):
            if varies(value):
                size = value.dtype.itemsize * (width if is_wide(value) else 1)
                row.read(value, array.row(_own_row(b, k, repeats.get(value)), size), is_wide(value))
        for node in nodes:
            row.compute(node, sums=not is_wide(node.outputs[0]) and any(map(is_wide, read_inputs(node))))
        written = zip(outputs, given[len(inputs) :], strict=True)
        targets = [(value, to.row(_own_row(b, k, repeats.get(value)))) for value, to in written]
        row.write_wide([target for target in targets if is_wide(target[0])], totals)
        for value, address in targets:
            if not is_wide(value):
                store(b, row.narrow[value], address, WORD(0), value.dtype)
    b.ret_void()
    return native.compiled(str(b.module), arrays)


def _own_row(b: ir.IRBuilder, k: Any, repeats: Repeats | None) -> Any:
    """Dividing by a constant is quicker than reading a list of the rows, which may be larger than they are."""
    own = WORD(0)
    for rows, steps in repeats or ():
        step = b.udiv(k, WORD(rows))
        own = b.add(b.mul(own, WORD(steps)), b.urem(step, WORD(steps))) if steps else step
    return own if repeats else k


def summed_in(value: Value, terms: int) -> np.dtype:
    return np.dtype(np.float64) if drifts(value.node, terms) else value.dtype


def loop_of(op: Callable[..., Any], dtypes: Sequence[np.dtype], width: int, library: Emitters) -> Kernel | None:
    """The loop of one element-wise `op` on rows of these `dtypes`, if there are instructions for it."""
    graph = trace(op, *(np.zeros(1, dtype) for dtype in dtypes))
    loop = Loop(graph.nodes[-1:], graph.inputs, graph.outputs, width, lambda _: True, lambda _: True, library)
    return loop.compiled() if instructions_for(graph.nodes[-1], library) else None


def run_loop(loop: Callable[..., None], count: int, arguments: Sequence[Any], kept_alive: object) -> None:
    loop(count, *arguments)


def uniform(x: Any) -> np.ndarray:
    """An operand that all rows share. It is a copy, as it may be part of a table that the loop writes."""
    return np.array(x, order="C")


class _Array:
    """An operand, read from the fields that NumPy's ABI has for the array with this `identity`."""

    def __init__(self, b: ir.IRBuilder, identity: Any, varies: bool) -> None:
        fields = fields_of(b, identity)
        self.b, self.first, self.varies = b, word(b, fields, WORD(0)), varies
        if varies:
            self.listed = b.icmp_signed("==", b.load(at(b, fields, WORD(1), 8, INT)), INT(1))
            self.rows, self.stride = (word(b, word(b, fields, WORD(k)), WORD(0)) for k in (2, 3))

    def row(self, k: Any, fetched: int = 0) -> Any:
        """The address of row `k`. If rows are scattered, so many bytes of a later one start to load."""
        if not self.varies:
            return self.first
        b = self.b
        before, in_matrix = b.block, b.add(self.first, b.mul(k, self.stride))
        with b.if_then(self.listed):
            inside, listed = b.block, word(b, self.first, k)
            if span := min(fetched, 16 * LINE):  # the processor follows a longer row by itself
                later = b.add(k, WORD(look_ahead(span)))
                ahead = word(b, self.first, b.select(b.icmp_signed("<", later, self.rows), later, k))
                for offset in (*range(0, span, LINE), span - 1) if span > 8 else (0,):
                    emit_prefetch(b, b.add(ahead, WORD(offset)))
        address = b.phi(WORD)
        address.add_incoming(in_matrix, before)
        address.add_incoming(listed, inside)
        return address


class _Row:
    """A narrow value is worked out once. A wide one is worked out again by each pass along the row that needs it."""

    def __init__(self, b: ir.IRBuilder, width: int, library: Emitters) -> None:
        self.b, self.width, self.library, self.stacked = b, width, library, 0
        self.narrow: dict[Value, Lanes] = {}
        self.wide: dict[Value, Any] = {}  # in order: an operand's address, or None for a node's result

    def read(self, value: Value, address: Any, is_wide: bool) -> None:
        if is_wide:
            self.wide[value] = address
        else:
            self.narrow[value] = load(self.b, address, WORD(0), value.dtype, 1)

    def compute(self, node: Node, sums: bool) -> None:
        """If the node `sums` along the row, what it emits is one of the terms."""
        result = node.outputs[0]
        if node.op == "Gather":
            self.narrow[result] = self._gather(node)
            return
        if node.op == "Scatter" or any(value in self.wide for value in read_inputs(node)):
            self.wide[result] = None
        else:
            self.narrow[result] = self._emit(node, *map(self.narrow.__getitem__, read_inputs(node)))
        if sums:
            self._keep_costly(result)
            self.narrow[result] = self._sum(result)
            self.wide.pop(result, None)

    def write_wide(self, targets: Sequence[tuple[Value, Any]], totals: Mapping[Value, np.dtype]) -> None:
        b = self.b
        for start, lanes in self._blocks() if targets else ():
            found = self._block([value for value, _ in targets], start, lanes)
            for (value, address), x in zip(targets, found, strict=True):
                dtype = totals.get(value, value.dtype)
                # With the total first, a maximum would become a masked store, which is slow on AMD.
                so_far = [load(b, address, start, dtype, lanes)] if value in totals else []
                store(b, reduced(b, value.node, cast(b, x, value.dtype, dtype), *so_far), address, start, dtype)

    def _sum(self, value: Value) -> Lanes:
        """A `Prod` keeps NumPy's order: a lane's share of the factors could overflow where all of them do not."""
        b, node, dtype = self.b, value.node, summed_in(value, self.width)
        count = 1 if node.op == "Prod" else min(_LANES, 1 << (self.width - 1).bit_length())
        kind = ir.VectorType(element(dtype), count)
        with b.goto_entry_block():
            sums = b.alloca(kind)
        b.store(kind([neutral(node)] * count), sums)
        for start, lanes in self._blocks():
            terms = cast(b, self._block([value], start, lanes)[0], value.dtype, dtype)
            first, *others = (shuffled(b, terms, range(k, k + count), neutral(node)) for k in range(0, lanes, count))
            b.store(reduced(b, node, first, b.load(sums), *others), sums)
        return cast(b, total(b, node, b.load(sums)), dtype, value.dtype)

    def _gather(self, node: Node) -> Lanes:
        """Only the picked element is worked out. For the id of no row that is the first, which then does not match."""
        b, (x, ids) = self.b, node.inputs
        wanted = b.extract_element(self.narrow[ids], INT(0))
        start = b.select(b.icmp_unsigned("<", wanted, WORD(self.width)), wanted, WORD(0))
        return self._emit(node, _positions(b, start, 1), self.narrow[ids], *self._block([x], start, 1))

    def _keep_costly(self, value: Value) -> None:
        """Write the library's results that `value` needs to the stack, so that no later pass calls it again."""
        for costly in [v for v in self._needed([value]) if self.wide[v] is None and v.node.op in self.library]:
            self.stacked += self.width * costly.dtype.itemsize
            if self.stacked > _STACK_BYTES:
                return
            with self.b.goto_entry_block():
                row = self.b.alloca(element(costly.dtype), self.width + _LANES)
                row.align, address = LINE, self.b.ptrtoint(row, WORD)
            for start, lanes in self._blocks():  # LLVM reads a whole vector back, and stray bits there are slow
                x = shuffled(self.b, self._block([costly], start, lanes)[0], range(_LANES), 1)
                store(self.b, x, address, start, costly.dtype)
            self.wide[costly] = address

    def _needed(self, wanted: Sequence[Value]) -> list[Value]:
        needed = set(wanted)
        for value in reversed(self.wide):
            if value in needed and self.wide[value] is None:
                needed.update(read_inputs(value.node))
        return [value for value in self.wide if value in needed]

    def _blocks(self) -> Iterator[tuple[Any, int]]:
        """The start and the size of a full block, inside a loop over them, and then of what is left."""
        full, rest = divmod(self.width, _LANES)
        if full:
            with counting(self.b, WORD(full)) as block:
                yield self.b.mul(block, WORD(_LANES)), _LANES
        if rest:
            yield WORD(full * _LANES), rest

    def _block(self, wanted: Sequence[Value], start: Any, lanes: int) -> list[Lanes]:
        found: dict[Value, Lanes] = {}

        def operand(value: Value) -> Lanes:
            return found[value] if value in found else shuffled(self.b, self.narrow[value], [0] * lanes)

        for value in self._needed(wanted):
            if (address := self.wide[value]) is None:
                positions = [_positions(self.b, start, lanes)] if value.node.op == "Scatter" else []
                found[value] = self._emit(value.node, *positions, *map(operand, read_inputs(value.node)))
            else:
                found[value] = load(self.b, address, start, value.dtype, lanes)
        return [*map(operand, wanted)]

    def _emit(self, node: Node, *operands: Lanes) -> Lanes:
        emit = instructions_for(node, self.library)
        assert emit
        return emit(self.b, *operands)


def _positions(b: ir.IRBuilder, start: Any, lanes: int) -> Lanes:
    return b.add(spread(b, start, lanes), ir.VectorType(WORD, lanes)([*range(lanes)]))
