"""The body of a generated loop: passes along a pack of rows, which work out some nodes.

Within a row a value is wide, with the row's shape, or narrow, with one element. A vector holds the same entries of
each row in the pack, row after row. The vectors are spelled out, because LLVM's vectoriser gives up on rows that are
short or updated in place.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from sparcel.graph.ir import Node, Value, read_inputs
from sparcel.graph.ops.reduction import LONG_SUM
from sparcel.runtime.codegen import counting, load, store
from sparcel.runtime.lanes import (
    INT,
    WORD,
    Emitters,
    Lanes,
    cast,
    element,
    end_to_end,
    instructions_for,
    neutral,
    reduced,
    shuffled,
    spread,
)
from sparcel.runtime.packs import Pack
from sparcel.runtime.pointers import LINE

_LANES, _STACK_BYTES = 16, 1 << 17


def summed_in(value: Value, terms: int) -> np.dtype:
    drifts = terms > LONG_SUM and value.node.op in ("Sum", "Contract") and value.dtype.kind == "f"
    return np.dtype(np.float64) if drifts else value.dtype


class Passes:
    """A narrow value is worked out once. A wide one is worked out again by each pass that needs it."""

    def __init__(self, b: ir.IRBuilder, rows: int, width: int, library: Emitters) -> None:
        self.b, self.rows, self.width, self.library, self.stacked = b, rows, width, library, 0
        self.narrow: dict[Value, Lanes] = {}
        self.wide: dict[Value, Pack | None] = {}  # in order: where an operand lies, or None for a node's result

    def read(self, value: Value, pack: Pack, is_wide: bool) -> None:
        if is_wide:
            self.wide[value] = pack
        else:
            self.narrow[value] = pack.load([WORD(0)] * self.rows, 1)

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

    def write_wide(self, targets: Sequence[tuple[Value, Pack]], totals: Mapping[Value, np.dtype]) -> None:
        b = self.b
        for start, lanes in self._blocks() if targets else ():
            found = self._block([value for value, _ in targets], [start] * self.rows, lanes)
            for (value, pack), x in zip(targets, found, strict=True):
                for address, part in pack.parts(cast(b, x, value.dtype, pack.dtype)):
                    # With the total first, a maximum would become a masked store, which is slow on AMD.
                    so_far = [load(b, address, start, pack.dtype, part.type.count)] if value in totals else []
                    store(b, reduced(b, value.node, part, *so_far), address, start, pack.dtype)

    def _sum(self, value: Value) -> Lanes:
        """By folding in halves: a fixed order, whatever the CPU's own vectors hold.

        A `Prod` keeps NumPy's order: a lane's share of the factors could overflow where all of them do not.
        """
        b, node, dtype = self.b, value.node, summed_in(value, self.width)
        count = 1 if node.op == "Prod" else min(_LANES, 1 << (self.width - 1).bit_length())
        kind = ir.VectorType(element(dtype), self.rows * count)
        with b.goto_entry_block():
            sums = b.alloca(kind)
        b.store(kind([neutral(node)] * kind.count), sums)
        for start, lanes in self._blocks():
            terms = cast(b, self._block([value], [start] * self.rows, lanes)[0], value.dtype, dtype)
            first, *others = (self._columns(terms, range(k, k + count), neutral(node)) for k in range(0, lanes, count))
            b.store(reduced(b, node, first, b.load(sums), *others), sums)
        x = b.load(sums)
        while count := count // 2:
            x = reduced(b, node, self._columns(x, range(count)), self._columns(x, range(count, 2 * count)))
        return cast(b, x, dtype, value.dtype)

    def _gather(self, node: Node) -> Lanes:
        """Only the picked element is worked out. For the id of no row that is the first, which then does not match."""
        b, (x, ids) = self.b, node.inputs
        wanted = (b.extract_element(self.narrow[ids], INT(k)) for k in range(self.rows))
        starts = [b.select(b.icmp_unsigned("<", k, WORD(self.width)), k, WORD(0)) for k in wanted]
        return self._emit(node, _positions(b, starts, 1), self.narrow[ids], *self._block([x], starts, 1))

    def _keep_costly(self, value: Value) -> None:
        """Write the library's results that `value` needs to the stack, so that no later pass calls it again."""
        b, length = self.b, self.width if self.width <= _LANES else -(-self.width // _LANES) * _LANES
        for costly in [v for v in self._needed([value]) if self.wide[v] is None and v.node.op in self.library]:
            dtype = costly.dtype
            self.stacked += self.rows * self.width * dtype.itemsize
            if self.stacked > _STACK_BYTES:
                return
            with b.goto_entry_block():
                room = b.alloca(element(dtype), self.rows * length + _LANES)
                room.align, first = LINE, b.ptrtoint(room, WORD)
            pack = Pack(b, [b.add(first, WORD(k * length * dtype.itemsize)) for k in range(self.rows)], dtype, length)
            for start, lanes in self._blocks():
                for address, x in pack.parts(self._block([costly], [start] * self.rows, lanes)[0]):
                    # LLVM reads a whole vector back, and stray bits there are slow.
                    store(b, shuffled(b, x, range(-(-x.type.count // _LANES) * _LANES), 1), address, start, dtype)
            self.wide[costly] = pack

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

    def _block(self, wanted: Sequence[Value], starts: Sequence[Any], lanes: int) -> list[Lanes]:
        found: dict[Value, Lanes] = {}

        def operand(value: Value) -> Lanes:
            return found[value] if value in found else self._columns(self.narrow[value], [0] * lanes)

        for value in self._needed(wanted):
            if (pack := self.wide[value]) is None:
                positions = [_positions(self.b, starts, lanes)] if value.node.op == "Scatter" else []
                found[value] = self._emit(value.node, *positions, *map(operand, read_inputs(value.node)))
            else:
                found[value] = pack.load(starts, lanes)
        return [*map(operand, wanted)]

    def _columns(self, x: Lanes, wanted: Sequence[int], beyond: float = 0) -> Lanes:
        """Those entries of each row in `x`. One past a row's end gives `beyond`."""
        end, lanes = x.type.count, x.type.count // self.rows
        return shuffled(
            self.b, x, [at + k if k < lanes else end for at in range(0, end, lanes) for k in wanted], beyond
        )

    def _emit(self, node: Node, *operands: Lanes) -> Lanes:
        emit = instructions_for(node, self.library)
        assert emit
        return emit(self.b, *operands)


def _positions(b: ir.IRBuilder, starts: Sequence[Any], lanes: int) -> Lanes:
    steps = ir.VectorType(WORD, lanes)([*range(lanes)])
    return end_to_end(b, [b.add(spread(b, start, lanes), steps) for start in starts])
