"""What test_workers.py runs under each server. Redis also stands in for its database."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable

import redis

import snowshed

settings = json.loads(os.environ["FLEET"])
database = redis.Redis.from_url(settings["url"])
prefix = f"{settings['namespace']}-test:"

shed = snowshed.connect(**settings)
# A process that doesn't leave this second fleet stays on its list for longer than any test.
lasting = snowshed.connect(settings["url"], namespace=prefix[:-1], liveness=300)


def read_slowly() -> int:
    price = int(database.get(prefix + "price"))
    database.incr(prefix + "loads")
    while database.exists(prefix + "gate"):
        time.sleep(0.005)
    return price


price = shed.cached("price")(read_slowly)


@shed.cached("price", version="async")
async def async_price() -> int:
    return await asyncio.to_thread(read_slowly)


@lasting.cached("one")
def one() -> int:
    return 1


# Programs do read while they are imported, which is before the fork.
one()


def is_first(command: str) -> bool:
    """Each worker does each command once, however many copies it gets."""
    lasting.ready()
    if database.sadd(f"{prefix}begun:{command}", os.getpid()):
        return True
    # While this worker is busy, the next copy goes to another.
    time.sleep(0.12)
    return False


def answer(command: str, value: int | None) -> None:
    database.hset(f"{prefix}done:{command}", os.getpid(), json.dumps(value))


def obey(command: str) -> None:
    if is_first(command):
        answer(command, price.invalidate() if command.startswith("invalidate") else price())


def wsgi(request: dict, respond: Callable[[str, list], object]) -> list[bytes]:
    obey(request["PATH_INFO"][1:])
    respond("200 OK", [])
    return []


async def asgi(request: dict, _: object, send: Callable[[dict], Awaitable[None]]) -> None:
    command = request["path"][1:]
    if is_first(command):
        call = async_price.invalidate if command.startswith("invalidate") else async_price
        answer(command, await call())
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
