"""What travels between processes, though it was never written out or is joined with its like on the way."""

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph.ir import Graph, add_node
from sparcel.runtime import wire
from sparcel.runtime.parcels import Parcels
from sparcel.runtime.rows import Pending, look_up

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(9, 3))
FORMS = {  # each has some rows of shape (2, 3)
    "an array": lambda n: RNG.normal(size=(n, 2, 3)),
    "a transpose": lambda n: RNG.normal(size=(3, 2, n)).T,
    "short rows": lambda n: look_up([TABLE], [RNG.integers(-1, 9, (n, 2))])[0],
    "whole rows": lambda n: look_up([RNG.normal(size=(9, 2, 3))], [RNG.integers(9, size=n)])[0],
    "one row": lambda n: look_up([RNG.normal(size=(9, n, 2, 3))], [np.array(4)])[0],
    "an updated table": lambda n: Pending(RNG.normal(size=(n + 1, 2, 3)), np.array([n]), np.ones((1, 2, 3))),
}


@pytest.mark.parametrize("first", FORMS)
@pytest.mark.parametrize("second", FORMS)
def test_like_arrays_travel_as_one_and_come_apart_whole(first, second):
    sent = [np.float32(7)]
    for n, form in zip([3, 0, 1, 40], [first, second] * 2, strict=True):
        sent += [RNG.integers(99, size=(n, 2))[:, 0], FORMS[form](n)]
    types = [(x.shape and (None, *x.shape[1:]), x.dtype) for x in sent]
    parcels = Parcels(add_node(Graph(), "Recv", (), {"peer": 0, "key": 0, "types": tuple(types)}).outputs)
    packed = parcels.pack(sent)
    assert len(packed) == 4
    layout, size = wire.lay_out(packed)
    for arrived in (wire.views(wire.packed(layout, size, packed), layout), wire.read_back(wire.spelled_out(packed))):
        for found, wanted in zip(parcels.unpack(arrived), sent, strict=True):
            np.testing.assert_array_equal(found, np.asarray(wanted), strict=True)


@pytest.mark.parametrize("rows", [10, 10_000])
def test_a_table_can_leave_its_actor_in_the_step_that_updates_some_rows(actors, rows):
    def step(table, ids):
        with sp.device("cpu:0"):
            new = sgd.update(table, sp.grad(lambda table: table[ids].sum())(table), sgd.init(table))[0]
        with sp.device("cpu:1"):
            return new, (new, np.sort(new, 0))

    sgd, table, strategy = sp.optim.SGD(1), RNG.normal(size=(rows, 4)), sp.Strategy(1, layouts={"*": "single"})
    with sp.Job(step, table, devices=actors, strategy=strategy) as job:
        new, ordered = job.step(np.array([3, 5, 3]))
    table[[3, 5]] -= [[2], [1]]
    np.testing.assert_array_equal(new, table)
    np.testing.assert_array_equal(ordered, np.sort(table, 0))
