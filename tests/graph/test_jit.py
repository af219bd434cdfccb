"""The kernel cache, from fresh processes, as actors meet it."""

import os
import subprocess
import sys

import numba
import pytest
from filelock import FileLock

from sparcel import SparcelError
from sparcel.graph.jit import jit

KERNEL = """
from sparcel.graph.jit import jit
from kernels.helper import offset

@jit
def shifted(x):
    return x + offset()
"""
HELPER = "from sparcel.graph.jit import jit\n@jit\ndef offset():\n    return {}\n"
USE = "from kernels.kernel import shifted as f; print(f({}), sum(f.stats.cache_hits.values()))"


@pytest.fixture
def start(tmp_path):
    (tmp_path / "kernels").mkdir()
    for name, text in {"__init__": "", "kernel": KERNEL, "helper": HELPER.format(1)}.items():
        (tmp_path / "kernels" / f"{name}.py").write_text(text)
    settings = os.environ | {"SPARCEL_CACHE": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    return lambda x, first="": subprocess.Popen(
        [sys.executable, "-c", first + USE.format(x)], cwd=tmp_path, env=settings, stdout=subprocess.PIPE, text=True
    )


def said(process):
    """The result, and whether the kernel came from the cache."""
    return process.communicate()[0].split()


def test_the_cache_is_shared_and_follows_its_sources(start, tmp_path):
    assert [*map(said, [start(2), start(2.5)])] == [["3", "0"], ["3.5", "0"]]
    assert said(start(2.5)) == ["3.5", "1"]
    for entry in (tmp_path / "cache").rglob("*.nbc"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert said(start(2)) == ["3", "0"]
    (tmp_path / "kernels/helper.py").write_text(HELPER.format(7))
    assert said(start(2)) == ["9", "0"]


def test_processes_that_start_together_compile_once(start):
    assert sorted(map(said, [start(2) for _ in range(3)])) == [["3", "0"], ["3", "1"], ["3", "1"]]


def test_a_neighbour_that_keeps_the_lock_costs_a_compilation(start, tmp_path):
    assert said(start(2)) == ["3", "0"]
    (folder,) = {entry.parent for entry in (tmp_path / "cache").rglob("*.nbc")}
    with FileLock(folder / "lock"):
        assert said(start(2, "import sparcel.graph.jit as j; j._LONGEST_WAIT_SECONDS = 0.1; ")) == ["3", "0"]
    assert said(start(2)) == ["3", "1"]


def test_a_folder_that_others_can_write_is_not_used(start, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    assert said(start(2)) == ["3", "0"]
    assert not list((tmp_path / "cache").iterdir())


def test_a_disabled_compiler_is_named(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(SparcelError, match="NUMBA_DISABLE_JIT is set"):
        jit(lambda: 0)
