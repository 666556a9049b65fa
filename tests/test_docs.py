"""The manual's examples run, its links resolve, and every public name has an example."""

import importlib
import inspect
import pathlib
import re
import sys
import types

import pytest

import structops as so

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


# The recipes have a test of their own, which checks their results.
RUN = [page for page in PAGES if BLOCK.search(page.read_text()) and page.name != "recipes.md"]


@pytest.mark.parametrize(
    "page",
    [RUN[0], *(pytest.param(page, marks=pytest.mark.full(optimized=False)) for page in RUN[1:])],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch, request):
    if page.name != "README.md":  # Its loop spends more time running than compiling.
        request.getfixturevalue("quick_compile")
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if "import nnx" in block[1]:  # A new JAX can be ahead of NNX.
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(importlib.import_module(value.__name__))
        else:
            yield f"{module.__name__}.{name}", value


def test_every_public_name_has_an_example():
    assert [name for name, value in public_names(so) if ">>>" not in (value.__doc__ or "")] == []
