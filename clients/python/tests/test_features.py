"""Batches, tags, derived values, filters, cutovers, polling, and the server."""

import itertools
import json
import time
from collections.abc import Callable
from datetime import datetime, timezone

import pytest
import redis
from support import Gate, in_thread, until, waiting

import snowshed
from snowshed import Shed

Connect = Callable[..., Shed]


def test_inspect_explains_a_key_and_loads_nothing(connect: Connect) -> None:
    loaded = []

    @connect().cached("film", ttl=300, tags=["films"])
    def film(film_id: int) -> int:
        loaded.append(film_id)
        return film_id

    assert film(42) == 42
    held, missing = film.inspect(film_id=42), film.inspect(7)
    assert (held["key"], held["local"], held["tags"]) == ("42", True, ["films"])
    assert 0 < held["ttl_ms"] <= 330_000
    assert (missing["local"], missing["shared"], loaded) == (False, False, [42])


def test_get_many_loads_the_misses_in_one_batch(connect: Connect) -> None:
    batches = []

    def find(keys: list[int]) -> dict:
        batches.append(sorted(keys))
        return {key: key * 10 for key in keys if key != 3}

    one, other = (connect().cached("film", batch=find)(lambda key: key * 10) for _ in range(2))
    assert one(1) == 10
    assert one.get_many([2, 1, 3, 2, 4]) == [20, 10, None, 20, 40]
    assert other.get_many(range(1, 6)) == [10, 20, None, 40, 50]
    other.invalidate_many([1, 2])
    assert one.get_many(range(1, 6)) == [10, 20, None, 40, 50]
    assert one.get_many([]) == []
    assert batches == [[2, 3, 4], [5], [1, 2]]


def test_overlapping_batches_load_each_key_once(connect: Connect) -> None:
    loaded = []

    def find(keys: list[int]) -> list[tuple]:
        loaded.extend(keys)
        return [(key, -key) for key in keys]

    nodes = [connect().cached("film", batch=find)(lambda key: -key) for _ in range(2)]
    spans = [range(start, start + 1200) for start in (0, 100, 200, 300)]
    calls = [in_thread(nodes[at % 2].get_many, span) for at, span in enumerate(spans)]
    assert [call.result() for call in calls] == [[-key for key in span] for span in spans]
    assert sorted(loaded) == list(range(1500))


def test_a_batch_that_raises_or_returns_only_values_fails_its_caller(shed: Shed) -> None:
    with pytest.raises(ZeroDivisionError):
        shed.cached("raises", batch=lambda keys: 1 / 0)(lambda key: key).get_many([1, 2])
    rows = [{"id": 1, "title": "a"}]
    with pytest.raises(TypeError, match="batch must return a dict"):
        shed.cached("rows", batch=lambda keys: rows)(lambda key: key).get_many([1])


def test_a_purge_ends_the_values_and_absences_with_its_tag(connect: Connect) -> None:
    shed, runs = connect(), []

    @shed.cached("film", tags=lambda film: [f"actor:{actor}" for actor in film["actors"]])
    def film(key: int) -> dict | None:
        runs.append(key)
        snowshed.tag(f"shelf:{key // 2}")
        return {"actors": [key, 9]} if key else None

    menu = shed.cached("menu", tags=["menus"])(lambda: runs.append("menu"))

    def reloaded_after(*tags: str) -> list:
        connect().purge(*tags)
        runs.clear()
        film.get_many([0, 1, 2])
        menu()
        return runs

    assert reloaded_after("nothing") == [0, 1, 2, "menu"]
    assert reloaded_after("actor:1") == [1]
    assert reloaded_after("actor:9", "menus") == [1, 2, "menu"]
    assert reloaded_after("shelf:0") == [0, 1]


def test_a_value_ends_with_those_that_it_was_built_from(shed: Shed) -> None:
    titles, count = {1: "a"}, itertools.count()
    film = shed.cached("film", tags=["films"])(lambda key: titles[key])
    card = shed.cached("card")(lambda key: f"<{film(key)}>")
    page = shed.cached("page")(lambda key: f"{card(key)}{next(count)}")
    assert [film(1), card(1), page(1), page(1)] == ["a", "<a>", "<a>0", "<a>0"]
    ends = [lambda: film.invalidate(1), lambda: shed.purge("films"), film.cutover]
    for run, end in enumerate(ends, 1):
        titles[1] = str(run)
        end()
        assert [page(1), page(1)] == [f"<{run}>{run}"] * 2


