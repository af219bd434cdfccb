"""What a scaling test found, as a table, JSON and a chart."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sparcel.graph.errors import printable
from sparcel.partition.quantities import format_bytes, format_seconds
from sparcel.scaling.chart import Series, chart

VERSION = 1


@dataclass(frozen=True)
class Row:
    """One device count. Where there is no plan for it, `problem` says why and the figures are None."""

    mode: str  # "strong" or "weak"
    kind: str  # "measured" or "simulated"
    devices: int
    batch_size: int
    step_seconds: float | None = None
    examples_per_second: float | None = None
    efficiency: float | None = None
    bytes_sent: int | None = None  # in a step, by the device that sends most
    peak_memory: int | None = None  # of the fullest device, by the plan
    bottleneck: str | None = None
    difference: float | None = None  # of the outputs from one device's, relative to their size
    problem: str | None = None


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "devices": ("devices", str),
    "kind": ("", str),
    "batch_size": ("batch", "{:,}".format),
    "step_seconds": ("step", format_seconds),
    "examples_per_second": ("examples/s", "{:,.0f}".format),
    "efficiency": ("efficiency", "{:.0%}".format),
    "bytes_sent": ("sent/device", format_bytes),
    "peak_memory": ("memory", format_bytes),
    "difference": ("difference", "{:.1g}".format),
}
_TITLES = {"strong": "Strong scaling: one batch size", "weak": "Weak scaling: the batch grows with the devices"}


@dataclass(frozen=True, repr=False)
class Scaling:
    """`str` gives the table, and a notebook shows the chart."""

    rows: Sequence[Row]

    def to_json(self) -> str:
        """The rows, under a format version."""
        return json.dumps({"sparcel": "scaling", "version": VERSION, "rows": [*map(asdict, self.rows)]}, indent=2)

    def to_svg(self, path: str | os.PathLike[str]) -> None:
        """Write the chart of throughput against devices."""
        Path(path).write_text(self._repr_svg_(), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n\n".join(f"{_TITLES[mode]}\n{_table(rows)}" for mode, rows in self._by("mode", self.rows).items())

    def _repr_svg_(self) -> str:
        def series(rows: Sequence[Row]) -> Series:
            return [
                (row.devices, row.examples_per_second, row.efficiency or 0) for row in rows if row.examples_per_second
            ]

        return chart(
            {
                _TITLES[mode]: {kind: series(some) for kind, some in self._by("kind", rows).items()}
                for mode, rows in self._by("mode", self.rows).items()
            }
        )

    @staticmethod
    def _by(field: str, rows: Sequence[Row]) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in rows:
            groups.setdefault(getattr(row, field), []).append(row)
        return groups


def _table(rows: Sequence[Row]) -> str:
    """Plain lines that never wrap, so that a log or a pipe gets whole rows."""
    cells = [[heading for heading, _ in _COLUMNS.values()]]
    for row in rows:
        values = [(getattr(row, field), show) for field, (_, show) in _COLUMNS.items()]
        cells.append(["-" if value is None else show(value) for value, show in values])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    remarks = ["bottleneck", *(row.bottleneck or f"no plan: {row.problem}".splitlines()[0] for row in rows)]
    lines = ["  ".join([*map(str.rjust, line, widths), remark]) for line, remark in zip(cells, remarks, strict=True)]
    if cut := [row for row in rows if "\n" in (row.problem or "")]:  # their remedies are much alike, so one is enough
        lines += ["", f"On {cut[-1].devices} device(s), {cut[-1].problem}"]
    return printable("\n".join(lines))
