"""The manual's code runs, its links lead somewhere, and its API page matches the package."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import listings
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
MODULES = [f"sparcel{end}" for end in ("", ".data", ".init", ".nn", ".optim", ".random", ".graph", ".partition")]


def code_of(page):
    """The page with all but its Python blanked out, so that a traceback gives the page's own line."""
    text, code = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        if block[1] == "python":
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = re.findall(r"\]\((?!\w+://)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    assert [link for link in links if is_broken(link)] == []


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose_of(PAGES[0])] == []


@pytest.mark.parametrize("page", listings.LISTINGS, ids=lambda page: page.name)
def test_a_list_of_what_is_supported_is_the_registrys(page):
    assert page.read_text() == listings.refreshed(page)


def api_section(module):
    return prose_of(ROOT / "docs/api.md").split(f"\n## `{module}`\n")[1].split("\n## ")[0]


def public(module):
    found = importlib.import_module(module)
    return {name: getattr(found, name) for name in found.__all__ if f"{module}.{name}" not in MODULES}


def members(value):
    """A class's methods and properties, without those that Python gave it."""
    own = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("sparcel")]
    names = {name for base in own for name, member in vars(base).items() if hasattr(member, "__get__")}
    return {name: getattr(value, name) for name in names if name[0] != "_"}


@pytest.mark.parametrize("module", MODULES)
def test_the_api_page_lists_each_public_name_with_its_real_parameters(module):
    section, names = api_section(module), public(module)
    first_cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    entries = {name: given for cell in first_cells for name, given in re.findall(r"`(\w+)(\(.*?\))?`", cell)}
    assert entries.keys() == names.keys()
    for name, parameters in entries.items():
        if parameters:
            shown = {node.arg for node in ast.walk(ast.parse(f"def f{parameters}: ...")) if isinstance(node, ast.arg)}
            assert shown == set(inspect.signature(names[name]).parameters), name
    page = prose_of(ROOT / "docs/api.md")
    assert [f"{name}.{m}" for name in names for m in members(names[name]) if not re.search(rf"\.{m}\b", page)] == []


@pytest.mark.parametrize("module", MODULES)
def test_editors_find_a_docstring_for_each_public_name(module):
    found = public(module)
    found |= {f"{name}.{key}": member for name, value in found.items() for key, member in members(value).items()}
    assert [name for name, value in found.items() if not inspect.getdoc(value)] == []
