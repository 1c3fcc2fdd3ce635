"""A cached function, and the same bound to an instance."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from . import _frames, _native, transactions
from ._keys import Args, Key, Keys, Kwargs
from ._loading import Call, Miss, Split, Storing, finish, unwrapped
from ._waiting import block_on, wait_for
from .transactions import Write

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# With these, `inspect` takes an object for a function, and sees whether it is `async def`.
AS_FUNCTION = (
    *functools.WRAPPER_ASSIGNMENTS,
    "__code__",
    "__globals__",
    "__defaults__",
    "__kwdefaults__",
)


@dataclass(frozen=True)
class Definition:
    """All that `Shed.cached` was told."""

    name: str
    function: Callable[..., Any]
    binding: type | None  # `classmethod` or `staticmethod`
    is_async: bool
    node: Callable[[], _native.Node]
    settings: Mapping[str, object]
    keys: Keys
    key_rule: Callable[[Any], object] | None
    batch: Callable[..., Any] | None
    storing: Storing
    copy: bool


class _Calls:
    """The calls that a function and a bound method share. `_bound` is the instance, if any."""

    _function: _Function
    _bound: Args

    def _lead(self) -> Args:
        return self._function._definition.keys.lead(*self._bound) if self._bound else ()

    def _invalidation(self, calls: Iterable[tuple[Args, Kwargs | None]]) -> Write:
        definition = self._function._definition
        keys = [definition.keys.of_parts(*call).spelt for call in calls]
        return Write(lambda: definition.node().invalidate(definition.name, keys))

    def _of_one(self, args: Args, kwargs: Kwargs) -> Write:
        return self._invalidation([((*self._lead(), *args), kwargs)])

    def _of_many(self, keys: Iterable[Any]) -> Write:
        parts_of, lead = self._function._definition.keys.parts_of, self._lead()
        return self._invalidation((parts_of(lead, item), None) for item in _listed(keys))

    def _of_all(self) -> Write:
        definition = self._function._definition
        return Write(lambda: definition.node().cutover(definition.name))

    def inspect(self, /, *args: object, **kwargs: object) -> dict[str, Any]:
        """Says what is held for a key, with its age and tags. It loads nothing, and blocks."""
        key = self._function._definition.keys.of_parts((*self._lead(), *args), kwargs)
        return dict(json.loads(block_on(self._function._own_cache(key.variant).inspect(key.spelt))))

    async def ainvalidate(self, /, *args: object, **kwargs: object) -> None:
        """`invalidate`, without blocking the event loop."""
        await self._of_one(args, kwargs)._asubmit()

    async def ainvalidate_many(self, keys: Iterable[Any]) -> None:
        """`invalidate_many`, without blocking the event loop."""
        await self._of_many(keys)._asubmit()

    async def acutover(self) -> None:
        """`cutover`, without blocking the event loop."""
        await self._of_all()._asubmit()


class _BlockingCalls(_Calls, Generic[R]):
    def get_many(self, keys: Iterable[Any], /, **ignored: object) -> list[R]:
        """The keys' values, in order. A key is the one argument, or a tuple of the arguments."""
        outcomes = finish(self._function._read_many(self._bound, _listed(keys), ignored))
        return [unwrapped(outcome) for outcome in outcomes]

    def invalidate(self, /, *args: object, **kwargs: object) -> None:
        """Returns once no process can serve the old value. Leave out any ignored arguments."""
        self._of_one(args, kwargs)._submit()

    def invalidate_many(self, keys: Iterable[Any]) -> None:
        """Invalidates keys as `get_many` takes them."""
        self._of_many(keys)._submit()

    def cutover(self) -> None:
        """Invalidates every key."""
        self._of_all()._submit()


class _AwaitedCalls(_Calls, Generic[R]):
    async def get_many(self, keys: Iterable[Any], /, **ignored: object) -> list[R]:
        """The keys' values, in order. A key is the one argument, or a tuple of the arguments."""
        outcomes = await self._function._read_many(self._bound, _listed(keys), ignored)
        return [unwrapped(outcome) for outcome in outcomes]

    def invalidate(self, /, *args: object, **kwargs: object) -> Awaitable[None]:
        """Ends once no process can serve the old value. If it is not awaited, it blocks."""
        return _awaitable(self._of_one(args, kwargs))

    def invalidate_many(self, keys: Iterable[Any]) -> Awaitable[None]:
        """Invalidates keys as `get_many` takes them."""
        return _awaitable(self._of_many(keys))

    def cutover(self) -> Awaitable[None]:
        """Invalidates every key."""
        return _awaitable(self._of_all())


