"""NumPy's functions, written in terms of the primitive ops. Importing a module here registers its own."""

from sparcel.graph.dispatch import (  # noqa: F401
    arithmetic,
    indexing,
    joining,
    matrices,
    methods,
    products,
    reductions,
    sequences,
    shapes,
    sorting,
    writing,
)
