"""A node of the fleet, and the decorator."""

from __future__ import annotations

import inspect
import json
import pickle
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Mapping
from datetime import datetime, timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload
from uuid import UUID

from . import _native, _process
from ._cached import AsyncCached, Cached, Definition
from ._errors import Closed
from ._keys import Keys
from ._loading import Storing
from ._settings import (
    Changes,
    Cutover,
    Duration,
    Filter,
    check_functions,
    checked_tags,
    duration,
    positive,
)
from ._waiting import block_on, wait_for
from .transactions import Write

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
R = TypeVar("R")

# A query that takes seconds is a fault, but a function may simply be slow.
PATIENCE = timedelta(minutes=5)


def _to_pickle(value: object) -> bytes:
    return pickle.dumps(value, protocol=5)


def _to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


ENCODINGS: dict[str, tuple[Callable[[Any], bytes], Callable[[bytes], object]]] = {
    "pickle": (_to_pickle, pickle.loads),
    "json": (_to_json, json.loads),
}


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> AsyncCached[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R]: ...


def connect(
    url: str,
    *,
    namespace: str | None = None,
    liveness: Duration | None = None,
    memory: int | None = None,
    username: str | None = None,
    password: str | None = None,
    sentinel_password: str | None = None,
    ca_file: str | PathLike[str] | None = None,
    cert: str | PathLike[str] | None = None,
    key: str | PathLike[str] | None = None,
) -> Shed:
    """A node of the fleet on this Redis.

    It raises ValueError for a wrong URL or password. If Redis is down, the node starts without it.
    """
    if not isinstance(url, str):
        raise TypeError("url must be a string, such as redis://127.0.0.1")
    shed = Shed(
        redis=url,
        namespace=namespace,
        liveness=duration("liveness", liveness),
        memory=positive("memory", memory),
        username=username,
        password=password,
        sentinel_password=sentinel_password,
        ca_file=ca_file,
        cert=cert,
        key=key,
    )
    try:
        block_on(shed._node().check())
    except BaseException:
        shed.close()
        raise
    return shed


def embedded(*, memory: int | None = None) -> Shed:
    """A node that needs no Redis. It shares nothing with other processes, not even forked ones."""
    return Shed(memory=positive("memory", memory))


