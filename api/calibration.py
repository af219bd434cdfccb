"""Measure a cluster's rates.

Each probe is a small training step whose time depends mostly on one rate. That rate is then moved until the
simulator gives the probe's measured time, so what the simulator leaves out is absorbed by the rates.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from typing import Any

import numpy as np

from sparcel import init
from sparcel.cluster.cluster import Cluster, as_cluster
from sparcel.graph.gradients import grad
from sparcel.graph.tracing import device
from sparcel.graph.types import Array
from sparcel.job import Job
from sparcel.optim import Adagrad
from sparcel.partition.costs import Costs
from sparcel.partition.devices import Hardware, Host
from sparcel.partition.plan import Plan
from sparcel.partition.simulator import simulate
from sparcel.partition.strategy import Strategy

State = dict[str, Any]
_OPTIMIZER = Adagrad(1e-12)  # values that trained down to zero would be subnormal, which slows some processors
_IDS = {"row_seconds": 16384, "miss_seconds": 16384, "op_seconds": 256}  # in a probe's batch
_SMALL = 4096  # a table of so few rows stays in the cache
_ROUNDS, _BATCHES = 7, 32
_FACTORS = (1 / 8, 4096.0)  # how much faster and slower than at first a rate may turn out


@dataclass(frozen=True)
class Probe:
    """It measures some `rates` of a host, or of the link of that name. With neither, it measures the driver."""

    rates: tuple[str, ...]
    work: Callable[[State, Array, Sequence[str]], Any]
    devices: Sequence[str]
    host: str | None = None
    link: str | None = None


def calibrate(
    devices: int | Cluster, progress: Callable[[str], None] | None = None, *, seconds: float = 1.0
) -> Hardware:
    """Each probe runs for about `seconds`. A device needs 512 MiB, and the machines should be otherwise idle."""
    cluster = as_cluster(devices)
    with nullcontext() if cluster is devices else cluster, closing(Probing(cluster)) as probing:
        return probing.fitted([probing.measure(seconds / _ROUNDS, None if k else progress) for k in range(_ROUNDS)])


class Probing:
    """The probes, ready to run in rounds. That way a disturbance does not fall on one rate alone."""

    def __init__(self, cluster: Cluster) -> None:
        state = {"count": np.zeros(()), **{d.name: _device_state() for d in cluster.devices}}
        self.probes = probes = [Probe(("driver_seconds",), lambda state, ids, names: ids[0], ())]
        self.plans: dict[int, Plan] = {}

        def step(state: State, batch: Mapping[str, Array]) -> tuple[State, Any]:
            ((number, ids),) = batch.items()
            probe = probes[int(number)]
            outputs = probe.work(state, ids, probe.devices)
            return state | {"count": state["count"] + 1}, outputs

        self._job = Job(step, state, devices=cluster, strategy=Strategy(replicas=1, layouts={"*": "single"}))
        self.close = self._job.close
        self._job.step({"0": np.zeros(1, int)})
        self.hardware = self._job.plan._hardware  # only now is it known where the devices are
        probes += _probes(self.hardware)

    def measure(self, seconds: float, progress: Callable[[str], None] | None = None) -> list[float]:
        """Each probe's seconds a step."""
        found = []
        for number, probe in enumerate(self.probes):
            if progress:
                progress(" ".join(filter(None, [probe.host or probe.link, " and ".join(probe.rates)])))
            found.append(statistics.median(_step_times(self._job, number, probe, seconds)))
            self.plans[number] = self._job.plan
        return found

    def fitted(self, rounds: Sequence[Sequence[float]]) -> Hardware:
        times = map(statistics.median, zip(*rounds, strict=True))
        return fitted_rates(self.hardware, list(zip(self.probes, self.plans.values(), times, strict=True)))


def _step_times(job: Job, number: int, probe: Probe, seconds: float) -> list[float]:
    rng, count = np.random.default_rng(number), _IDS.get(probe.rates[0], 1)
    batches = cycle([{str(number): rng.integers(0, 1 << 30, count)} for _ in range(_BATCHES)])
    stamps: list[float] = []
    for _ in job.run(batches):
        stamps.append(time.perf_counter())
        if len(stamps) > 3 and stamps[-1] - stamps[1] > seconds:
            break
    return [stop - start for start, stop in pairwise(stamps[1:])]


def fitted_rates(hardware: Hardware, measured: Sequence[tuple[Probe, Plan, float]]) -> Hardware:
    """A probe also depends a little on the other rates, so they are all gone over several times."""
    factors = [1.0] * len(measured)
    for _ in range(4):
        for k, (probe, plan, seconds) in enumerate(measured):
            subgraphs, base = list(plan.subgraphs.values()), slowed(hardware, probe, 1 / factors[k])
            costs, (low, high) = Costs(subgraphs), _FACTORS
            while high > 1.005 * low:
                factors[k] = math.sqrt(low * high)
                hardware = slowed(base, probe, factors[k])
                too_slow = simulate(subgraphs, costs, hardware).seconds > seconds
                low, high = (low, factors[k]) if too_slow else (factors[k], high)
    return hardware


