"""Makes caches respect SQLAlchemy's transactions. Call `snowshed.sqlalchemy.install()` once.

It listens to events where there are any. It wraps a method where there is none: after a
connection's commit, and when a session is made, hands out an object or has one changed.
"""

import asyncio
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Engine, NestedTransaction, RootTransaction, event, exc
from sqlalchemy.engine.interfaces import ExecutionContext
from sqlalchemy.orm import InstanceState, Mapper, Session, SessionTransaction
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.identity import IdentityMap
from sqlalchemy.util.concurrency import await_only, greenlet_spawn, in_greenlet

from ._databases import Database, State, database
from ._tracking import Link, Participant, Watcher, asend, loads, send, wrap
from .transactions import watch

__all__ = ["install"]

_TRANSACTION_HAS_FAILED = "25P02"
_OWN_QUERY = {"snowshed": True, "stream_results": False, "yield_per": None}


def _task() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


class _User:
    """The thread and task that last used a connection or a session."""

    def __init__(self) -> None:
        self.thread, self.task = threading.get_ident(), _task()

    def is_caller(self) -> bool:
        # A task inherits its parent's connections, which the parent may be using right now.
        is_free = self.task is None or self.task is _task() or self.task.done()
        return is_free and self.thread == threading.get_ident()


class _Link(Link):
    def __init__(self, connection: Connection) -> None:
        super().__init__(Database(None))
        self.connection = weakref.ref(connection)
        self.is_async = connection.dialect.is_async
        self.session: Callable[[], _Session | None] = lambda: None
        self.user = _User()

    def query(self, sql: str) -> Sequence[Sequence[Any]] | None:
        connection = self.connection()
        if connection is None:
            return None
        try:
            return connection.exec_driver_sql(sql, execution_options=_OWN_QUERY).all()
        except exc.InvalidRequestError:
            return None
        except exc.DBAPIError as error:
            # Any other error has just failed the transaction, so the program must hear of it.
            if getattr(error.orig, "sqlstate", None) != _TRANSACTION_HAS_FAILED:
                raise
            return None

    def use(self) -> None:
        self.user = _User()
        super().use()
        if session := self.session():
            session.use()

    def ask(self) -> State | None:
        if not self.is_open or not self.user.is_caller() or (self.is_async and not in_greenlet()):
            return None
        connection = self.connection()
        if connection is None or connection.invalidated:
            return State.UNKNOWN
        return self.state(self.query)

    async def aask(self) -> State | None:
        return await greenlet_spawn(self.ask) if self.is_async else self.ask()

    def close(self, *, committed: bool) -> None:
        due = self.finish(committed=committed)
        if due and self.is_async:
            await_only(asend(due))
        else:
            send(due)


