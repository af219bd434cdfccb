"""The primitive ops. Importing a module here declares its ops in the registry."""

from sparcel.graph.ops import (  # noqa: F401
    contraction,
    control,
    dataflow,
    elementwise,
    exchange,
    imported,
    lookup,
    movement,
    ordering,
    random,
    reduction,
    sources,
    update,
)
