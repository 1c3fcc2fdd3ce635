"""Plain functions: values, errors, invalidation and settings."""

import logging
import pickle
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone

import pytest
from support import Gate, in_thread, until, waiting

import snowshed
from snowshed import Shed

Connect = Callable[..., Shed]


def test_a_value_is_loaded_once_for_two_nodes_and_an_invalidation_reaches_both(
    connect: Connect,
) -> None:
    runs = []

    def load(film_id: int) -> dict:
        runs.append(film_id)
        return {"id": film_id, "run": len(runs)}

    one, other = (connect().cached("film")(load) for _ in range(2))
    assert [one(42), other(42), one(42), other(film_id=42)] == [{"id": 42, "run": 1}] * 4
    one.invalidate(42)
    assert [other(42), one(42)] == [{"id": 42, "run": 2}] * 2
    other.cutover()
    assert [one(42), other(42)] == [{"id": 42, "run": 3}] * 2


def test_each_caller_has_its_own_copy_unless_copy_is_false() -> None:
    original = {"actors": [1]}
    with snowshed.embedded() as shed:
        copied = shed.cached("copied")(lambda: original)
        shared = shed.cached("shared", copy=False)(lambda: original)
        for _ in range(3):
            copied()["actors"].append(2)
        assert copied() == original == {"actors": [1]}
        assert shared() is shared() is shared.get_many([()])[0]


def test_none_is_an_absence_with_its_own_life_and_other_false_values_are_not(shed: Shed) -> None:
    runs = []

    @shed.cached("row", absent_ttl=0.05)
    def row(key: int) -> object:
        runs.append(key)
        return [None, 0, "", []][key]

    assert [row(key) for key in range(4)] == [None, 0, "", []]
    time.sleep(0.1)
    assert [row(key) for key in range(4)] == [None, 0, "", []]
    assert runs == [0, 1, 2, 3, 0]


@pytest.mark.parametrize("error", [LookupError("no film"), StopIteration("no film")])
def test_the_runner_gets_its_own_exception_and_waiters_an_origin_error(
    connect: Connect, error: Exception
) -> None:
    gate, outcomes = Gate(), [error, "found"]

    def load(key: int) -> str:
        gate.pass_through()
        outcome = outcomes.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    here, there = (connect().cached("film")(load) for _ in range(2))
    there.invalidate(0)
    runner = in_thread(here, 1)
    gate.wait_until_reached()
    waiter = waiting(here, 1)
    gate.opened.set()
    assert runner.exception() is error
    assert (error.__cause__, error.__context__) == (None, None)
    with pytest.raises(snowshed.OriginError, match=f"{type(error).__name__}: no film"):
        waiter.result()
    assert there(1) == "found"


def test_keys_that_raise_do_not_fail_the_others(shed: Shed) -> None:
    film = shed.cached("film")(lambda key: {0: "found"}[key])
    for key in range(1, 100):
        with pytest.raises(KeyError):
            film(key)
    assert film(0) == "found"


def test_an_invalidation_during_a_slow_load_leaves_no_stale_value(connect: Connect) -> None:
    gate, database = Gate(), {"price": 1}

    def load(key: str) -> int:
        price = database[key]
        gate.pass_through()
        return price

    slow, writer = (connect().cached("price")(load) for _ in range(2))
    early = in_thread(slow, "price")
    gate.wait_until_reached()
    database["price"] = 2
    writer.invalidate("price")
    late = waiting(slow, "price")
    gate.opened.set()
    assert (early.result(), late.result()) == (1, 2)
    assert (slow("price"), writer("price")) == (2, 2)


def test_an_interrupted_run_hands_the_load_on(shed: Shed) -> None:
    gate = Gate()

    @shed.cached("film")
    def film(key: int) -> str:
        if gate.reached.is_set():
            return "second"
        gate.pass_through()
        raise KeyboardInterrupt

    runner = in_thread(film, 1)
    gate.wait_until_reached()
    waiter = waiting(film, 1)
    gate.opened.set()
    assert isinstance(runner.exception(), KeyboardInterrupt)
    assert waiter.result() == "second"


def test_past_the_timeout_waiters_fail_and_the_runner_keeps_its_result(shed: Shed) -> None:
    gate = Gate()
    film = shed.cached("film", timeout=1)(lambda key: gate.pass_through() or "slow")
    runner = in_thread(film, 1)
    gate.wait_until_reached()
    with pytest.raises(snowshed.Timeout):
        film(1)
    gate.opened.set()
    assert runner.result() == "slow"


def test_more_slow_calls_than_permits_take_turns_and_none_fails(shed: Shed) -> None:
    gate, started = Gate(), []
    patient = shed.cached("patient")(lambda key: started.append(key) or gate.pass_through() or key)
    calls = [in_thread(patient, key) for key in range(20)]
    until(lambda: len(started) == 16)
    # The library's own `queue_wait` is 2 s.
    time.sleep(2.2)
    assert len(started) == 16
    gate.opened.set()
    assert [call.result() for call in calls] == list(range(20))


