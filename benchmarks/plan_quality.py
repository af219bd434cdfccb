"""On 2 Ray actors: the planner's own choice beside forced strategies, and its estimates beside measurements.

The choice is made at the default rates. Step times are estimated at calibrated ones, and measured as the median
of passes that are interleaved with one another and with the calibration. Memory is each actor's peak above what it held
when idle.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import workloads
from resident import peak, resident

import sparcel as sp
from sparcel.batches import Batches
from sparcel.calibration import Probing

sys.path.append(str(Path(__file__).parents[1] / "examples"))
OWN, MIB = "own choice", 1 << 20
WARM, STEPS = 8, 24


def workload(name):
    loss, params, batches = getattr(workloads, name)()
    return loss, params, sp.optim.Adagrad(0.05), batches


def example(name):
    """With batches of the example's own size that all differ, as they do in training."""
    module = import_module(name)
    size = next(Batches(module.workload()[-1], None).taken_apart(0)).example_count()
    *model, data = module.workload(size * (WARM + STEPS))
    return *model, list(Batches(data, size).epoch(0))


def recommender(users=200_000, items=100_000, batch=2048):
    rng, counts = np.random.default_rng(0), {"user": users, "item": items, "rating": 5}
    data = {name: rng.integers(count, size=batch * (WARM + STEPS)) for name, count in counts.items()}
    batches = Batches(data | {"rating": np.float32(data["rating"])}, batch)
    return *import_module("recommender").model(users, items), list(batches.epoch(0))


MODELS = {  # with the patterns of their tables
    "ratings": (partial(workload, "ratings"), ["user", "item"]),
    "clicks": (partial(workload, "clicks"), ["tables/*"]),
    "examples/recommender": (recommender, ["user", "item"]),
    "examples/clicks": (partial(example, "clicks"), ["tables/*"]),
    "examples/two_tower": (partial(example, "two_tower"), ["user", "item"]),
    "examples/knowledge_graph": (partial(example, "knowledge_graph"), ["entity", "relation"]),
}


def forced(tables):
    return {
        f"tables {layout}": sp.Strategy(2, layouts=dict.fromkeys(tables, layout) | {"*": "mirrored"})
        for layout in ("rows", "mirrored", "single")
    } | {"one replica": sp.Strategy(1, layouts={"*": "single"})}


def step_seconds(trainer, batches):
    steps = trainer.run(islice(cycle(batches), WARM + STEPS))
    for _ in range(WARM):  # the others have just had the caches
        next(steps)
    start = time.perf_counter()
    list(steps)
    return (time.perf_counter() - start) / STEPS


def compare(cluster, model, strategies, rounds, probing):
    """For each strategy, its plan and its passes' step times; the peaks of the first one's actors; and the rates."""
    *arguments, batches = model
    with ExitStack() as stack:
        trainers, idle = {}, None
        for name, strategy in strategies.items():
            trainers[name] = stack.enter_context(sp.Trainer(*arguments, devices=cluster, strategy=strategy))
            idle = idle or {device.pid: resident(device.pid) for device in cluster.devices}
            step_seconds(trainers[name], batches)
        passes, probed = [], []
        for _ in range(rounds):
            passes.append({name: step_seconds(trainer, batches) for name, trainer in trainers.items()})
            probed.append(probing and probing.measure(0.05))
        peaks = [peak(pid) - before for pid, before in idle.items()]
        runs = {name: (trainer.plan, [times[name] for times in passes]) for name, trainer in trainers.items()}
        return runs, peaks, probing and probing.fitted(probed)


def show_times(runs, calibrated):
    for name, (plan, times) in runs.items():
        measured, estimated = statistics.median(times), replace(plan._forecast, hardware=calibrated).simulation.seconds
        print(
            f"  {name:16}{measured * 1e3:7.2f} ms a step; estimated {estimated * 1e3:6.2f} ms "
            f"({estimated / measured - 1:+.0%}), and {plan.estimate.step_seconds * 1e3:6.2f} ms at the default rates"
        )
    ratios = {
        name: statistics.median(own / other for own, other in zip(runs[OWN][1], times, strict=True))
        for name, (_, times) in runs.items()
        if name != OWN
    }
    print(f"  the own choice takes {max(ratios.values()):.2f} times as long as {max(ratios, key=ratios.get)!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=17)
    parser.add_argument("--memory", action="store_true", help="only memory, which needs no quiet machine")
    parser.add_argument("--hosts", type=int, choices=(1, 2), default=1, help="with 2, the actors use the network")
    args = parser.parse_args()
    with (
        sp.Cluster.local(2, threads=1, hosts=args.hosts) as cluster,
        nullcontext() if args.memory else closing(Probing(cluster)) as probing,
    ):
        for name in args.models:
            make, tables = MODELS[name]
            strategies = {OWN: None} | ({} if args.memory else forced(tables))
            runs, peaks, calibrated = compare(cluster, make(), strategies, args.rounds, probing)
            plan = runs[OWN][0]
            print(f"{name}: {plan._candidate.replicas} replica(s), {' and '.join(sorted({*plan.layouts.values()}))}")
            if calibrated:
                show_times(runs, calibrated)
            for (device, estimated), measured in zip(plan.estimate.memory.items(), peaks, strict=True):
                sizes = f"{measured / MIB:7.1f} MiB at its peak; estimated {estimated / MIB:.1f} MiB"
                error = f"{estimated / measured - 1:+.0%}" if estimated else "unused"
                print(f"  {device:16}{sizes} ({error})", flush=True)


if __name__ == "__main__":
    main()
