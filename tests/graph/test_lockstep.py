"""Joined loops give what the separate ones do, in the interpreter."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.graph.lockstep import join_loops
from sparcel.graph.verify import verify

X = np.random.default_rng(0).normal(size=(5, 3))


def loops_in(graph):
    bodies = [body for node in graph.nodes if node.op in ("If", "While") for body in node.attrs.values()]
    return sum(node.op == "While" for node in graph.nodes) + sum(map(loops_in, bodies))


def cell(x):
    last, all_ = sp.scan(lambda h, row: (np.tanh(h * row + x[0]), h * x[1]), x[2], x)
    return last.sum() + (all_**2).sum()


def counted(x, stop=3, start=0, step=lambda a, b: (a * b, a + b)):
    return sp.while_loop(lambda c: c[0] < stop, lambda c: (c[0] + 1, *step(*c[1:])), (start, x, x))[1:]


def nested(x):
    return sp.scan(lambda h, row: (h + cell(x * row), None), x[0, 0], x)[0]


CASES = {  # and how many loops go
    "a loop and its gradient": (sp.value_and_grad(cell), 1),
    "a gradient alone": (sp.grad(lambda x: counted(x)[0].sum()), 1),
    "in a branch": (lambda x: sp.cond(x[0, 0] > -9, sp.value_and_grad(cell), lambda x: (x.sum(), x), x), 1),
    "nested loops": (sp.value_and_grad(nested), 3),
    "other bodies": (lambda x: (counted(x), counted(x, step=lambda a, b: (a * b, a - b))), 1),
    "values that part in the second round": (lambda x: (counted(x), counted(x, step=lambda a, b: (a * a, a + b))), 1),
    "another end": (lambda x: (counted(x), counted(x, stop=2)), 0),
    "another start": (lambda x: (counted(x), counted(x, start=1)), 0),
    "one after the other": (lambda x: counted(counted(x)[0]), 0),
    "a test on values that part": (
        lambda x: [sp.while_loop(lambda y: y.max() < 99, lambda y, k=k: abs(y) * k, x) for k in (2, 3)],
        0,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_loops_are_joined_if_they_take_the_same_rounds(name):
    function, fewer = CASES[name]
    graph = sp.trace(function, X)
    joined = join_loops(graph)
    verify(joined)
    assert loops_in(joined) == loops_in(graph) - fewer
    feeds = {graph.inputs[0].name: X}
    for ours, wanted in zip(evaluate(joined, feeds), evaluate(graph, feeds), strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


def test_a_trained_scan_goes_forward_once_and_back_once():
    with sp.Trainer(lambda w, x: cell(x * w), np.ones(3), sp.optim.SGD(0.1)) as trainer:
        trainer.step(X)
        assert loops_in(trainer.plan.graph) == 2
