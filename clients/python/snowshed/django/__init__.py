"""Makes caches respect Django's transactions. Add `"snowshed.django"` to `INSTALLED_APPS`.

It wraps the connection's own methods. `on_commit` would not do: it drops the remaining callbacks
when one raises or when the reply to a commit is lost, and it refuses manual transactions.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from asgiref.sync import sync_to_async
from django.db.backends.base.base import BaseDatabaseWrapper

from .._databases import Database, State, database
from .._tracking import Link, Watcher, send, wrap
from ..transactions import watch

__all__ = ["install"]


class _Link(Link):
    def __init__(self, wrapper: BaseDatabaseWrapper) -> None:
        super().__init__(Database(None))
        self.wrapper = weakref.proxy(wrapper)
        self.thread = threading.get_ident()
        # Whether a new transaction begins as soon as one ends.
        self.is_manual = False

    def query(self, sql: str) -> Sequence[Sequence[Any]]:
        with self.wrapper.wrap_database_errors, self.wrapper.connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def use(self) -> None:
        self.thread = threading.get_ident()
        super().use()

    def ask(self) -> State | None:
        if self.thread != threading.get_ident():
            return None
        return self.state(self.query)

    async def aask(self) -> State | None:
        if self.is_open and self.thread != threading.get_ident():
            return await sync_to_async(self.ask)()
        return self.ask()

    def follow_mode(self, *, is_atomic: bool) -> None:
        driver, autocommit = self.wrapper.connection, self.wrapper.autocommit
        if self.database.driver is not driver:
            self.finish(committed=False)
            self.database = database(self.wrapper.vendor, driver, driver)
        if autocommit and self.is_open:
            # MySQL and SQLite take this as a commit.
            self.is_manual = False
            self.restart(committed=True)
        elif not autocommit and not self.is_open:
            self.is_manual = not is_atomic
            self.begin(self.query)

    def restart(self, *, committed: bool) -> None:
        send(self.finish(committed=committed))
        if self.is_manual:
            self.begin(self.query)

    def __call__(self, execute: Callable[..., object], sql: object, *rest: object) -> object:
        self.execute(sql if isinstance(sql, str) else "")
        return execute(sql, *rest)


def _link(wrapper: BaseDatabaseWrapper) -> _Link:
    link: _Link | None = vars(wrapper).get("_snowshed")
    if link is None:
        link = vars(wrapper)["_snowshed"] = _Link(wrapper)
        # At the front, because `execute_wrapper` removes the last one when its block ends.
        wrapper.execute_wrappers.insert(0, link)
    return link


def _set_autocommit(
    original: Callable[..., None],
    wrapper: BaseDatabaseWrapper,
    autocommit: bool,
    force_begin_transaction_with_broken_autocommit: bool = False,
) -> None:
    try:
        original(wrapper, autocommit, force_begin_transaction_with_broken_autocommit)
    finally:
        # It runs the `on_commit` callbacks, so it may raise after the mode has changed.
        if wrapper.connection is not None and not wrapper.closed_in_transaction:
            # Only `atomic` passes that flag.
            _link(wrapper).follow_mode(is_atomic=force_begin_transaction_with_broken_autocommit)


def _commit(original: Callable[..., None], wrapper: BaseDatabaseWrapper) -> None:
    link = _link(wrapper)
    try:
        original(wrapper)
    except BaseException:
        # The commit may have been made all the same. Or it may be tried again, so they are kept.
        send(link.kept.values())
        raise
    link.restart(committed=True)


def _rollback(original: Callable[..., None], wrapper: BaseDatabaseWrapper) -> None:
    original(wrapper)
    _link(wrapper).restart(committed=False)


def _close(original: Callable[..., None], wrapper: BaseDatabaseWrapper) -> None:
    link = _link(wrapper)
    try:
        original(wrapper)
    finally:
        link.is_manual = False
        link.restart(committed=False)
        link.database = Database(None)


def _savepoint(original: Callable[..., str | None], wrapper: BaseDatabaseWrapper) -> str | None:
    sid = original(wrapper)
    if sid is not None:
        _link(wrapper).savepoint(sid)
    return sid


def _savepoint_rollback(
    original: Callable[..., None], wrapper: BaseDatabaseWrapper, sid: str
) -> None:
    original(wrapper, sid)
    _link(wrapper).roll_back_to(sid)


@functools.cache
def _wrap_connections() -> None:
    wrap(BaseDatabaseWrapper, "set_autocommit", _set_autocommit)
    wrap(BaseDatabaseWrapper, "commit", _commit)
    wrap(BaseDatabaseWrapper, "rollback", _rollback)
    wrap(BaseDatabaseWrapper, "close", _close)
    wrap(BaseDatabaseWrapper, "savepoint", _savepoint)
    wrap(BaseDatabaseWrapper, "savepoint_rollback", _savepoint_rollback)


def install() -> None:
    """Does what the entry in `INSTALLED_APPS` does, for every database and every cache."""
    _wrap_connections()
    watch(Watcher())