class _Session(Participant):
    """Keeps invalidations for the connections that a later flush may open."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = weakref.ref(session)
        self.links: list[_Link] = []
        self.user = _User()

    def use(self) -> None:
        self.user = _User()
        super().use()

    def seems_written(self) -> bool:
        session = self.session()
        # `new` and `dirty` would copy every object on each call.
        return session is not None and not session._is_clean()

    def ask(self) -> State | None:
        if not self.user.is_caller():
            return None
        return State.WRITTEN if self.seems_written() else State.FRESH

    def parts(self) -> Iterable[Participant]:
        return (self, *self.links)


def _link(connection: Connection) -> _Link:
    link: _Link | None = vars(connection).get("_snowshed")
    if link is None:
        link = vars(connection)["_snowshed"] = _Link(connection)
    return link


def _session(session: Session) -> _Session:
    tracked: _Session | None = vars(session).get("_snowshed")
    if tracked is None:
        tracked = vars(session)["_snowshed"] = _Session(session)
    return tracked


# Connections


def _on_connect(connection: Connection) -> None:
    _link(connection).join()


def _prepare(connection: Connection) -> _Link:
    link, pooled = _link(connection), connection.connection
    vendor = connection.dialect.name
    link.database = database(vendor, pooled.driver_connection, pooled.dbapi_connection)
    return link


def _on_begin(connection: Connection) -> None:
    try:
        link = _prepare(connection)
        link.begin(link.query)
    except BaseException:
        # SQLAlchemy leaves this set when a listener raises, and would then never begin or commit.
        vars(connection)["_Connection__in_begin"] = False
        _link(connection).finish(committed=False)
        raise


def _on_begin_twophase(connection: Connection, _xid: object) -> None:
    # A query here would begin an ordinary transaction first.
    _prepare(connection).begin(lambda _sql: None)


def _on_execute(
    connection: Connection,
    cursor: object,
    sql: str,
    _parameters: object,
    context: ExecutionContext | None,
    _many: bool,
) -> None:
    options = context.execution_options if context else {}
    if "snowshed" not in options:
        # MySQL's drivers call their unbuffered cursors SSCursor and SSDictCursor.
        streams = bool(options.get("stream_results")) or type(cursor).__name__.startswith("SS")
        _link(connection).execute(sql, streams=streams)


def _commit(original: Callable[..., None], transaction: RootTransaction) -> None:
    if not transaction.is_active:
        return original(transaction)
    try:
        original(transaction)
    finally:
        # A commit that raised may have been made all the same.
        _link(transaction.connection).close(committed=True)


def _on_rollback(connection: Connection, *_twophase: object) -> None:
    _link(connection).close(committed=False)


def _begin_nested(
    original: Callable[..., NestedTransaction], connection: Connection
) -> NestedTransaction:
    nested = original(connection)
    _link(connection).savepoint(id(nested))
    return nested


def _on_rollback_savepoint(connection: Connection, *_name: object) -> None:
    _link(connection).roll_back_to(id(connection.get_nested_transaction()))


# Sessions


def _make_session(
    original: Callable[..., None], session: Session, *args: object, **kwargs: object
) -> None:
    original(session, *args, **kwargs)
    _session(session).join()


def _on_attach(session: Session, _instance: object) -> None:
    _session(session).use()


def _modify(
    original: Callable[..., None], state: InstanceState[Any], *args: object, **kwargs: object
) -> None:
    if state.session_id and (session := state.session):
        _session(session).use()
    original(state, *args, **kwargs)


def _on_transaction(session: Session, transaction: SessionTransaction) -> None:
    tracked = _session(session)
    tracked.is_open = True
    tracked.use()
    if transaction.nested:
        # A connection gets its SAVEPOINT only when it is next used.
        tracked.savepoint(id(transaction))


def _on_connection(session: Session, _transaction: object, connection: Connection) -> None:
    tracked, link = _session(session), _link(connection)
    if link not in tracked.links:
        tracked.links.append(link)
        link.session = weakref.ref(tracked)
        link.kept.update(tracked.kept)
        link.mixed |= tracked.mixed


def _on_session_rollback(session: Session, transaction: SessionTransaction) -> None:
    if transaction.nested:
        _session(session).roll_back_to(id(transaction))


def _on_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        tracked = _session(session)
        tracked.end()
        tracked.links = []


# Identity maps. A session answers a query with the objects that it already has, as they were.


def _look_up(
    original: Callable[..., object], objects: IdentityMap, key: Hashable, default: object = None
) -> object:
    found = original(objects, key)
    for load in loads.get():
        name = (id(objects), key)
        if not load.is_running or name in load.fresh:
            continue
        if found is None or instance_state(found).expired:
            load.fresh.add(name)
        else:
            load.old.append(name)
    return default if found is None else found


def _on_refresh(state: InstanceState[Any], _context: object, attributes: object) -> None:
    if attributes is None and (session := state.session):
        name = (id(session.identity_map), state.key)
        for load in loads.get():
            load.fresh.add(name)
            if name in load.old:
                load.old.remove(name)


@functools.cache
def _listen() -> None:
    event.listen(Engine, "engine_connect", _on_connect)
    event.listen(Engine, "begin", _on_begin)
    event.listen(Engine, "begin_twophase", _on_begin_twophase)
    event.listen(Engine, "before_cursor_execute", _on_execute)
    event.listen(Engine, "rollback", _on_rollback)
    event.listen(Engine, "rollback_twophase", _on_rollback)
    event.listen(Engine, "rollback_savepoint", _on_rollback_savepoint)
    wrap(RootTransaction, "commit", _commit)
    wrap(Connection, "begin_nested", _begin_nested)

    event.listen(Session, "before_attach", _on_attach)
    event.listen(Session, "after_transaction_create", _on_transaction)
    event.listen(Session, "after_begin", _on_connection)
    event.listen(Session, "after_soft_rollback", _on_session_rollback)
    event.listen(Session, "after_transaction_end", _on_transaction_end)
    event.listen(Mapper, "refresh", _on_refresh, raw=True)
    wrap(type(Session().identity_map), "get", _look_up)
    wrap(InstanceState, "_modified_event", _modify)
    wrap(Session, "__init__", _make_session)


def install() -> None:
    """Covers every engine, session and cache, for transactions that begin from now on."""
    _listen()
    watch(Watcher())
