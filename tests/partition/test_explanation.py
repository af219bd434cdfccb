"""A plan in words."""

import numpy as np
import pytest
from planning import network, planned, tables

import sparcel as sp


def test_the_overview_fits_one_screen_however_large_the_plan():
    lines = str(planned(tables([10**5] * 9 + [10] * 9), 8, replicas=8)).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120
    assert lines[0] == "Plan for 8 devices: 8 replicas" and "  ... and 3 more" in lines


def test_the_overview_names_the_lines_that_fall_back_or_turn_dense_or_float64():
    def loss(table, ids):
        rows = np.cumsum(table[ids], axis=0)
        penalty = np.sum(table**2)
        return np.sum(rows * np.ones(4, np.float64)) + penalty

    text = str(planned((loss, sp.init.normal((100, 4)), np.arange(8)), 2, replicas=2))
    for offset, words in enumerate(["falls back", "turns dense", "turns float64"], 1):
        place = f"test_explanation.py:{loss.__code__.co_firstlineno + offset})"
        assert any(words in line and line.endswith(place) for line in text.splitlines()), text


@pytest.mark.parametrize(
    "lookup",
    [
        *("(t * 2)[ids]", "t.astype(float)[ids]", "np.concatenate([t, t])[ids]"),
        *(
            "t[5:][ids]",
            "t.ravel()[ids]",
            "t[:, ids]",
            "t[1, ids]",
            "(t @ np.ones(10))[ids]",
            "np.take_along_axis(t, ids[:, None], 0)",
        ),
    ],
)
def test_a_lookup_in_a_computed_table_is_noted(lookup):
    model = lambda t, ids: eval(lookup).sum(), sp.init.normal((100, 10)), np.arange(8)
    assert "turns dense" in str(planned(model, 2))


def test_a_gradient_is_not_called_a_write():
    def step(t, ids):
        return t - 0.1 * (t + sp.grad(lambda t: (t[ids] ** 2).sum())(t)), ()

    with sp.Job(step, np.zeros((9, 9))) as job:
        job.step(np.arange(4))
        assert "the gradient of 'state' turns dense" in str(job.plan) and "writing" not in str(job.plan)


@pytest.mark.parametrize("write", ["t[ids] = 1", "np.minimum.at(t, ids, 1)", "np.add.at(t, (ids, ids[::-1]), 1)"])
def test_a_write_is_not_called_a_gradient(write):
    def step(t, ids):
        exec(write)
        return t, ()

    with sp.Job(step, np.zeros((9, 9))) as job:
        job.step(np.arange(4))
        assert "writing into 'state' costs the whole array" in str(job.plan) and "gradient" not in str(job.plan)


@pytest.mark.parametrize(("pattern", "is_noted"), [("optimizer/*", True), ("t*", False), ("*", False)])
def test_a_layout_for_slots_alone_is_noted(pattern, is_noted):
    params, strategy = {"table": np.ones((9, 2))}, sp.Strategy(layouts={pattern: "single"})
    with sp.Trainer(lambda p, ids: p["table"][ids].sum(), params, sp.optim.Adagrad(1), strategy=strategy) as trainer:
        trainer.step(np.arange(4))
        assert ("matches only slots" in str(trainer.plan)) == is_noted


def test_a_frozen_table_has_no_gradient_to_note():
    params = {"frozen": np.ones((9, 2)), "own": np.ones((9, 2))}
    optimizer = sp.optim.ByPath({"frozen": None, "*": sp.optim.SGD(1)})
    with sp.Trainer(lambda p, ids: (p["frozen"] * p["own"])[ids].sum(), params, optimizer) as trainer:
        trainer.step(np.arange(4))
        assert "'own' turns dense" in str(trainer.plan) and "'frozen' turns" not in str(trainer.plan)


def test_a_plain_model_has_no_notes():
    assert "note:" not in str(planned(tables(), 2))


def test_a_variable_is_explained_with_what_each_layout_would_take():
    text = planned(tables((1 << 22, 10), batch=16384), 4).explain("tables/0")
    assert "has the layout 'rows' on cpu:0, cpu:1, cpu:2, cpu:3, because it is a table of 512.0 MiB" in text
    assert "* rows      128.0 MiB on a device" in text and "mirrored  512.0 MiB on a device" in text
    assert "The other candidates:" in text and "ms (rough)  4 replicas, 2 tables" in text


def test_a_pinned_node_is_explained_with_its_line_and_what_moving_it_would_send():
    def run(x):
        with sp.device("cpu:0"):
            y = np.exp(x)
        with sp.device("cpu:1"):
            return np.tanh(y)

    plan = sp.plan(sp.trace(run, np.ones(256, np.float32)), 2, sp.Strategy(replicas=1))
    text = plan.explain(plan.graph.outputs[0].name)
    assert "is on cpu:1, because it is pinned (at " in text and "test_explanation.py" in text
    assert "* cpu:1       1.0 KiB" in text and "  cpu:0           0 B" in text


def test_a_node_of_the_one_device_graph_stands_for_its_duplicates():
    graph = sp.trace(np.tanh, np.ones((6, 2)))
    assert "It runs as 3 duplicates" in sp.plan(graph, 3).explain(graph.outputs[0].name)


def looping(w, x):
    x = sp.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, np.tanh(c[1] @ w)), (0, x))[1]
    return sp.cond(x.sum() > 0, np.sin, np.cos, x).sum()


@pytest.mark.parametrize("model", [tables(), network(1), (looping, sp.init.normal((4, 4)), np.ones((6, 4), "f4"))])
def test_everything_in_a_plan_can_be_explained(model):
    plan = planned(model, 2)
    for name in [*plan.layouts, *plan.placement]:
        assert repr(name) in plan.explain(name)


def test_a_misspelt_name_gets_a_hint():
    with pytest.raises(sp.GraphError, match="did you mean 'tables/"):
        planned(tables(), 2).explain("table/0")


def test_names_cannot_drive_the_terminal():
    plan = planned((lambda p, x: np.sum(x * p["\x1b[2J"]), {"\x1b[2J": np.ones(2)}, np.ones((4, 2))), 2)
    assert "[2J" in str(plan) and "\x1b" not in str(plan) + plan.explain("\x1b[2J")
