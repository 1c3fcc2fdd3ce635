"""What only SQLAlchemy does."""

import asyncio
import gc

import pytest
from apps import (
    COMMITTED,
    REPEATABLE,
    REPRICE,
    Asyncio,
    Core,
    MakeApp,
    Orm,
    Product,
    committed_when_sent,
    in_thread,
    rolled_back,
)
from sqlalchemy import event, exc, select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import snowshed

EACH = pytest.mark.parametrize("vendor", ["postgres", "mysql", "sqlite"])


@pytest.fixture
def app(make_app: MakeApp) -> Orm:
    return make_app(Orm, "postgres")


def in_session(app: Orm) -> snowshed.Cached:
    @app.shed.cached("in_session", ignore=["session"])
    def price(session: Session, id_: int) -> int | None:
        app.loads += 1
        product = session.get(Product, id_)
        return product and product.price

    return price


# The identity map


def by_id(session: Session) -> Product:
    return session.get_one(Product, 1)


def by_query(session: Session) -> Product:
    return session.scalars(select(Product).filter_by(id=1)).one()


def populated(session: Session) -> Product:
    return session.get_one(Product, 1, populate_existing=True)


def refreshed(session: Session) -> Product:
    session.refresh(product := by_id(session))
    return product


@pytest.mark.parametrize("find", [by_id, by_query])
@pytest.mark.parametrize("across_a_commit", [False, True])
def test_a_load_that_gets_an_old_object_is_not_stored(
    app: Orm, find: object, across_a_commit: bool
) -> None:
    with Session(app.engine, expire_on_commit=False) as session:
        price = app.shed.cached("found")(lambda: find(session).price)
        held = by_id(session)
        if across_a_commit:
            session.commit()
        app.database.run(REPRICE)
        assert price() == held.price == 10
        session.expunge_all()
        assert price() == 11


@pytest.mark.parametrize("find", [by_id, by_query, populated, refreshed])
def test_a_load_that_reads_the_object_again_is_stored(app: Orm, find: object) -> None:
    with Session(app.engine) as session:

        @app.shed.cached("found")
        def price() -> int:
            app.loads += 1
            return find(session).price + by_query(session).price

        held = by_id(session)
        if find in (by_id, by_query):
            session.expire(held)
        app.database.run(REPRICE)
        assert (price(), price(), app.loads) == (22, 22, 1)


def test_other_objects_in_the_session_don_t_matter(app: Orm) -> None:
    with app.transaction() as session:
        held = session.get(Product, 2)
        assert (app.price(), app.price(), app.loads, held.price) == (10, 10, 1, 20)


# Changes that are not flushed


@pytest.mark.parametrize("autoflush", [True, False])
def test_a_pending_object_or_deletion_is_not_stored(app: Orm, autoflush: bool) -> None:
    price = in_session(app)
    with Session(app.engine, autoflush=autoflush) as session:
        session.add(Product(id=4, price=40))
        assert price(session, 4) == (40 if autoflush else None)
        session.rollback()
        session.delete(by_id(session))
        price(session, 1)
        session.rollback()
        assert (price(session, 4), price(session, 1), app.loads) == (None, 10, 4)


@EACH
def test_an_invalidation_waits_for_a_session_that_has_no_connection_yet(
    make_app: MakeApp, vendor: str
) -> None:
    app = make_app(Orm, vendor)
    price = in_session(app)
    with Session(app.engine) as session, Session(app.engine) as other:
        session.add(Product(id=4, price=40))
        price.invalidate(4)
        assert in_thread(price, other, 4) is None
        session.commit()
        assert price(session, 4) == 40


def test_a_savepoint_that_is_not_yet_in_the_database_drops_invalidations(app: Orm) -> None:
    app.price()
    with app.transaction() as session:
        product = by_id(session)
        with rolled_back(app.savepoint()):
            product.price = 11
            app.invalidate()
            session.flush()
    assert (app.price(), app.loads) == (10, 1)


def test_invalidating_after_the_commit_works_though_reading_the_id_begins_again(app: Orm) -> None:
    app.price()
    with Session(app.engine) as session:
        product = by_id(session)
        product.price = 11
        session.commit()
        app.invalidate(product.id)
        assert session.in_transaction()
        assert (app.price_elsewhere(), app.price(), app.loads) == (11, 11, 2)


# Connections


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
def test_a_session_inside_a_connection_s_transaction_waits_for_that(app: Orm, mode: str) -> None:
    with app.engine.begin() as connection:
        with Session(connection, join_transaction_mode=mode) as session:
            by_id(session).price = 11
            app.invalidate()
            session.commit()
        assert app.price_elsewhere() == 10
    assert app.price_elsewhere() == 11


@EACH
def test_in_autocommit_an_invalidation_is_sent_at_once(make_app: MakeApp, vendor: str) -> None:
    app = make_app(Core, vendor, "AUTOCOMMIT")
    app.price()
    with rolled_back(app.transaction()):
        app.write()
        app.invalidate()
        assert app.price_elsewhere() == 11


def test_a_commit_in_sql_keeps_invalidations_from_being_dropped(app: Orm) -> None:
    app.price()
    with rolled_back(app.transaction()):
        app.run(REPRICE)
        app.invalidate()
        app.run("COMMIT")
    assert app.price() == 11


