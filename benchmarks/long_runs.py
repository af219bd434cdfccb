"""Whether a step slows as training goes on: a trained model's on 2 Ray actors, against a new one's in each round.

These models drive some of their values towards zero, through the subnormal numbers.
"""

import logging
import statistics
from itertools import cycle, islice

import numpy as np
import workloads
from overheads import ROUNDS, seconds

import sparcel as sp


def dead_units(penalty=0.0):
    plain, params, batches = workloads.dense(batch=256)

    def penalised(p, b):
        return plain(p, b) + penalty * sum((w * w).sum() for w in p["w"])

    return penalised if penalty else plain, params, batches


def cold_softmax(cross_entropy, batch=1024, rows=20_000, width=64, temperature=0.01):
    def loss(p, ids):
        left, right = (table[ids] / np.linalg.norm(table[ids], axis=1, keepdims=True) for table in p)
        return cross_entropy(left @ right.T / temperature, np.arange(batch)).mean()

    rng = np.random.default_rng(0)
    params = [rng.standard_normal((rows, width), np.float32) * 0.1 for _ in range(2)]
    return loss, params, [rng.choice(rows, batch, replace=False) for _ in range(workloads.BATCHES)]


def by_hand(logits, labels):
    shifted = logits - logits.max(1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels]


RUNS = {
    "a network with Adam": (3000, dead_units),
    "the same with an L2 penalty": (3000, lambda: dead_units(1e-4)),
    "in-batch negatives at a low temperature": (
        400,
        lambda: cold_softmax(sp.nn.softmax_cross_entropy_with_integer_labels),
    ),
    "the same with a cross entropy written by hand": (400, lambda: cold_softmax(by_hand)),
}


def slowing(cluster, steps, loss, params, batches):
    def trainer():
        return sp.Trainer(loss, params, sp.optim.Adam(0.003), devices=cluster)

    with trainer() as old, trainer() as new:
        list(old.run(islice(cycle(batches), steps)))
        rounds = [[seconds(lambda t=t: list(t.run(batches[:3]))) for t in (old, new)] for _ in range(1 + ROUNDS)]
    return statistics.median(late / early for late, early in rounds[1:])


if __name__ == "__main__":
    logging.getLogger("sparcel").setLevel(logging.WARNING)
    with sp.Cluster.local(2, threads=1) as two:
        for title, (steps, model) in RUNS.items():
            print(
                f"{title}: after {steps:,} steps, one takes {slowing(two, steps, *model()):.2f} times as long",
                flush=True,
            )