class _Done(Coroutine[Any, Any, None]):
    """A coroutine that has nothing left to do, so need not be awaited."""

    def send(self, value: object) -> None:
        raise StopIteration

    def throw(self, *error: Any) -> None:
        super().throw(*error)

    def close(self) -> None:
        pass

    def __await__(self) -> Generator[Any, Any, None]:
        yield from ()


class _Pending(Coroutine[Any, Any, None]):
    """A write to await. Dropped without that, as by a plain function on the loop, it blocks."""

    def __init__(self, write: Write) -> None:
        self._write = write

    @functools.cached_property
    def _steps(self) -> Coroutine[Any, Any, None]:
        return self._write._asubmit()

    def send(self, value: object) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._steps.close()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._steps.__await__()

    def __del__(self) -> None:
        if "_steps" not in vars(self):
            self._write._submit()


def _awaitable(write: Write) -> Awaitable[None]:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return _Pending(write)
    write._submit()
    return _Done()


def _listed(keys: Iterable[Any]) -> list[Any]:
    if isinstance(keys, str | bytes):
        raise TypeError("give a list of keys, not one string")
    return list(keys)


class _Function(_native.Function):
    """The native base class answers hits, and passes the other calls to `_read`."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]
    _bound: Args = ()

    def __new__(cls, definition: Definition) -> Self:
        keys, decode = definition.keys.native, definition.storing.decode
        return super().__new__(cls, keys, decode, definition.copy, definition.is_async)

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, AS_FUNCTION, ())  # type: ignore[arg-type]
        # Another cached function's private attributes would hide this one's.
        if not isinstance(definition.function, _Function):
            vars(self).update(getattr(definition.function, "__dict__", {}))
        self.__wrapped__ = definition.function
        self._definition = definition
        self._function = self

    def __repr__(self) -> str:
        return f"<snowshed.{type(self).__name__} {self._definition.name}>"

    def __reduce__(self) -> str:
        return self.__qualname__

    def _bind(self, method: type[_Method], instance: object, owner: type | None) -> object:
        if self._definition.binding is classmethod:
            return method(self, owner or type(instance))  # type: ignore[arg-type]
        is_unbound = instance is None or self._definition.binding is staticmethod
        return self if is_unbound else method(self, instance)  # type: ignore[arg-type]

    def _may_hit(self) -> bool:
        """A read inside a load must be recorded, which a hit is not."""
        return _frames.current() is None and not transactions._must_bypass()

    def _own_cache(self, variant: str) -> _native.Cache:
        return self._cache(self._definition.node(), self._definition.settings, variant)

    def _miss(self, variant: str, keys: list[bytes], call: Call, split: Split) -> Miss:
        definition, cache = self._definition, self._own_cache(variant)
        return Miss(definition.is_async, definition.storing, self._decode, cache, keys, call, split)

    def _miss_of_one(self, args: Args, kwargs: Kwargs) -> Miss | None:
        """None if the key breaks a rule."""
        definition, keys = self._definition, self._definition.keys
        key = keys.of_call(args, kwargs)
        if keys.rule or definition.key_rule:
            accepted = self._accept(key, keys.bound_parts(args, kwargs))
            if accepted is None:
                return None
            key, (args, kwargs) = accepted[0], keys.with_parts(args, kwargs, accepted[1])
        call = functools.partial(definition.function, *args, **kwargs)
        return self._miss(key.variant, [key.spelt], lambda _: call(), lambda _, value: [value])

    def _accept(self, key: Key, parts: Args) -> tuple[Key, Args] | None:
        keys, key_rule = self._definition.keys, self._definition.key_rule
        accepted = keys.canonical(keys.rule, key) if keys.rule else (key, parts)
        if accepted is None or (key_rule and not key_rule(keys.item_of((), accepted[1]))):
            return None
        return accepted

    async def _read_many(self, bound: Args, items: list[Any], ignored: Kwargs) -> list[Any]:
        definition, keys = self._definition, self._definition.keys
        keys.check_ignored(ignored)
        lead = keys.lead(*bound) if bound else ()
        every = [keys.parts_of(lead, item) for item in items]
        accepted = [self._accept(keys.of_parts(parts), parts) for parts in every]
        by_variant: dict[str, dict[bytes, Args]] = {}
        for key, parts in filter(None, accepted):
            by_variant.setdefault(key.variant, {})[key.spelt] = parts

        outcomes: dict[Key, Any] = {}
        for variant, wanted in by_variant.items():
            if definition.batch is None:
                others = ignored | (keys.ignored_lead(*bound) if bound else {})
                found = await self._read_each(variant, wanted, others)
            else:
                batch = functools.partial(definition.batch, *bound, **ignored)
                found = await self._miss_of_batch(batch, lead, variant, wanted).outcomes()
            outcomes.update(zip((Key(variant, spelt) for spelt in wanted), found, strict=True))
        return [None if it is None else outcomes[it[0]] for it in accepted]

    async def _read_each(
        self, variant: str, wanted: dict[bytes, Args], ignored: Kwargs
    ) -> list[Any]:
        # One round trip brings all that Redis has into this process.
        task = self._own_cache(variant).read(list(wanted))
        await wait_for(task) if self._definition.is_async else block_on(task)
        outcomes = []
        for parts in wanted.values():
            call = self._definition.keys.call_of(parts, ignored)
            outcome = self._hit(*call)
            if outcome is self:
                miss = self._miss_of_one(*call)
                outcome = miss and (await miss.outcomes())[0]
            outcomes.append(outcome)
        return outcomes

    def _miss_of_batch(
        self, batch: Callable[..., Any], lead: Args, variant: str, wanted: dict[bytes, Args]
    ) -> Miss:
        keys, spelt, every = self._definition.keys, list(wanted), list(wanted.values())

        def call(places: list[int]) -> object:
            return batch([keys.item_of(lead, every[place]) for place in places])

        def split(places: list[int], rows: Any) -> list[Any]:
            values = {}
            for row in rows.items() if isinstance(rows, Mapping) else rows:
                if not isinstance(row, tuple) or len(row) != 2:
                    raise TypeError("batch must return a dict, or (key, value) pairs")
                values[keys.of_parts(keys.parts_of(lead, row[0])).spelt] = row[1]
            return [values.get(spelt[place]) for place in places]

        return self._miss(variant, spelt, call, split)


class _Method(functools.partial[Any]):
    """`inspect` knows how to look through a partial."""

    @property
    def _function(self) -> Any:
        return self.func

    @property
    def _bound(self) -> Args:
        return self.args

    def __getattr__(self, name: str) -> object:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.func, name)


class _BlockingMethod(_Method, _BlockingCalls[Any]):  # type: ignore[override]
    pass


class _AwaitedMethod(_Method, _AwaitedCalls[Any]):  # type: ignore[override]
    pass


class Cached(_Function, _BlockingCalls[R], Generic[P, R]):
    """A plain function or method under `Shed.cached`."""

    def _read(self, args: Args, kwargs: Kwargs | None) -> Any:
        miss = self._miss_of_one(args, kwargs or {})
        return miss and unwrapped(finish(miss.outcomes())[0])

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Cached[..., R]: ...
    @overload
    def __get__(
        self: Cached[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Cached[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self._bind(_BlockingMethod, instance, owner)


class AsyncCached(_Function, _AwaitedCalls[R], Generic[P, R]):
    """An `async def` function or method under `Shed.cached`."""

    async def _read(self, args: Args, kwargs: Kwargs | None) -> Any:
        value = self._hit(args, kwargs)
        if value is not self:
            return value
        miss = self._miss_of_one(args, kwargs or {})
        return miss and unwrapped((await miss.outcomes())[0])

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]: ...

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> AsyncCached[..., R]: ...
    @overload
    def __get__(
        self: AsyncCached[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> AsyncCached[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self._bind(_AwaitedMethod, instance, owner)
