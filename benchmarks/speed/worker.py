"""The app that uvicorn runs for each contender: "/" is the contender, and the rest commands it."""

import json
import os
import traceback

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from .setups import Setup
from .trial import Trial

_trial = Trial(Setup(**json.loads(os.environ["BENCHMARK_SETUP"])))
_contender = _trial.contender.app
_COMMANDS = {
    "/warm_up": _trial.warm_up,
    "/run_limited": _trial.run_limited,
    "/run_bare": _trial.run_bare,
    "/audit": _trial.audit,
}


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"] == "/":
        await _contender(scope, receive, send)
        return
    arguments = await Request(scope, receive).json()
    try:
        response = JSONResponse(await _COMMANDS[scope["path"]](*arguments))
    except Exception:
        response = JSONResponse(traceback.format_exc(), 500)
    await response(scope, receive, send)
