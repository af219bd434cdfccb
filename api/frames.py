"""pandas and Polars frames and Arrow tables as dicts of arrays. They are known by their methods, not imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparcel.graph import tree
from sparcel.graph.errors import StepError, TraceError
from sparcel.graph.ragged import Ragged, from_values, is_missing


def as_arrays(data: Any) -> Any:
    """The tree with a dict in place of each frame, and an array or a Ragged in place of each column."""
    if type(data) is np.ndarray or (type(data) is dict and {*map(type, data.values())} == {np.ndarray}):
        return data  # the usual batch, which comes at every step
    return tree.map_paths(_converted, data)


def _converted(path: str, leaf: Any) -> Any:
    if isinstance(leaf, (np.ndarray, Ragged)):
        return leaf
    if hasattr(type(leaf), "collect_schema") and hasattr(type(leaf), "collect"):
        leaf = leaf.collect()  # a lazy Polars frame
    if columns := columns_of(leaf):
        return {name: _converted(tree.join(path, name), column) for name, column in columns.items()}
    if not hasattr(leaf, "to_numpy"):
        return leaf
    array = column_array(leaf, path)
    if isinstance(array, np.ndarray) and array.dtype.kind in "biu":  # which could not hold a missing value
        return array
    if isinstance(array, np.ndarray) and not _holds_floats(leaf) and (missing := _missing(leaf)):
        raise TraceError(f"the column {path!r} has {missing} missing value(s); drop those rows, or fill them")
    for values in tree.flatten(array).values():
        if (values.values if isinstance(values, Ragged) else values).dtype.kind not in "biuf":
            raise TraceError(
                f"the column {path!r} does not hold numbers; leave it out, or turn its ids into rows with "
                "sparcel.data.Vocabulary or sparcel.data.hash_ids"
            )
    return array


def columns_of(frame: Any) -> Mapping[Any, Any]:
    """Nothing, for what is not a frame."""
    if not hasattr(type(frame), "columns"):
        return {}
    names = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    if len(set(names)) < len(names):
        raise TraceError(f"two columns are named {max(names, key=names.count)!r}; rename one")
    return {name: frame[name] for name in names}


def column_array(column: Any, name: str) -> Any:
    """An array; a matrix for lists of a fixed size, a Ragged for other lists, and a dict for an Arrow struct."""
    try:
        if type(column).__module__.startswith("polars") and column.dtype.is_nested():
            column = column.to_arrow()
        if hasattr(column, "nbytes") and hasattr(column, "type") and hasattr(column, "null_count"):
            return _from_arrow(column.combine_chunks() if hasattr(column, "chunks") else column, name)
        return _from_objects(column.to_numpy())
    except StepError as error:
        raise TraceError(f"the column {name!r} cannot be read: {error}") from None


def _from_arrow(column: Any, name: str) -> Any:
    if hasattr(column, "to_numpy_ndarray"):  # a tensor
        return column.to_numpy_ndarray()
    if hasattr(column, "dictionary_decode"):
        return _from_arrow(column.dictionary_decode(), name)
    if hasattr(column.type, "list_size"):
        if column.null_count:
            raise StepError(f"{column.null_count} of its rows are missing")
        values = _from_arrow(column.flatten(), name)
        return values.reshape(len(column), column.type.list_size, *values.shape[1:])
    if hasattr(column, "value_lengths"):
        return Ragged.from_arrow(column)
    if hasattr(column, "field") and hasattr(column, "flatten"):
        parts = zip(column.type, column.flatten(), strict=True)
        return {field.name: _from_arrow(part, tree.join(name, field.name)) for field, part in parts}
    if hasattr(column.type, "scale"):  # decimals
        column = column.cast("float64")
    return column.to_numpy(zero_copy_only=False)


def _from_objects(array: np.ndarray) -> Any:
    if array.dtype != object:
        return array
    if isinstance(next((value for value in array if not is_missing(value)), None), (list, tuple, np.ndarray)):
        return Ragged.from_lists(array)
    first = next((value for value in array if value is not None), None)
    return from_values(array.tolist()) if isinstance(first, (int, float, np.number, np.bool_)) else array


def _missing(column: Any) -> int:
    count = column.isna().sum() if hasattr(column, "isna") else getattr(column, "null_count", 0)
    return int(count() if callable(count) else count)


def _holds_floats(column: Any) -> bool:
    """Then a missing value is NaN, as it would be in an array. Any other column would change its type."""
    kind = str(column.dtype if hasattr(column, "dtype") else column.type).lower()
    return "float" in kind or "double" in kind
