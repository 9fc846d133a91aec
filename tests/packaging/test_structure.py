"""Rules of the source that no linter checks."""

import ast

from asgi_ratelimit.core.algorithms import ALGORITHMS
from tests.support.pages import ROOT

SOURCES = sorted((ROOT / "asgi_ratelimit").rglob("*.py"))


def test_no_module_imports_a_private_name():
    """Ruff's SLF covers attributes, and nothing covers imports within one package."""
    private = [
        f"{path.name}: {name.name}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
        if name.name.startswith("_")
    ]
    assert len(SOURCES) > 100
    assert private == []


def test_each_lua_file_has_a_letter_of_its_own():
    pairs = {(each.lua_code, each.lua_name) for each in ALGORITHMS.values()}
    assert len(pairs) == len(dict(pairs))
