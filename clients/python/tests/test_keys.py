"""Which calls are one key, for functions and methods."""

import inspect
import itertools
import random
from collections import deque, namedtuple
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from functools import cached_property
from pathlib import PurePath
from uuid import UUID

import pytest

import snowshed
from snowshed import Shed

ID = UUID(int=7)
Point = namedtuple("Point", ["x", "y"])


class Colour(str, Enum):
    RED = "a"


class Level(IntEnum):
    LOW = 1


class Mixed(Enum):
    NUMBER = 1
    TEXT = "1"


class Safe(str):
    pass


@dataclass
class Box:
    content: object


@pytest.fixture
def shed() -> Iterator[Shed]:
    with snowshed.embedded() as shed:
        yield shed


# fmt: off
ARGUMENTS = [
    1, "1", True, "True", 1.0, "1.0", b"1", Decimal(1), Decimal("1.0"), Level.LOW, Safe("1"), -1,
    "-1", "01", 0, False, 0.0, -0.0, None, "None", "N", "", b"", 2**70, str(2**70), "a", Colour.RED,
    PurePath("a"), "\ud800", "é", "\xff", ID, str(ID), date(2030, 1, 1), "2030-01-01",
    datetime(2030, 1, 1), datetime(2030, 1, 1, tzinfo=timezone.utc), timedelta(1), (), [], {},
    set(), frozenset(), (1,), [1], {1}, ("1",), (True,), (1, 2), Point(1, 2), ((1,), 2), (1, (2,)),
    {"a": 1}, {"a": "1"}, [("a", 1)], Box(1), Box("1"), int, str, "a:b", Safe("a:b"),
    "x" * 2000, "x" * 2001, *Mixed,
]
# fmt: on


def test_arguments_that_differ_in_value_or_type_never_share_an_answer(shed: Shed) -> None:
    count = itertools.count()
    number = shed.cached("number")(lambda argument: next(count))
    for _ in range(2):
        assert [number(argument) for argument in ARGUMENTS] == list(range(len(ARGUMENTS)))
    assert number.get_many(ARGUMENTS) == list(range(len(ARGUMENTS)))


def test_no_split_of_a_text_among_arguments_is_another_ones_key(shed: Shed) -> None:
    parts = ["", ":", "a", "a:", "1", 1, None]
    joined = shed.cached("joined")(lambda a, b, c: (a, b, c))
    for call in itertools.product(parts, repeat=3):
        assert joined(*call) == call


def test_a_call_is_one_key_however_its_arguments_are_passed(shed: Shed) -> None:
    def plain(a: int, /, b: int, c: int = 1, *rest: int, d: int = 0, **more: int) -> tuple:
        runs.append(None)
        return a, b, c, rest, d, sorted(more.items())

    cached, chance, runs, seen = shed.cached("any")(plain), random.Random(1), [], set()
    for _ in range(600):
        args = chance.choices([0, 1], k=chance.randrange(5))
        kwargs = {name: chance.randrange(2) for name in chance.sample("abcde", chance.randrange(3))}
        try:
            expected = plain(*args, **kwargs)
        except TypeError:
            with pytest.raises(TypeError):
                cached(*args, **kwargs)
            continue
        runs.clear()
        assert cached(*args, **kwargs) == expected
        assert len(runs) == (repr(expected) not in seen)
        seen.add(repr(expected))


def test_invalidating_a_text_reaches_each_type_that_is_spelt_so(shed: Shed) -> None:
    count = itertools.count()
    number = shed.cached("number")(lambda argument: next(count))
    for spellings in ([1, "1", Level.LOW], [ID, str(ID)], ["x" * 2000]):
        before = [number(it) for it in spellings]
        shed.invalidate("number", str(spellings[0]))
        assert min(number(it) for it in spellings) > max(before)


def test_an_argument_with_no_stable_text_is_an_error(shed: Shed) -> None:
    class Thing:
        def __repr__(self) -> str:
            return "thing"

    echo = shed.cached("echo")(lambda argument: 1)
    for argument in (object(), Thing(), [Thing()], Box(Thing()), print, iter([])):
        with pytest.raises(TypeError, match=r"the argument argument .* no stable text"):
            echo(argument)
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="nested more than 32 deep"):
        echo(endless)


def test_an_argument_with_state_that_its_key_would_miss_is_an_error(shed: Shed) -> None:
    class Queue(deque):
        pass

    class OwnedBox(Box):
        @cached_property
        def double(self) -> int:
            return 2 * self.content

    echo, box = shed.cached("echo")(lambda self: 1), OwnedBox(1)
    with pytest.raises(TypeError, match="Queue has no stable text"):
        echo(Queue([1]))
    assert (box.double, echo(box)) == (2, 1)
    box.owner = "a"
    with pytest.raises(TypeError, match="OwnedBox has attributes beside its fields"):
        echo(box)


