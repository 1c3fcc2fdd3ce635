"""redis-py and its recipe, against the shop of crates/snowshed-cli/tests/cli/clients.rs."""

import asyncio
import json
import os
import subprocess

import pytest
import redis
import redis.asyncio

from recipes import redis_py as recipe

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
