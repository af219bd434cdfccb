"""The `sparcel` command."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from sparcel.graph.errors import SparcelError, printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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
def demo(
    text_file: Annotated[Path | None, typer.Argument(help="By default, the standard library's own prose.")] = None,
) -> None:
    """Train word vectors on two actors."""
    from sparcel.demo import run

    run(text_file)


def main() -> None:
    """Exits with 1 for a problem in the model or its files, and 2 for one in the command line."""
    try:
        app()
    except (SparcelError, OSError) as error:
        sys.exit(f"sparcel: {printable(str(error))}")
