"""A miss: claim the keys, run the function for those that this caller is to load, and decode.

It is written once, as coroutines. For a plain function they never suspend, and `finish` runs them.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from . import _frames, transactions
from ._errors import NotCached, OriginError
from ._frames import Frame
from ._native import Cache, Load, Value
from ._process import log, running_loads, text_of
from ._settings import checked_tags, to_microseconds
from ._waiting import block_on, wait_for

if TYPE_CHECKING:
    from ._native import Task, _Answers, _Fill

T = TypeVar("T")


class Raised(NamedTuple):
    """An exception on its way to the caller. A coroutine would change a StopIteration."""

    error: Exception


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a plain function's miss never suspends")


def unwrapped(outcome: Any) -> Any:
    if type(outcome) is Raised:
        raise outcome.error
    return outcome


@dataclass(frozen=True)
class Storing:
    """How a function's values are kept."""

    name: str
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], object]
    tags: list[str]
    tags_of: Callable[[Any], Iterable[str]] | None
    valid_until: Callable[[Any], datetime | None] | None

    def fill(self, value: object, frame: Frame) -> _Fill:
        tags = self.tags + frame.tags
        if value is None:
            return None, tags, None
        if self.tags_of is not None:
            tags += checked_tags(self.tags_of(value))
        end = self.valid_until(value) if self.valid_until else None
        return (
            self.encode(value),
            tags,
            None if end is None else to_microseconds("valid_until", end),
        )

    def as_if_stored(self, outcome: object) -> object:
        """A result that only its own caller gets is a copy too, with the types of any other."""
        if type(outcome) is not Raised:
            with suppress(Exception):
                return self.decode(self.encode(outcome))
        return outcome


# `call` runs the function for the keys at some places. `split` makes a value for each of that.
Call: TypeAlias = Callable[[list[int]], Any]
Split: TypeAlias = Callable[[list[int], Any], list[Any]]


@dataclass
class Miss:
    """One caller's read of distinct keys of one cache. Each outcome is a value or a `Raised`."""

    is_async: bool
    storing: Storing
    decode: Callable[[Value], Any]
    cache: Cache
    keys: Sequence[bytes]
    call: Call
    split: Split

    async def outcomes(self) -> list[Any]:
        outcomes: dict[int, Any] = {}
        wanted = list(range(len(self.keys)))
        # The second try is for values that could not be decoded.
        for _ in range(0 if transactions._must_bypass() else 2):
            own: dict[int, Any] = {}
            answers = await self._claim(wanted, own)
            if answers is None:
                outcomes |= {place: self.storing.as_if_stored(it) for place, it in own.items()}
                break
            for place, answer in zip(wanted, answers, strict=True):
                self._settle(place, answer, own, outcomes)
            self._log_hidden_error(own, outcomes)
            wanted = [place for place in wanted if place not in outcomes]
            if not wanted:
                break
        if wanted := [place for place in wanted if place not in outcomes]:
            with Frame() as frame:
                frame.make_private()
                results = await self._run(wanted)
            outcomes.update(zip(wanted, map(self.storing.as_if_stored, results), strict=True))
        return [outcomes[place] for place in range(len(self.keys))]

    async def _claim(self, wanted: list[int], own: dict[int, Any]) -> _Answers | None:
        """The keys' answers, or None if it gave up. `own` gets what this caller's runs came to."""
        parent = _frames.current()
        recorder = parent.recorder if parent else None
        keys = [self.keys[place] for place in wanted]
        task: Task[Load | _Answers] | None = self.cache.claim(keys, recorder)
        while task is not None:
            load = await wait_for(task) if self.is_async else block_on(task)
            if isinstance(load, list):
                return load
            try:
                running_loads.add(load)
                places = [wanted[index] for index in load.indexes]
                with Frame(load.recorder, load.as_of) as frame:
                    if transactions._watcher is None:
                        results = await self._run(places)
                    else:
                        results = await self._run_watched(
                            transactions._watcher, load, places, frame
                        )
                if not frame.is_private:
                    task, results = self._hand_in(load, results, frame)
                own.update(zip(places, results, strict=True))
                if frame.is_private:
                    return None
            finally:
                load.give_up()
                running_loads.discard(load)
        return None

    async def _run(self, places: list[int]) -> list[Any]:
        try:
            result = self.call(places)
            return self.split(
                places, await result if self.is_async and isawaitable(result) else result
            )
        except Exception as error:
            return [Raised(error)] * len(places)

    async def _run_watched(
        self, watcher: transactions.Watcher, load: Load, places: list[int], frame: Frame
    ) -> list[Any]:
        async with AsyncExitStack() as stack:
            may_share: Callable[[], Awaitable[bool]]
            if self.is_async:
                may_share = await stack.enter_async_context(watcher.aload())
            else:
                ask = stack.enter_context(watcher.load())

                async def may_share() -> bool:
                    return ask()

            if not await may_share():
                frame.make_private()
                frame.recorder = None
                load.give_up()
            results = await self._run(places)
            if not frame.is_private and not await may_share():
                frame.make_private()
        return results

    def _hand_in(
        self, load: Load, results: list[Any], frame: Frame
    ) -> tuple[Task[Load | _Answers] | None, list[Any]]:
        if not results or type(results[0]) is not Raised:
            try:
                return load.fill([self.storing.fill(value, frame) for value in results]), results
            except Exception as error:
                results = [Raised(error)] * len(results)
        return load.fail(text_of(results[0].error)), results

    def _log_hidden_error(self, own: dict[int, Any], outcomes: dict[int, Any]) -> None:
        for place, result in own.items():
            if type(result) is Raised and outcomes.get(place) is not result:
                name, text = self.storing.name, text_of(result.error)
                log.warning("a load of %s failed, so its old value is served: %s", name, text)
                return

    def _settle(
        self,
        place: int,
        answer: Value | Exception | None,
        own: dict[int, Any],
        outcomes: dict[int, Any],
    ) -> None:
        """Gives a key its outcome, unless it must be read again."""
        if answer is None:
            outcomes[place] = None
        elif isinstance(answer, Value):
            try:
                outcomes[place] = self.decode(answer)
            except Exception as error:
                name = self.storing.name
                log.warning(
                    "a value of %s can't be decoded, so is a miss: %s", name, text_of(error)
                )
                self.cache.reject(self.keys[place], answer)
                if place in own:
                    outcomes[place] = own[place]
        elif place not in own:
            if not isinstance(answer, NotCached):
                outcomes[place] = Raised(answer)
        elif isinstance(answer, OriginError) and type(own[place]) is not Raised:
            # The value is past one of the library's limits.
            outcomes[place] = Raised(answer)
        else:
            outcomes[place] = self.storing.as_if_stored(own[place])
