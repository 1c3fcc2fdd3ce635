"""What only Django does."""

import asyncio
import os
import unittest
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace

import pytest
from apps import REPRICE, Django, DjangoProduct, MakeApp, Undo, rolled_back
from asgiref.sync import async_to_sync, sync_to_async
from django.db import OperationalError, connections, transaction
from django.http import HttpRequest, HttpResponse
from django.test import AsyncClient, Client, TestCase, override_settings
from django.urls import path

import snowshed

EACH = pytest.mark.parametrize("vendor", ["postgres", "mysql", "sqlite"])


@pytest.fixture
def app(make_app: MakeApp) -> Django:
    return make_app(Django, "postgres")


@pytest.fixture
def route() -> Iterator[Callable[[Callable], Callable]]:
    """A decorator that serves a view under its name."""
    urls = type("Urls", (SimpleNamespace,), {"urlpatterns": []})

    def route(view: Callable) -> Callable:
        urls.urlpatterns.append(path(view.__name__, view))
        return view

    with override_settings(ROOT_URLCONF=urls):
        yield route


def async_price(app: Django) -> snowshed.AsyncCached:
    @app.shed.cached("async_price")
    async def price(id_: int) -> int:
        app.loads += 1
        return (await DjangoProduct.objects.using(app.alias).aget(id=id_)).price

    return price