def slowed(hardware: Hardware, probe: Probe, factor: float) -> Hardware:
    def scaled(rates: Any) -> Any:
        factors = {name: 1 / factor if name.endswith(("flops", "bandwidth")) else factor for name in probe.rates}
        return replace(rates, **{name: float(f"{getattr(rates, name) * by:.4g}") for name, by in factors.items()})

    if probe.host:
        return replace(hardware, hosts={**hardware.hosts, probe.host: scaled(hardware.hosts.get(probe.host, Host()))})
    return replace(hardware, **{probe.link: scaled(getattr(hardware, probe.link))}) if probe.link else scaled(hardware)


def _probes(hardware: Hardware) -> Iterator[Probe]:
    """A host's devices work together, as they will in training, but no more of them than have cores."""
    by_host: dict[str, list[str]] = {}
    for described in hardware.devices:
        by_host.setdefault(described.host, []).append(described.name)
    for host, names in by_host.items():
        cores = hardware.hosts.get(host, Host()).cores
        together = names[: max(1, cores // hardware.devices[0].threads) if cores else None]
        for rate, work in _COMPUTING.items():
            yield Probe((rate,), _on_each(work), together, host=host)
    pairs = {"within_host": max(by_host.values(), key=len)[:2], "between_hosts": [n[0] for n in by_host.values()][:2]}
    for link, pair in pairs.items():
        if len(pair) == 2:
            yield Probe(("latency", "overhead"), _to_and_fro("tiny", 20), pair, link=link)
            yield Probe(("bandwidth",), _to_and_fro("cached", 2), pair, link=link)


def _device_state() -> State:
    """A device allocates only those that a probe reads."""
    shapes = {"tiny": (64,), "cached": (1 << 19,), "large": (1 << 22,), "rows": (1024, 512), "weights": (512, 256)}
    tables: State = {
        "small_table": init.normal((_SMALL, 16), std=0.1),
        "large_table": init.normal((1 << 19, 48), std=0.1),
    }
    tables["model"] = [init.normal(shape, std=0.1) for shape in [(_SMALL, 24)] * 8 + [(8 * 24, 24)]]
    return {name: init.uniform(shape, 0.5, 1) for name, shape in shapes.items()} | {
        name: (table, _OPTIMIZER.init(table)) for name, table in tables.items()
    }


def _on_each(work: Callable[[State, Array], Array]) -> Callable[[State, Array, Sequence[str]], list[Array]]:
    def run(state: State, ids: Array, names: Sequence[str]) -> list[Array]:
        outputs = []
        for name in names:
            with device(name):
                outputs.append(work(state[name], ids).ravel()[0])
        return outputs

    return run


def _to_and_fro(array: str, trips: int) -> Callable[[State, Array, Sequence[str]], Array]:
    def run(state: State, ids: Array, pair: Sequence[str]) -> Array:
        x = state[pair[0]][array]
        for name in [*pair] * trips:
            with device(name):
                x = x[1:]  # which takes no time beside the message
        with device(pair[1]):
            return x[0]

    return run


def _repeated(array: str, times: int, function: Callable[[Array, Array], Array]) -> Callable[[State, Array], Array]:
    def work(mine: State, ids: Array) -> Array:
        x = mine[array]
        for _ in range(times):
            x = function(x, mine[array])
        return x

    return work


def _passes(x: Array, y: Array) -> Array:
    """A reduction, a broadcast and a plain pass, which NumPy takes at different speeds."""
    return (y.ravel() - (x - x.max(1, keepdims=True)).ravel()).reshape(x.shape)


def _training(name: str) -> Callable[[State, Array], Array]:
    def work(mine: State, ids: Array) -> Array:
        table, slots = mine[name]
        ids = ids & (len(table) - 1)
        mine[name] = _OPTIMIZER.update(table, grad(lambda table: (table[ids] ** 2).sum(-1).sum())(table), slots)
        return ids

    return work


def _small_model(mine: State, ids: Array) -> Array:
    """One op that is repeated keeps its code in the caches, and starts twice as fast as a model's do."""

    def loss(params: list[Array]) -> Array:
        *tables, weights = params
        rows = [table[part] for table, part in zip(tables, np.split(ids & (_SMALL - 1), len(tables)), strict=True)]
        hidden = np.maximum(np.concatenate(rows, 1) @ weights, 0)
        return np.mean(((hidden - hidden.mean(0)) * rows[0] + rows[1] * rows[2]).sum(-1) ** 2)

    params, slots = mine["model"]
    mine["model"] = _OPTIMIZER.update(params, grad(loss)(params), slots)
    return ids


_COMPUTING = {
    "op_seconds": _small_model,
    "flops": lambda mine, ids: mine["rows"].T @ ((mine["rows"] @ mine["weights"]) @ mine["weights"].T)[:, :256],
    "cache_bandwidth": _repeated("rows", 4, _passes),
    "bandwidth": _repeated("large", 3, lambda x, y: y - x),
    "math_seconds": _repeated("cached", 3, lambda x, y: np.log(np.exp(x))),
    "row_seconds": _training("small_table"),
    "miss_seconds": _training("large_table"),
}
