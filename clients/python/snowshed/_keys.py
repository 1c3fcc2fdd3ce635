"""Which key a call has. `spelling.rs` writes the bytes; here is what it needs from Python."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from functools import cached_property
from inspect import BoundArguments, Parameter, Signature
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from . import _native

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

MAX_TYPES = 1000
PART_TYPES: dict[str, Callable[[str], object]] = {"int": int, "uuid": UUID, "text": str}
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Key(NamedTuple):
    variant: str
    spelt: bytes


class _Plain:
    """An instance of this is as large as one that has only its `__dict__`."""


class Keys:
    """The keys of one function."""

    def __init__(
        self, signature: Signature, ignore: Iterable[str], rule: Mapping[str, Any] | None
    ) -> None:
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        for name in self._ignored - signature.parameters.keys():
            raise ValueError(f"ignore: the function has no parameter named {name}")
        self._whole = signature
        kept = [it for it in signature.parameters.values() if it.name not in self._ignored]
        self._kept = signature.replace(parameters=kept)
        self.names = [parameter.name for parameter in kept]
        self._is_positional = all(it.kind < Parameter.VAR_POSITIONAL for it in kept)
        self._is_variadic = any(it.kind in VARIADIC for it in kept)
        self._types: dict[str, type] = {}

        self.rule = None if rule is None else _native.Rule(json.dumps(dict(rule)))
        types = self.rule.types if self.rule else ["text"] * len(kept)
        if self.rule and (len(types) != len(kept) or self._is_variadic):
            raise ValueError("key must have one part for each parameter that is not ignored")
        texts = [name for name, kind in zip(self.names, types, strict=True) if kind == "text"]
        self._last_text = texts[-1] if texts else None
        self.native = self._compile(self._whole)
        self._native_kept = self._compile(self._kept)

    def _compile(self, signature: Signature) -> _native.Signature:
        def part(name: str) -> dict[str, object]:
            return {
                "describe": lambda value: self._describe(name, value),
                "may_have_colon": name == self._last_text,
                "is_typed": self.rule is not None,
            }

        return _native.Signature(
            [
                {
                    "name": name,
                    "kind": int(parameter.kind),
                    "default": [] if parameter.default is Parameter.empty else [parameter.default],
                    "part": None if name in self._ignored else part(name),
                }
                for name, parameter in signature.parameters.items()
            ]
        )

    def of_call(self, args: Args, kwargs: Kwargs | None) -> Key:
        return _key(self.native, self._whole, args, kwargs)

    def of_parts(self, args: Args, kwargs: Kwargs | None = None) -> Key:
        """The key for just those arguments that are not ignored."""
        return _key(self._native_kept, self._kept, args, kwargs)

    def lead(self, instance: object) -> Args:
        """What a method's instance adds to the parts of its keys."""
        return (instance,) if next(iter(self._whole.parameters), "") in self.names else ()

    def parts_of(self, lead: Args, item: Any) -> Args:
        """An item of `get_many` is the one argument, or else a tuple of the arguments."""
        return (*lead, *item) if self._is_several(lead, item) else (*lead, item)

    def item_of(self, lead: Args, parts: Args) -> object:
        own = parts[len(lead) :]
        return own[0] if len(own) == 1 and not self._is_several(lead, own[0]) else own

    def _is_several(self, lead: Args, item: object) -> bool:
        is_single = len(self.names) - len(lead) == 1 and not self._is_variadic
        return isinstance(item, tuple) and not is_single

    def check_ignored(self, given: Kwargs) -> None:
        for name in given.keys() - self._ignored:
            raise TypeError(f"{name} is not an ignored parameter, so it belongs in each key")

    def call_of(self, parts: Args, ignored: Kwargs) -> tuple[Args, Kwargs]:
        if self._is_positional and not self._ignored:
            return parts, ignored
        given = self._kept.bind(*parts).arguments | ignored
        bound = BoundArguments(self._whole, given)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def ignored_lead(self, instance: object) -> Kwargs:
        first = next(iter(self._whole.parameters), "")
        return {first: instance} if first in self._ignored else {}

    def canonical(self, rule: _native.Rule, key: Key) -> tuple[Key, Args] | None:
        """The key and its parts as the rule has them, or None if it breaks the rule."""
        found = rule.canonical(key.spelt)
        if found is None:
            return None
        parts = zip(rule.types, found[1], strict=True)
        return Key(key.variant, found[0]), tuple(PART_TYPES[kind](text) for kind, text in parts)

    def bound_parts(self, args: Args, kwargs: Kwargs) -> Args:
        bound = self._whole.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments[name] for name in self.names)

    def with_parts(self, args: Args, kwargs: Kwargs, parts: Args) -> tuple[Args, Kwargs]:
        bound = self._whole.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments.update(zip(self.names, parts, strict=True))
        return bound.args, bound.kwargs

    def _describe(self, parameter: str, value: Any) -> tuple[str, object, bool]:
        """The name of a value's type, data that stands for it, and whether that is its own text."""
        kind = type(value)
        if isinstance(value, type):
            return "type", self._name_of(value), False
        if hasattr(kind, "__cache_key__"):
            return self._name_of(kind), value.__cache_key__(), False
        if (text := _text_of(value)) is not None:
            return self._name_of(kind), text, True
        if (data := _data_of(value, is_self=parameter == "self")) is not None:
            return self._name_of(kind), data, False
        lack = (
            "attributes beside its fields" if dataclasses.is_dataclass(kind) else "no stable text"
        )
        raise TypeError(
            f"the argument {parameter} can't be part of a key, since {kind.__qualname__} has "
            f"{lack}. Pass an id, give the class a __cache_key__ method, or, if the result "
            f'does not depend on it, use ignore=["{parameter}"]'
        )

    def _name_of(self, kind: type) -> str:
        # `multiprocessing` imports the main module under another name. Python 3.13 moved `Path`.
        module = kind.__module__.replace("__mp_main__", "__main__").removesuffix("._local")
        name = f"{module}.{kind.__qualname__}"
        if self._types.setdefault(name, kind) is not kind:
            raise TypeError(f"two classes are named {name}, so their keys can't be told apart")
        if len(self._types) > MAX_TYPES:
            del self._types[name]
            raise TypeError(f"a function's arguments can have {MAX_TYPES} classes")
        return name


