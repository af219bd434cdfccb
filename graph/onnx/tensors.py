"""ONNX's element types, tensors and declared types as NumPy's."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from sparcel.graph.types import DTYPES, Type

_RENAMED = {"float32": "FLOAT", "float64": "DOUBLE"}
CODES = {dtype: TensorProto.DataType.Value(_RENAMED.get(name, name.upper())) for name, dtype in DTYPES.items()}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


class Unsupported(ValueError):
    """Valid ONNX that Sparcel cannot run."""


def dtype_of(code: Any) -> np.dtype:
    code = TensorProto.DataType.Value(code) if isinstance(code, str) else code
    if code not in _DTYPES:
        raise Unsupported(f"the element type {TensorProto.DataType.Name(code).lower()}")
    return _DTYPES[code]


def declared_type(proto: Any) -> Type:
    """What a TypeProto says, with None for what it leaves open."""
    kind = proto.WhichOneof("value")
    if kind not in ("tensor_type", None):
        raise Unsupported(f"{kind.removesuffix('_type').replace('_', ' ')}s as inputs or outputs")
    tensor = proto.tensor_type
    sizes = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor.shape.dim)
    shape: Any = sizes if tensor.HasField("shape") else None
    dtype: Any = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return Type(shape, dtype)


def array_of(tensor: Any, model: Path | None) -> np.ndarray:
    """`model` is the file beside which external data lie."""
    dtype = dtype_of(tensor.data_type)
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"tensor {tensor.name!r} has a negative size")
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file, count = _beside(model, entries.get("location", "")), math.prod(tensor.dims)
    offset, size = int(entries.get("offset", 0)), count * dtype.itemsize
    if int(entries.get("length", size)) != size or not 0 <= offset <= file.stat().st_size - size:
        raise ValueError(f"{file.name!r} does not hold the {size} bytes of tensor {tensor.name!r}")
    return np.fromfile(file, dtype, count, offset=offset).reshape(tuple(tensor.dims))


def _beside(model: Path | None, location: str) -> Path:
    # A download cache links the model and its data into one other folder, so that one counts as the model's too.
    folders = [model.parent.resolve(), model.resolve().parent] if model else []
    file = (folders[0] / location).resolve() if folders else Path()
    if not any(file.is_relative_to(folder) for folder in folders):
        raise ValueError(f"its external data {location!r} lie outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its external data file {location!r} is missing")
    return file
