"""What is declared about an op."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparcel.graph.types import Array


@dataclass(frozen=True)
class Axes:
    """How an op acts on a split axis, as one label for each axis of each input and output.

    The op can run on pieces cut along any label. Outputs that carry the label are split along it;
    the others are partial results, which the element-wise op `reducer` combines. An axis labelled
    `None` must be whole. Axes of one label may differ in size by a whole factor, as in a reshape.
    """

    inputs: Sequence[Sequence[Hashable]]
    outputs: Sequence[Sequence[Hashable]]
    reducer: str = "Add"
    ids: tuple[int, Hashable] | None = None  # this input holds positions along this label
    counts: int | None = None  # this input says how many entries of a dynamic axis belong to each of its own


@dataclass(frozen=True)
class Staged:
    """A kernel that takes its attributes first, for an op that takes less time than working them out does."""

    prepare: Callable[..., Callable[..., Any]]

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        return self.prepare(**attrs)(*inputs)


@dataclass(frozen=True)
class Op:
    """A primitive. Each rule gets the node's inputs by position and its attributes by keyword."""

    name: str
    infer: Callable[..., Any]  # the output's Type, or a list of them; ValueError for bad inputs
    kernel: Callable[..., Any] | None  # in NumPy; None if whatever runs the graph supplies the value
    # (cotangents, outputs, inputs, which inputs are wanted, **attrs) -> a cotangent or None for each input
    gradient: Callable[..., Sequence[Any]] | None = None
    axes: Callable[..., Axes] | None = None
    flops: Callable[..., float] | None = None  # where they outweigh reading and writing the operands
    linear: bool = False  # in all inputs together, as a sum is: partial sums pass through
    exact: bool = True  # the same bits on every CPU, so that devices may each compute their own copy
    view: bool = False  # the output may share memory with the first input
    closes: bool = False  # it ends a loop's round, so it is needed whenever its first input is
    several: bool = False  # `infer` and `kernel` return sequences
    shape_only: tuple[int, ...] = ()  # inputs whose values are never read
    shaped_like: int | None = None  # the output has this input's shape, also along axes that cannot be split
    takes_sparse: bool = False  # `gradient` accepts a SparseRows cotangent

    def bound(self, attrs: Mapping[str, Any]) -> Callable[..., Any]:
        """The kernel as a function of the inputs alone."""
        assert self.kernel
        if isinstance(self.kernel, Staged):
            return self.kernel.prepare(**attrs)
        return partial(self.kernel, **attrs) if attrs else self.kernel


OPS: dict[str, Op] = {}


def define(name: str, infer: Callable[..., Any], kernel: Callable[..., Any] | None, **rules: Any) -> None:
    OPS[name] = Op(name, infer, kernel, **rules)


def each(*rules: Callable[..., Array] | None) -> Callable[..., list[Any]]:
    """The gradient of a one-output op, from a rule `(g, y, *xs, **attrs)` for each input. `None` is zero."""

    def gradient(gs: list[Any], ys: list[Any], xs: list[Any], wanted: list[bool], **attrs: Any) -> list[Any]:
        pairs = zip(rules, wanted, strict=True)
        return [rule(gs[0], ys[0], *xs, **attrs) if rule and want else None for rule, want in pairs]

    return gradient
