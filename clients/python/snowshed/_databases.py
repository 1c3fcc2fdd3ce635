"""Asks a database what one connection's transaction has done so far.

The text of statements can't tell: a `SELECT` may call a function that writes, and a driver's own
cursor passes no hook at all.
"""

import enum
import re
from collections.abc import Callable, Sequence
from typing import Any

Query = Callable[[str], Sequence[Sequence[Any]] | None]
"""Runs SQL on the connection. None means that its transaction has failed and takes no more."""


class State(enum.Enum):
    FRESH = enum.auto()
    """It has written nothing, and its next read sees every commit."""
    SNAPSHOT = enum.auto()
    """It has written nothing, but may go on reading what was there earlier."""
    WRITTEN = enum.auto()
    UNKNOWN = enum.auto()


class Database:
    """Any database, about whose transactions nothing is known."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver
        self.in_transaction = False

    def begin(self, query: Query) -> None:
        self.in_transaction = True

    def end(self) -> None:
        self.in_transaction = False

    def note(self, sql: str, *, streams: bool) -> None:
        """Hears of a statement that is about to run."""

    def state(self, query: Query) -> State | None:
        """Gives None while the connection is too busy to be asked."""
        return State.UNKNOWN if self.in_transaction else State.FRESH


class Postgres(Database):
    """A transaction gets an id when it first writes or locks a row."""

    IDLE, ACTIVE, IN_TRANSACTION, FAILED = range(4)

    def status(self) -> int:
        return int(self.driver.info.transaction_status)

    def state(self, query: Query) -> State | None:
        status = self.status()
        if status == self.IDLE:
            return State.FRESH
        if status == self.ACTIVE:
            return None
        rows = status == self.IN_TRANSACTION and query(
            "SELECT txid_current_if_assigned(), current_setting('transaction_isolation')"
        )
        if not rows:
            return State.UNKNOWN
        id_, isolation = rows[0]
        if id_ is not None:
            return State.WRITTEN
        return State.FRESH if isolation.startswith("read ") else State.SNAPSHOT


class Asyncpg(Postgres):
    def status(self) -> int:
        return self.IN_TRANSACTION if self.driver.is_in_transaction() else self.IDLE


class MySql(Database):
    """Compares the session's counters with those from when the transaction began.

    `innodb_trx` would need the PROCESS right, and may be 100 ms out of date.
    """

    WRITES = ("Handler_write", "Handler_update", "Handler_delete")
    # Each statement that touches a table counts as a commit here.
    COUNTERS = (
        f"SHOW SESSION STATUS WHERE Variable_name IN {(*WRITES, 'Handler_commit', 'Com_begin')}"
    )
    SETTINGS = "SELECT @@autocommit, /*!80000 @@transaction_isolation */ /*M! @@tx_isolation */"
    SETS_ISOLATION = re.compile(r"\s*SET\s+(SESSION)?.*?isolation", re.IGNORECASE | re.DOTALL)

    at_begin: dict[str, str] | None = None
    streaming = False
    # No variable shows the level that was set for only one transaction.
    own_isolation = False

    def counters(self, query: Query) -> dict[str, str] | None:
        rows = query(self.COUNTERS)
        return {name: count for name, count in rows} if rows else None

    def server_has_begun(self) -> bool:
        return bool(getattr(self.driver, "server_status", 0) & 1)

    def begin(self, query: Query) -> None:
        super().begin(query)
        self.at_begin = None if self.server_has_begun() else self.counters(query)

    def end(self) -> None:
        super().end()
        self.streaming = self.own_isolation = False

    def note(self, sql: str, *, streams: bool) -> None:
        self.streaming = streams
        if (match := self.SETS_ISOLATION.match(sql)) and (self.in_transaction or not match[1]):
            self.own_isolation = True

    def state(self, query: Query) -> State | None:
        if self.streaming:
            # A query now would throw away the rows that have not been read yet.
            return None
        if not self.in_transaction:
            return State.UNKNOWN if self.server_has_begun() else State.FRESH
        before, now = self.at_begin, self.counters(query)
        if before is None or now is None:
            return State.UNKNOWN
        if now == before:
            return State.FRESH
        settings = query(self.SETTINGS)
        if not settings:
            return State.UNKNOWN
        autocommit, isolation = settings[0]
        if autocommit and now["Com_begin"] == before["Com_begin"]:
            return State.FRESH
        if any(now[name] != before[name] for name in self.WRITES):
            return State.WRITTEN
        if self.own_isolation or isolation == "READ-UNCOMMITTED":
            return State.UNKNOWN
        return State.FRESH if isolation == "READ-COMMITTED" else State.SNAPSHOT


class Sqlite(Database):
    """Every transaction holds a snapshot, and so does a `SELECT` with rows left to read."""

    changes_at_begin = 0

    def __init__(self, driver: Any, connection: Any) -> None:
        super().__init__(driver)
        self.connection = connection

    def begin(self, query: Query) -> None:
        super().begin(query)
        self.changes_at_begin = self.driver.total_changes

    def state(self, query: Query) -> State | None:
        if self.driver.in_transaction:
            changed = self.driver.total_changes != self.changes_at_begin
            return State.WRITTEN if changed else State.SNAPSHOT
        return State.SNAPSHOT if self.is_reading() else State.FRESH

    def is_reading(self) -> bool:
        # Python has no call for this, but SQLite won't replace a function while a statement is
        # under way. The first call may only have defined it.
        try:
            for _ in range(2):
                self.connection.create_function("snowshed_probe", 0, int)
        except Exception:
            return True
        return False


def database(vendor: str, driver: Any, connection: Any) -> Database:
    """`driver` is the driver's own connection, and `connection` its blocking DB-API form."""
    if vendor == "postgresql" and hasattr(driver, "info"):
        return Postgres(driver)
    if vendor == "postgresql" and hasattr(driver, "is_in_transaction"):
        return Asyncpg(driver)
    if vendor in ("mysql", "mariadb"):
        return MySql(driver)
    if vendor == "sqlite":
        return Sqlite(driver, connection)
    return Database(driver)
