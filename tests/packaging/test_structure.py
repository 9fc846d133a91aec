"""Rules of the source that no linter checks."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from itertools import pairwise

import pytest

from asgi_ratelimit.core.algorithms import ALGORITHMS
from tests.support.pages import ROOT

PACKAGE = ROOT / "asgi_ratelimit"


def imports_in(package):
    """For each module, what it imports by full dotted name, wherever the statement stands."""
    found = {}
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        names = found[".".join(parts).removesuffix(".__init__")] = []
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                names += [f"{source}.{alias.name}" for alias in node.names]
    return found


def cycles_in(package):
    """Enough cycles that every other one shares an import with one of them."""
    imports = imports_in(package)
    graph = {
        module: {name if name in imports else name.rpartition(".")[0] for name in names}
        for module, names in imports.items()
    }
    cycles = []
    while True:
        try:
            TopologicalSorter({module: sorted(graph[module]) for module in graph}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
        else:
            return cycles
        cycles.append(" -> ".join(cycle))
        for importer, imported in pairwise(cycle):
            graph[importer].remove(imported)


def test_there_is_no_import_cycle():
    cycles = cycles_in(PACKAGE)
    assert not cycles, "\n".join(cycles)


@pytest.mark.parametrize(
    "way_back",
    [
        "import shop.orders",
        "from .. import orders",
        "from shop.orders import Order",
        "if TYPE_CHECKING:\n    from ..orders import Order",
        "def pay():\n    from ..orders import Order",
    ],
)
def test_a_cycle_is_found_however_it_is_written(tmp_path, way_back):
    (cards := tmp_path / "shop" / "cards").mkdir(parents=True)
    (cards.parent / "orders.py").write_text("from .cards import pay")
    (cards / "__init__.py").write_text("from .visa import pay")
    (cards / "visa.py").write_text("import json")
    assert cycles_in(cards.parent) == []
    (cards / "visa.py").write_text(way_back)
    [cycle] = cycles_in(cards.parent)
    assert "shop.cards.visa -> shop.orders" in cycle


def test_no_module_imports_a_private_name():
    """Ruff's SLF covers attributes, and nothing covers imports within one package."""
    imports = imports_in(PACKAGE)
    assert "asgi_ratelimit.limiter.Limiter" in imports["asgi_ratelimit"]
    private = [
        f"{module}: {name}"
        for module, names in imports.items()
        for name in names
        if name.rpartition(".")[2].startswith("_")
    ]
    assert private == []


def test_each_lua_file_has_a_letter_of_its_own():
    pairs = {(each.lua_code, each.lua_name) for each in ALGORITHMS.values()}
    assert len(pairs) == len(dict(pairs))
