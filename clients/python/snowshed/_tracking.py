"""What the Django and SQLAlchemy layers share: which transactions a caller is in, and what follows.

- An invalidation is sent after the commit of each of the caller's transactions. It is also sent at
  once, unless it is sure to be about writes that a rollback would undo.
- A load is shared only if each transaction that it met was fresh then, and has still not written.
"""

import functools
import itertools
import os
import re
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

from ._databases import Database, Query, State
from ._errors import Error
from ._process import log
from .transactions import Sent, Write

_READS = re.compile(
    r"[\s(]*(SELECT|SHOW|SET|PRAGMA|BEGIN|XA|SAVEPOINT|RELEASE|ROLLBACK)\b", re.IGNORECASE
)
_COMMITS = re.compile(r"\s*(COMMIT|END)\b", re.IGNORECASE)

_order = itertools.count()
# Weak, so that a connection which the program forgets to close still goes back to its pool.
_joined: ContextVar[tuple["weakref.ref[Participant]", ...]] = ContextVar("joined", default=())
loads: ContextVar[tuple["Load", ...]] = ContextVar("loads", default=())


class Participant:
    """A connection or an ORM session, which has one transaction after another."""

    def __init__(self) -> None:
        self.is_open = False
        self.kept: dict[int, Write] = {}
        self.savepoints: dict[Hashable, int] = {}
        # Whether the caller has committed something else meanwhile, which a rollback won't undo.
        self.mixed = False

    def ask(self) -> State | None:
        """Gives None if this caller can't ask, as when another thread is using the connection."""
        raise NotImplementedError

    async def aask(self) -> State | None:
        return self.ask()

    def seems_written(self) -> bool:
        """A guess that costs no query. Whether a load is stored never depends on it."""
        raise NotImplementedError

    def parts(self) -> Iterable["Participant"]:
        return (self,)

    def join(self) -> None:
        """Makes this one of the caller's, and of the tasks that it starts."""
        joined, this = _joined.get(), weakref.ref(self)
        if this not in joined:
            _joined.set((*(other for other in joined if other() is not None), this))

    def use(self) -> None:
        """Hears that the caller is about to use this."""
        self.join()
        strangers = [load for load in loads.get() if load.is_running and self not in load.met]
        if strangers:
            is_fresh = self.ask() is State.FRESH
            for load in strangers:
                load.met.add(self)
                if not is_fresh:
                    load.is_spoilt = True

    def savepoint(self, name: Hashable) -> None:
        self.savepoints[name] = next(_order)

    def roll_back_to(self, name: Hashable) -> None:
        if (mark := self.savepoints.get(name)) is not None:
            for part in self.parts():
                if not part.mixed:
                    part.kept = {at: write for at, write in part.kept.items() if at < mark}

    def end(self) -> None:
        self.is_open = self.mixed = False
        self.kept, self.savepoints = {}, {}


