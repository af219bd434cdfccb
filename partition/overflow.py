"""Whether a plan fits its devices' memory, and what to say when none does."""

import math
from collections.abc import Iterator, Sequence

from sparcel.graph.errors import at, printable
from sparcel.partition.devices import Device
from sparcel.partition.estimate import Forecast
from sparcel.partition.footprint import Footprint
from sparcel.partition.quantities import format_bytes
from sparcel.partition.strategy import Strategy

_KINDS = {"variables": "variable", "slots": "optimiser slot", "constants": "constant", "values": "value"}


def overflow(forecast: Forecast) -> float:
    """The fullest device's need, as a share of its memory."""
    if all(device.memory is None for device in forecast.hardware.devices):
        return 0
    device, footprint = _fullest(forecast)
    return footprint.total / (device.memory or math.inf)


def _fullest(forecast: Forecast) -> tuple[Device, Footprint]:
    pairs = zip(forecast.hardware.devices, forecast.footprints, strict=True)
    return max(pairs, key=lambda pair: pair[1].total / (pair[0].memory or math.inf))


def does_not_fit(forecast: Forecast, strategy: Strategy, notes: Sequence[str]) -> str:
    device, footprint = _fullest(forecast)
    needed, available = footprint.total, device.memory or 0
    parts = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in footprint.parts.items() if size)
    lines = [
        f"the step does not fit: in the plan that comes closest, {device.name} needs {format_bytes(needed)} "
        f"({needed} bytes) and has {format_bytes(available)} ({available} bytes).",
        f"That is {parts}. The largest are:",
    ]
    for size, kind, name, source in footprint.largest:
        if size * 100 > needed:
            lines.append(f"  {format_bytes(size):>10}  {_KINDS.get(kind, 'buffer for')} {name!r}{at(source)}")
    lines += [f"Note: {note}." for note in notes[:3]]
    lines += ["To make it fit:", *(f"  - {remedy}" for remedy in _remedies(forecast, device, footprint, strategy))]
    return printable("\n".join(lines))


def _remedies(forecast: Forecast, device: Device, footprint: Footprint, strategy: Strategy) -> Iterator[str]:
    parts, excess = footprint.parts, footprint.total - (device.memory or 0)
    graph = forecast.subgraphs[forecast.hardware.devices.index(device)]
    yield f"give each device at least {format_bytes(footprint.total * 1.05)} of memory"
    pinned = next((node for node in graph.nodes if node.device), None)
    if pinned:
        yield f"drop the pins to {device.name}, such as that of {pinned.name!r}{at(pinned.source)}"
    if strategy.layouts or strategy.replicas:
        yield "leave the replicas and layouts to the planner"
    sharded = sum(forecast.costs.sizes.nbytes(node.outputs[0]) for node in graph.nodes if "shard" in node.attrs)
    if sharded > excess:
        yield f"use at least {math.ceil(len(forecast.subgraphs) * sharded / (sharded - excess))} devices"
    elif not pinned:
        yield "use more devices; a variable is divided among them only if it is looked up, or given the layout 'rows'"
    if parts["slots"] > excess:
        yield "choose an optimiser with smaller slots, such as RowwiseAdagrad or SGD"
    if parts["values"] + parts["buffers"] > excess:
        yield "use a smaller batch, or Strategy(microbatches=...)"
