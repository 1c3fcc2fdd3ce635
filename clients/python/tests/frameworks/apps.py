"""One small program, written for each way to use Django and SQLAlchemy. It caches prices."""

import asyncio
import contextvars
import itertools
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import django
import pymysql
import pytest
import sqlalchemy
from databases import Database
from django.conf import settings
from django.db import connections, models, transaction
from django.db.backends.postgresql.psycopg_any import IsolationLevel
from sqlalchemy import orm, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import snowshed
import snowshed.django
import snowshed.sqlalchemy
from snowshed.transactions import Sent, Write

T = TypeVar("T")

COMMITTED, REPEATABLE, SERIALIZABLE = "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"
REPRICE = "UPDATE product SET price = 11 WHERE id = 1"

pymysql.install_as_MySQLdb()
settings.configure(
    INSTALLED_APPS=["snowshed.django"],
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="test",
    DATABASES={
        "default": {},
        "postgres": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "app"},
        "mysql": {"ENGINE": "django.db.backends.mysql", "NAME": "shop", "USER": "root"},
        "sqlite": {"ENGINE": "django.db.backends.sqlite3"},
    },
)
django.setup()
# Other modules' tests run without a watcher.
snowshed.transactions.watch(None)


class DjangoProduct(models.Model):
    price = models.IntegerField()

    class Meta:
        app_label = "shop"
        db_table = "product"


class Base(orm.DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "product"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True, autoincrement=False)
    price: orm.Mapped[int]


class Undo(Exception):
    pass


@contextmanager
def rolled_back(block: AbstractContextManager[object]) -> Iterator[None]:
    with suppress(Undo), block:
        yield
        raise Undo


def in_thread(call: Callable[..., T], *args: object) -> T:
    def run() -> T:
        try:
            return call(*args)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.Context().run, run).result()


class App:
    """`price` reads in the caller's transaction, if there is one.

    `loads` counts its runs, and `before_reading` is more for each run to do.
    """

    def __init__(self, shed: snowshed.Shed, database: Database, isolation: str | None) -> None:
        self.shed, self.database = shed, database
        self.loads = 0
        self.before_reading: list[str] = []
        self.open(isolation)
        self.cached = shed.cached(f"price_{database.vendor}", tags=["prices"])(self.loader())

    def loader(self) -> Callable[[int], Any]:
        def price(id_: int) -> int:
            self.loads += 1
            for sql in self.before_reading:
                self.run(sql)
            return self.read(id_)

        return price

    def price(self, id_: int = 1) -> int:
        return self.cached(id_)

    def price_elsewhere(self, id_: int = 1) -> int:
        """What another request gets meanwhile."""
        return in_thread(self.cached, id_)

    def invalidate(self, id_: int = 1) -> None:
        self.cached.invalidate(id_)

    def purge(self) -> None:
        self.shed.purge("prices")

    def cutover(self) -> None:
        self.cached.cutover()

    def run_in_driver(self, sql: str) -> None:
        cursor = self.driver().cursor()
        cursor.execute(sql)
        cursor.close()


class Django(App):
    def open(self, isolation: str | None) -> None:
        snowshed.django.install()
        self.alias = self.database.vendor
        config = connections.settings[self.alias]
        if self.alias == "sqlite":
            config["NAME"] = self.database.url.removeprefix("sqlite:///")
            return
        config.update(HOST="127.0.0.1", PORT=self.database.port, OPTIONS={})
        if isolation:
            level = IsolationLevel[isolation.replace(" ", "_")]
            config["OPTIONS"]["isolation_level"] = level if self.alias == "postgres" else isolation

    def close(self) -> None:
        connections[self.alias].close()
        del connections[self.alias]

    def transaction(self) -> AbstractContextManager[object]:
        return transaction.atomic(self.alias)

    savepoint = transaction

    def read(self, id_: int) -> int:
        return DjangoProduct.objects.using(self.alias).get(id=id_).price

    def write(self, price: int = 11, id_: int = 1) -> None:
        DjangoProduct(id=id_, price=price).save(using=self.alias)

    def run(self, sql: str) -> None:
        with connections[self.alias].cursor() as cursor:
            cursor.execute(sql)

    def driver(self) -> Any:  # noqa: ANN401
        return connections[self.alias].connection


class Core(App):
    def open(self, isolation: str | None) -> None:
        snowshed.sqlalchemy.install()
        driver = {"postgres": "psycopg", "mysql": "pymysql", "sqlite": "pysqlite"}
        url = self.database.url.replace(":", f"+{driver[self.database.vendor]}:", 1)
        self.engine = sqlalchemy.create_engine(url, isolation_level=isolation)
        self.current: contextvars.ContextVar[Any] = contextvars.ContextVar("db", default=None)

    def close(self) -> None:
        self.engine.dispose()

    def begin(self) -> AbstractContextManager[Any]:
        return self.engine.begin()

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        if (current := self.current.get()) is not None:
            yield current
            return
        with self.begin() as current:
            self.current.set(current)
            try:
                yield current
            finally:
                self.current.set(None)

    def savepoint(self) -> AbstractContextManager[object]:
        return self.current.get().begin_nested()

    def read(self, id_: int) -> int:
        with self.transaction() as connection:
            return connection.scalar(sqlalchemy.select(Product.price).filter_by(id=id_))

    def write(self, price: int = 11, id_: int = 1) -> None:
        with self.transaction() as connection:
            connection.execute(sqlalchemy.update(Product).filter_by(id=id_).values(price=price))

    def run(self, sql: str) -> None:
        with self.transaction() as connection:
            connection.execute(text(sql))

    def driver(self) -> Any:  # noqa: ANN401
        return self.current.get().connection.driver_connection


