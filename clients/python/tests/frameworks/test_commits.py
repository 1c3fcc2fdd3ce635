"""What holds in the transactions of every framework, on every database."""

from contextlib import suppress

import pytest
from apps import (
    COMMITTED,
    REPEATABLE,
    REPRICE,
    SERIALIZABLE,
    App,
    Core,
    Django,
    MakeApp,
    Orm,
    committed_when_sent,
    each,
    rolled_back,
)

# Invalidations


@each()
def test_an_invalidation_is_sent_once_the_commit_shows(
    make_app: MakeApp, kind: type[App], vendor: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    app = make_app(kind, vendor)
    sent = committed_when_sent(monkeypatch, app.database)
    for price, end in enumerate([app.invalidate, app.purge, app.cutover], start=11):
        with app.transaction():
            app.write(price)
            end()
            assert app.price_elsewhere() == price - 1
        assert app.price_elsewhere() == price
    assert sent == [11, 12, 13]


@each()
def test_an_invalidation_may_come_before_the_write(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor)
    with app.transaction():
        app.invalidate()
        assert app.price_elsewhere() == 10
        app.write()
        assert app.price() == 11
    assert app.price_elsewhere() == 11


@each()
def test_a_rollback_drops_invalidations(make_app: MakeApp, kind: type[App], vendor: str) -> None:
    app = make_app(kind, vendor)
    app.price()
    with rolled_back(app.transaction()):
        app.write()
        app.invalidate()
    with app.transaction():
        app.write(21, id_=2)
    assert (app.price(), app.loads) == (10, 1)


@each()
def test_an_invalidation_of_an_earlier_commit_survives_a_reader_s_rollback(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor)
    app.price()
    with app.transaction():
        app.write()
    with rolled_back(app.transaction()):
        app.read(1)
        app.invalidate()
    assert app.price() == 11


@each()
def test_a_savepoint_s_rollback_drops_only_its_own_invalidations(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor)
    assert [app.price(id_) for id_ in (1, 2, 3)] == [10, 20, 30]
    with app.transaction():
        app.write(11, id_=1)
        app.invalidate(1)
        with app.savepoint():
            app.write(31, id_=3)
            app.invalidate(3)
        assert app.price_elsewhere(3) == 30
        with rolled_back(app.savepoint()), app.savepoint():
            app.write(21, id_=2)
            app.invalidate(2)
    assert [app.price(id_) for id_ in (1, 2, 3)] == [11, 20, 31]
    assert app.loads == 5


@each()
def test_a_transaction_reads_its_own_write_of_what_it_invalidated(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor)
    app.price()
    with rolled_back(app.transaction()):
        app.write()
        app.invalidate()
        assert (app.price(), app.price_elsewhere()) == (11, 10)
    assert (app.price(), app.loads) == (10, 2)


# Loads


@each()
def test_a_load_after_a_write_is_not_stored(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor, None if vendor == "sqlite" else COMMITTED)
    writes = [app.write, lambda: app.run(REPRICE), lambda: app.run_in_driver(REPRICE)]
    if vendor != "sqlite":
        writes.append(lambda: app.run("SELECT reprice()"))
    if vendor == "postgres":
        writes.append(lambda: app.run(f"WITH it AS ({REPRICE} RETURNING id) SELECT * FROM it"))
    for write in writes:
        with rolled_back(app.transaction()):
            write()
            assert (app.price(), app.price_elsewhere()) == (11, 10)
        app.invalidate()


@each()
def test_a_load_that_writes_in_its_caller_s_transaction_is_not_stored(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor)
    app.before_reading = [REPRICE if vendor == "sqlite" else "SELECT reprice()"]
    with rolled_back(app.transaction()):
        assert app.price() == 11
    app.before_reading = []
    assert app.price() == 10


@each("postgres", "mysql")
def test_a_load_from_an_older_snapshot_is_not_stored(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor, REPEATABLE)
    with app.transaction():
        app.run_in_driver("SELECT count(*) FROM product")
        app.database.run(REPRICE)
        assert app.price() == 10
    assert app.price() == 11


@each("postgres")
def test_a_serializable_snapshot_counts_too(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor, SERIALIZABLE)
    with app.transaction():
        app.read(2)
        app.database.run(REPRICE)
        assert app.price() == 10
    assert app.price() == 11


@each()
def test_a_snapshot_that_was_asked_for_in_sql_counts_too(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor, None if vendor == "sqlite" else COMMITTED)
    with app.transaction():
        if vendor != "sqlite":
            app.run(f"SET TRANSACTION ISOLATION LEVEL {REPEATABLE}")
        elif kind is not Django:
            app.run("BEGIN")
        app.read(2)
        app.database.run(REPRICE)
        assert app.price() == 10
    assert app.price() == 11


@each("postgres", "mysql")
def test_a_load_that_takes_the_snapshot_is_stored(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor, REPEATABLE)
    with app.transaction():
        app.price()
    assert (app.price_elsewhere(), app.loads) == (10, 1)


@each("postgres", "mysql")
def test_a_reader_that_sees_every_commit_caches(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor, COMMITTED)
    with app.transaction():
        app.write(31, id_=3)
    with app.transaction():
        app.read(2)
        app.database.run(REPRICE)
        with app.savepoint():
            assert app.price() == 11
        assert (app.price(), app.price_elsewhere(), app.loads) == (11, 11, 1)


@each()
def test_a_writer_still_gets_hits(make_app: MakeApp, kind: type[App], vendor: str) -> None:
    app = make_app(kind, vendor)
    app.price()
    with app.transaction():
        app.write(21, id_=2)
        assert (app.price(), app.loads) == (10, 1)


@each("postgres")
def test_a_failed_transaction_fails_only_its_own_load(
    make_app: MakeApp, kind: type[App], vendor: str
) -> None:
    app = make_app(kind, vendor)
    with rolled_back(app.transaction()):
        with suppress(Exception):
            app.run("SELECT 1 / 0")
        app.invalidate(2)
        for _ in range(3):
            with pytest.raises(Exception, match="transaction is aborted"):
                app.price()
        assert (app.loads, app.price_elsewhere()) == (3, 10)


# Several databases


BLOCKING = pytest.mark.parametrize("kind", [Django, Core, Orm])


@BLOCKING
def test_each_database_s_commit_sends_the_invalidation(make_app: MakeApp, kind: type[App]) -> None:
    outer, inner = make_app(kind, "mysql"), make_app(kind, "postgres")
    inner.price()
    with outer.transaction():
        with inner.transaction():
            outer.write()
            inner.write()
            outer.purge()
        assert (outer.price_elsewhere(), inner.price_elsewhere()) == (10, 11)
    assert outer.price_elsewhere() == 11


@BLOCKING
def test_a_rollback_of_both_databases_drops_it(make_app: MakeApp, kind: type[App]) -> None:
    outer, inner = make_app(kind, "mysql"), make_app(kind, "postgres")
    inner.price()
    with rolled_back(outer.transaction()), rolled_back(inner.transaction()):
        outer.write()
        inner.write()
        outer.purge()
    assert (inner.price(), inner.loads) == (10, 1)


@BLOCKING
def test_a_rollback_keeps_the_invalidation_of_what_another_database_committed(
    make_app: MakeApp, kind: type[App]
) -> None:
    undone, other = make_app(kind, "postgres"), make_app(kind, "sqlite")
    other.price()
    with rolled_back(undone.transaction()):
        undone.write()
        other.write()
        other.invalidate()
        assert other.price_elsewhere() == 11
