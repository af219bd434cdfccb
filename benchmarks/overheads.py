"""Sparcel against itself: more actors, larger tables, a trivial model, `fit`, and the first step."""

import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np
import workloads
from contender import for_sparcel
from speed import Contender, race, ratio

import sparcel as sp

ROUNDS = 15
HALVES = {
    "ratings": {"batch": 4096, "users": 500_000, "items": 100_000},
    "clicks": {"batch": 1024, "tables": [rows // 2 for rows in workloads.CLICK_TABLES]},
}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def actors():
    for workload in HALVES:
        print(f"{workload}, one thread for each actor")
        entries = {f"{n} actor(s)": (sys.executable, "contender", workload, "{}", n) for n in (1, 2, 4)}
        if workload == "ratings":
            larger = "{'users': 10_000_000, 'items': 2_000_000}"
            entries["2, tables 10 times larger"] = (sys.executable, "contender", workload, larger, 2)
        one, two, four, *large = race(entries, ROUNDS).values()
        print(
            f"  2 actors are {ratio(one, two):.2f} times as fast as 1; 4 have {ratio(two, four):.0%} of the speed of 2"
        )
        for contender in large:
            print(f"  with the larger tables a step takes {ratio(contender, two):.2f} times as long")
        ceiling(workload)


def ceiling(workload):
    """What 2 actors would gain if they exchanged nothing: two separate jobs, each with half of the work.

    Each job of the pair is held to a core. Or each would take a second one for its driver, which waits awake.
    """
    cores, gains = os.sched_getaffinity(0), []
    with ExitStack() as stack:

        def job(allowed, arguments):
            os.sched_setaffinity(0, allowed)
            contender = Contender(stack, sys.executable, "contender", workload, repr(arguments), 1)
            os.sched_setaffinity(0, cores)
            return contender

        alone, pair = job(cores, {}), [job({core}, HALVES[workload]) for core in (min(cores), max(cores))]
        for _ in range(ROUNDS):
            alone.time_a_pass()
            for contender in pair:
                contender.start_a_pass()
            gains.append(alone.times[-1] / max(contender.figure() for contender in pair))
    print(f"  two separate jobs with half of the work each are {statistics.median(gains):.2f} times as fast as 1")


def trivial(cluster):
    batches, weights = [np.ones((8, 4), np.float32)] * 1000, np.ones(4, np.float32)
    with sp.Trainer(lambda w, x: np.mean((x @ w) ** 2), weights, sp.optim.SGD(0.01), devices=cluster) as trainer:
        ways = {"run": lambda: list(trainer.run(batches)), "step": lambda: list(map(trainer.step, batches))}
        for name, way in ways.items():
            print(
                f"a trivial model, with {name}: {statistics.median(seconds(way) for _ in range(ROUNDS)):.3f} ms a step"
            )


def joined(parts):
    if isinstance(parts[0], dict):
        return {key: joined([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list):
        return [*map(joined, zip(*parts, strict=True))]
    return sp.Ragged.from_lists(chain(*parts)) if isinstance(parts[0], sp.Ragged) else np.concatenate(parts)


def fit(cluster):
    for name in ("ratings", "clicks", "bags"):
        loss, params, batches = getattr(workloads, name)()
        optimizer, batches = for_sparcel(name, batches * 4)
        data, size = joined(batches), len(batches[0].get("rating", batches[0].get("clicked")))
        with sp.Trainer(loss, params, optimizer, devices=cluster) as trainer:
            ways = (
                lambda t=trainer, d=data, n=size: t.fit(d, batch_size=n),
                lambda t=trainer, b=batches: list(t.run(b)),
            )
            ratios = [seconds(ways[0]) / seconds(ways[1]) for _ in range(ROUNDS)]
        print(f"{name}: fit with shuffling takes {statistics.median(ratios):.2f} times as long as run")


def first_step():
    loss, params, batches = workloads.clicks()
    with tempfile.TemporaryDirectory() as os.environ["SPARCEL_CACHE"], sp.Cluster.local(2) as cluster:
        sp.Job(lambda state, batch: (state, ()), 0.0, devices=cluster).close()  # which brings Ray up
        for kernels in Path(os.environ["SPARCEL_CACHE"]).iterdir():
            shutil.rmtree(kernels)
        for cache in ("cold", "warm"):
            start = time.perf_counter()
            with sp.Trainer(loss, params, sp.optim.Adagrad(0.05), devices=cluster) as trainer:
                started = time.perf_counter() - start
                step = seconds(lambda trainer=trainer: trainer.step(batches[0]))
            print(
                f"clicks, {cache} kernel cache: {started:.1f} s to start the devices, {step:.1f} s for the first step"
            )


if __name__ == "__main__":
    logging.getLogger("sparcel").setLevel(logging.WARNING)
    actors()
    with sp.Cluster.local(2) as two:
        trivial(two)
        fit(two)
    first_step()
