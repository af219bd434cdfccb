"""TensorFlow's ops, written in NumPy. Importing a module here adds its rules."""

from sparcel.graph.tensorflow.rules import (  # noqa: F401
    arithmetic,
    candidates,
    control,
    convolution,
    images,
    indexing,
    lists,
    matrices,
    networks,
    random,
    reductions,
    segments,
    shapes,
    sparse_tensors,
    stateless,
    updates,
)
from sparcel.graph.tensorflow.rules.table import RULES as RULES