def test_functions_of_one_origin_share_its_budget(shed: Shed) -> None:
    gate = Gate()
    first = shed.cached("first", origin="db", max_concurrency=1, queue_wait=0.5)(gate.pass_through)
    second = shed.cached("second", origin="db")(lambda: 2)
    shed.ready()
    held = in_thread(first)
    gate.wait_until_reached()
    with pytest.raises(snowshed.Overloaded):
        second()
    gate.opened.set()
    held.result()
    with pytest.raises(ValueError, match="db already has another max_concurrency"):
        shed.cached("third", origin="db", max_concurrency=2)(lambda: 3)


def test_stale_for_answers_in_place_of_an_exception(
    shed: Shed, caplog: pytest.LogCaptureFixture
) -> None:
    values = ["old"]
    rate = shed.cached("rate", ttl=0.3, stale_for=60)(lambda: values.pop())
    assert rate() == "old"
    time.sleep(0.35)
    assert rate() == "old"
    # A caller whose claim takes 100 ms gets the old value without running the function.
    until(lambda: rate() and "old value is served: IndexError" in caplog.text)
    rate.invalidate()
    with pytest.raises((IndexError, snowshed.OriginError), match="pop from empty list"):
        rate()


def test_a_value_ends_at_its_valid_until(shed: Shed) -> None:
    now, runs = datetime.now(timezone.utc), []

    @shed.cached("offer", valid_until=lambda end: end)
    def offer(hours: int) -> datetime:
        runs.append(hours)
        return now + timedelta(hours=hours)

    assert [offer(hours) for hours in (1, -1, 1, -1)]
    assert runs == [1, -1, -1]


class Old:
    pass


def test_a_value_that_no_longer_unpickles_is_a_miss(
    connect: Connect, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    runs = []
    before = connect().cached("film")(lambda key: Old())
    after, later = (connect().cached("film")(lambda key: runs.append(key) or "new") for _ in "12")
    assert isinstance(before(1), Old)
    monkeypatch.delattr(sys.modules[__name__], "Old")
    assert [after(1), after(1), later(1), before(1)] == ["new"] * 4
    assert runs == [1]
    assert "a value of film can't be decoded" in caplog.text


def test_a_value_that_cannot_be_stored_is_a_clear_error(shed: Shed) -> None:
    with pytest.raises(TypeError, match="cannot pickle"):
        shed.cached("lock")(lambda: threading.Lock())()
    with pytest.raises(snowshed.OriginError, match="over the limit"):
        shed.cached("huge")(lambda: bytes(17 << 20))()


def test_two_functions_cannot_share_a_name_by_accident(shed: Shed) -> None:
    def times(factor: int) -> Callable[[int], int]:
        return lambda key: key * factor

    double = shed.cached("times")(times(2))
    with pytest.raises(ValueError, match="another function is cached as times"):
        shed.cached("times")(times(3))
    assert (double(5), shed.cached("times", version=3)(times(3))(5)) == (10, 15)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"ttl": 0}, "ttl must be at least"),
        ({"ttl": "5m"}, "ttl must be a number of seconds"),
        ({"stale_for": -1}, "stale_for must be from 0"),
        ({"jitter": 2}, "jitter must be from 0 to 1"),
        ({"tags": "menu"}, "not one string"),
        ({"tags": None}, "tags must be a list"),
        ({"timeout": 0}, "timeout must be more than 0"),
        ({"batch": 5}, "batch must be a function"),
        ({"key": lambda key: key}, "key must be a dict"),
        ({"filter": snowshed.Filter([1, 2])}, "keys must be a function"),
        ({"ignore": ["db"]}, "no parameter named db"),
        ({"key": {"typ": "int"}}, "unknown field `typ`"),
        ({"max_concurrency": 0}, "max_concurrency must be"),
        ({"cutover": snowshed.Cutover("daily", "UTC")}, "is not a cron line"),
        ({"filter": snowshed.Filter(list, false_positive_rate=0.9)}, "rate"),
    ],
)
def test_a_wrong_setting_fails_at_the_decorator(wrong: dict, message: str) -> None:
    with snowshed.embedded() as shed, pytest.raises((TypeError, ValueError), match=message):
        shed.cached("film", **wrong)(lambda key: key)


def test_a_wrong_url_fails_without_showing_its_password() -> None:
    with pytest.raises(ValueError, match="redis") as raised:
        snowshed.connect("http://:hunter2@127.0.0.1")
    assert "hunter2" not in str(raised.value)


def test_a_closed_node_answers_nothing(shed: Shed) -> None:
    film = shed.cached("film")(lambda key: key)
    film(1)
    shed.close()
    for call in (lambda: film(1), lambda: film.invalidate(1), lambda: shed.purge("tag")):
        with pytest.raises(snowshed.Closed):
            call()


def test_the_librarys_logs_reach_logging(shed: Shed, caplog: pytest.LogCaptureFixture) -> None:
    with pytest.raises(ZeroDivisionError):
        shed.cached("share", batch=lambda keys: 1 / 0)(lambda key: key).get_many([1, 2])
    (line,) = until(lambda: [it for it in caplog.records if 'cache="share"' in it.getMessage()])
    assert (line.name, line.levelno) == ("snowshed", logging.WARNING)
    assert line.getMessage().startswith("a load failed")


@snowshed.embedded().cached("named")
def named(key: int) -> int:
    """Its own words."""
    return key


def test_a_cached_function_keeps_its_name_and_is_pickled_by_it() -> None:
    assert (named.__name__, named.__doc__) == ("named", "Its own words.")
    assert pickle.loads(pickle.dumps(named)) is named