@pytest.mark.parametrize("batch", [None, lambda keys, lang="en": dict.fromkeys(keys, lang)])
def test_get_many_takes_no_part_of_the_key_by_name(shed: Shed, batch: object) -> None:
    title = shed.cached("title", batch=batch)(lambda film_id, lang="en": lang)
    with pytest.raises(TypeError, match="lang is not an ignored parameter"):
        title.get_many([1], lang="de")
    assert title(1) == "en"


def test_a_batch_gets_each_key_in_a_form_that_names_it(shed: Shed) -> None:
    echo = shed.cached("echo", batch=lambda keys: {key: key for key in keys})(lambda *parts: parts)
    keys = [1, (1, 2), ((1, 2),)]
    assert echo.get_many(keys) == keys


def test_a_cache_with_no_key_is_invalidated_by_its_name_alone(shed: Shed) -> None:
    count = itertools.count()
    catalog = shed.cached("catalog")(lambda: next(count))
    assert catalog() == 0
    shed.invalidate("catalog")
    assert catalog() == 1


def test_an_ignored_argument_reaches_the_function_but_not_the_key(shed: Shed) -> None:
    @shed.cached("film", ignore=["db"])
    def film(db: dict, film_id: int) -> str:
        return db[film_id]

    assert [film({1: "a"}, 1), film(object(), 1)] == ["a", "a"]
    film.invalidate(1)
    assert film.get_many([1, 2], db={1: "b", 2: "c"}) == ["b", "c"]


def test_a_key_rule_turns_keys_away_and_gives_the_function_the_canonical_one(shed: Shed) -> None:
    runs = []
    parts = [{"case": "insensitive"}, {"type": "int", "min": 1}]

    @shed.cached("page", key={"parts": parts}, key_rule=lambda key: key[1] != 13)
    def page(title: str, number: int) -> tuple:
        runs.append((title, number))
        return runs[-1]

    assert [page("A:b", "07"), page("a:B", 7)] == [("a:b", 7)] * 2
    assert [page("a", 0), page("a", "x"), page("a", 13), page("a", None)] == [None] * 4
    page.invalidate("A:B", 7)
    assert page.get_many([("a:b", 7), ("a", 0), ("A:B", "7")]) == [("a:b", 7), None, ("a:b", 7)]
    assert len(runs) == 2


def test_a_methods_instance_is_part_of_its_key(shed: Shed) -> None:
    runs = []

    class Shop:
        def __init__(self, tenant: str) -> None:
            self.tenant = tenant

        @shed.cached("price", batch=lambda self, items: {it: (self.tenant, it) for it in items})
        def price(self, item: int) -> tuple:
            runs.append(self.tenant)
            return self.tenant, item

    with pytest.raises(TypeError, match="__cache_key__"):
        Shop("a").price(1)
    Shop.__cache_key__ = lambda self: self.tenant
    assert [Shop(tenant).price(1) for tenant in "abab"] == [("a", 1), ("b", 1)] * 2
    Shop("a").price.invalidate(1)
    assert [Shop(tenant).price(1) for tenant in "ab"] == [("a", 1), ("b", 1)]
    assert runs == ["a", "b", "a"]
    assert Shop("b").price.get_many([1, 2]) == [("b", 1), ("b", 2)]
    assert list(inspect.signature(Shop("a").price).parameters) == ["item"]


def test_an_instance_needs_no_key_if_it_has_no_state_or_is_ignored(shed: Shed) -> None:
    count = itertools.count()

    class Films:
        @shed.cached("stateless")
        def stateless(self, key: int) -> int:
            return next(count)

        @shed.cached("ignoring", ignore=["self"])
        def ignoring(self, key: int) -> int:
            return next(count)

    class Series(Films):
        pass

    assert [kind().stateless(1) for kind in (Films, Series, Films)] == [0, 1, 0]
    assert [Films().ignoring(1), Series().ignoring(1)] == [2, 2]
    Films.ignoring.invalidate(1)
    assert Films().ignoring.get_many([1]) == [3]
    Films().ignoring.invalidate(1)
    assert Films().ignoring(1) == 4


def test_class_and_static_methods_work_with_either_decorator_first(shed: Shed) -> None:
    count = itertools.count()

    class Base:
        @shed.cached("outer")
        @classmethod
        def outer(cls, key: int) -> tuple:
            return cls.__name__, next(count)

        @classmethod
        @shed.cached("inner")
        def inner(cls, key: int) -> str:
            return cls.__name__

        @shed.cached("static_outer")
        @staticmethod
        def static_outer(key: int) -> int:
            return key

        @staticmethod
        @shed.cached("static_inner")
        def static_inner(key: int) -> int:
            return key

    class Child(Base):
        pass

    assert [Base.outer(1), Child.outer(1), Base().outer(1)] == [
        ("Base", 0),
        ("Child", 1),
        ("Base", 0),
    ]
    Child.outer.invalidate(1)
    assert [Base.outer(1), Child().outer(1)] == [("Base", 0), ("Child", 2)]
    assert [Base.inner(1), Child().inner(1)] == ["Base", "Child"]
    assert {Base.static_outer(1), Base().static_outer(1), Base().static_inner(1)} == {1}
