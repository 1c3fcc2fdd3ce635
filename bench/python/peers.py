"""The Python package beside its peers. Arguments: the URL of a Redis.

Each line of output is a row: what, unit, ours, the peer, theirs, and the ratio to reach, if any.
"""

import asyncio
import functools
import itertools
import pickle
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

import async_lru
import cachebox
import cachetools
import cashews
import dogpile.cache
import redis
import snowshed

URL = sys.argv[1]
PASSES = 5
KEYS = list(range(1000, 1100))
SECONDS_A_PASS = 0.1
COLD_KEYS = 2000

Function = Callable[[int], object]
# One pass of a side, which gives its figure.
Side = Callable[[], float]

loop = asyncio.new_event_loop()
shed = snowshed.connect(URL)
runs = 0


def small(key: int) -> dict:
    global runs
    runs += 1
    return {"id": key, "title": "The Third Man", "price": 9.5}


def large(key: int) -> list:
    """About 20 kB, pickled."""
    return [small(key) | {"title": f"Film {row}"} for row in range(640)]


def as_async(function: Function) -> Callable[[int], Awaitable[object]]:
    async def call(key: int) -> object:
        return function(key)

    return call


def hits(function: Function, expected: Function, *, is_async: bool = False) -> Side:
    """This thread's CPU time for a hit, with the loop's own. So no wait for Redis counts."""

    def plain(keys: list[int]) -> list:
        for key in keys:
            function(key)
        return [function(key) for key in KEYS[:2]]

    async def awaited(keys: list[int]) -> list:
        for key in keys:
            await function(key)
        return [await function(key) for key in KEYS[:2]]

    def timed(keys: list[int]) -> float:
        started = time.thread_time()
        answers = loop.run_until_complete(awaited(keys)) if is_async else plain(keys)
        took = time.thread_time() - started
        assert answers == right
        return took / (len(keys) + 2)

    def one_pass() -> float:
        before, seconds = runs, timed(keys)
        assert runs == before, "a hit ran the function"
        return seconds

    right = [expected(key) for key in KEYS[:2]]
    timed(KEYS * 2)
    keys = KEYS * max(1, int(SECONDS_A_PASS / timed(KEYS * 2) / len(KEYS)))
    return one_pass


def cold(function: Function, keys: itertools.count) -> Side:
    """Keys a second by the clock, for one caller."""

    def one_pass() -> float:
        before, started = runs, time.perf_counter()
        for key in itertools.islice(keys, COLD_KEYS):
            assert function(key)["id"] == key
        assert runs == before + COLD_KEYS
        return COLD_KEYS / (time.perf_counter() - started)

    return one_pass


def compare(what: str, unit: str, ours: Side, peers: list[tuple[str, Side, float | None]]) -> None:
    sides = [ours, *(side for _, side, _ in peers)]
    passes = [[side() for side in sides] for _ in range(PASSES)]
    own, *theirs = map(statistics.median, zip(*passes, strict=True))
    for (peer, _, target), figure in zip(peers, theirs, strict=True):
        print(what, unit, own, peer, figure, target or "", sep="\t", flush=True)


def with_redis_py(load: Function) -> Function:
    client = redis.Redis.from_url(URL)

    def get(key: int) -> object:
        name = f"redis-py:{load.__name__}:{key}"
        if (stored := client.get(name)) is not None:
            return pickle.loads(stored)
        value = load(key)
        client.set(name, pickle.dumps(value), ex=300)
        return value

    return get


def with_dogpile(load: Function) -> Function:
    arguments = {"url": URL, "distributed_lock": True, "thread_local_lock": False}
    region = dogpile.cache.make_region()
    region.configure("dogpile.cache.redis", expiration_time=300, arguments=arguments)
    return region.cache_on_arguments()(load)


def with_cashews(load: Function) -> Function:
    cache = cashews.Cache()
    cache.setup(URL, client_side=True)
    loop.run_until_complete(cache.init())
    return cache(ttl=300, key=f"cashews:{load.__name__}:{{key}}")(as_async(load))


def compare_hits(load: Function, size: str, *, has_targets: bool) -> None:
    def ours(name: str, *, copy: bool, is_async: bool = False) -> Side:
        cached = shed.cached(f"{name}-{load.__name__}", copy=copy)
        return hits(cached(as_async(load) if is_async else load), load, is_async=is_async)

    def row(what: str, own: Side, *peers: tuple[str, Side, float | None]) -> None:
        aims = [(name, side, target if has_targets else None) for name, side, target in peers]
        compare(f"{what}, {size}", "seconds", own, aims)

    client_side = hits(with_cashews(load), load, is_async=True)
    row(
        "Python hit, each caller its own copy",
        ours("copied", copy=True),
        ("cashews, client-side", client_side, 25),
        ("redis-py", hits(with_redis_py(load), load), 100),
        ("dogpile.cache", hits(with_dogpile(load), load), None),
    )
    row(
        "Python hit, `copy=False`",
        ours("shared", copy=False),
        ("cachebox", hits(cachebox.cached(cachebox.TTLCache(1000, 300))(load), load), 2),
        ("cachetools", hits(cachetools.cached(cachetools.TTLCache(1000, 300))(load), load), None),
        ("`functools.lru_cache`", hits(functools.lru_cache(1000)(load), load), None),
    )
    row(
        "Python `async` hit, `copy=False`",
        ours("awaited", copy=False, is_async=True),
        ("async-lru", hits(async_lru.alru_cache(1000)(as_async(load)), load, is_async=True), 2),
    )
    row(
        "Python `async` hit, each caller its own copy",
        ours("awaited-copy", copy=True, is_async=True),
        ("cashews, client-side", client_side, None),
    )


compare_hits(small, "3 fields", has_targets=True)
compare_hits(large, "20 kB", has_targets=False)
unseen = itertools.count(10_000)
compare(
    "Python cold keys",
    "rate",
    cold(shed.cached("cold")(small), unseen),
    [("dogpile.cache with its Redis lock", cold(with_dogpile(small), unseen), 2)],
)
