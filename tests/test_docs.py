"""The manual's code runs, its links lead somewhere, and it names the whole API."""

import re
from pathlib import Path

import pytest

import jaxrkhs as rk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "notebooks/README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def name(page):
    return page.relative_to(ROOT).as_posix()


def run(page):
    """Runs a page's blocks in one namespace, with the page's own line numbers in tracebacks."""
    text, namespace = read(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(above + block[1], str(page), "exec"), namespace)
    return namespace


def test_the_readme_reaches_the_closed_form():
    names = run(ROOT / "README.md")
    exact = names["exact"].function
    assert rk.norm(names["descended"].function - exact) < 1e-3 * rk.norm(exact)


@pytest.mark.parametrize("page", [p for p in PAGES[1:] if BLOCK.search(read(p))], ids=name)
def test_the_examples_pass_their_own_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", BLOCK.sub("", read(page))):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(path).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_api_page_names_everything_public():
    named = re.findall(r"`(\w+)[(`]", read(ROOT / "docs/api.md"))
    assert set(rk.__all__) <= set(named)
