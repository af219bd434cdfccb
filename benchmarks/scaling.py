"""What one device sends from 2 to 256 devices, with the batch for each device fixed: python benchmarks/scaling.py"""

import argparse
import time
from collections import namedtuple

import numpy as np

import sparcel as sp
from sparcel.scaling import scale

EXAMPLES, WIDTH, DENSE = 1024, 64, 512
LOSS_BYTES = 8  # for each peer, whatever the model

Case = namedtuple("Case", "layout loss params batch bound")
CASES = [
    # The bound is an id and a row for each lookup, and again for its gradient.
    Case(
        "rows",
        lambda p, ids: np.sum(p[ids] ** 2),
        sp.init.normal((10**8, WIDTH)),
        np.arange(EXAMPLES),
        2 * EXAMPLES * (8 + 4 * WIDTH),
    ),
    # The bound is twice the gradient.
    Case(
        "mirrored",
        lambda p, x: np.sum(np.tanh(x @ p)),
        sp.init.normal((DENSE, DENSE)),
        np.ones((EXAMPLES, DENSE), np.float32),
        2 * 4 * DENSE**2,
    ),
]


def bytes_sent(case, count):
    strategy = sp.Strategy(replicas=count, layouts={"*": case.layout})
    with sp.Trainer(case.loss, case.params, sp.optim.Adagrad(0.1), strategy=strategy) as trainer:
        return scale(trainer, case.batch, devices=[count], modes=["weak"], measure=0).rows[0].bytes_sent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 4, 16, 64, 256])
    counts = parser.parse_args().devices
    for case in CASES:
        print(f"{case.layout}: the bound is {case.bound:,} bytes")
        for count in counts:
            start, sent = time.perf_counter(), bytes_sent(case, count)
            print(f"{count:6} devices: {sent:10,} bytes; planned in {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
