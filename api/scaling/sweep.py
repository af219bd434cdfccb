"""Trying a model on each device count, by running it and by simulating it."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from sparcel.cluster.cluster import Cluster
from sparcel.cluster.options import cores
from sparcel.graph.errors import GraphError, PlacementError, SparcelError, StepError, TraceError
from sparcel.partition import insight
from sparcel.partition.devices import MAX_DEVICES, Hardware
from sparcel.partition.plan import Plan
from sparcel.partition.quantities import format_bytes
from sparcel.partition.strategy import Strategy
from sparcel.scaling import measuring
from sparcel.scaling.bottleneck import bottleneck
from sparcel.scaling.results import Row, Scaling
from sparcel.scaling.workload import Workload, workload

MODES = ("strong", "weak")
DEFAULT_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

_log = logging.getLogger(__name__)
Trial = Callable[[int, int], dict[str, Any]]  # from devices and the batch's multiple to a row's figures


def scale(
    model: Any,
    data: Any,
    *,
    devices: Iterable[int] = DEFAULT_COUNTS,
    batch_size: int | None = None,
    cluster: Cluster | None = None,
    modes: Sequence[str] = MODES,
    measure: int | None = None,
    seconds: float = 1.0,
    strategy: Strategy | None = None,
    fetches: Sequence[str] | None = None,
) -> Scaling:
    """How the step of a Trainer, a Job, a Session, a Graph or a function of a batch scales. `model` is not changed.

    `data` and `batch_size` are as in `Trainer.fit`. Strong scaling keeps that batch; weak gives one to each device.
    Every count is simulated for `cluster`, by default this machine, with more hosts like its own where it has too few.
    Counts up to `measure` also run, for `seconds` each: on `cluster`, or here if that is only a description.
    """
    counts, modes = _counts(devices), _modes(modes)
    if cluster is not None and not isinstance(cluster, Cluster):
        raise PlacementError(f"cluster must be a Cluster, such as sp.Cluster.from_file(path); got {cluster!r}")
    is_duration = hasattr(seconds, "__float__") and 0 <= seconds < float("inf")
    if not (measure is None or (hasattr(measure, "__index__") and measure >= 0)) or not is_duration:
        raise SparcelError(f"measure is a number of devices and seconds a duration; got {measure!r} and {seconds!r}")
    work = workload(model, data, batch_size, strategy, fetches)
    work.requests()  # a fault in the model is an error, and not a row without a plan
    with Cluster.local(max(measure or 0, cores()), threads=1) as here:  # it starts only if used
        real = cluster if cluster and cluster._runs else here
        most = len(real.devices) if measure is None else min(measure, len(real.devices))
        trials: dict[str, tuple[Trial, list[int]]] = {
            "measured": (_measurer(work, real, seconds), [count for count in counts if count <= most]),
            "simulated": (cache(partial(_simulate, work, (cluster or real)._hardware)), counts),
        }
        return Scaling(
            [
                row
                for mode in modes
                for kind, (trial, tried) in trials.items()
                for row in _series(mode, kind, trial, tried, work.examples)
            ]
        )


def _counts(devices: Iterable[int]) -> list[int]:
    counts = list(devices) if isinstance(devices, Iterable) else []
    if not counts or not all(hasattr(n, "__index__") and 1 <= n <= MAX_DEVICES for n in counts):
        raise PlacementError(f"devices is a list of counts from 1 to {MAX_DEVICES}, such as [1, 2, 4]; got {devices!r}")
    return sorted(set(map(int, counts)))


def _modes(modes: Sequence[str]) -> list[str]:
    given = [modes] if isinstance(modes, str) else list(modes) if isinstance(modes, Iterable) else []
    if not given or not all(mode in MODES for mode in given):
        raise SparcelError(f"modes holds 'strong', 'weak' or both, not {modes!r}")
    return list(dict.fromkeys(given))


def _series(mode: str, kind: str, trial: Trial, counts: Sequence[int], examples: int) -> Iterator[Row]:
    """Efficiency is throughput for each device, against that of the first count that has a plan."""
    baseline = None
    for count in counts:
        times = count if mode == "weak" else 1
        row = Row(mode, kind, count, examples * times)
        _log.info("%s scaling, %s, on %d device(s)", mode, kind, count)
        try:
            figures = trial(count, times)
        except (PlacementError, GraphError, StepError, TraceError) as error:
            if times == 1 and not isinstance(error, PlacementError):
                raise
            yield replace(row, problem=str(error))  # too little memory, say, or a model made for one batch size
            continue
        speed = row.batch_size / figures["step_seconds"]
        baseline = baseline or speed / count
        yield replace(row, examples_per_second=speed, efficiency=speed / count / baseline, **figures)


def _simulate(work: Workload, hardware: Hardware, count: int, times: int) -> dict[str, Any]:
    return _figures(work.plan(resized(hardware, count), times))


def _measurer(work: Workload, cluster: Cluster, seconds: float) -> Trial:
    @cache
    def run(count: int, times: int, seconds: float) -> measuring.Measurement:
        with cluster._first(count) as some:
            _check_room(work.plan(some._hardware, times), some)
            return measuring.measure(work, some, times, seconds)

    def trial(count: int, times: int) -> dict[str, Any]:
        found = run(count, times, seconds)
        try:
            difference = measuring.difference(found.outputs, run(1, times, seconds if times == 1 else 0).outputs)
        except PlacementError:  # one device cannot run it
            difference = None
        return _figures(found.plan) | {"step_seconds": found.step_seconds, "difference": difference}

    return trial


def _figures(plan: Plan) -> dict[str, Any]:
    sent = Counter[str]()
    for (source, _), size in insight.traffic(plan).items():
        sent[source] += size
    return {
        "step_seconds": plan.estimate.step_seconds,
        "bytes_sent": max(sent.values(), default=0),
        "peak_memory": max(plan.estimate.memory.values()),
        "bottleneck": bottleneck(plan),
    }


def resized(hardware: Hardware, count: int) -> Hardware:
    """Its first `count` devices. Past the last come further hosts like its own."""
    devices, hosts = [], {}
    for k in range(count):
        lap, place = divmod(k, len(hardware.devices))
        like = hardware.devices[place]
        devices.append(replace(like, name=f"{like.kind}:{k}", host=f"{like.host}+{lap}" if lap else like.host))
        hosts[devices[-1].host] = hardware.host(place)
    return replace(hardware, devices=tuple(devices), hosts=hosts)


def _check_room(plan: Plan, cluster: Cluster) -> None:
    """A model meant for a large cluster must not bring down the machine on which it is tried."""
    needed, available = sum(plan.estimate.memory.values()), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if cluster._kind in ("local", "inline") and needed > available / 2:
        raise PlacementError(f"it needs {format_bytes(needed)}, over half of this machine's {format_bytes(available)}")
