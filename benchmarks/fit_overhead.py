"""What cutting and shuffling add: `fit` on arrays against `run` on ready batches, on two actors."""

import logging
import statistics
import time

import numpy as np

import sparcel as sp

USERS, ITEMS, WIDTH, BATCH, BATCHES, ROUNDS = 1_000_000, 200_000, 64, 8192, 200, 5


def loss(p, batch):
    return np.mean(((p["user"][batch["user"]] * p["item"][batch["item"]]).sum(-1) - batch["rating"]) ** 2)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    logging.getLogger("sparcel").setLevel(logging.WARNING)
    rng, count = np.random.default_rng(0), BATCH * BATCHES
    data = {"user": rng.integers(USERS, size=count), "item": rng.integers(ITEMS, size=count)}
    data["rating"] = rng.random(count, np.float32)
    ready = [{name: data[name][start : start + BATCH] for name in data} for start in range(0, count, BATCH)]
    params = {"user": sp.init.normal((USERS, WIDTH), 0.1), "item": sp.init.normal((ITEMS, WIDTH), 0.1)}
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.05), devices=2) as trainer:
        list(trainer.run(ready))
        rounds = [
            (seconds(lambda: list(trainer.run(ready))), seconds(lambda: trainer.fit(data, batch_size=BATCH)))
            for _ in range(ROUNDS)
        ]
    run, fit = (statistics.median(times) / BATCHES * 1e3 for times in zip(*rounds, strict=True))
    print(f"run: {run:.2f} ms a step; fit: {fit:.2f} ms a step; fit / run: {fit / run:.2f}")


if __name__ == "__main__":
    main()
