"""Dense updates, large enough to be loops that write in place at the commit, against plain NumPy."""

from functools import reduce

import numpy as np
import pytest
from allocations import allocations
from plans import on

import sparcel as sp
from sparcel.graph.chains import Chain, chained, updating
from sparcel.graph.memory import use_counts

RNG = np.random.default_rng(0)
SIZE = 130
STATE = {name: RNG.normal(size=(SIZE, SIZE)) for name in "ab"} | {"rate": np.array(0.5)}
BATCH = {"x": RNG.normal(size=(6, SIZE)), "ids": RNG.permutation(SIZE)}


def gradient_used_again(s, g, ids):
    a = s["a"] - g * 2
    between = (s["b"] @ s["b"]).trace()
    return {"a": a}, ((g + between) * 3).max()


STEPS = {  # from the state, a gradient and some ids, to the variables that change and an output
    "a variable and its slot": lambda s, g, ids: ({"b": (b := s["b"] * 0.9 + g), "a": s["a"] - b * 2}, 0),
    "a swap": lambda s, g, ids: ({"a": s["b"] * 2 + g, "b": s["a"] * 3 + g}, 0),
    "a rate that changes too": lambda s, g, ids: ({"rate": s["rate"] / 2, "a": s["a"] - s["rate"] * g}, 0),
    "its own rows, reversed": lambda s, g, ids: ({"a": s["a"] * 2 + s["a"][::-1]}, 0),
    "one of its own rows": lambda s, g, ids: ({"a": s["a"] * 2 + s["a"][0]}, 0),
    "its own rows, looked up": lambda s, g, ids: ({"a": s["a"] * 2 + s["a"][ids]}, 0),
    "a variable that another loop writes": lambda s, g, ids: (
        {"a": s["a"] * 2 + 1, "b": np.tanh(g) * 2 + s["a"] * s["b"]},
        0,
    ),
    "a variable that takes the old value": lambda s, g, ids: ({"a": s["a"] * 2 + g, "b": s["a"]}, s["a"]),
    "one result for two variables": lambda s, g, ids: (dict.fromkeys("ab", s["a"] * 2 + g), 0),
    "a result that is also read": lambda s, g, ids: ({"a": (a := s["a"] * 2 + g)}, a[0]),
    "a row's own norm": lambda s, g, ids: ({"a": s["a"] / (s["a"] * s["a"]).sum(1, keepdims=True)}, 0),
    "through a branch": lambda s, g, ids: (
        {"a": s["a"] * 2 + 1, "b": sp.cond(ids[0] >= 0, lambda: s["a"], lambda: g) * 2 + s["b"]},
        0,
    ),
    "a gradient used again": gradient_used_again,
}


@pytest.mark.parametrize(("devices", "layout"), [(1, "single"), (2, "single"), (2, "mirrored"), (2, "rows")])
@pytest.mark.parametrize("name", STEPS)
def test_an_update_reads_the_state_as_it_was(name, devices, layout):
    def step(state, batch):
        changed, output = STEPS[name](state, batch["x"].T @ batch["x"], batch["ids"])
        return state | changed, output

    wanted, strategy = STATE, sp.Strategy(devices, layouts={"[ab]": layout})
    with sp.Job(step, STATE, devices=sp.Cluster.inline(devices), strategy=strategy) as job:
        for _ in range(2):
            wanted, output = step(wanted, BATCH)
            np.testing.assert_allclose(job.step(BATCH), output, rtol=1e-9)
        for key, value in wanted.items():
            np.testing.assert_allclose(job.state[key], value, rtol=1e-9, atol=1e-12)


def test_a_step_that_fails_later_writes_nothing():
    with sp.Job(lambda a, ids: (a * 2 + 1, (a @ a)[ids]), STATE["a"]) as job:
        with pytest.raises(sp.StepError):
            job.step(np.array([SIZE]))
        np.testing.assert_array_equal(job.state, STATE["a"])


def test_a_step_holds_the_gradient_but_no_second_copy_of_the_weights_or_slots():
    weights, x = sp.init.normal((1024, 1024)), np.ones((4, 1024), np.float32)
    with sp.Trainer(lambda w, x: np.tanh(x @ w).sum(), weights, sp.optim.Adam(0.1)) as trainer:
        trainer.step(x)
        with allocations() as allocated:
            trainer.step(x)
        estimate = trainer.plan.estimate.memory["cpu:0"] - (2 << 20)  # which is for compiling the products
    one = 4 << 20
    assert allocated.peak < 1.2 * one and 4 * one < estimate < 4.3 * one


def test_replicas_that_wait_for_a_gradient_write_out_no_part_of_the_update():
    weights, x = sp.init.normal((1024, 1024)), np.ones((4, 1024), np.float32)
    with sp.Trainer(lambda w, x: np.tanh(x @ w).sum(), weights, sp.optim.Adam(0.1), **on((2, "mirrored", 1))) as job:
        job.step(x)
        with allocations() as allocated:
            job.step(x)
    assert allocated.peak < 4.5 * (4 << 20)  # each replica's gradient, and the copy that it sends


@pytest.mark.parametrize(
    "optimizer", [sp.optim.SGD(0.1, 0.9), sp.optim.Adam(0.1, weight_decay=0.1), sp.optim.Ftrl(0.1)]
)
def test_many_equal_layers_are_updated_in_place_by_short_loops(optimizer):
    weights = [sp.init.normal((256, 256), 0.05) for _ in range(24)]
    with sp.Trainer(lambda ws, x: reduce(np.matmul, ws, x).sum(), weights, optimizer) as trainer:
        trainer.step(np.ones((4, 256), np.float32))
        graph = trainer.plan.subgraphs["cpu:0"]
    chains = [item for item in chained(graph.nodes) if isinstance(item, Chain)]
    in_place = updating(chains, graph, use_counts(graph))
    assert {new for own in in_place.values() for new in own} == {new for new in graph.updates.values() if new.shape}
    assert max(len(chain.reads()) for chain in chains) < 30


def test_averages_of_several_layers_are_updated_in_place_with_them():
    def step(s, grads):
        new = [w - 0.1 * g for w, g in zip(s[0], grads, strict=True)]
        return (new, [0.9 * mean + 0.1 * w for mean, w in zip(s[1], new, strict=True)]), ()

    layers = [np.ones((SIZE, SIZE))] * 8
    with sp.Job(step, (layers, layers)) as job:
        job.step(layers)
        graph = job.plan.subgraphs["cpu:0"]
    in_place = updating(chained(graph.nodes), graph, use_counts(graph))
    assert sum(map(len, in_place.values())) == 16
