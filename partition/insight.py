"""What reports ask of a plan. The text is not escaped."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sparcel.partition.plan import Plan
from sparcel.partition.quantities import counted, format_bytes, format_seconds
from sparcel.partition.rationale import TOO_LARGE
from sparcel.partition.simulator import Span

_MUCH = 0.3  # of a step
_EXCHANGE = ("Send", "Recv", "Feed", "Report")


def timeline(plan: Plan) -> dict[str, Sequence[Span]]:
    """Each device's step, in order; the gaps are waits. A loop's nodes stand once, for all its rounds."""
    return dict(zip(plan.subgraphs, plan._forecast.simulation.spans, strict=True))


def traffic(plan: Plan) -> dict[tuple[str, str], int]:
    """Bytes a step, by source and target."""
    names, found = list(plan.subgraphs), defaultdict[tuple[str, str], int](int)
    for source, target, size in plan._forecast.simulation.messages.values():
        found[names[source], names[target]] += size
    return dict(found)


def message_bytes(plan: Plan) -> dict[int, int]:
    """Bytes a step, by the key of each Send."""
    return {key: size for key, (_, _, size) in plan._forecast.simulation.messages.items()}


def memory_parts(plan: Plan) -> dict[str, Mapping[str, int]]:
    return {name: footprint.parts for name, footprint in zip(plan.subgraphs, plan._forecast.footprints, strict=True)}


def reason(plan: Plan, name: str) -> str:
    """Why a node is on its device, as one clause."""
    if name in plan._rationale.reasons:
        return plan._rationale.reasons[name]
    if name not in plan.placement:
        return "it passes values between devices"
    if name in plan.graph and plan.graph[name].op in ("If", "While"):
        return "its predicate is decided there; every device with a part in it runs its own copy"
    return "each device that reads an input, its checked ids or a constant has its own"


def crowding(plan: Plan) -> str | None:
    """Of the first host with more devices than cores."""
    hardware = plan._hardware
    counts = Counter(device.host for device in hardware.devices)
    for k, device in enumerate(hardware.devices):
        if (cores := hardware.host(k).cores) and counts[device.host] > cores:
            return f"{counts[device.host]} devices share {counted(cores, 'core')}"
    return None


def advice(plan: Plan) -> list[str]:
    """What to change for a faster step."""
    return list(_advice(plan))


def _advice(plan: Plan) -> Iterator[str]:
    step, hardware = plan.estimate.step_seconds, plan._hardware
    used = [spans for spans in timeline(plan).values() if spans]
    computing = [sum(s.stop - s.start for s in spans if s.op not in _EXCHANGE) for spans in used]
    for option in plan._rationale.options[:1]:
        if option.status == TOO_LARGE and option.seconds < (1 - _MUCH) * step:
            yield f"a step of about {format_seconds(option.seconds)} needs Strategy(replicas=...), and longer to plan"
    if idle := len(hardware.devices) - len(used):
        yield f"{counted(idle, 'device')} of {len(hardware.devices)} would have no work; use fewer, or a larger batch"
    if crowd := crowding(plan):
        yield f"{crowd}; more devices than cores add no speed"
    elif used and max(computing) < step / 2:
        sent = f" ({format_bytes(plan.estimate.bytes_sent)} a step)" * bool(plan.estimate.bytes_sent)
        if (
            plan._candidate.replicas == 1
            and plan._candidate.pieces == 1
            and len(used) > 1
            and sum(computing) > step / 2
        ):
            yield "the devices take turns; Strategy(microbatches=...) lets them overlap"
        else:
            yield f"most of the step is messages{sent} and waiting; a larger batch gives each step more to compute"
    elif len(used) > 1 and sum(computing) / len(used) < (1 - _MUCH) * max(computing):
        busiest = [name for name, spans in timeline(plan).items() if spans][computing.index(max(computing))]
        excess = max(computing) * len(used) / sum(computing)
        yield f"{busiest} computes {excess:.1f} times as long as the average device; look at pins and layouts"
