"""RNN, GRU and LSTM: three cells, and one driver for directions, lengths and layouts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.onnx.control import scanned
from sparcel.graph.onnx.indexing import reverse_sequence
from sparcel.graph.onnx.table import LOWERINGS, one_of, op, signature, widened
from sparcel.graph.types import Array

Activation = Callable[[Array], Array]
State = tuple[Array, ...]

_ACTIVATIONS = {
    name.lower(): name
    for name in (
        "Relu",
        "Tanh",
        "Sigmoid",
        "LeakyRelu",
        "ThresholdedRelu",
        "HardSigmoid",
        "Elu",
        "Softsign",
        "Softplus",
    )
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each takes the next alpha and beta, if it has such a parameter."""
    left, found = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        function = LOWERINGS[one_of("activation", name.lower(), _ACTIVATIONS)]
        takes = signature(function).parameters
        found.append(partial(function, **{key: left[key].pop(0) for key in left if key in takes and left[key]}))
    return found


def _recur(
    cell: Callable[..., State],
    usual: tuple[str, ...],
    x: Array,
    w: Array,
    r: Array,
    b: Array,
    lengths: Array,
    first: State,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> State:
    """`cell(direction, x's share of the gates, a product with R, state, bounded, *activations)` is the next state."""
    backwards = one_of("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    functions = _activations(activations or usual * len(backwards), activation_alpha, activation_beta)
    if layout:
        x, *first = (None if z is None else np.swapaxes(z, 0, 1) for z in (x, *first))  # type: ignore[assignment]
    b = np.zeros((len(w), 2 * w.shape[1]), x.dtype) if b is None else b
    zeros = np.broadcast_to(np.zeros((), x.dtype), (x.shape[1], r.shape[2]))
    alive = None if lengths is None else (np.arange(len(x))[:, None] < lengths)[..., None]

    def bounded(z: Array) -> Array:
        return z if clip is None else np.clip(z, -clip, clip)

    def run(d: int) -> tuple[Array, ...]:
        def turned(z: Array) -> Array:
            if not backwards[d]:
                return z
            return np.flip(z, 0) if lengths is None else reverse_sequence(z, lengths)

        def step(state: State, now: State) -> tuple[State, State]:
            new = cell(d, now[0], weights, biases, state, bounded, *functions[d * len(usual) : (d + 1) * len(usual)])
            if alive is None:
                return new, new[:1]
            kept = tuple(np.where(now[1], a, b) for a, b in zip(new, state, strict=True))
            return kept, (np.where(now[1], new[0], 0),)

        weights, (bias, biases) = r[d].T, np.split(b[d], 2)
        shares = turned(x) @ w[d].T + bias
        start = tuple(zeros if z is None else z[d] for z in first)
        last, (ys,) = scanned(step, start, (shares,) if alive is None else (shares, alive))
        return turned(ys), *last

    ys, *lasts = zip(*map(run, range(len(backwards))), strict=True)
    y = np.stack(ys, 1)
    return np.moveaxis(y, 2, 0) if layout else y, *(np.stack(last, layout) for last in lasts)


@op("RNN")
@widened
def _rnn(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None, **options: Any
) -> State:
    def cell(d: int, share: Array, r: Array, b: Array, state: State, bounded: Activation, f: Activation) -> State:
        return (f(bounded(share + state[0] @ r + b)),)

    return _recur(cell, ("Tanh",), x, w, r, b, lengths, (h,), **options)


@op("GRU")
@widened
def _gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h: Array = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> State:
    def cell(d: int, share: Array, r: Array, b: Array, state: State, bounded: Activation, *fs: Activation) -> State:
        (h,), (f, g), cut = state, fs, 2 * r.shape[0]
        update, reset = np.split(f(bounded(share[:, :cut] + h @ r[:, :cut] + b[:cut])), 2, 1)
        held = reset * (h @ r[:, cut:] + b[cut:]) if linear_before_reset else (reset * h) @ r[:, cut:] + b[cut:]
        return ((1 - update) * g(bounded(share[:, cut:] + held)) + update * h,)

    return _recur(cell, ("Sigmoid", "Tanh"), x, w, r, b, lengths, (h,), **options)


@op("LSTM")
@widened
def _lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h: Array = None,
    c: Array = None,
    peepholes: Array = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> State:
    def cell(d: int, share: Array, r: Array, b: Array, state: State, bounded: Activation, *fs: Activation) -> State:
        (h, c), (f, g, squash) = state, fs
        gates = np.split(share + h @ r + b, 4, 1)  # input, output, forget, cell

        def gate(k: int, seen: Array) -> Array:
            return f(bounded(gates[k] if peepholes is None else gates[k] + np.split(peepholes[d], 3)[k] * seen))

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(bounded(gates[3]))
        return gate(1, c) * squash(c), c

    return _recur(cell, ("Sigmoid", "Tanh", "Tanh"), x, w, r, b, lengths, (h, c), **options)
