"""Throughput on the 16 profiled DNN graphs of Tarnawski et al., against their best contiguous splits.

SPARCEL_DATA=<folder that holds placement/> python benchmarks/placement.py
"""

import json
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from sparcel.partition import Problem, solve


def as_problem(graph):
    """Accelerators come first, then CPUs."""
    accelerators, cpus, nodes = graph["maxFPGAs"], graph["maxCPUs"], graph["nodes"]
    task = {node["id"]: k for k, node in enumerate(nodes)}
    readers, classes = defaultdict(list), defaultdict(list)
    for edge in graph["edges"]:
        readers[task[edge["sourceId"]], edge["cost"]].append(task[edge["destId"]])
    for node in nodes:
        if "colorClass" in node:
            classes[node["colorClass"]].append(task[node["id"]])
    return Problem(
        [
            [node["fpgaLatency"] if node["supportedOnFpga"] else math.inf] * accelerators + [node["cpuLatency"]] * cpus
            for node in nodes
        ],
        [(producer, consumers, cost) for (producer, cost), consumers in readers.items()],
        overhead=[1] * accelerators + [0] * cpus,
        memory=[node["size"] for node in nodes],
        capacity=[graph["maxSizePerFPGA"]] * accelerators + [math.inf] * cpus,
        groups=list(classes.values()),
    )


def score(graph, devices):
    """The largest load, by the data set's own rules and from its file alone. Fails if the placement is not allowed."""
    where = {node["id"]: int(device) for node, device in zip(graph["nodes"], devices, strict=True)}
    accelerators = range(graph["maxFPGAs"])
    load, used, homes = defaultdict(float), defaultdict(float), {}
    for node in graph["nodes"]:
        device = where[node["id"]]
        assert 0 <= device < graph["maxFPGAs"] + graph["maxCPUs"]
        assert node["supportedOnFpga"] or device not in accelerators
        assert "colorClass" not in node or homes.setdefault(node["colorClass"], device) == device
        load[device] += node["fpgaLatency"] if device in accelerators else node["cpuLatency"]
        used[device] += node["size"]
    assert all(used[device] <= graph["maxSizePerFPGA"] for device in accelerators)
    paid = {
        (edge["sourceId"], where[end]): edge["cost"]
        for edge in graph["edges"]
        if where[edge["sourceId"]] != where[edge["destId"]]
        for end in (edge["sourceId"], edge["destId"])
    }
    for (_, device), cost in paid.items():
        load[device] += cost if device in accelerators else 0
    return max(load.values())


def main():
    folder = Path(os.environ.get("SPARCEL_DATA", "/nonexistent"), "placement")
    if not folder.is_dir():
        print("skipped: SPARCEL_DATA does not name a folder that holds placement/")
        return 0
    published = json.loads((folder / "best_contiguous.json").read_text())
    graphs = {name: json.loads((folder / name).read_text()) for name in published}
    began = time.process_time()
    solve(as_problem(max(graphs.values(), key=lambda graph: len(graph["nodes"]))), "throughput", effort=0.05)
    print(f"compiling or loading: {time.process_time() - began:.1f} s")
    print(f"{'graph':44}{'nodes':>6}{'contiguous':>12}{'score':>10}{'ratio':>8}{'bound':>10}{'seconds':>9}")
    ratios, seconds = [], []
    for name, graph in graphs.items():
        problem, began = as_problem(graph), time.process_time()
        solution = solve(problem, "throughput")
        seconds.append(time.process_time() - began)
        cost = score(graph, solution.device)
        assert math.isclose(cost, solution.cost, rel_tol=1e-12)
        ratios.append(cost / published[name])
        print(
            f"{name:44}{len(graph['nodes']):6}{published[name]:12.3f}{cost:10.3f}{ratios[-1]:8.4f}"
            f"{solution.bound:10.3f}{seconds[-1]:9.2f}"
        )
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.4f} (goal 0.938), worst {max(ratios):.4f} (1.001), slowest {max(seconds):.2f} s (5)")
    return int(mean > 0.938 or max(ratios) > 1.001 or max(seconds) > 5)


if __name__ == "__main__":
    sys.exit(main())
