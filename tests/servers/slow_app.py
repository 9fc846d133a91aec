"""An app that takes a tenth of a second. POLICY in the environment is its policy, as JSON."""

import asyncio
import json
import os

import fastapi

from asgi_ratelimit import Limiter, RateLimitMiddleware

app = fastapi.FastAPI()
app.add_middleware(RateLimitMiddleware, limiter=Limiter(json.loads(os.environ["POLICY"])))


@app.get("/")
async def work():
    await asyncio.sleep(0.1)  # the work
