"""The commands. Results go to standard output; progress, and whatever a model prints, go to standard error."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from sparcel.cli import options
from sparcel.cli.arrays import write_arrays
from sparcel.cli.models import assumed_shapes, model_file, open_model, users_callbacks
from sparcel.cli.summary import plan_json
from sparcel.cluster.cluster import Cluster
from sparcel.files import load
from sparcel.graph import tree
from sparcel.graph.errors import PlacementError, SparcelError, printable, warn
from sparcel.graph.ir import Graph
from sparcel.graph.types import type_of
from sparcel.partition.description import read_description, write_description
from sparcel.partition.devices import MAX_DEVICES, uniform
from sparcel.partition.plan import Plan
from sparcel.partition.strategy import Strategy
from sparcel.scaling import sweep
from sparcel.scaling.workload import workload

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"sparcel {version('sparcel')}")
        raise typer.Exit


@app.callback()
def _options(
    show_version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Write a training step for one device in NumPy, and run it on many."""


@app.command()
def plan(
    model: options.Model,
    devices: options.Devices = None,
    cluster: options.Description = None,
    memory: options.Memory = None,
    inputs: options.Inputs = None,
    batch_size: options.BatchSize = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=8,128", help="Fix an input's open sizes. May be repeated.")
    ] = None,
    fetch: options.Fetches = None,
    json: options.Json = False,
    html: Annotated[Path | None, options.output(help="Write the report, one page that works offline.")] = None,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What Trainer.timeline measured, for the report.")
    ] = None,
    save: Annotated[Path | None, options.output(help="Write the plan, which can be a MODEL here later.")] = None,
    replicas: options.Replicas = None,
    microbatches: options.Microbatches = None,
    layout: options.Layouts = None,
    objective: options.Objective = None,
) -> None:
    """Show where a model's nodes would go and what a step would cost. Nothing is started."""
    if (devices and cluster) or (memory and not devices):
        raise typer.BadParameter("give either --devices, perhaps with --memory, or --cluster")
    if timeline and not html:
        raise typer.BadParameter("it is shown in the report, so give --html too", param_hint="--timeline")
    texts = options.pairs(shape, "--shape", "NAME=8,128")
    shapes = {name: options.numbers(text, "--shape") for name, text in texts.items()}
    source, function = model_file(model)
    resaves = save and function is None and options.same_file(save, source) and isinstance(load(source), Plan)
    options.check_apart(
        {"--html": html, "--save": None if resaves else save},  # a plan that is saved over itself loses nothing
        {"MODEL": source, "--inputs": inputs, "--cluster": cluster, "--timeline": timeline},
    )
    with _working(), users_callbacks(model):
        found, data = open_model(model, inputs, shapes)
        if isinstance(found, Plan):
            if any((devices, cluster, inputs, batch_size, fetch, replicas, microbatches, layout, objective)):
                raise typer.BadParameter("a saved plan is shown as it is, and cannot be planned again")
        else:
            if not (devices or cluster):
                raise typer.BadParameter("give --devices N or --cluster FILE")
            if isinstance(found, Graph) and data is None:
                if assumed := assumed_shapes(found, batch_size):
                    found, _ = open_model(model, None, shapes | assumed)
                elif batch_size:
                    raise typer.BadParameter("the graph's shapes are fixed", param_hint="--batch-size")
                data, batch_size = {}, None
            hardware = read_description(cluster) if cluster else uniform(devices or 1, memory)
            strategy = options.strategy_with(_own_strategy(found), replicas, microbatches, layout, objective)
            found = workload(found, _required(data), batch_size, strategy, fetch).plan(hardware)
    if html:
        found.to_html(html, timeline)
    if save:
        found.save(save)
    print(plan_json(found) if json else found)


@app.command()
def run(
    model: options.Model,
    out: Annotated[Path, options.output(help="The .npz file for the outputs.")],
    inputs: options.Inputs = None,
    devices: options.Devices = None,
    memory: options.Memory = None,
    inline: options.Inline = False,
    fetch: options.Fetches = None,
    replicas: options.Replicas = None,
    microbatches: options.Microbatches = None,
    layout: options.Layouts = None,
    objective: options.Objective = None,
) -> None:
    """Run a model once, by default on one device in this process, and save its outputs."""
    options.check_apart({"--out": out}, {"MODEL": model_file(model)[0]})  # outputs may be the next run's inputs
    with _working(), users_callbacks(model), ExitStack() as stack:
        found, data = _runnable(model, inputs)
        strategy = options.strategy_with(_own_strategy(found), replicas, microbatches, layout, objective)
        data = {} if data is None and isinstance(found, Graph) else _required(data)
        work = workload(found, data, None, strategy, fetch, kept=1)
        request = work.requests()[0]
        where: int | Cluster | None = devices
        if inline or memory:
            where = stack.enter_context(
                (Cluster.inline if inline or not devices else Cluster.local)(devices or 1, memory)
            )
        results = stack.enter_context(closing(work.start(where))).run(request)
        arrays = {name or "output": np.asarray(leaf) for name, leaf in tree.flatten(results).items()}
        if not arrays:
            warn(f"the model gave no outputs, so {str(out)!r} holds no arrays")
    write_arrays(out, arrays)
    print(printable("\n".join(f"{name}: {type_of(array)}" for name, array in arrays.items())))


