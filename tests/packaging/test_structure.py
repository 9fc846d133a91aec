"""Rules of the source that no linter checks."""

import ast
import tomllib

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


def test_no_compiled_module_waits_while_it_handles_an_exception():
    """mypyc keeps that exception on the thread, where another task would find it and raise it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    listed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["mypyc"]["include"]
    places = [ROOT / each.strip("/") for each in listed]
    assert all(place.exists() for place in places)
    waits = []
    for path in (x for x in SOURCES if x in places or x.parent in places):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.AsyncWith):
                waits.append(f"{path.name}:{node.lineno}")
            elif isinstance(node, ast.Try):
                waits += [
                    f"{path.name}:{inner.lineno}"
                    for block in (*node.handlers, *node.finalbody)
                    for inner in ast.walk(block)
                    if isinstance(inner, ast.Await | ast.Yield | ast.YieldFrom)
                ]
    assert waits == []


def test_each_lua_file_has_a_letter_of_its_own():
    pairs = {(each.lua_code, each.lua_name) for each in ALGORITHMS.values()}
    assert len(pairs) == len(dict(pairs))
