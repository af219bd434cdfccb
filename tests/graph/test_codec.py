from pathlib import Path

import msgpack
import numpy as np
import pytest
from programs import assert_close

import sparcel as sp
from sparcel.graph import evaluate

GOLDEN = Path(__file__).parent / "graph_v1.sparcel"
FEEDS = {"ids": np.array([2, 0, 2]), "x": np.array([0.5, -1.0, 2.0])}


def model(table, ids, x):
    """What the golden file holds, with a table of (4, 2) halves: a lookup, a loop, a branch and a sparse update."""

    def loss(table):
        h = sp.scan(lambda h, row: (np.tanh(h + row @ np.array([1.0, 2.0])), None), 0.0, table[ids] * x[:, None])[0]
        return sp.cond(h > 0, lambda: h * h, lambda: -h)

    optimizer = sp.optim.SGD(0.5)
    value, gradient = sp.value_and_grad(loss)(table)
    return [value, optimizer.update(table, gradient, optimizer.init(table))[0]]


def traced_model():
    return sp.trace(model, sp.init.full((4, 2), 0.5, dtype=np.float64), *FEEDS.values())


def test_the_golden_file_opens_and_computes_what_it_did():
    assert_close(evaluate(sp.load(GOLDEN), FEEDS), model(np.full((4, 2), 0.5), **FEEDS))


def test_a_graph_comes_back_as_it_was_saved(tmp_path):
    graph = traced_model()
    graph.save(tmp_path / "graph")
    loaded = sp.load(tmp_path / "graph")
    assert str(loaded) == str(graph)
    assert [node.source for node in loaded.nodes] == [node.source for node in graph.nodes]


def test_a_flipped_bit_and_a_later_version_are_refused(tmp_path):
    damaged = bytearray(GOLDEN.read_bytes())
    damaged[-40] ^= 1
    later = msgpack.packb(msgpack.unpackb(GOLDEN.read_bytes()) | {"version": 99})
    for content, message in ((damaged, "checksum"), (later, "version 99; upgrade")):
        (tmp_path / "graph").write_bytes(content)
        with pytest.raises(sp.FormatError, match=message):
            sp.load(tmp_path / "graph")


def test_a_stored_graph_that_writes_and_adds_into_slices_opens():
    def loss(x):
        """The file holds its value and its gradient."""
        y = x * 2
        y[::2] = x[:2] * x[1:3]
        return (y * y).sum()

    graph, x = sp.load(GOLDEN.with_name("slices_v1.sparcel")), np.array([1.0, 2.0, 3.0, 4.0])
    assert {node.attrs["adds"] for node in graph.nodes if node.op == "Paste"} == {False, True}
    assert_close(evaluate(graph, {"x": x}), [loss(x), np.array([8.0, 56.0, 24.0, 32.0])])
