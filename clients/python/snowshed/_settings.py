"""The groups of settings that `Shed.cached` takes, and how times reach the library."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta, timezone
from typing import Any, Literal, TypeAlias, TypeVar

from ._native import Node, Reply

T = TypeVar("T")
Duration: TypeAlias = float | timedelta
BytesOf: TypeAlias = Callable[[Any], bytes]

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
LONGEST = timedelta(days=36500)


def duration(name: str, given: Duration | None) -> timedelta | None:
    if given is None:
        return None
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a number of seconds or a timedelta")
    if not 0 <= seconds <= LONGEST.total_seconds():
        raise ValueError(f"{name} must be from 0 to 100 years")
    return timedelta(seconds=seconds)


def positive(name: str, given: int | None) -> int | None:
    if given is not None and (not isinstance(given, int) or given < 1):
        raise ValueError(f"{name} must be a whole number, 1 or more")
    return given


def check_functions(**given: object) -> None:
    for name, function in given.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")


def checked_tags(tags: Iterable[str]) -> list[str]:
    if isinstance(tags, str):
        raise TypeError("tags must be a list of strings, not one string")
    if not isinstance(tags, Iterable):
        raise TypeError(f"tags must be a list of strings, not {type(tags).__name__}")
    tags = list(tags)
    for tag in tags:
        if not isinstance(tag, str):
            raise TypeError(f"a tag must be a string, not {type(tag).__name__}")
        Node.check_tag(tag)
    return tags


def from_microseconds(time: int) -> datetime:
    return EPOCH + timedelta(microseconds=time)


def to_microseconds(name: str, time: datetime) -> int:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise TypeError(f"{name} must be a datetime with a time zone")
    return (time - EPOCH) // timedelta(microseconds=1)


def _finished(result: T | Awaitable[T]) -> T:
    if inspect.iscoroutine(result):
        return asyncio.run(result)  # type: ignore[no-any-return]
    return result  # type: ignore[return-value]


@dataclass(frozen=True)
class Filter:
    """Turns away the keys that `keys()` doesn't give. One process of the fleet calls it."""

    keys: Callable[[], Iterable[Any] | Awaitable[Iterable[Any]]]
    _: KW_ONLY
    kind: Literal["bloom", "counting", "cuckoo"] = "bloom"
    false_positive_rate: float | None = None
    rebuild: Duration | None = None
    timeout: Duration | None = None
    version: str | None = None

    def _native(self, bytes_of: BytesOf) -> dict[str, object]:
        check_functions(keys=self.keys)

        def scan(_as_of: datetime, reply: Reply) -> None:
            for key in _finished(self.keys()):
                reply.add(bytes_of(key))
            reply.done()

        return vars(self) | {
            "scan": scan,
            "rebuild": duration("rebuild", self.rebuild),
            "timeout": duration("timeout", self.timeout),
        }


@dataclass(frozen=True)
class Cutover:
    """Ends every value at the instants of a cron `schedule`, in an IANA `timezone`.

    `ready(as_of)` says whether the data of the period that starts then is in.
    """

    schedule: str
    timezone: str
    _: KW_ONLY
    hold: Duration | None = None
    ready: Callable[[datetime], object] | None = None

    def _native(self) -> dict[str, object]:
        check_functions(ready=self.ready)

        def ready(as_of: datetime, reply: Reply) -> None:
            reply.done(is_ready=bool(self.ready and _finished(self.ready(as_of))))

        return vars(self) | {"hold": duration("hold", self.hold), "ready": self.ready and ready}


_Changed: TypeAlias = Iterable[tuple[Any, datetime]]


@dataclass(frozen=True)
class Changes:
    """Invalidates the keys that `since(time)` gives, each paired with the time of its change."""

    since: Callable[[datetime], _Changed | Awaitable[_Changed]]
    _: KW_ONLY
    every: Duration | None = None
    overlap: Duration | None = None

    def _native(self, bytes_of: BytesOf) -> dict[str, object]:
        check_functions(since=self.since)

        def since(time: datetime, reply: Reply) -> None:
            rows = _finished(self.since(time))
            changed = [(bytes_of(key), to_microseconds("a change's time", at)) for key, at in rows]
            reply.done(changed=changed)

        return {
            "since": since,
            "every": duration("every", self.every),
            "overlap": duration("overlap", self.overlap),
        }
