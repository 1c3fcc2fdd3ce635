"""redis-py and its recipe, against the shop of crates/snowshed-cli/tests/cli/clients.rs."""

import asyncio
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio

from recipes import redis_py as recipe
from recipes.redis_py_loader import get_or_load

URL = os.environ["SNOWSHED_RESP"]
BROKEN = 13
protocols = pytest.mark.parametrize("protocol", [2, 3])


def product(number: int) -> dict[str, object]:
    return {"id": number, "name": f"Größe {number}"}


def commit(sql: str) -> None:
    subprocess.run(["psql", os.environ["DATABASE_URL"], "-Xqc", sql], check=True)


@protocols
def test_commands(protocol: int) -> None:
    cache = redis.Redis.from_url(URL, protocol=protocol, client_name="checkout")
    assert cache.ping()
    assert cache.client_info()["resp"] in (protocol, str(protocol))
    assert cache.info()["redis_version"]
    assert json.loads(cache.get("product:1")) == product(1)
    assert cache.mget("product:0", "product:tea") == [None, None]
    assert cache.exists("product:1", "product:0") == 1
    assert cache.unlink("product:1", "product:2") == 2
    with pytest.raises(redis.ResponseError, match="DEL"):
        cache.set("product:1", "{}")
    with pytest.raises(redis.ResponseError, match=r"^ORIGIN"):
        cache.get(f"product:{BROKEN}")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(URL.replace("@", "x@"), protocol=protocol).ping()


@protocols
@pytest.mark.parametrize("transaction", [False, True])
def test_pipelines(protocol: int, transaction: bool) -> None:
    pipeline = redis.Redis.from_url(URL, protocol=protocol).pipeline(transaction=transaction)
    numbers = range(100, 600)
    pipeline.delete("product:100").get("product:0")
    for number in numbers:
        pipeline.get(f"product:{number}")
    deleted, absent, *rows = pipeline.execute()
    assert (deleted, absent) == (1, None)
    assert [json.loads(row) for row in rows] == [product(number) for number in numbers]


@protocols
def test_asyncio(protocol: int) -> None:
    async def read() -> list[bytes]:
        async with redis.asyncio.Redis.from_url(URL, protocol=protocol) as cache:
            return await asyncio.gather(*(cache.get(f"product:{n}") for n in range(20, 30)))

    assert [json.loads(row) for row in asyncio.run(read())] == [product(n) for n in range(20, 30)]


def test_recipe() -> None:
    cache = recipe.connect(URL)
    assert recipe.get_products(cache, []) == []
    assert recipe.get_products(cache, [5000, 7]) == [None, product(7)]
    recipe.change_product(cache, 5000, lambda: commit("INSERT INTO products VALUES (5000, 'New')"))
    assert recipe.get_product(cache, 5000) == {"id": 5000, "name": "New"}
    recipe.change_product(cache, 5000, lambda: commit("DELETE FROM products WHERE id = 5000"))
    assert recipe.get_product(cache, 5000) is None
    with pytest.raises(redis.ResponseError, match=r"^ORIGIN"):
        recipe.get_products(cache, [7, BROKEN])


@protocols
def test_loader_recipe(protocol: int) -> None:
    cache = redis.Redis.from_url(URL, protocol=protocol)
    key, loads = f"page:{protocol}", []

    def render() -> tuple[bytes, list[str]]:
        loads.append(key)
        return b"\xff" + cache.get("product:3"), ["product:3", "pages"]

    def read(_: int = 0) -> bytes | None:
        return get_or_load(cache, key, render)

    with ThreadPoolExecutor(8) as callers:
        assert set(callers.map(read, range(8))) == {b"\xff" + cache.get("product:3")}
    assert len(loads) == 1
    for count, ending in enumerate([("DEL", "product:3"), ("SHED.PURGE", "pages")], start=2):
        cache.execute_command(*ending)
        assert read() == read()
        assert len(loads) == count

    with pytest.raises(ZeroDivisionError):
        get_or_load(cache, f"{key}-none", lambda: (bytes(1 // 0), []))
    assert get_or_load(cache, f"{key}-none", lambda: (None, [])) is None
    assert get_or_load(cache, f"{key}-none", render) is None
