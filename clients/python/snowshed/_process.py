"""What a process with a node needs: a thread for the library's logs and calls, and a clean exit.

A node that vanishes makes the fleet's next invalidations wait for `liveness`. `atexit` alone won't
prevent that. The workers of `multiprocessing` and Celery end with `os._exit`, and uvicorn's with
`signal.raise_signal`. Neither has a hook, so both are wrapped. `sigterm.rs` covers a plain SIGTERM.
"""

import atexit
import logging
import os
import selectors
import signal
import threading
from collections.abc import Callable
from datetime import datetime
from typing import NoReturn

from . import _native
from ._settings import from_microseconds

log = logging.getLogger("snowshed")

running_loads: set[_native.Load] = set()
_mailboxes: dict[int, _native.Mailbox] = {}


def start() -> None:
    mailbox = _native.process_mailbox()
    if _mailboxes.setdefault(_native.generation(), mailbox) is not mailbox:
        return
    if len(_mailboxes) == 1:
        _wrap_exits()
    threading.Thread(target=_listen, args=[mailbox], name="snowshed", daemon=True).start()


def text_of(error: BaseException) -> str:
    """An exception as other callers and processes are told of it."""
    return f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()


def _listen(mailbox: _native.Mailbox) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(mailbox.fileno(), selectors.EVENT_READ)
        # Under gevent this is a greenlet, which a forked child inherits.
        while (letters := mailbox.take()) is not None:
            for letter in letters:
                if isinstance(letter[0], int):
                    log.log(letter[0], "%s", letter[1])
                else:
                    threading.Thread(target=_answer, args=letter, daemon=True).start()
            selector.select()


def _answer(
    function: Callable[[datetime, _native.Reply], None], time: int, reply: _native.Reply
) -> None:
    try:
        function(from_microseconds(time), reply)
    except BaseException as error:
        reply.fail(text_of(error))


@atexit.register
def _leave() -> None:
    task = _native.leave()
    if task is None:
        return
    while not task.wait(0.005):
        # They would never end, and the node would wait for them.
        for load in list(running_loads):
            load.give_up()
    # The last lines may say that an invalidation was lost.
    for letter in _native.process_mailbox().take() or ():
        if isinstance(letter[0], int):
            log.log(letter[0], "%s", letter[1])


def _wrap_exits() -> None:
    plain_exit, plain_raise = os._exit, signal.raise_signal

    def _exit(status: int) -> NoReturn:
        try:
            _leave()
        finally:
            plain_exit(status)

    def raise_signal(signalnum: int, /) -> None:
        is_fatal = signalnum == signal.SIGTERM and signal.getsignal(signalnum) == signal.SIG_DFL
        if is_fatal and os.getpid() != 1:
            _leave()
        plain_raise(signalnum)

    os._exit, signal.raise_signal = _exit, raise_signal