def test_atomic_requests(app: Django, route: Callable, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(connections.settings[app.alias], "ATOMIC_REQUESTS", True)

    @route
    def read(_: HttpRequest) -> HttpResponse:
        app.read(2)
        return HttpResponse(str(app.price()))

    @route
    def write(request: HttpRequest) -> HttpResponse:
        app.write()
        app.invalidate()
        assert (app.price(), app.price_elsewhere()) == (11, 10)
        if request.GET:
            raise Undo
        return HttpResponse()

    client = Client()
    assert ([client.get("/read").content for _ in range(2)], app.loads) == ([b"10"] * 2, 1)
    with pytest.raises(Undo):
        client.get("/write?fail=1")
    assert (client.get("/read").content, app.loads) == (b"10", 2)
    client.get("/write")
    assert client.get("/read").content == b"11"


def test_an_async_view_caches_and_its_transaction_invalidates(app: Django, route: Callable) -> None:
    price = async_price(app)

    @route
    async def read(_: HttpRequest) -> HttpResponse:
        return HttpResponse(str(await price(1)))

    @sync_to_async
    def reprice() -> None:
        with app.transaction():
            app.write()
            price.invalidate(1)

    @route
    async def write(_: HttpRequest) -> HttpResponse:
        await reprice()
        return HttpResponse(str(await price(1)))

    async def browse() -> list[bytes]:
        pages = ["/read", "/read", "/write", "/read"]
        return [(await AsyncClient().get(page)).content for page in pages]

    assert (async_to_sync(browse)(), app.loads) == ([b"10", b"10", b"11", b"11"], 2)


def test_async_code_that_a_transaction_calls_is_in_that_transaction(app: Django) -> None:
    price = async_price(app)
    read = async_to_sync(price)
    with rolled_back(app.transaction()):
        assert (read(2), read(2), app.loads) == (20, 20, 1)
        app.write()
        assert read(1) == 11
    assert read(1) == 10

    with app.transaction():
        app.write()
        async_to_sync(price.ainvalidate)(1)
        assert (read(1), asyncio.run(asyncio.to_thread(app.price_elsewhere))) == (11, 10)
    assert read(1) == 11


def test_on_commit_callbacks_come_after_invalidations_and_can_t_stop_them(app: Django) -> None:
    seen = []

    def fail() -> None:
        seen.append(app.price_elsewhere())
        raise Undo

    app.price()
    with suppress(Undo), app.transaction():
        transaction.on_commit(fail, app.alias)
        app.write()
        app.invalidate()
    assert seen == [11]


def test_a_commit_whose_reply_is_lost_invalidates(
    app: Django, monkeypatch: pytest.MonkeyPatch
) -> None:
    def commit() -> None:
        app.driver().commit()
        raise OperationalError

    app.price()
    monkeypatch.setattr(connections[app.alias], "_commit", commit)
    with pytest.raises(OperationalError), app.transaction():
        app.write()
        app.invalidate()
    assert app.price() == 11


@EACH
def test_manual_transactions(make_app: MakeApp, vendor: str) -> None:
    app = make_app(Django, vendor)
    transaction.set_autocommit(False, app.alias)
    for price in (11, 12):
        app.write(price)
        app.invalidate()
        assert app.price_elsewhere() == price - 1
        transaction.commit(app.alias)
        assert app.price() == price
    assert (app.price(), app.loads) == (12, 3)
    app.write(21, id_=2)
    assert app.price(2) == 21
    transaction.rollback(app.alias)
    transaction.set_autocommit(True, app.alias)
    assert app.price(2) == 20


@EACH
def test_a_connection_that_closes_ends_its_transaction(make_app: MakeApp, vendor: str) -> None:
    app = make_app(Django, vendor)
    with app.transaction():
        app.write()
        app.invalidate()
        connections[app.alias].close()
    assert (app.price(), app.price(), app.loads) == (10, 10, 1)


@EACH
def test_a_load_in_a_transaction_begun_in_sql_is_not_stored(make_app: MakeApp, vendor: str) -> None:
    app = make_app(Django, vendor)
    app.run("BEGIN")
    app.write()
    assert app.price() == 11
    app.run("ROLLBACK")
    assert app.price() == 10


def test_mysql_s_level_for_the_next_transaction_counts(make_app: MakeApp) -> None:
    app = make_app(Django, "mysql")
    app.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    with app.transaction():
        app.read(2)
        app.database.run(REPRICE)
        assert app.price() == 10
    assert app.price() == 11


def test_sqlite_s_unfinished_select_holds_a_snapshot(make_app: MakeApp) -> None:
    app = make_app(Django, "sqlite")
    rows = DjangoProduct.objects.using(app.alias).iterator(chunk_size=1)
    next(rows)
    app.database.run(REPRICE)
    assert app.price() == 10
    assert len(list(rows)) == 2
    assert (app.price(), app.price(), app.loads) == (11, 11, 2)


def test_the_program_s_own_execute_wrapper_is_removed_as_usual(app: Django) -> None:
    seen = []

    def spy(execute: Callable, sql: str, *rest: object) -> object:
        seen.append(sql)
        return execute(sql, *rest)

    with connections[app.alias].execute_wrapper(spy):
        app.run("SELECT 1")
    app.run("SELECT 2")
    assert seen == ["SELECT 1"]


def test_a_forked_child_is_not_in_its_parent_s_transaction(app: Django) -> None:
    runs = []
    double = app.shed.cached("double")(lambda number: runs.append(number) or 2 * number)
    with app.transaction():
        app.write()
        app.invalidate()
        if (child := os.fork()) == 0:
            try:
                double(1), double(1)
            finally:
                os._exit(len(runs))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_in_a_test_case_nothing_that_a_test_wrote_outlives_it(app: Django) -> None:
    class Case(TestCase):
        databases = frozenset([app.alias])

        def test(self) -> None:
            app.write()
            assert app.price() == 11
            app.write(12)
            app.invalidate()
            assert app.price() == 12

    result = unittest.TestSuite([Case("test")]).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures, app.price()) == (1, [], [], 10)


def test_an_invalidation_that_fails_is_logged_and_does_not_fail_the_commit(
    app: Django, caplog: pytest.LogCaptureFixture
) -> None:
    app.price()
    with app.transaction(), snowshed.embedded() as closing:
        app.write()
        closing.purge("prices")
        app.invalidate()
    assert app.price() == 11
    assert "invalidation is not confirmed" in caplog.text
