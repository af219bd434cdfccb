"""The arguments and options that several commands share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from sparcel.graph.errors import PlacementError
from sparcel.partition.devices import MAX_DEVICES, parse_bytes
from sparcel.partition.strategy import Strategy


class Goal(StrEnum):
    latency = "latency"
    throughput = "throughput"


class Mode(StrEnum):
    strong = "strong"
    weak = "weak"


def _writable(path: Path | None) -> Path | None:
    """Checked before the work, so that a slip in a name does not waste it."""
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {str(path.parent)!r}")
    return path


def output(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="FILE", dir_okay=False, readable=False, callback=_writable, help=help)


def check_apart(outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None]) -> None:
    """No output may replace an input or another output. Both are by option."""
    taken = {option: path for option, path in inputs.items() if path}
    for option, path in outputs.items():
        if path:
            if other := next((name for name in taken if same_file(path, taken[name])), None):
                raise typer.BadParameter(f"{str(path)!r} is the same file as {other}", param_hint=option)
            taken[option] = path


def same_file(a: Path, b: Path) -> bool:
    """Whether writing one replaces the other. A device such as /dev/null has nothing to lose."""
    if a.exists() and b.exists():
        return a.is_file() and a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def _size(text: str) -> int | None:
    try:
        return parse_bytes(text)
    except PlacementError as error:
        raise typer.BadParameter(str(error)) from None


def _of_strategy(*names: str, **details: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Strategy", **details)


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A Sparcel, ONNX or TensorFlow file, or FILE.py:FUNCTION (by default, model)."
    ),
]
Inputs = Annotated[Path | None, typer.Option(metavar="FILE", help="An .npz file with an array for each input.")]
Fetches = Annotated[
    list[str] | None, typer.Option("--fetch", metavar="NAME", help="A graph's value to compute. May be repeated.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, the data is one batch.")]
Devices = Annotated[int | None, typer.Option(min=1, max=MAX_DEVICES, metavar="N", help="How many devices.")]
Memory = Annotated[int | None, typer.Option(parser=_size, metavar="SIZE", help="Each device's limit, such as 2GiB.")]
Description = Annotated[Path | None, typer.Option("--cluster", metavar="FILE", help="A cluster description.")]
Inline = Annotated[bool, typer.Option("--inline", help="Use threads of this process in place of Ray actors.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
Replicas = Annotated[int | None, _of_strategy(min=1, metavar="N", help="Copies of the step that share a batch.")]
Microbatches = Annotated[int | None, _of_strategy(min=1, metavar="N", help="Pieces of each replica's share.")]
Layouts = Annotated[
    list[str] | None,
    _of_strategy("--layout", metavar="PATTERN=LAYOUT", help="single, mirrored or rows. May be repeated."),
]
Objective = Annotated[Goal | None, _of_strategy(help="What placement aims for.")]


def strategy_with(
    base: Strategy, replicas: int | None, microbatches: int | None, layouts: Sequence[str] | None, goal: Goal | None
) -> Strategy:
    """The model's own strategy, under what the options say."""
    patterns = pairs(layouts, "--layout", "PATTERN=LAYOUT")
    patterns |= {pattern: layout for pattern, layout in (base.layouts or {}).items() if pattern not in patterns}
    given: dict[str, Any] = {"replicas": replicas, "microbatches": microbatches, "layouts": patterns}
    given["objective"] = goal and goal.value
    try:
        return replace(base, **{name: value for name, value in given.items() if value})
    except PlacementError as error:
        raise typer.BadParameter(str(error)) from None


def pairs(texts: Sequence[str] | None, option: str, form: str) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text:
            raise typer.BadParameter(f"{text!r} is not of the form {form}", param_hint=option)
    return {name: value for name, _, value in (text.rpartition("=") for text in texts or ())}


def numbers(text: str, option: str) -> list[int]:
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if not all(part.isdecimal() and len(part) < 19 for part in parts):
        raise typer.BadParameter(f"{text!r} is not a list of whole numbers, such as 1,2,4", param_hint=option)
    return [int(part) for part in parts]