class Orm(Core):
    """Its writes stay in the session until something flushes them."""

    def begin(self) -> AbstractContextManager[Any]:
        return orm.sessionmaker(self.engine).begin()

    def read(self, id_: int) -> int:
        with self.transaction() as session:
            return session.get(Product, id_).price

    def write(self, price: int = 11, id_: int = 1) -> None:
        with self.transaction() as session:
            session.get(Product, id_).price = price

    def driver(self) -> Any:  # noqa: ANN401
        return self.current.get().connection().connection.driver_connection


class Asyncio(App):
    """The test blocks while one task, which lasts as long as the test, does each step."""

    def open(self, isolation: str | None) -> None:
        snowshed.sqlalchemy.install()
        driver = {"postgres": "asyncpg", "mysql": "aiomysql", "sqlite": "aiosqlite"}
        url = self.database.url.replace(":", f"+{driver[self.database.vendor]}:", 1)
        self.engine = create_async_engine(url, isolation_level=isolation)
        self.current: contextvars.ContextVar[Any] = contextvars.ContextVar("db", default=None)
        self.loop = asyncio.new_event_loop()
        self.steps: asyncio.Queue[Any] = asyncio.Queue()
        self.task = self.loop.create_task(self.work())

    async def work(self) -> None:
        while (step := await self.steps.get()) is not None:
            call, done = step
            try:
                result = call()
                done.set_result(await result if isinstance(result, Awaitable) else result)
            except Exception as error:
                done.set_exception(error)

    def do(self, call: Callable[[], Any]) -> Any:  # noqa: ANN401
        done = self.loop.create_future()
        self.steps.put_nowait((call, done))
        return self.loop.run_until_complete(done)

    def close(self) -> None:
        self.do(self.engine.dispose)
        self.steps.put_nowait(None)
        self.loop.run_until_complete(self.task)
        self.loop.close()

    @contextmanager
    def within(self, make: Callable[[], Any]) -> Iterator[None]:
        block = self.do(lambda: [make()])[0]
        self.do(block.__aenter__)
        try:
            yield
        except BaseException as error:
            self.do(lambda error=error: block.__aexit__(type(error), error, None))
            raise
        self.do(lambda: block.__aexit__(None, None, None))

    @contextmanager
    def transaction(self) -> Iterator[AsyncSession]:
        session = self.session = self.do(lambda: AsyncSession(self.engine))
        self.do(lambda: self.current.set(session))
        try:
            with self.within(session.begin):
                yield session
        finally:
            self.do(lambda: self.current.set(None))

    def savepoint(self) -> AbstractContextManager[object]:
        return self.within(self.session.begin_nested)

    def loader(self) -> Callable[[int], Any]:
        async def price(id_: int) -> int:
            self.loads += 1
            async with AsyncSession(self.engine) as own:
                session = self.current.get() or own
                for sql in self.before_reading:
                    await session.execute(text(sql))
                return (await session.get(Product, id_)).price

        return price

    def price(self, id_: int = 1) -> int:
        return self.do(lambda: self.cached(id_))

    def price_elsewhere(self, id_: int = 1) -> int:
        return contextvars.Context().run(self.loop.run_until_complete, self.cached(id_))

    def invalidate(self, id_: int = 1) -> None:
        self.do(lambda: self.cached.invalidate(id_))

    def purge(self) -> None:
        self.do(lambda: self.shed.apurge("prices"))

    def cutover(self) -> None:
        self.do(self.cached.cutover)

    def read(self, id_: int) -> int:
        return self.do(lambda: self.session.get(Product, id_)).price

    def write(self, price: int = 11, id_: int = 1) -> None:
        product = self.do(lambda: self.session.get(Product, id_))
        self.do(lambda: setattr(product, "price", price))

    def run(self, sql: str) -> None:
        self.do(lambda: self.session.execute(text(sql)))

    def run_in_driver(self, sql: str) -> None:
        def run(session: orm.Session) -> None:
            session.connection().connection.cursor().execute(sql)

        self.do(lambda: self.session.run_sync(run))


MakeApp = Callable[..., Any]


@pytest.fixture
def make_app(request: pytest.FixtureRequest) -> Iterator[MakeApp]:
    """Makes apps on one node."""
    apps = []

    def make_app(kind: type[App], vendor: str, isolation: str | None = None) -> App:
        apps.append(kind(shed, request.getfixturevalue(vendor), isolation))
        return apps[-1]

    with snowshed.embedded() as shed:
        yield make_app
        for app in apps:
            app.close()
    snowshed.transactions.watch(None)


def committed_when_sent(monkeypatch: pytest.MonkeyPatch, database: Database) -> list[int]:
    """Gets the price that other connections see, each time that an invalidation is sent."""
    prices, start = [], Write.start

    def spy(write: Write) -> Sent:
        prices.append(database.price())
        return start(write)

    monkeypatch.setattr(Write, "start", spy)
    return prices


def each(*vendors: str) -> pytest.MarkDecorator:
    kinds = [Django, Core, Orm, Asyncio]
    pairs = list(itertools.product(kinds, vendors or ["postgres", "mysql", "sqlite"]))
    return pytest.mark.parametrize(("kind", "vendor"), pairs)
