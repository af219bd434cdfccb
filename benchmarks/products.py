"""A device's products against NumPy's BLAS, on one thread. Each is timed together with both its gradients."""

import statistics
from functools import partial

import numpy as np
from overheads import seconds

from sparcel.graph.ops.contraction import as_matmul
from sparcel.graph.tracing import trace
from sparcel.runtime.process import dedicate, keep_freed_memory
from sparcel.runtime.products import FAST

ROUNDS = 31
PRODUCTS = {
    "the first layer of clicks": ("mk,kn->mn", {"m": 1024, "k": 429, "n": 256}),
    "a layer of 1,024": ("mk,kn->mn", {"m": 1024, "k": 1024, "n": 1024}),
    "the same, where a ReLU leaves half": ("mk,kn->mn", {"m": 1024, "k": 1024, "n": 1024}, 0.5),
    "the same, where it leaves a fifth": ("mk,kn->mn", {"m": 1024, "k": 1024, "n": 1024}, 0.2),
    "a layer of 16": ("mk,kn->mn", {"m": 16384, "k": 16, "n": 16}),
    "a recurrent cell of 64": ("mk,kn->mn", {"m": 256, "k": 64, "n": 64}),
    "the scores of 30,000 items": ("mk,nk->mn", {"m": 128, "k": 48, "n": 30000}),
    "the pairs of 26 fields of 16": ("bid,bjd->bij", {"b": 1024, "i": 26, "j": 26, "d": 16}),
    "attention of 26 fields, heads of 8": ("bihd,bjhd->bhij", {"b": 512, "i": 26, "j": 26, "h": 2, "d": 8}),
    "attention of 256 tokens, heads of 64": ("bihd,bjhd->bhij", {"b": 4, "i": 256, "j": 256, "h": 8, "d": 64}),
    "a matrix of 32 for each example": ("bij,bjk->bik", {"b": 1024, "i": 3, "j": 32, "k": 32}),
}


def work(spec, sizes, filled=1):
    """The same three products, as the device and as BLAS would take them. Layers are `filled` so far, and else zero."""
    left, right, out = spec.replace("->", ",").split(",")
    rng, ours, theirs = np.random.default_rng(0), [], []
    for a, b, result in ((left, right, out), (out, right, left), (left, out, right)):
        xs = [rng.standard_normal([sizes[k] for k in labels], np.float32) for labels in (a, b)]
        xs = [
            x if labels == right else x * (rng.random(x.shape) < filled) for x, labels in zip(xs, (a, b), strict=True)
        ]
        node = next(n for n in trace(partial(np.einsum, f"{a},{b}->{result}"), *xs).nodes if n.op == "Contract")
        theirs.append(partial(as_matmul(**node.attrs), *xs))
        ours.append(partial(FAST["Contract"].make(node) or theirs[-1].func, *xs))
        np.testing.assert_allclose(ours[-1](), theirs[-1](), atol=1e-2)
    return ours, theirs


if __name__ == "__main__":
    dedicate(threads=1)
    keep_freed_memory(everything=True)
    for name, product in PRODUCTS.items():
        ours, theirs = work(*product)
        ratios = [sum(map(seconds, theirs)) / sum(map(seconds, ours)) for _ in range(ROUNDS)]
        print(f"{name}: {statistics.median(ratios):.2f} times as fast as BLAS")
