"""The least that PostgreSQL can do for a request: one upsert, through psycopg's pool.

It counts in one fixed window that never ends, and has no time-out and no fallback. Its style is
the size of the pool. psycopg prepares the statement after a few uses.
"""

from dataclasses import replace

from psycopg_pool import AsyncConnectionPool

from ..setups import DAY_SECONDS, Contender, Setup
from .thin import Answer, behind_thin_middleware


def build(setup: Setup) -> Contender:
    size, quota = int(setup.style), setup.daily_quota
    table = f"counts_{size}"
    pool = AsyncConnectionPool(setup.store, min_size=size, open=False, kwargs={"autocommit": True})
    upsert = (
        f"INSERT INTO {table} VALUES (%s, 1) "
        f"ON CONFLICT (key) DO UPDATE SET count = {table}.count + 1 RETURNING count"
    )

    async def start() -> None:
        await pool.open(wait=True)
        async with pool.connection() as connection:
            await connection.execute(f"CREATE TABLE {table} (key text PRIMARY KEY, count bigint)")

    async def check(key: str) -> int:
        async with pool.connection() as connection:
            [count] = await (await connection.execute(upsert, [key])).fetchone()
        return count

    def read(count: int) -> Answer:
        return quota, max(0, quota - count), DAY_SECONDS, DAY_SECONDS if count > quota else None

    return replace(behind_thin_middleware(check, read), start=start)