class Shed:
    """One node of a fleet, from `connect` or `embedded`. In a forked child it is a new node."""

    def __init__(self, **settings: object) -> None:
        self._settings = defaultdict(lambda: None, settings)
        self._nodes: dict[int, _native.Node] = {}
        self._is_closed = False
        self._functions: dict[tuple[str, str], Cached[..., Any] | AsyncCached[..., Any]] = {}
        self._origins: dict[str, dict[str, object]] = {}

    def _node(self) -> _native.Node:
        if self._is_closed:
            raise Closed("the node is closed")
        node = self._nodes.get(_native.generation())
        if node is None:
            _process.start()
            node = self._nodes.setdefault(_native.generation(), _native.Node(self._settings))
        return node

    def cached(
        self,
        name: str,
        *,
        ttl: Duration | None = None,
        jitter: float | None = None,
        absent_ttl: Duration | None = None,
        stale_for: Duration | None = None,
        max_wait: Duration | None = None,
        version: str | int = "",
        tags: Callable[[Any], Iterable[str]] | Iterable[str] = (),
        valid_until: Callable[[Any], datetime | None] | None = None,
        batch: Callable[..., Any] | None = None,
        copy: bool = True,
        encoding: Literal["pickle", "json"] = "pickle",
        ignore: Iterable[str] = (),
        key: Mapping[str, Any] | None = None,
        key_rule: Callable[[Any], object] | None = None,
        filter: Filter | None = None,
        cutover: Cutover | None = None,
        changes: Changes | None = None,
        origin: str | None = None,
        identity: str | None = None,
        max_concurrency: int | None = None,
        max_per_second: int | None = None,
        timeout: Duration | None = None,
        queue_wait: Duration | None = None,
    ) -> Decorator:
        """Caches a function under a name, which must mean the same values in every process.

        Durations are seconds or timedeltas. docs/python.md explains the settings.
        """
        if not isinstance(name, str):
            raise TypeError('cached needs a name, as in @shed.cached("film")')
        _native.Node.check_name("cache name", name)
        if encoding not in ENCODINGS:
            raise ValueError('encoding must be "pickle" or "json"')
        for group, kind in [(filter, Filter), (cutover, Cutover), (changes, Changes)]:
            if group is not None and not isinstance(group, kind):
                raise TypeError(f"{kind.__name__.lower()} must be a snowshed.{kind.__name__}")
        check_functions(batch=batch, valid_until=valid_until, key_rule=key_rule)
        if key is not None and not isinstance(key, Mapping):
            raise TypeError('key must be a dict of key rules, such as {"type": "int"}')
        if duration("timeout", timeout) == timedelta(0):
            raise ValueError("timeout must be more than 0")
        encode, decode = ENCODINGS[encoding]
        tags_of, fixed_tags = (tags, []) if callable(tags) else (None, checked_tags(tags))
        storing = Storing(name, encode, decode, fixed_tags, tags_of, valid_until)
        limits = {
            "identity": identity,
            "max_concurrency": positive("max_concurrency", max_concurrency),
            "max_per_second": positive("max_per_second", max_per_second),
            "timeout": duration("timeout", timeout),
            "queue_wait": duration("queue_wait", queue_wait),
        }

        def decorate(given: Any) -> Any:
            binding = type(given) if isinstance(given, classmethod | staticmethod) else None
            function = given.__func__ if binding else given
            is_async = _check_kind(function, batch)
            keys = Keys(inspect.signature(function), ignore, key)

            def bytes_of(item: object) -> bytes:
                return keys.of_parts(keys.parts_of((), item)).spelt

            # Only JSON is shared with servers. Other parameters would give a key another meaning.
            shape = keys.names if len(keys.names) > 1 else []
            settings = {
                "name": name,
                "version": str(version) if encoding == "json" else f"pickle {shape} {version}",
                "ttl": duration("ttl", ttl),
                "jitter": jitter,
                "absent_ttl": duration("absent_ttl", absent_ttl),
                "stale_for": duration("stale_for", stale_for),
                "max_wait": duration("max_wait", max_wait),
                "key": keys.rule,
                "origin": self._origin(origin or name, limits),
                "filter": filter and filter._native(bytes_of),
                "cutover": cutover and cutover._native(),
                "changes": changes and changes._native(bytes_of),
            }
            _native.Function._check(self._node(), settings)
            definition = Definition(
                name=name,
                function=function,
                binding=binding,
                is_async=is_async,
                node=self._node,
                settings=settings,
                keys=keys,
                key_rule=key_rule,
                batch=batch,
                storing=storing,
                copy=bool(copy),
            )
            return self._add(definition, str(version))

        return decorate

    def _origin(self, name: str, limits: dict[str, Any]) -> dict[str, object]:
        """The first function of an origin gives its settings. Later ones may only repeat them."""
        _native.Node.check_name("origin name", name)
        given = {setting: value for setting, value in limits.items() if value is not None}
        defaults = limits | {"name": name, "timeout": PATIENCE, "queue_wait": PATIENCE}
        known = self._origins.setdefault(name, defaults | given)
        for setting, value in given.items():
            if known[setting] != value:
                raise ValueError(f"the origin {name} already has another {setting}")
        return known

    def _add(self, definition: Definition, version: str) -> object:
        earlier = self._functions.get((definition.name, version))
        if earlier is not None and not _is_same(earlier.__wrapped__, definition.function):
            raise ValueError(
                f"another function is cached as {definition.name} already, and the two would get "
                "each other's values. Give this one another name or version"
            )
        cached: Cached[..., Any] | AsyncCached[..., Any]
        cached = AsyncCached(definition) if definition.is_async else Cached(definition)
        self._functions[definition.name, version] = cached
        return cached

    def _invalidation(self, cache: str, keys: tuple[object, ...]) -> Write:
        _native.Node.check_name("cache name", cache)
        for key in keys:
            if type(key) not in (int, str, UUID):
                raise TypeError(f"a key must be an int, a str or a UUID, not {type(key).__name__}")
        spelt = [_ONE_PART.of_parts((key,)).spelt for key in keys or [""]]
        return Write(lambda: self._node().invalidate(cache, spelt))

    def _purge(self, tags: Iterable[str]) -> Write:
        checked = checked_tags(tags)
        return Write(lambda: self._node().purge(checked))

    def _cutover(self, cache: str) -> Write:
        _native.Node.check_name("cache name", cache)
        return Write(lambda: self._node().cutover(cache))

    def _ready(self) -> _native.Task[None]:
        for function in list(self._functions.values()):
            function._own_cache("")
        return self._node().ready()

    def _close(self) -> _native.Task[None] | None:
        self._is_closed = True
        node = self._nodes.get(_native.generation())
        return node.close() if node else None

    def invalidate(self, cache: str, *keys: int | str | UUID) -> None:
        """Invalidates keys of any cache in the fleet, such as a server's.

        With no keys, it invalidates the one value of a cache whose key has no parts.
        """
        self._invalidation(cache, keys)._submit()

    async def ainvalidate(self, cache: str, *keys: int | str | UUID) -> None:
        await self._invalidation(cache, keys)._asubmit()

    def purge(self, *tags: str) -> None:
        """Returns once no process can serve a value with any of these tags."""
        self._purge(tags)._submit()

    async def apurge(self, *tags: str) -> None:
        await self._purge(tags)._asubmit()

    def cutover(self, cache: str) -> None:
        """Invalidates every key of any cache in the fleet."""
        self._cutover(cache)._submit()

    async def acutover(self, cache: str) -> None:
        await self._cutover(cache)._asubmit()

    def sync(self, origin: str | None = None) -> None:
        """Waits until servers that follow a database have invalidated all its earlier commits."""
        block_on(self._node().sync(origin))

    async def async_(self, origin: str | None = None) -> None:
        await wait_for(self._node().sync(origin))

    def ready(self) -> None:
        """Waits until this process has joined the fleet and has its functions' filters."""
        block_on(self._ready())

    async def aready(self) -> None:
        await wait_for(self._ready())

    def close(self) -> None:
        """Leaves the fleet, as a normal exit does too. Later calls raise `Closed`."""
        if task := self._close():
            block_on(task)

    async def aclose(self) -> None:
        if task := self._close():
            await wait_for(task)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_ONE_PART = Keys(inspect.signature(lambda key: None), (), None)


def _check_kind(function: Callable[..., Any], batch: Callable[..., Any] | None) -> bool:
    """Says whether the function is `async def`."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("a generator can't be cached; return a list")
    is_async = inspect.iscoroutinefunction(function)
    if not is_async and inspect.iscoroutinefunction(batch):
        raise TypeError("batch can be async def only if the function is")
    return is_async


def _is_same(one: Callable[..., Any], other: Callable[..., Any]) -> bool:
    """Whether it is one function, perhaps in a module that was loaded again."""
    return one == other or (
        inspect.isfunction(one)
        and inspect.isfunction(other)
        and (one.__module__, one.__code__) == (other.__module__, other.__code__)
        and not one.__closure__
    )
