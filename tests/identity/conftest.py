import contextlib

import pytest

from tests.identity.stacks import STACKS, Stack


@pytest.fixture(params=STACKS)
def stack(request):
    """`stack(limiter, view)` serves under ASGI, WSGI, and Django on each."""
    with contextlib.ExitStack() as exits:
        yield lambda limiter, *view: Stack(request.param, limiter, exits, *view)
