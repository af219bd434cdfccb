"""Named arrays in `.npz` files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sparcel.graph.errors import FormatError


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise FormatError(f"{str(path)!r} is not an .npz file; write one with np.savez(path, name=array)")
        try:
            with zipfile.ZipFile(file) as archive:
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                    for name in archive.namelist()
                }
        except Exception as error:  # zipfile, its codecs and NumPy's header parser each raise their own
            raise FormatError(f"{str(path)!r} is damaged, or holds more than arrays of numbers: {error}") from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Unlike `np.savez`, this takes any names, and adds nothing to the path."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
