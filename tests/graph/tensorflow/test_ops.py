"""Each op against TensorFlow's own results, which make_ops.py stored."""

from pathlib import Path

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.graph.dataflow.copying import pruned
from sparcel.graph.specialize import specialize

STORED = np.load(Path(__file__).with_name("ops.npz"))
CASES = {}
for key in STORED:
    case, _, part = key.rpartition("/")
    CASES.setdefault(case, {}).setdefault(part.partition("_")[0], []).append(key)
del CASES[""]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    path = tmp_path_factory.mktemp("ops") / "graph"
    path.write_bytes(STORED["graph"].tobytes())
    return sp.load(path)


def part(graph, case):
    return pruned(graph, [graph[name].outputs[0] for name in CASES[case]["out"]])


def feeds(case):
    return {name: STORED[name] for name in CASES[case]["in"]}


def check(case, found):
    for name, x in zip(CASES[case]["out"], found, strict=True):
        wanted = STORED[name]
        assert (x.shape, x.dtype) == (wanted.shape, wanted.dtype), name
        np.testing.assert_allclose(x, wanted, 2e-5, 1e-5 * (wanted.dtype.kind == "f"), err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_on_constants_and_on_feeds(graph, case):
    graph = part(graph, case)
    check(case, evaluate(graph, {}))
    check(case, evaluate(graph, feeds(case)))


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("dynamic_")])
def test_sizes_that_come_from_the_data_do_not_tie_a_graph_to_it(graph, case):
    graph = part(graph, case)
    assert not specialize(graph, feeds(case), graph.outputs).baked


@pytest.mark.parametrize("case", [case for k, case in enumerate(CASES) if k % 8 == 0 or case.startswith("v1/")])
def test_a_sample_split_over_devices(graph, case):
    with sp.Session(part(graph, case), devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as session:
        check(case, session.run(feeds(case)))
