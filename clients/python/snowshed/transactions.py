"""How a database library tells snowshed of its transactions.

An invalidation must come after the commit, and what a transaction alone can see must not be cached.
`snowshed.django` and `snowshed.sqlalchemy` use this. With no watcher it costs nothing.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from ._native import SlowHits
from ._waiting import block_on, wait_for

if TYPE_CHECKING:
    from ._native import Task

__all__ = ["Sent", "Watcher", "Write", "watch"]


class Watcher(Protocol):
    """Each method is called in its caller's own thread and context."""

    def defer(self, write: Write) -> bool:
        """If the caller is in a transaction, keeps `write` for the commit and returns True."""

    async def adefer(self, write: Write) -> bool:
        """The same, for a write that is awaited."""

    def has_deferred(self) -> bool:
        """Whether the caller's transaction keeps a write. If so, its calls bypass every cache."""

    def load(self) -> AbstractContextManager[Callable[[], bool]]:
        """Surrounds a run of a cached function, and gives a test of whether it may be shared.

        That is asked before and after the run. After a no, another caller gets to load the key.
        """

    def aload(self) -> AbstractAsyncContextManager[Callable[[], Awaitable[bool]]]:
        """The same, for an `async def` function."""


_watcher: Watcher | None = None


def watch(watcher: Watcher | None) -> None:
    """Sets the process's one watcher."""
    global _watcher
    _watcher = watcher


class Sent:
    """A write that is under way. It goes on whether or not anybody waits, which one caller may."""

    def __init__(self, task: Task[None]) -> None:
        self._task = task

    def result(self) -> None:
        block_on(self._task)

    async def wait(self) -> None:
        await wait_for(self._task)


class Write:
    """An invalidation, a purge or a cutover. It can be sent any number of times."""

    def __init__(self, send: Callable[[], Task[None]]) -> None:
        self._send = send
        # For as long as a watcher may hold this, hits must ask `has_deferred`.
        self._slow_hits = None if _watcher is None else SlowHits()

    def __call__(self) -> None:
        self.start().result()

    def start(self) -> Sent:
        return Sent(self._send())

    def _submit(self) -> None:
        if _watcher is None or not _watcher.defer(self):
            self()

    async def _asubmit(self) -> None:
        if _watcher is None or not await _watcher.adefer(self):
            await self.start().wait()


def _must_bypass() -> bool:
    return _watcher is not None and _watcher.has_deferred()