class Link(Participant):
    """A connection to a database."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self.database = database
        self.ran_a_write = False
        self.has_written = False

    def seems_written(self) -> bool:
        return self.ran_a_write or self.has_written

    def state(self, query: Query) -> State | None:
        if self.has_written:
            return State.WRITTEN
        state = self.database.state(query)
        self.has_written = self.is_open and state is State.WRITTEN
        return state

    def begin(self, query: Query) -> None:
        self.is_open = True
        self.database.begin(query)
        self.use()

    def execute(self, sql: str, *, streams: bool = False) -> None:
        """Hears that the caller is about to run a statement."""
        self.database.note("", streams=False)
        self.use()
        self.database.note(sql, streams=streams)
        if _READS.match(sql):
            return
        if not self.is_open:
            _mix()
        elif _COMMITS.match(sql):
            self.mixed = True
        else:
            self.ran_a_write = True

    def finish(self, *, committed: bool) -> list[Write]:
        """Ends the transaction, and gives the invalidations that are due."""
        due = list(self.kept.values()) if committed or self.mixed else []
        # A connection that was never seen to hold a write may have committed each one by itself.
        is_lasting = self.seems_written() and (committed or not self.has_written)
        self.end()
        self.database.end()
        self.ran_a_write = self.has_written = False
        if is_lasting:
            _mix()
        return due


class Load:
    """One run of a cached function."""

    def __init__(self) -> None:
        self.met: set[Participant] = set()
        self.is_running = False
        self.is_spoilt = False
        # Keys in SQLAlchemy's identity maps: objects that this load read from the database, and
        # those that it was handed from before.
        self.fresh: set[object] = set()
        self.old: list[object] = []

    def to_ask(self) -> list[Participant]:
        return [it for it in list(self.met) if it.is_open] if self.is_running else _participants()

    def judge(self, states: dict[Participant, State | None]) -> bool:
        if self.is_running:
            unwritten = all(state in (State.FRESH, State.SNAPSHOT) for state in states.values())
            return unwritten and not self.is_spoilt and not self.old
        # What can't be asked yet is asked if the function uses it.
        self.met = {it for it, state in states.items() if state is not None}
        self.is_running = True
        return all(states[it] is State.FRESH for it in self.met)

    def may_share(self) -> bool:
        return self.judge({it: it.ask() for it in self.to_ask()})

    async def amay_share(self) -> bool:
        return self.judge({it: await it.aask() for it in self.to_ask()})

    @contextmanager
    def current(self) -> Iterator[None]:
        outer = loads.get()
        loads.set((*outer, self))
        try:
            yield
        finally:
            loads.set(outer)
            self.is_running = False
            self.met = set()


class Watcher:
    """Answers the package's questions about the caller's transactions."""

    def defer(self, write: Write) -> bool:
        return _keep(write, {it: it.ask() for it in _transactions()})

    async def adefer(self, write: Write) -> bool:
        return _keep(write, {it: await it.aask() for it in _transactions()})

    def has_deferred(self) -> bool:
        return any(it.kept and it.seems_written() for it in _transactions())

    @contextmanager
    def load(self) -> Iterator[Callable[[], bool]]:
        load = Load()
        with load.current():
            yield load.may_share

    @asynccontextmanager
    async def aload(self) -> AsyncIterator[Callable[[], Awaitable[bool]]]:
        load = Load()
        with load.current():
            yield load.amay_share


def _participants() -> list[Participant]:
    joined = [it for reference in _joined.get() if (it := reference()) is not None]
    return list(dict.fromkeys(part for it in joined for part in it.parts()))


def _transactions() -> list[Participant]:
    return [it for it in _participants() if it.is_open]


def _mix() -> None:
    for transaction in _transactions():
        transaction.mixed = True


def _keep(write: Write, states: dict[Participant, State | None]) -> bool:
    """Keeps `write` for each commit, and says whether it need not be sent now as well.

    A transaction that has not written may do so yet. But it may also be one that a read began
    after the real commit, and that will never be committed.
    """
    at = next(_order)
    for transaction in states:
        transaction.kept[at] = write
    writers = [it for it, state in states.items() if state is State.WRITTEN or it.seems_written()]
    return bool(writers) and all(states[it] is State.WRITTEN and not it.mixed for it in writers)


@contextmanager
def _logged() -> Iterator[None]:
    # An error from a commit tells the program that its writes were lost, and these were not.
    try:
        yield
    except Error as error:
        log.error("a transaction has ended, but its invalidation is not confirmed: %s", error)


def _start(writes: Iterable[Write]) -> list[Sent]:
    started = []
    for write in writes:
        with _logged():
            started.append(write.start())
    return started


def send(writes: Iterable[Write]) -> None:
    for sent in _start(writes):
        with _logged():
            sent.result()


async def asend(writes: Iterable[Write]) -> None:
    for sent in _start(writes):
        with _logged():
            await sent.wait()


def wrap(owner: type, name: str, replacement: Callable[..., object]) -> None:
    """Replaces a method with one that is also given the original, as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)


# A child is not in its parent's transactions, and must never use their sockets.
os.register_at_fork(after_in_child=lambda: _joined.set(()))
