"""The run of a cached function that the present code is inside, in a thread or across `await`."""

from __future__ import annotations

from contextvars import ContextVar
from datetime import datetime, timezone

from ._native import Recorder, SlowHits, generation
from ._settings import checked_tags, from_microseconds

_innermost: ContextVar[Frame | None] = ContextVar("snowshed", default=None)


class Frame:
    """One run. Without a recorder, its values are for its own caller alone."""

    def __init__(self, recorder: Recorder | None = None, as_of: int | None = None) -> None:
        self.recorder = recorder
        self.as_of = as_of
        self.tags: list[str] = []
        self.is_private = False
        self.parent = current()
        self.generation: int | None = generation()

    def __enter__(self) -> Frame:
        self._slow_hits = SlowHits()
        _innermost.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        # A task that this run started may outlive it, with this frame in its context.
        self.generation = self.recorder = None
        self._slow_hits.close()
        if _innermost.get() is self:
            _innermost.set(self.parent)

    def make_private(self) -> None:
        """What is built from a private value is private too."""
        frame: Frame | None = self
        while frame is not None and not frame.is_private:
            frame.is_private, frame = True, frame.parent


def current() -> Frame | None:
    frame = _innermost.get()
    while frame is not None and frame.generation != generation():
        frame = frame.parent
    return frame


def _need_frame(name: str) -> Frame:
    frame = current()
    if frame is None:
        raise RuntimeError(f"snowshed.{name}() works only inside a cached function")
    return frame


def as_of() -> datetime:
    """The start of the period that is being loaded, in UTC. With no `cutover`, it is now."""
    time = _need_frame("as_of").as_of
    return datetime.now(timezone.utc) if time is None else from_microseconds(time)


def tag(*tags: str) -> None:
    """Adds tags to the value, or the absence, that the running cached function returns."""
    _need_frame("tag").tags += checked_tags(tags)
