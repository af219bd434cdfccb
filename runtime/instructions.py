"""Kernel calls, and the joining of like ones, so that a step pays Python once for all its tables.

check 0, look up 0, check 1, look up 1, concat   ->   check 0 and 1, look up 0 and 1, concat
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from sparcel.graph.chains import MAY_WAIT
from sparcel.graph.errors import StepError
from sparcel.graph.interpreter import failure
from sparcel.graph.ir import Node, Value
from sparcel.graph.memory import MOST_IDS_AT_ONCE

Kernel = Callable[..., Any]
FAILURES = (StepError, ValueError, IndexError, MemoryError)


class Fast(NamedTuple):
    """The runtime's own kernel for an op."""

    make: Callable[[Node], Kernel | None]  # a node's kernel, or None for NumPy's
    accepts: slice = slice(0)  # the inputs that may be Deferred
    gives: slice = slice(0)  # and the outputs, of a node that `gives_rows`
    batches: bool = False  # whether the kernel serves any number of like nodes


@dataclass(frozen=True)
class Instruction:
    """`kernel(*reads)` gives what it `makes`: a sequence if `several`.

    A kernel with a `kind` takes the operands of any number of that kind, end to end, and gives all their results.
    """

    nodes: Sequence[Node]
    kernel: Kernel
    reads: Sequence[Value]
    makes: Sequence[Value]
    several: bool
    kind: Hashable = None
    ids: int | None = None  # if it only makes so many ids or addresses
    spoils: Sequence[Value] = ()  # the operands that it may write over

    def blame(self, error: Exception, arguments: Sequence[Any]) -> StepError:
        """The error, with the node at fault. To find that among several, each is run alone."""
        each = len(arguments) // len(self.nodes)
        for k, node in enumerate(self.nodes if len(self.nodes) > 1 else ()):
            try:
                self.kernel(*arguments[k * each : (k + 1) * each])
            except FAILURES as own:
                return failure(node, own)
        return failure(self.nodes[0], error)


def in_portions(kernel: Kernel, arity: int, ids: Sequence[int]) -> Kernel:
    """A kernel for like nodes that merges only so many ids at once. Each node has them at these positions."""

    def run(*xs: Any) -> Any:
        if len(xs) == arity or sum(x.size for k in ids for x in xs[k::arity]) <= MOST_IDS_AT_ONCE:
            return kernel(*xs)
        half = len(xs) // arity // 2 * arity
        return [*run(*xs[:half]), *run(*xs[half:])]

    return run


def ids_first(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Work on ids overtakes the rest, which would part one table's lookup from the next. That takes little memory."""
    behind, ids = _PutOff(), 0
    for instruction in instructions:
        if instruction.ids is not None and instruction.ids <= MOST_IDS_AT_ONCE and behind.awaited_by(instruction) < 0:
            ids += instruction.ids
            yield instruction
        else:
            behind.add(instruction)
        if ids > MOST_IDS_AT_ONCE or instruction.nodes[0].op in MAY_WAIT:
            yield from chain(*behind.turns)
            behind, ids = _PutOff(), 0
    yield from chain(*behind.turns)


def batched(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """Those with a kind are put off until something needs one of them or the device may wait, and run kind by kind."""
    behind, turns = _PutOff(), dict[Hashable, int]()  # the last turn of each kind
    for instruction in instructions:
        kind, op, awaited = instruction.kind, instruction.nodes[0].op, behind.awaited_by(instruction)
        if kind:
            if turns.get(kind, -1) <= awaited:
                turns[kind] = len(behind.turns)
            behind.add(instruction, turns[kind])
            continue
        if awaited >= 0 or (op in MAY_WAIT and op != "Send"):
            yield from map(_joined, behind.turns)
            behind, turns = _PutOff(), {}
        yield instruction
    yield from map(_joined, behind.turns)


class _PutOff:
    """Instructions that will run later, turn by turn."""

    def __init__(self) -> None:
        self.turns: list[list[Instruction]] = []
        self._made: dict[Value, int] = {}
        self._read: dict[Value, int] = {}

    def add(self, instruction: Instruction, turn: int = 0) -> None:
        if turn == len(self.turns):
            self.turns.append([])
        self.turns[turn].append(instruction)
        self._made |= dict.fromkeys(instruction.makes, turn)
        self._read |= {value: max(turn, self._read.get(value, 0)) for value in instruction.reads}

    def awaited_by(self, later: Instruction) -> int:
        """The last turn that makes what it reads, or reads what it spoils. If there is none, -1."""
        return max([-1, *(self._made.get(v, -1) for v in later.reads), *(self._read.get(v, -1) for v in later.spoils)])


def _joined(batch: Sequence[Instruction]) -> Instruction:
    return replace(
        batch[0],
        nodes=[node for one in batch for node in one.nodes],
        reads=[value for one in batch for value in one.reads],
        makes=[value for one in batch for value in one.makes],
    )
