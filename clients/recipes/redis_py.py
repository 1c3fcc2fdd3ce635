"""Products through snowshed, with redis-py."""

import json
from collections.abc import Callable
from typing import Any

import redis

Product = dict[str, Any]


def connect(url: str) -> redis.Redis:
    # A miss may take the origin's queue_wait and timeout: 12 s by default.
    return redis.Redis.from_url(url, socket_timeout=15)


def get_product(cache: redis.Redis, product_id: int) -> Product | None:
    """None means that there is no such row. A failed load raises."""
    return parse(cache.get(f"product:{product_id}"))


def get_products(cache: redis.Redis, ids: list[int]) -> list[Product | None]:
    """The misses among them cost one query. If any of them fails, this raises."""
    return [parse(row) for row in cache.mget([f"product:{n}" for n in ids])] if ids else []


def change_product(cache: redis.Redis, product_id: int, commit: Callable[[], object]) -> None:
    """Runs an INSERT, UPDATE or DELETE. Once this returns, no node serves the old row."""
    try:
        commit()
    finally:  # a commit whose reply was lost may have happened
        cache.delete(f"product:{product_id}")


def parse(row: bytes | str | None) -> Product | None:
    return None if row is None else json.loads(row)
