"""Waits for the library's calls, on a thread or on an event loop."""

from __future__ import annotations

import asyncio
import time
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from ._native import Mailbox, generation

if TYPE_CHECKING:
    from ._native import Task

T = TypeVar("T")

# Python handles signals, such as Ctrl-C, only between two sleeps.
LONGEST_SLEEP = 0.05


def block_on(task: Task[T]) -> T:
    try:
        if isinstance(time.sleep, BuiltinFunctionType):
            while not task.wait(LONGEST_SLEEP):
                pass
        else:
            # gevent has replaced `sleep`, and the load that this waits for may be on this thread.
            while not task.wait(0):
                time.sleep(0.001)
        return task.result()
    finally:
        task.cancel()


async def wait_for(task: Task[T]) -> T:
    try:
        loop = asyncio.get_running_loop()
        waiters = _by_loop.get(loop)
        if waiters is None or waiters.generation != generation():
            waiters = _by_loop[loop] = _Waiters(loop)
        while not task.poll(waiters.mailbox, id(task)):
            woken = waiters.by_task[id(task)] = loop.create_future()
            try:
                await woken
            finally:
                del waiters.by_task[id(task)]
        return task.result()
    finally:
        task.cancel()


class _Waiters:
    """The tasks that one event loop waits for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.generation = generation()
        self.mailbox = Mailbox()
        self.by_task: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.mailbox.fileno(), self._wake)

    def _wake(self) -> None:
        for number in self.mailbox.take() or ():
            woken = self.by_task.get(number)
            if woken is not None and not woken.done():
                woken.set_result(None)


_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()
