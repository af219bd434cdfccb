"""The manual's lists of what is supported, made from the registries. Run this file to write them."""

import re
from pathlib import Path

import sparcel  # noqa: F401 (which fills the registries)
from sparcel.graph.tensorflow.rules import RULES
from sparcel.graph.tracer import FUNCTIONS, METHODS, UFUNCS

DOCS = Path(__file__).parent.parent / "docs"


def quoted(names):
    return " ".join(f"`{name}`" for name in sorted(names) if name[0] != "_")


def numpy_table():
    functions = {f"{f.__module__}.{f.__name__}".removeprefix("numpy.") for f in FUNCTIONS}
    kinds = {"functions": functions, "ufuncs": UFUNCS, "methods and attributes": METHODS}
    return "\n".join(["| kind | names |", "|---|---|", *(f"| {kind} | {quoted(kinds[kind])} |" for kind in kinds)])


LISTINGS = {DOCS / "numpy.md": numpy_table, DOCS / "tensorflow.md": lambda: quoted(RULES)}


def refreshed(page):
    return re.sub(r"(?<=<!-- listing -->\n).*(?=<!-- end)", f"{LISTINGS[page]()}\n", page.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    for page in LISTINGS:
        page.write_text(refreshed(page))
