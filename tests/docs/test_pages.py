"""What holds for every page: its samples run, and its links lead somewhere."""

import re

import pytest
import yaml

from tests.support.pages import NEEDS_MCP_2, PAGES, ROOT, Page

# Other tests in this folder run the files that these pages have the reader save.
SAVE_FILES = {"docs/frameworks.md", "docs/recipes.md"}


@pytest.mark.parametrize("name", PAGES)
def test_samples_run(read, name):
    if name == "docs/recipes.md":
        pytest.importorskip("mcp.server.mcpserver", reason=NEEDS_MCP_2)
    read(name)
    assert any(sample.file for sample in Page(name).samples) == (name in SAVE_FILES)


def anchors(page):
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in page.headings]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = Page(name)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.text):
        target = (page.path.parent / file).resolve() if file else page.path
        assert target.exists()
        assert not anchor or anchor in anchors(Page(target))


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [name for name in PAGES[1:] if f"({name})" not in readme] == []


def test_the_site_lists_every_page():
    sections = yaml.safe_load((ROOT / "mkdocs.yml").read_text("utf-8"))["nav"]
    listed = [f"docs/{page}" for each in sections for pages in each.values() for page in pages]
    assert sorted(listed) == PAGES[1:]
