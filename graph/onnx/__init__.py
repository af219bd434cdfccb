"""ONNX models: `read` turns a file into a graph of Imported nodes, and `lower` runs those as NumPy."""

from sparcel.graph.onnx import (  # noqa: F401 (they fill the table of ops)
    arithmetic,
    contrib,
    control,
    convolution,
    indexing,
    layers,
    quantization,
    recurrent,
    reductions,
    resampling,
    selection,
    shapes,
    spectra,
)
from sparcel.graph.onnx.lowering import lower as lower
from sparcel.graph.onnx.reader import read as read
from sparcel.graph.onnx.tuning import cautions as cautions, tuned as tuned
