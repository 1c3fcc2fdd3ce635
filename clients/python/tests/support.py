"""Small tools for the tests."""

import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Only a failing test waits this long.
PATIENCE = 60


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def until(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)
    return found


def listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Gate:
    """Holds a cached function until the test opens it."""

    def __init__(self) -> None:
        self.reached, self.opened = threading.Event(), threading.Event()

    def pass_through(self) -> None:
        self.reached.set()
        assert self.opened.wait(PATIENCE)

    def wait_until_reached(self) -> None:
        assert self.reached.wait(PATIENCE)


def in_thread(function: Callable[..., T], *args: object) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function, *args)
    finally:
        pool.shutdown(wait=False)


def waiting(function: Callable[..., T], *args: object) -> Future[T]:
    """Starts a call, and returns once it is blocked inside snowshed."""
    threads = []

    def call() -> T:
        threads.append(threading.get_ident())
        return function(*args)

    def is_blocked() -> bool:
        frame = threads and sys._current_frames().get(threads[0])
        return bool(frame) and frame.f_code.co_name == "block_on"

    future = in_thread(call)
    until(is_blocked)
    # Its claim has yet to reach Redis.
    time.sleep(0.05)
    return future