def test_recursion_needs_only_one_permit_and_a_cycle_is_an_error(shed: Shed) -> None:
    runs = []

    @shed.cached("fibonacci", max_concurrency=1)
    def fibonacci(n: int) -> int:
        runs.append(n)
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(60) == 1548008755920
    assert len(runs) == 61
    endless = shed.cached("endless")(lambda key: endless(1 - key))
    with pytest.raises(snowshed.Cycle):
        endless(0)


def test_a_filter_turns_away_missing_keys_until_they_are_announced(shed: Shed) -> None:
    rows, runs = set(range(100)), []

    @shed.cached("film", filter=snowshed.Filter(lambda: iter(rows), false_positive_rate=1e-6))
    def film(key: int) -> int | None:
        runs.append(key)
        return key if key in rows else None

    shed.ready()
    assert film.get_many(range(90, 400)) == [*range(90, 100), *[None] * 300]
    # The filter lets a few through, to check itself.
    assert len(runs) < 30
    rows.add(500)
    film.invalidate(500)
    assert film(500) == 500


def test_a_scheduled_cutover_ends_values_and_tells_the_function_its_period(shed: Shed) -> None:
    asked = []
    each_second = snowshed.Cutover("* * * * * *", "UTC", ready=lambda at: asked.append(at) or True)
    rate = shed.cached("rate", cutover=each_second)(lambda: snowshed.as_of())
    periods = set()
    while len(periods) < 2:
        before, period, after = time.time(), rate(), time.time()
        assert int(before) <= period.timestamp() <= after and period.microsecond == 0
        periods.add(period)
        time.sleep(0.01)
    assert max(periods) in asked


def test_polled_changes_are_invalidated(shed: Shed) -> None:
    changed, count = [], itertools.count()
    changes = snowshed.Changes(lambda since: list(changed), every=0.05)
    film = shed.cached("film", changes=changes)(lambda key: next(count))
    first = film(1)
    changed.append((1, datetime.now(timezone.utc)))
    assert until(lambda: film(1) > first)


def test_max_wait_bounds_a_waiter(shed: Shed) -> None:
    gate = Gate()
    film = shed.cached("film", max_wait=0.5)(lambda key: gate.pass_through() or key)
    shed.ready()
    runner = in_thread(film, 1)
    gate.wait_until_reached()
    assert isinstance(waiting(film, 1).exception(), snowshed.Timeout)
    gate.opened.set()
    assert runner.result() == 1


def test_a_server_shares_json_values_keys_and_tags(shed: Shed, serve: Callable[[str], int]) -> None:
    port = serve("""
        origin.app = { url = "client://" }
        cache.film = { origin = "app", key = { type = "int" } }
        cache.shelf = { origin = "app" }
    """)
    server, count = redis.Redis(port=port, host="127.0.0.1"), itertools.count()

    @shed.cached("film", encoding="json", key={"type": "int"}, tags=["films"])
    def film(film_id: int) -> dict:
        return {"title": "Amélie", "run": next(count)}

    assert film(42) == json.loads(until(lambda: server.get("film:42")))
    _, token = server.execute_command("SHED.CLAIM", "film:7")
    assert server.execute_command("SHED.FILL", token, '{"by": "server"}') == 1
    assert film(7) == {"by": "server"}
    film.invalidate(7)
    assert server.get("film:7") is None
    server.delete("film:42")
    assert film(42)["run"] == 1
    server.execute_command("SHED.PURGE", "films")
    assert film(42)["run"] == 2

    # Pickled values are Python's own, but their keys are still the server's.
    shelf = shed.cached("shelf")(lambda category, page: next(count))
    assert [shelf("7", 0), shelf(7, 0), shelf(7, 0)] == [3, 4, 4]
    assert server.get("shelf:7:0") is None
    server.delete("shelf:7:0")
    assert [shelf("7", 0), shelf(7, 0)] == [5, 6]
    shed.sync()
