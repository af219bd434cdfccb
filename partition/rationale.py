"""What the planner weighed, kept with the plan as plain values so that the plan can explain itself."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparcel.partition.candidates import LARGEST_MIRRORED
from sparcel.partition.families import Family
from sparcel.partition.quantities import counted, format_bytes
from sparcel.partition.sketch import Sketch
from sparcel.partition.strategy import LAYOUTS, Candidate, Home, Inherited, Strategy

TOO_LARGE = "too many nodes"


class Option(NamedTuple):
    """A candidate that was not taken."""

    summary: str
    seconds: float
    status: str  # "simulated", "rough", "does not fit" or TOO_LARGE


class Choice(NamedTuple):
    """`costs` has, for each layout, the bytes on a device that holds it and, for a table, its seconds a step."""

    why: str
    costs: Mapping[str, tuple[float, float | None]]


class Rationale(NamedTuple):
    why: str
    reasons: Mapping[str, str]  # by node
    choices: Mapping[str, Choice]  # by variable
    options: Sequence[Option]


def summary(candidate: Candidate, sketch: Sketch) -> str:
    parts = [counted(candidate.replicas, "replica")]
    for noun, is_table in (("table", True), ("other variable", False)):
        mine = (f for f in sketch.families if bool(f.lookups) == is_table and any(v.shape for v in f.values))
        layouts = Counter(candidate.layouts[family.nodes[0].name] for family in mine)
        parts += [f"{counted(count, noun)} {layout.replace('rows', 'by rows')}" for layout, count in layouts.items()]
    return ", ".join(parts) + f", on {candidate.devices} devices" * (candidate.devices < sketch.devices)


def variable_choices(
    sketch: Sketch, candidate: Candidate, strategy: Strategy, homes: Mapping[str, Home]
) -> dict[str, Choice]:
    asked = "the checkpoint has it so" if isinstance(strategy, Inherited) else "the strategy asks for that"
    choices: dict[str, Choice] = {}
    for family in sketch.families:
        costs = {
            layout: (
                sketch.family_bytes(family, layout, candidate),
                sketch.table_seconds(family, layout, candidate) if family.lookups else None,
            )
            for layout in LAYOUTS
        }
        has_home = any(node.name in homes for node in family.nodes)
        fixed = "an earlier step put it so, and variables do not move" if has_home else asked
        choice = Choice(fixed if family.fixed else _why(family, candidate), costs)
        choices |= {node.name: choice for node in family.nodes}
    return choices


def _why(family: Family, candidate: Candidate) -> str:
    layout = candidate.layouts[family.nodes[0].name]
    if candidate.devices == 1:
        return "there is only one device"
    if layout == "rows" and family.nbytes > LARGEST_MIRRORED:
        return f"it is a table of {format_bytes(family.nbytes)} with its slots, too large to copy"
    if layout == "single" and candidate.replicas == 1:
        return "the batch is not split, so one copy is enough"
    if layout == "mirrored" and not family.lookups:
        return "every replica reads all of it"
    return {
        "rows": "it is a table, and each device then updates only its own share of the rows",
        "mirrored": "it is a small table, and each replica then looks its rows up without asking another",
        "single": "keeping it whole on one device was faster, or was needed to fit or to meet a pin",
    }[layout]
