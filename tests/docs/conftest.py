import logging
import sys
from types import ModuleType

import pytest

from tests.support.pages import Page


@pytest.fixture
def read(tmp_path, monkeypatch):
    """`read(name, upto, since)` runs a page's samples, as `Page.run` does, in a new folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RATELIMIT_STORE", "memory://")
    # Strawberry looks up the module in which a class was defined.
    monkeypatch.setitem(sys.modules, "sample", ModuleType("sample"))
    logger, handlers = logging.getLogger("asgi_ratelimit"), logging.root.handlers[:]
    level = logger.level
    yield lambda name, upto=None, since=None: Page(name).run(upto, since)
    logger.setLevel(level)
    logging.root.handlers[:] = handlers
