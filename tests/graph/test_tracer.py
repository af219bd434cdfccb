"""What a trace refuses, and writes in place. A trace gives NumPy's answer or a TraceError, never a third thing."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import sparcel as sp
from sparcel.graph import evaluate

X, IDS, CONST = np.arange(6.0).reshape(2, 3), np.array([1, 0]), np.array([5.0, 7.0])
GENERATOR = np.random.default_rng(0)


def into_plain(x, ids):
    np.zeros(3)[0] = x[0, 0]


def onto_plain(x, ids):
    np.zeros((2, 3)).__iadd__(x)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, ids: CONST[ids], r"sp\.asarray\(const\)\[ids\]"),
        (lambda x, ids: CONST[ids[0]], r"sp\.asarray\(const\)\[ids\]"),
        (lambda x, ids: np.take(CONST, ids), r"np\.take\(const, ids\)"),
        (lambda x, ids: np.array([x[0, 0], x[1, 1]]), r"np\.stack"),
        (lambda x, ids: np.sum([x, x]), r"np\.stack"),
        (lambda x, ids: np.asarray(x), r"sp\.asarray\(x\)"),
        (lambda x, ids: np.float32(x[0, 0]), r"x\.astype"),
        (lambda x, ids: special.softmax(x), r"sp\.nn"),
        (lambda x, ids: np.repeat(np.arange(len(ids)), ids), r"np\.repeat\(const, counts\)"),
        (lambda x, ids: np.delete(x, ids), "fixed positions"),
        (into_plain, r"sp\.asarray\(buffer\)"),
        (onto_plain, r"a = a \+ x"),
        (lambda x, ids: np.add.at(np.zeros(2), ids, x[:, 0]), r"sp\.asarray"),
        (lambda x, ids: 1 if x[0, 0] > 0 else 2, r"np\.where, sp\.cond"),
        (lambda x, ids: max(x[0, 0], 0), r"np\.where, sp\.cond"),
        (lambda x, ids: math.cos(x[0, 0]), "in place of math's"),
        (lambda x, ids: x.sum().item(), "not a Python number"),
        (lambda x, ids: x[: ids[0]], r"start \+ np\.arange"),
        (lambda x, ids: len(x[x > 0]), r"x\.shape\[0\]"),
        (lambda x, ids: np.fft.fft(x), r"numpy\.fft\.fft is not supported"),
        (lambda x, ids: np.maximum.reduceat(x, [0]), r"maximum\.reduceat is not supported"),
        (lambda x, ids: x.view(np.int64), r"ndarray\.view is not supported"),
        (lambda x, ids: np.median(x, overwrite_input=True), r"numpy\.median: on traced values.*overwrite_input"),
        (lambda x, ids: x * 1j, "complex128"),
        (lambda x, ids: x + np.random.normal(size=3), r"sp\.random"),
        (lambda x, ids: x * (GENERATOR.random() + 1), r"sp\.random"),
        (lambda x, ids: x * (np.random.default_rng().random(99) < 0.5).sum() / GENERATOR.random(), r"sp\.random"),
    ],
)
def test_a_refusal_gives_the_line_and_the_rewrite(function, advice):
    line = max(line for *_, line in function.__code__.co_lines() if line)
    with pytest.raises(sp.TraceError, match=rf"{advice}.*test_tracer\.py:{line}\)"):
        sp.trace(function, X, IDS)


def test_a_traced_value_does_not_outlive_its_trace():
    kept = []
    sp.trace(kept.append, X)
    with pytest.raises(sp.TraceError, match="after its trace ended"):
        kept[0] + 1
    with pytest.raises(sp.TraceError, match="another trace"):
        sp.trace(lambda x: x + kept[0], X)


def test_printing_a_traced_value_does_not_stop_the_trace():
    shown = []
    sp.trace(lambda x: shown.append(f"{x.sum():.3f} {x}"), X)
    assert shown[0] == "<traced float64[]> <traced float64[2, 3]>"


SHARING = """x; x[0]; x[:, ::2]; x.T; x.reshape(-1); x.reshape(2, 3); x.real; x[None].squeeze(); np.flip(x); x[...]
np.split(x, 2)[0]; x.astype(float, copy=False); np.einsum('ij->ji', x); np.atleast_2d(x); np.diagonal(x)
np.rot90(x, 0)""".replace("\n", "; ")
APART = """x.copy(); x + 0; +x; x[[0]]; x[0, 0]; x.flatten(); x.astype(float); np.tile(x, 1); np.roll(x, 0); x.sum(())
np.clip(x, None, 9); np.pad(x, 0); np.take(x, 0, 0); np.sort(x); np.concatenate([x]); x[x > -1]; np.cumprod(x[:1], 0)
np.repeat(x, 1, 0); x.sum(0, keepdims=True); np.where(True, x, x); np.median(x[None], 0)""".replace("\n", "; ")
WRITES = ["x += 1", "x[0] = 9", "x[0][0] = 9", "x[:, 0] *= 2", "y += 1", "y[...] = 9", "np.add.at(x, [0, 0], 1)"]


@pytest.mark.parametrize("derived", f"{SHARING}; {APART}".split("; "))
def test_a_write_gives_numpys_answer_or_is_refused(derived):
    for write, read in itertools.product(WRITES, "xy"):

        def function(given, code=f"y = {derived}\n{write}", read=read):
            exec(code, names := {"np": np, "x": given.copy()})
            return names[read]

        try:
            wanted = function(X)
        except (TypeError, ValueError):  # a scalar, or a view that NumPy keeps read-only
            continue
        try:
            found = evaluate(sp.trace(lambda given: function(given), X), {"given": X})[0]
        except sp.TraceError as error:
            assert "shares memory" in str(error)
            through_a_view = write == "x[0][0] = 9" or (
                derived in SHARING.split("; ") and read != write.removeprefix("np.add.at(")[0]
            )
            assert through_a_view, (write, read)
        else:
            assert_array_equal(found, wanted, err_msg=f"{write}, then {read}")


def test_a_constant_that_changes_between_uses_is_read_each_time():
    def function(x):
        weights = np.ones(3)
        first = x * weights
        weights[0] = 5
        return first + x * weights

    assert_array_equal(evaluate(sp.trace(function, X), {"x": X})[0], function(X))


def test_a_captured_array_is_one_node():
    graph = sp.trace(lambda x: CONST @ x + CONST @ np.sin(x), X)
    assert [node.op for node in graph.nodes].count("Const") == 1
