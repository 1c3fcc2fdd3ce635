"""What a watcher of transactions can ask for."""

import asyncio
import itertools
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import pytest
from support import Gate, in_thread, waiting

from snowshed import Shed, transactions


class Watcher(threading.local):
    is_open = has_written = False

    def __init__(self) -> None:
        self.deferred = []

    def defer(self, write: transactions.Write) -> bool:
        self.deferred += [write] * self.is_open
        return self.is_open

    async def adefer(self, write: transactions.Write) -> bool:
        return self.defer(write)

    def has_deferred(self) -> bool:
        return bool(self.deferred)

    @contextmanager
    def load(self) -> Iterator[Callable]:
        yield lambda: not self.has_written

    @asynccontextmanager
    async def aload(self) -> AsyncIterator[Callable]:
        yield lambda: asyncio.sleep(0, not self.has_written)


@pytest.fixture
def watcher() -> Iterator[Watcher]:
    watcher = Watcher()
    transactions.watch(watcher)
    yield watcher
    transactions.watch(None)


def test_a_deferred_write_bypasses_the_cache_only_for_its_own_caller(
    shed: Shed, watcher: Watcher
) -> None:
    count = itertools.count()
    film = shed.cached("film")(lambda key: next(count))
    assert film(1) == 0
    watcher.is_open = True
    film.invalidate(1)
    assert [film(1), *film.get_many([1]), in_thread(film, 1).result()] == [1, 2, 0]
    watcher.deferred.pop()()
    assert [film(1), film(1)] == [3, 3]


@pytest.mark.parametrize("writes_first", [True, False])
def test_a_private_load_is_neither_stored_nor_given_to_waiters(
    shed: Shed, watcher: Watcher, writes_first: bool
) -> None:
    gate = Gate()

    @shed.cached("film")
    def film(key: int) -> str:
        if gate.reached.is_set():
            return "committed"
        watcher.has_written = True
        gate.pass_through()
        return "private"

    def in_transaction() -> str:
        watcher.has_written = writes_first
        return film(1)

    runner = in_thread(in_transaction)
    gate.wait_until_reached()
    waiter = in_thread(film, 1) if writes_first else waiting(film, 1)
    if writes_first:
        assert waiter.result() == "committed"
    gate.opened.set()
    assert [runner.result(), waiter.result(), film(1)] == ["private", "committed", "committed"]


def test_what_is_built_from_a_private_load_is_private(shed: Shed, watcher: Watcher) -> None:
    count = itertools.count()

    @shed.cached("film")
    async def film() -> int:
        return next(count)

    @shed.cached("page")
    async def page() -> int:
        watcher.has_written = True
        try:
            return await film()
        finally:
            watcher.has_written = False

    assert [asyncio.run(page()) for _ in range(2)] == [0, 1]


def test_a_private_value_is_a_copy_like_any_other(shed: Shed, watcher: Watcher) -> None:
    prices = shed.cached("prices", encoding="json")(lambda: {1: (2, 3)})
    watcher.has_written = True
    private = prices()
    watcher.is_open = True
    prices.invalidate()
    bypassed = prices()
    watcher.deferred.clear()
    watcher.has_written = False
    assert private == bypassed == prices() == {"1": [2, 3]}
