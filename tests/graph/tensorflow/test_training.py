"""Training graphs that TensorFlow wrote, against its own variables after 20 steps; see make_training.py."""

from pathlib import Path

import numpy as np
import pytest

import sparcel as sp

STORED = np.load(Path(__file__).with_name("training.npz"))
MODELS = [key.removesuffix("/meta") for key in STORED if key.endswith("/meta")]
MAIN = ("adagrad", "momentum", "ftrl", "guarded")


def loaded(model, folder):
    (folder / "model").write_bytes(STORED[f"{model}/meta"].tobytes())
    return sp.load(folder / "model")


@pytest.mark.parametrize(
    ("model", "devices"), [(m, n) for m in MODELS for n in ((1, 2, 3) if m[:-3] in MAIN else (2,))]
)
def test_variables_equal_tensorflows(model, devices, tmp_path):
    wanted = {key.partition("/")[2]: STORED[key] for key in STORED if key.startswith(f"{model}/")}
    del wanted["meta"]
    strategy = sp.Strategy(replicas=devices)
    with sp.Session(loaded(model, tmp_path), devices=sp.Cluster.inline(devices), strategy=strategy) as session:
        for ids, targets in zip(STORED["ids"], STORED["targets"], strict=True):
            session.run({"ids": ids, "targets": targets}, ["train"])
        found = session.run({}, list(wanted))
    for (name, expected), x in zip(wanted.items(), found, strict=True):
        assert x.dtype == expected.dtype
        np.testing.assert_allclose(x, expected, 1e-4, 1e-5, err_msg=name)


def test_sparcels_own_gradient_at_zeros_is_tensorflows(tmp_path):
    fn, params = sp.as_function(loaded("zeros_v2", tmp_path), ["loss"])
    with sp.Trainer(lambda p, b: fn(p, b)[0], params, sp.optim.SGD(0.05), devices=sp.Cluster.inline(2)) as trainer:
        for ids, targets in zip(STORED["ids"], STORED["targets"], strict=True):
            trainer.step({"ids": ids, "targets": targets})
        np.testing.assert_allclose(trainer.params["table"], STORED["zeros_v2/table"], 1e-4, 1e-5)


@pytest.mark.parametrize("model", ["sgd_v1", "adagrad_v1", "ftrl_v2"])
def test_sparse_updates_get_their_concat_nodes(model, tmp_path):
    with sp.Session(loaded(model, tmp_path), devices=sp.Cluster.inline(2), strategy=sp.Strategy(replicas=2)) as session:
        session.run({"ids": STORED["ids"][0], "targets": STORED["targets"][0]}, ["train"])
        graph = session.plan.graph
    updates = [node for node in graph.nodes if node.op == "SparseApply"]
    assert updates
    for node in updates:
        for suffix in ("aggr_concat", "aggr_concat2"):
            assert len(graph[f"{node.name}/{suffix}"].inputs) == 2
