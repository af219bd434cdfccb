"""The Loop that PyTorch writes for an EmbeddingBag, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_models import loaded, model
from plans import on

import sparcel as sp

RNG = np.random.default_rng(0)
TABLE, IDS, WEIGHTS = RNG.normal(size=(9, 3)).astype("f4"), RNG.integers(-9, 9, 24), RNG.random(24, "f4")
BAGS = """g (int64[?] ids, float[?] weights{inputs}) => (float all) {{
    ends = Slice (offsets, one, most, zero)
    size = Size (ends)
    all = Loop (size, yes) <body = b (int64 k, bool c) => (bool again, float row) {{
        first = Gather <axis = 0> (offsets, k)
        last = Gather (ends, k)
        start = Unsqueeze (first, zero)
        end = Unsqueeze (last, zero)
        mine = Slice (ids, start, end, zero{step})
        rows = Gather <axis = 0> (table, mine)
        own = Slice (weights, start, end, zero{step})
        column = Unsqueeze (own, one)
        scaled = Mul (rows, column)
        row = {reduction} <keepdims = 0> ({rows}, zero)
        again = Cast <to = 9> (yes)
    }}>
}}"""
REDUCTIONS = {
    "ReduceSum": lambda rows: rows.sum(0),
    "ReduceMean": lambda rows: rows.sum(0) / max(len(rows), 1),
    "ReduceMax": lambda rows: rows.max(0, initial=-np.inf),
}
OFFSETS = {"even": np.arange(0, 25, 4), "uneven": np.array([1, 1, 5, -3, 8, 99])}


def bags(folder, reduction, rows="rows", step="", offsets=None):
    text = BAGS.format(inputs=", int64[?] offsets" * (offsets is None), reduction=reduction, rows=rows, step=step)
    fixed = {"zero": [0], "one": [1], "two": [2], "most": [2**62], "yes": True, "table": TABLE}
    return loaded(model(text, 18, **fixed, **({} if offsets is None else {"offsets": offsets})), folder)


def by_numpy(reduction, rows, offsets, step=1):
    every = TABLE[IDS] * (WEIGHTS[:, None] if rows == "scaled" else 1)
    return [REDUCTIONS[reduction](every[offsets[k] : offsets[k + 1] : step]) for k in range(len(offsets) - 1)]


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("offsets", OFFSETS.values(), ids=OFFSETS)
@pytest.mark.parametrize("rows", ["rows", "scaled"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_all_bags_are_one_lookup(reduction, rows, offsets, fed, tmp_path):
    graph = bags(tmp_path, reduction, rows, offsets=None if fed else offsets)
    with sp.Session(graph, devices=sp.Cluster.inline(2)) as session:
        (found,) = session.run({"ids": IDS, "weights": WEIGHTS} | ({"offsets": offsets} if fed else {}))
        assert_allclose(found, by_numpy(reduction, rows, offsets), atol=1e-6)
        lookups = [node for node in session.plan.graph.nodes if node.op in ("Gather", "Stitch")]
        assert sum(node.outputs[0].shape[-1:] == (3,) for node in lookups) in (1, 2)  # one for each replica


def test_one_plan_serves_any_number_of_ids(tmp_path):
    """PyTorch closes the last bag with the size of the ids."""
    start = "count = Shape (ids) offsets = Concat <axis = 0> (starts, count) ends ="
    text = BAGS.format(inputs=", int64[?] starts", reduction="ReduceMean", rows="scaled", step="")
    fixed = {"zero": [0], "one": [1], "most": [2**62], "yes": True, "table": TABLE}
    with sp.Session(loaded(model(text.replace("ends =", start), 18, **fixed), tmp_path)) as session:
        plans = []
        for count in range(12, 24):
            (found,) = session.run({"ids": IDS[:count], "weights": WEIGHTS[:count], "starts": [0, 3, 3, 9]})
            assert_allclose(found, by_numpy("ReduceMean", "scaled", [0, 3, 3, 9, count]), atol=1e-6)
            plans.append(session.plan)
    assert plans[-1] is plans[-4]


def test_a_loop_that_is_nearly_one_keeps_its_meaning(tmp_path):
    with sp.Session(bags(tmp_path, "ReduceSum", step=", two", offsets=OFFSETS["even"])) as session:
        (found,) = session.run({"ids": IDS, "weights": WEIGHTS})
        assert_allclose(found, by_numpy("ReduceSum", "rows", OFFSETS["even"], 2), atol=1e-6)


def test_ragged_bags_can_be_fine_tuned(tmp_path):
    fn, params = sp.as_function(bags(tmp_path, "ReduceSum", "scaled"))
    offsets, wanted = np.array([0, 7, 7, 20, 24]), TABLE.copy()
    batch = {"ids": sp.Ragged(IDS, offsets), "weights": sp.Ragged(WEIGHTS, offsets)}

    def loss(p, b):
        return fn(p, {"offsets": b["ids"].offsets, **{name: bag.values for name, bag in b.items()}})[0].sum()

    np.subtract.at(wanted, IDS, np.tile(WEIGHTS[:, None], 3))
    with sp.Trainer(loss, params, sp.optim.SGD(1), **on((2, "rows", 1))) as trainer:
        trainer.step(batch)
        assert_allclose(trainer.params["table"], wanted, atol=1e-6)
        assert "turns dense" not in str(trainer.plan)


def test_two_devices_share_the_bags_of_a_batch_and_the_layer_above_them(tmp_path):
    pool, _ = sp.as_function(bags(tmp_path, "ReduceSum"))

    def loss(p, batch):
        feeds = ({"ids": bag.values, "offsets": bag.offsets, "weights": bag.values.astype("f4")} for bag in batch)
        pooled = [pool({"table": table}, feed)[0] for table, feed in zip(p["tables"], feeds, strict=True)]
        return np.mean(np.tanh(np.concatenate(pooled, 1) @ p["w"]))

    def trained(devices):
        with sp.Trainer(loss, params, sp.optim.SGD(1), devices=sp.Cluster.inline(devices)) as trainer:
            return [trainer.step(batch), trainer.step(batch)], trainer.plan

    offsets = np.append(0, np.cumsum(RNG.integers(0, 40, 2048)))
    batch = [sp.Ragged(RNG.integers(0, 9, offsets[-1] + k), np.append(offsets[:-1], offsets[-1] + k)) for k in range(4)]
    params = {"tables": [TABLE * k for k in range(4)], "w": sp.init.normal((12, 512), 0.01)}
    (wanted, alone), (found, shared) = trained(1), trained(2)
    assert_allclose(found, wanted, 1e-4)
    assert {node.outputs[0].shape for node in shared.graph.nodes if node.op == "Tanh"} == {(1024, 512)}
    sums = [node for graph in shared.subgraphs.values() for node in graph.nodes if node.op == "SegmentSum"]
    assert_allclose([shared._forecast.costs.sizes.shape(node.inputs[0])[0] for node in sums], offsets[-1], 0.01)
    assert shared.estimate.step_seconds < 0.7 * alone.estimate.step_seconds
