import numpy as np
import pytest
from onnx_cases import ANSWERS, CASES
from onnx_models import loaded

import sparcel as sp
from sparcel.graph import evaluate


def check(name, outputs):
    with np.load(ANSWERS) as answers:
        for k, output in enumerate(outputs):
            np.testing.assert_allclose(output, answers[f"{name}.{k}"], rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_node_gives_onnxruntimes_answer(name, tmp_path):
    proto, feeds = CASES[name]
    graph = loaded(proto, tmp_path)
    check(name, evaluate(graph, feeds))
    fn, params = sp.as_function(graph)
    check(name, fn(params, feeds))


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.startswith(("conv", "average", "resize_cubic_h", "lrn", "att"))]
)
def test_a_split_batch_stays_split(name, tmp_path):
    proto, feeds = CASES[name]
    with sp.Session(loaded(proto, tmp_path), devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as session:
        check(name, session.run(feeds))
        whole = [node.op for node in session.plan.graph.nodes if node.inputs and not node.name.startswith("replica_")]
    assert whole.count("Concat") == 1
    assert "Contract" not in whole