@app.command()
def scale(
    model: options.Model,
    devices: Annotated[
        str, typer.Option(metavar="1,2,4", show_default="1,2,4,...,256", help="The counts to try.")
    ] = "",
    cluster: options.Description = None,
    inputs: options.Inputs = None,
    batch_size: options.BatchSize = None,
    fetch: options.Fetches = None,
    mode: Annotated[options.Mode | None, typer.Option(help="By default, both.")] = None,
    measure: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_DEVICES, metavar="N", help="Run up to N devices. By default, one for each core."),
    ] = None,
    address: Annotated[str | None, typer.Option(help="Run them on this Ray cluster. Needs --measure.")] = None,
    seconds: Annotated[float, typer.Option(min=0, metavar="S", help="How long each run is timed.")] = 1.0,
    json: options.Json = False,
    chart: Annotated[Path | None, options.output(help="Write the chart as SVG.")] = None,
    replicas: options.Replicas = None,
    microbatches: options.Microbatches = None,
    layout: options.Layouts = None,
    objective: options.Objective = None,
) -> None:
    """Measure and simulate how a model's step speeds up with more devices."""
    counts = options.numbers(devices, "--devices") or sweep.DEFAULT_COUNTS
    if not all(1 <= count <= MAX_DEVICES for count in counts):
        raise typer.BadParameter(f"counts are from 1 to {MAX_DEVICES}", param_hint="--devices")
    if address and (cluster or not measure):
        raise typer.BadParameter("it needs --measure N, and stands in place of --cluster", param_hint="--address")
    if chart and chart.suffix.lower() != ".svg":
        raise typer.BadParameter("the chart is SVG, so its name must end in .svg", param_hint="--chart")
    options.check_apart({"--chart": chart}, {"MODEL": model_file(model)[0], "--inputs": inputs, "--cluster": cluster})
    with _working(), users_callbacks(model), ExitStack() as stack:
        found, data = _runnable(model, inputs)
        target = Cluster.from_file(cluster) if cluster else None
        result = sweep.scale(
            found,
            _required(data),
            devices=counts,
            batch_size=batch_size,
            cluster=stack.enter_context(Cluster.connect(address, measure)) if address and measure else target,
            modes=[mode.value] if mode else sweep.MODES,
            measure=measure,
            seconds=seconds,
            strategy=options.strategy_with(_own_strategy(found), replicas, microbatches, layout, objective),
            fetches=fetch,
        )
    if chart:
        result.to_svg(chart)
    print(result.to_json() if json else result)
    if all(row.problem for row in result.rows):
        raise PlacementError("there is no plan for any of these device counts")


@app.command()
def calibrate(
    out: Annotated[Path, options.output(help="The cluster description to write.")] = Path("cluster.toml"),
    devices: Annotated[int, typer.Option(min=1, max=MAX_DEVICES, metavar="N", help="How many devices to start.")] = 2,
    inline: options.Inline = False,
) -> None:
    """Measure the devices and their links, and write a description for --cluster."""
    from sparcel import calibration

    with _working():
        hardware = calibration.calibrate(
            Cluster.inline(devices) if inline else devices, logging.getLogger(__name__).info
        )
    write_description(hardware, out)
    print(printable(f"Wrote {out}"))


@app.command()
def demo(
    text_file: Annotated[Path | None, typer.Argument(help="By default, the standard library's own prose.")] = None,
) -> None:
    """Train word vectors on two actors."""
    from sparcel import demo

    demo.run(text_file)


@contextmanager
def _working() -> Iterator[None]:
    logger, handler = logging.getLogger("sparcel"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("sparcel: %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with redirect_stdout(sys.stderr), _descriptor_redirected():
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _descriptor_redirected() -> Iterator[None]:
    """A subprocess writes to descriptor 1, whatever `sys.stdout` is."""
    with ExitStack() as undo:
        if sys.__stdout__ and sys.__stderr__:  # the shell may have closed either
            sys.__stdout__.flush()
            undo.callback(os.close, saved := os.dup(1))
            undo.callback(os.dup2, saved, 1)
            undo.callback(sys.__stdout__.flush)
            os.dup2(2, 1)
        yield


def _runnable(spec: str, inputs: Path | None) -> tuple[Any, Any]:
    found, data = open_model(spec, inputs)
    if isinstance(found, Plan):
        raise SparcelError(f"{spec!r} is a saved plan, which only `sparcel plan` shows; give the model that it is for")
    return found, data


def _own_strategy(model: Any) -> Strategy:
    return model._engine.strategy if hasattr(model, "_engine") else Strategy()


def _required(data: Any) -> Any:
    if data is None:
        raise SparcelError("there is no data: give --inputs FILE, or have the model's function return (model, data)")
    return data