def test_a_two_phase_commit_invalidates(make_app: MakeApp, monkeypatch: pytest.MonkeyPatch) -> None:
    app = make_app(Orm, "mysql")
    sent = committed_when_sent(monkeypatch, app.database)
    with Session(app.engine, twophase=True) as session:
        by_id(session).price = 11
        app.invalidate()
        session.commit()
    assert sent == [11]


def test_a_commit_whose_reply_is_lost_invalidates(
    app: Orm, monkeypatch: pytest.MonkeyPatch
) -> None:
    def commit(connection: object) -> None:
        connection.commit()
        raise app.engine.dialect.loaded_dbapi.OperationalError

    app.price()
    with monkeypatch.context() as patch, pytest.raises(exc.OperationalError), app.transaction():
        patch.setattr(app.engine.dialect, "do_commit", commit)
        app.write()
        app.invalidate()
    assert app.price() == 11


@EACH
def test_a_write_in_the_driver_before_sqlalchemy_begins_counts(
    make_app: MakeApp, vendor: str
) -> None:
    app = make_app(Core, vendor, None if vendor == "sqlite" else COMMITTED)
    with app.engine.connect() as connection:
        price = app.shed.cached("raw")(lambda: connection.scalar(select(Product.price).limit(1)))
        connection.connection.cursor().execute(REPRICE.removesuffix("WHERE id = 1"))
        assert price() == 11
        connection.rollback()
        assert price() == 10


def test_a_connection_that_was_lost_between_transactions_commits_again(make_app: MakeApp) -> None:
    app = make_app(Core, "mysql")
    with app.engine.connect() as connection:
        id_ = connection.scalar(text("SELECT connection_id()"))
        connection.commit()
        app.database.run(f"KILL {id_}")
        with pytest.raises(exc.OperationalError):
            connection.execute(text(REPRICE))
        connection.rollback()
        connection.execute(text(REPRICE))
        connection.commit()
    assert app.database.price() == 11


def test_a_function_s_own_transaction_is_stored_though_a_listener_begins_it(
    make_app: MakeApp,
) -> None:
    app = make_app(Orm, "sqlite")
    event.listen(app.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    assert (app.price(), app.price(), app.loads) == (10, 10, 1)


def test_a_stream_from_mysql_is_not_cut_short(make_app: MakeApp) -> None:
    app = make_app(Core, "mysql")
    with app.engine.connect() as connection:
        rows = connection.execution_options(yield_per=1).scalars(select(Product.id))
        assert [(app.invalidate(id_), app.price(id_))[1] for id_ in rows] == [10, 20, 30]


def test_a_forgotten_session_still_gives_its_connection_back(app: Orm) -> None:
    session = Session(app.engine)
    session.execute(text(REPRICE))
    app.invalidate()
    del session
    gc.collect()
    assert (app.engine.pool.checkedout(), app.price(), app.price(), app.loads) == (0, 10, 10, 1)


# A session that moves between threads, as FastAPI's do


def test_a_snapshot_from_another_thread_counts(make_app: MakeApp) -> None:
    app = make_app(Orm, "postgres", REPEATABLE)
    price = in_session(app)
    with in_thread(Session, app.engine) as session:
        in_thread(session.get, Product, 2)
        app.database.run(REPRICE)
        assert in_thread(price, session, 1) == 10
        session.rollback()
        assert price(session, 1) == 11


def test_changing_an_object_joins_its_session_s_transaction(app: Orm) -> None:
    def endpoint(product: Product) -> None:
        product.price = 11
        app.invalidate()

    with in_thread(Session, app.engine) as session:
        in_thread(endpoint, in_thread(by_id, session))
        assert app.price_elsewhere() == 10
        in_thread(session.commit)
    assert app.price() == 11


def test_a_session_belongs_to_the_caller_that_made_it(app: Orm) -> None:
    with Session(app.engine) as session:
        in_thread(session.execute, text(REPRICE))
        app.invalidate()
        assert app.price_elsewhere() == 10
        in_thread(session.commit)
    assert app.price() == 11


# Tasks


def test_tasks_with_their_own_sessions_cache_and_leave_their_parent_s_connection_alone(
    make_app: MakeApp,
) -> None:
    app = make_app(Asyncio, "postgres")

    async def request() -> list[int]:
        async with AsyncSession(app.engine) as session:
            await session.execute(text(REPRICE))
            return await asyncio.gather(*map(app.cached, [1, 2, 3]))

    assert (app.do(request), app.price(), app.loads) == ([10, 20, 30], 10, 3)


def test_a_load_that_uses_its_caller_s_session_from_a_child_task_is_judged_by_it(
    make_app: MakeApp,
) -> None:
    app = make_app(Asyncio, "postgres")
    with rolled_back(app.transaction()):
        app.read(2)
        assert app.do(lambda: asyncio.gather(app.cached(3))) == [30]
        app.run(REPRICE)
        assert app.do(lambda: asyncio.gather(app.cached(1))) == [11]
    assert (app.price(3), app.price(1), app.loads) == (30, 10, 3)


def test_a_blocking_invalidation_in_an_async_transaction_is_repeated_at_the_commit(
    make_app: MakeApp,
) -> None:
    app = make_app(Asyncio, "postgres")
    with app.transaction():
        app.run(REPRICE)
        app.do(lambda: app.shed.purge("prices"))
        assert app.price_elsewhere() == 10
    assert app.price() == 11
