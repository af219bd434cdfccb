"""Check all-MiniLM-L6-v2 against onnxruntime: python benchmarks/minilm.py MODEL.onnx [--peer PYTHON]

The model is onnx/model.onnx of Xenova/all-MiniLM-L6-v2 on Hugging Face. PYTHON has onnxruntime installed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sparcel as sp

TOLERANCE = 1e-4
SMALL_DEVICE = "64MiB"  # the weights take 86 MiB

PEER = """
import sys, time, numpy as np, onnxruntime
model, folder = sys.argv[1:]
session, feeds = onnxruntime.InferenceSession(model), dict(np.load(folder + "/feeds.npz"))
output = session.run(None, feeds)[0]
start = time.perf_counter()
for _ in range(5):
    session.run(None, feeds)
np.savez(folder + "/peer.npz", output=output, seconds=(time.perf_counter() - start) / 5)
"""


def sentences(batch=8, length=48):
    rng = np.random.default_rng(0)
    mask = (np.arange(length) < rng.integers(4, length + 1, (batch, 1))).astype(np.int64)
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def by_peer(python, model, feeds):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "feeds.npz"), **feeds)
        subprocess.run([python, "-c", PEER, model, folder], check=True)
        with np.load(Path(folder, "peer.npz")) as saved:
            return saved["output"], float(saved["seconds"])


def compare(label, graph, feeds, expected, cluster, strategy=None):
    with cluster, sp.Session(graph, devices=cluster, strategy=strategy) as session:
        error = np.abs(session.run(feeds)[0] - expected).max()
        start = time.perf_counter()
        for _ in range(5):
            session.run(feeds)
        print(f"{label}: largest difference {error:.1e}, {(time.perf_counter() - start) * 200:.0f} ms a batch")
        print(session.plan, end="\n\n")
        assert error < TOLERANCE
        return session.plan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer", default=sys.executable)
    args = parser.parse_args()

    graph, feeds = sp.load(args.model), sentences()
    expected, seconds = by_peer(args.peer, args.model, feeds)
    print(f"onnxruntime: {seconds * 1000:.0f} ms a batch")

    plan = compare("2 replicas", graph, feeds, expected, sp.Cluster.local(2), sp.Strategy(replicas=2))
    products = [node.name for node in plan.graph.nodes if node.op == "Contract"]
    joins = [node for node in plan.graph.nodes if node.op == "Concat" and not node.name.startswith("replica_")]
    print(f"{len(products)} products, all inside a replica; joins of the replicas' pieces: {len(joins)}\n")
    assert all(name.startswith("replica_") for name in products)
    assert len(joins) == len(graph.outputs), "an op fell back to the whole batch"

    compare(f"4 devices of {SMALL_DEVICE}", graph, feeds, expected, sp.Cluster.local(4, memory=SMALL_DEVICE))
    try:
        shapes = {name: array.shape for name, array in feeds.items()}
        sp.plan(sp.load(args.model, shapes), sp.Cluster.inline(1, memory=SMALL_DEVICE))
    except sp.PlacementError as error:
        print(f"1 device of {SMALL_DEVICE}: {error}")
    else:
        raise AssertionError("the model fits one of the small devices")


if __name__ == "__main__":
    main()