def _key(native: _native.Signature, signature: Signature, args: Args, kwargs: Kwargs | None) -> Key:
    key = native.key(args, kwargs)
    if key is None:
        # For its error, which says what doesn't fit.
        signature.bind(*args, **kwargs or {})
        raise TypeError("the arguments don't fit the function")
    return Key(*key)


def _text_of(value: object) -> str | None:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, UUID | Decimal | PurePath):
        return str(value)
    if isinstance(value, date) and not isinstance(value, datetime):
        return value.isoformat()
    return None


def _data_of(value: Any, *, is_self: bool) -> object:
    if isinstance(value, Enum):
        return value.value if isinstance(value, Flag) else value.name
    if isinstance(value, datetime | time):
        return value.isoformat(), getattr(value.tzinfo, "key", None), value.fold
    if isinstance(value, timedelta):
        return value.days, value.seconds, value.microseconds
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple(value)
    if dataclasses.is_dataclass(value):
        return _fields_of(value)
    return () if is_self and _has_no_state(value) else None


def _fields_of(value: Any) -> dict[str, object] | None:
    """None if the instance holds more than its fields, as one of a subclass may."""
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    others = getattr(value, "__dict__", {}).keys() - fields.keys() - {"__orig_class__"}
    is_whole = all(isinstance(getattr(type(value), name, None), cached_property) for name in others)
    return fields if is_whole else None


def _has_no_state(value: object) -> bool:
    kind = type(value)
    return (
        getattr(value, "__dict__", None) == {}
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        # A base class that is written in C keeps its state outside `__dict__`.
        and kind.__basicsize__ <= _Plain.__basicsize__
        and kind.__itemsize__ == 0
    )
