"""Run by test_batches.py."""

import os
from itertools import islice

import numpy as np
import pyarrow as pa
import ray

import sparcel as sp
from sparcel import batches

assert os.environ["RAY_USAGE_STATS_REPORT_URL"] == "disabled", "start this with private_ray.environment"
ray.init(address="local", include_dashboard=False, num_cpus=2, resources={"TPU": 0}, object_store_memory=200 << 20)
batches.WINDOW_BYTES = 8000

ids = np.arange(1000)
table = pa.table({"id": ids, "tags": [[k % 7] * (k % 3) for k in ids], "y": np.float32(ids % 7)})
dataset = ray.data.from_arrow([table[start : start + 130] for start in range(0, 1000, 130)]).map_batches(
    lambda block: block, batch_format="pyarrow", batch_size=None
)


def order(data, number):
    return [batch["id"].tolist() for batch in batches.Batches(data, 64, True, seed=5).epoch(number)]


# The order goes by the seed and the epoch, not by the blocks.
first = order(dataset, 0)
assert sorted(k for batch in first for k in batch) == ids.tolist() and [*map(len, first)] == [64] * 15 + [40]
assert first == order(ray.data.from_arrow(table), 0) != order(dataset, 1)
assert first[0] != sorted(first[0]) and max(first[0]) < 400
assert not dataset.context.execution_options.preserve_order


def predict(p, batch):
    return sp.nn.bag(p, batch["tags"])


def trained(data):
    with sp.Trainer(lambda p, b: np.mean((predict(p, b) - b["y"]) ** 2), np.zeros(7), sp.optim.SGD(0.5)) as trainer:
        return trainer.fit(data, batch_size=250, shuffle=False).loss, trainer.predict(predict, data, batch_size=250)


np.testing.assert_equal(trained(dataset), trained(table))

ray.data.DataContext.get_current().target_max_block_size = 8 << 20
# The first batches of 800 GB come without the rest being made.
vast = ray.data.range(100_000, override_num_blocks=100).map_batches(
    lambda block: ({"x": np.full((1000, 1000), float(k))} for k in block["id"]), batch_size=None
)
assert [batch["x"].shape for batch in islice(batches.Batches(vast, 100, True).epoch(0), 3)] == [(100, 1000)] * 3
