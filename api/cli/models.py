"""From a command's MODEL and `--inputs` to something to run, and its data."""

import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from sparcel.cli.arrays import read_arrays
from sparcel.files import load
from sparcel.graph.errors import FormatError, SparcelError, TraceError, at, printable
from sparcel.graph.feeds import RANDOM_KEY, check_lengths, feed_name
from sparcel.graph.ir import Graph

_ASSUMED_SIZE = 32
_log = logging.getLogger(__name__)


def model_file(spec: str) -> tuple[Path, str | None]:
    """MODEL's file and, if that is Python, the function's name."""
    if spec.endswith(".py"):
        return Path(spec), "model"
    path, _, function = spec.rpartition(":")
    return (Path(path), function) if path.endswith(".py") else (Path(spec), None)


def open_model(spec: str, inputs: Path | None, shapes: Mapping[str, Sequence[int]] | None = None) -> tuple[Any, Any]:
    """The model and its data, which is None if neither the model nor `inputs` gives any."""
    arrays = read_arrays(inputs) if inputs else None
    path, function = model_file(spec)
    if function is not None:
        if shapes:
            raise SparcelError("--shape is for graph files; a Python model's shapes are those of its data")
        model, data = _python_model(path, function, arrays)
    else:
        model, data = load(spec, shapes), arrays
    return model, _named_as_inputs(model, arrays) if isinstance(model, Graph) and arrays else data


def assumed_shapes(graph: Graph, batch_size: int | None) -> dict[str, list[int]]:
    """A shape for each input that has open sizes, so that a graph can be planned without data."""
    shapes = {}
    for value in graph.inputs:
        if value.shape and None in value.shape and "lengths" not in value.node.attrs:
            guesses = [batch_size or _ASSUMED_SIZE] + [_ASSUMED_SIZE] * (len(value.shape) - 1)
            shapes[value.name] = [guess if n is None else n for n, guess in zip(value.shape, guesses, strict=True)]
            option = f"--shape {value.name}={','.join(map(str, shapes[value.name]))}"
            _log.warning("the graph leaves sizes open; assuming %s", printable(option))
    return shapes


def _named_as_inputs(graph: Graph, arrays: Mapping[str, Any]) -> dict[str, Any]:
    names = {feed_name(value.node) for value in graph.inputs}
    arrays = {name if name in names else name.removesuffix(":0"): array for name, array in arrays.items()}
    for value in graph.inputs:
        check_lengths(value.node, arrays)
    _warn_of_unused(arrays, names, f"the graph's inputs are {sorted(names - {RANDOM_KEY})}")
    return {name: array for name, array in arrays.items() if name in names}


def _warn_of_unused(arrays: Mapping[str, Any], names: Container[str], why: str) -> None:
    if unused := [name for name in arrays if name not in names]:
        _log.warning("ignoring %s: %s", unused, why)


def _python_model(path: Path, name: str, arrays: Mapping[str, Any] | None) -> tuple[Any, Any]:
    function = _function(path, name)
    parameters = inspect.signature(function).parameters
    needed = [
        p.name for p in parameters.values() if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if needed:  # a forward pass, which is itself the model
        if missing := [wanted for wanted in needed if wanted not in (arrays or {})]:
            raise TraceError(
                f"{name}() takes {', '.join(missing)}: give --inputs with arrays of those names, "
                "or name a function without arguments that returns (model, data)"
            )
        _warn_of_unused(arrays or {}, parameters, f"the parameters of {printable(name)}() are {list(parameters)}")
        return lambda batch: function(**batch), {key: x for key, x in (arrays or {}).items() if key in parameters}
    with _users_code(path):
        built = function()
    if built is None or (isinstance(built, tuple) and len(built) != 2):
        raise TraceError(f"{name}() must return a model and its data, such as (sp.Trainer(...), arrays)")
    model, data = built if isinstance(built, tuple) else (built, None)
    return model, data if arrays is None else arrays


def _function(path: Path, name: str) -> Callable[..., Any]:
    """The file runs as a script would, but not as `__main__`."""
    if not path.is_file():
        raise FormatError(f"there is no file {str(path)!r}")
    spec = spec_from_file_location("__sparcel_model__", path.absolute())
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    sys.argv = [str(path)]
    with _users_code(path):
        spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        own = [key for key, f in vars(module).items() if inspect.isfunction(f) and f.__module__ == spec.name]
        raise FormatError(f"{str(path)!r} has no function {name!r}; name one as {path}:FUNCTION. It has {own}")
    return getattr(module, name)


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside is told in one line, with the place in the user's file."""
    try:
        yield
    except SparcelError:
        raise
    except (Exception, SystemExit) as error:
        raise _fault(error, _users_line(error, path)) from error


@contextmanager
def users_callbacks(spec: str) -> Iterator[None]:
    """Likewise for the user's code that Sparcel calls later, such as a data function or a schedule."""
    path, function = model_file(spec)
    try:
        yield
    except SparcelError:
        raise
    except Exception as error:
        if function is not None and (line := _users_line(error, path)):
            raise _fault(error, line) from error
        raise


def _users_line(error: BaseException, path: Path) -> str | None:
    """The innermost in the model's file or in one beside it."""
    places = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    lines = [f"{path.with_name(file.name)}:{line}" for file, line in places if file.parent == path.absolute().parent]
    return lines[-1] if lines else None


def _fault(error: BaseException, line: str | None) -> TraceError:
    return TraceError(f"{type(error).__name__}: {error}{at(line)}")
