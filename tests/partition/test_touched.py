"""Writes to some rows of the state, and lookups in what is made of it: NumPy's answer, at the cost of those rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plans import every_plan, on

import sparcel as sp
from sparcel.partition import touched

ROWS = 300
IDS = ["b['i']", "b['j']", "b['i'][0]", "b['bag'].values", "b['i'][b['i'] > 1]", "np.array([3, -1, 3])", "b['i'][:0]"]
WRITES = [
    "t[i] = new",
    "t[i] = 1",
    "t[i] += new",
    "t[i] *= u[i]",
    "np.add.at(t, i, new)",
    "np.maximum.at(t, i, new)",
    "np.minimum.at(t, i, new)",
    "t = np.where(marked(t, i) > 0, t + u * b['w'], t)",
    "t = np.where(marked(t, i) == 0, t, u[:1])",
    "t = np.where(marked(t, i) > 0, t, u)",
    "t = np.maximum(t, marked(t, i))",
    "t = t + (marked(t, i) + 1).astype(t.dtype)",
    "t[0] = 1",
    "t[5:1:-2] += u[:2]",
    "t[-2:, ...] = b['w']",
    "read.append((t * u + b['w'])[i])",
    "read.append(sp.nn.lookup(t.astype(float) - 1, i, padding=3))",
    "read.append(np.stack([t, u], -1).max(-1)[i])",
    "read.append((t.reshape(ROWS, -1)[:, :1] @ u.reshape(ROWS, -1)[:1])[i])",
    "read.append((t.astype(float) - t.max(0))[i])",
    "t, u = u, t",
    "read.append(t[i].copy())",
    "read.append(sp.nn.lookup(t, i, padding=3))",
    "read.append(sp.nn.lookup(marked(t, i) + 2, b['j'], padding=3))",
    "read.append(t.max(0))",
    "read += [marked(t, i).sum(0), (marked(t, i) + 1).sum(), (marked(t, i) == 0).all()]",
    "read += [(marked(t, i) + marked(t, b['j']) + 1).min(), (2 - marked(t, i)).max(0)]",
    "read.append(np.where(u > 1, marked(t, i), 0).sum())",
    "read.append(np.where(u > 1, marked(t, i) + 1, 0).sum())",
    "t = t + marked(t, i).reshape(ROWS, -1).sum(1).astype(t.dtype).reshape(ROWS, *[1] * (t.ndim - 1))",
    "t = t + np.where(b['w'].any(), marked(t, i), np.zeros((), t.dtype))",
]


def marked(like, ids):
    counts = np.zeros_like(like, np.int32)
    np.add.at(counts, ids, 1)
    return counts.astype(like.dtype)


def check_writes(seed):
    rng = np.random.default_rng(seed)
    row, dtype = [(), (1,), (3,), (2, 2)][rng.integers(4)], rng.choice(["f4", "f8", "f2", "i4", "u1", "?"])
    lines = [(rng.choice(IDS), rng.choice(WRITES)) for _ in range(rng.integers(1, 6))]

    def step(state, b):
        names = {**globals(), "t": state[0].copy(), "u": state[1].copy(), "b": b, "read": []}
        for ids, write in lines:
            exec(f"i = {ids}; new = (sp.asarray(u)[np.cumsum(np.ones_like(i)).reshape(i.shape)]); {write}", names)
        return (names["t"], names["u"]), names["read"]

    state = tuple(rng.integers(4, size=(2, ROWS, *row)).astype(dtype))
    devices = int(rng.integers(1, 4))
    layouts = {name: str(rng.choice(["rows", "single", "mirrored"])) for name in "01"}
    strategy = sp.Strategy(devices, layouts=layouts, microbatches=int(rng.integers(1, 3)))
    with sp.Job(step, state, devices=sp.Cluster.inline(devices), strategy=strategy) as job:
        for _ in range(2):
            bag = sp.Ragged.from_lists([rng.integers(6, size=n) for n in rng.integers(3, size=7)])
            batch = {"i": rng.integers(-2, 6, 7), "j": rng.integers(6, size=(7, 2)), "bag": bag}
            batch["w"] = rng.integers(2, size=row).astype(dtype)
            found, (state, wanted) = job.step(batch), step(state, batch)
            for mine, theirs in zip([*found, *job.state], [*wanted, *state], strict=True):
                assert_allclose(np.asarray(mine, float), theirs, rtol=2e-3, err_msg=f"{lines}")


@pytest.mark.parametrize("seed", range(80))
def test_writes_and_reads_in_any_order(seed, monkeypatch):
    monkeypatch.setattr(touched, "SMALLEST_TABLE", 0)
    monkeypatch.setattr(touched, "_ELEMENTS_FOR_AN_ID", 0)
    check_writes(seed)


def adagrad_by_hand(state, ids):
    g = sp.grad(lambda table: np.sum(table[ids] ** 3))(state["table"])
    table, squares = state["table"].copy(), state["squares"].copy()
    squares[g.indices] += g.values**2
    table[g.indices] -= 0.1 * g.values / np.sqrt(squares[g.indices])
    return {"table": table, "squares": squares}, ()


def through_a_memory(state, ids):
    def loss(table):
        memory = sp.asarray(state["squares"]).copy()
        memory[ids] = 0.5 * memory[ids] + table[ids]
        return np.sum(memory[ids[::-1]] ** 2), memory

    g, memory = sp.grad(loss, has_aux=True)(state["table"])
    return {"table": state["table"] - 0.1 * g, "squares": memory}, ()


def keeping_a_padding_row(state, ids):
    unit = state["table"] / np.linalg.norm(state["table"], axis=1, keepdims=True)
    squares = state["squares"].copy()
    np.add.at(squares, ids, (unit @ np.ones((2, 2)))[ids])
    squares[0] = 0
    return {**state, "squares": squares}, ()


def clipped_by_hand(state, ids):
    g = sp.grad(lambda table: np.sum(table[ids] ** 3))(state["table"])
    g = g / np.sqrt(np.sum(g**2) + np.abs(g).max())
    g = np.where(np.isfinite(g).all(), g / np.maximum(np.linalg.norm(g, axis=1, keepdims=True), 0.1), 0)
    return {**state, "table": state["table"] - g}, ()


@every_plan
@pytest.mark.parametrize("step", [adagrad_by_hand, through_a_memory, keeping_a_padding_row, clipped_by_hand])
def test_no_array_as_long_as_the_table_is_made(step, plan):
    rng, rows = np.random.default_rng(0), 20_000
    state = {"table": rng.normal(size=(rows, 2)), "squares": np.ones((rows, 2))}
    with sp.Job(step, state, **on(plan)) as job:
        for ids in rng.integers(9, size=(2, 12)) * 2000:
            job.step(ids)
            state, _ = step(state, ids)
        for name, wanted in state.items():
            assert_allclose(job.state[name], wanted)
        long = {n.op for n in job.plan.graph.nodes for x in n.outputs if max(filter(None, (1, *x.shape))) > 1000}
        assert long <= {"Variable", "SparseApply", "Const"}


def test_an_extreme_when_more_ids_come_than_were_expected_and_no_row_is_missed():
    with sp.Job(lambda t, bag: (t, marked(t, bag.values).min()), np.ones(20_000)) as job:
        assert [job.step(sp.Ragged.from_lists([np.arange(n)])) for n in (3, 20_000, 19_999)] == [0, 1, 0]


def test_pins_that_only_whole_arrays_can_meet():
    def step(table, ids):
        with sp.device("cpu:1"):
            before = table[ids]
        table[ids] = 2
        with sp.device("cpu:0"):
            return table, before + table[ids]

    with sp.Job(step, np.ones(20_000), **on((2, "single", 1))) as job:
        assert job.step(np.arange(4)).tolist() == [3] * 4


def test_a_padding_id_raises_no_integer_to_a_negative_power():
    with sp.Job(lambda t, ids: (t, sp.nn.lookup(2 ** (t - 1), ids, padding=0)), np.ones(20_000, int)) as job:
        assert job.step(np.arange(3)).tolist() == [0, 1, 1]


@pytest.mark.parametrize("by_ids", [False, True])
def test_a_long_chain_of_writes_does_not_pile_up_updates(by_ids):
    def step(table, ids):
        for k in range(30):
            table[ids + k if by_ids else slice(k, k + 4)] += 1
        return table, ()

    with sp.Job(step, np.zeros(20_000)) as job:
        job.step(np.arange(4))
        assert np.asarray(job.state).sum() == 120
        assert sum(node.op == "SparseApply" for node in job.plan.graph.nodes) <= 4
