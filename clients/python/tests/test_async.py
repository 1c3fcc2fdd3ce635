"""`async def` functions."""

import asyncio
import inspect
import itertools

import pytest

import snowshed
from snowshed import Shed


def test_frameworks_see_a_coroutine_function_whose_calls_are_coroutines(shed: Shed) -> None:
    class Films:
        @shed.cached("film")
        async def film(self, key: int) -> int:
            return key

    for function in (Films.film, Films().film):
        assert inspect.iscoroutinefunction(function)
    assert not inspect.iscoroutinefunction(shed.cached("plain")(lambda: 1))
    for _ in range(2):
        call = Films().film(1)
        assert inspect.iscoroutine(call)
        assert asyncio.run(call) == 1


def test_many_tasks_run_it_once_and_the_loop_goes_on_meanwhile(shed: Shed) -> None:
    runs = []

    @shed.cached("film")
    async def film(key: int) -> list:
        runs.append(key)
        await asyncio.sleep(0.05)
        return [key]

    async def main() -> None:
        films = await asyncio.gather(*(film(at % 2) for at in range(500)))
        assert films == [[0], [1]] * 250
        assert len(set(map(id, films))) == 500
        assert await asyncio.create_task(film(1)) == [1]

    asyncio.run(main())
    assert sorted(runs) == [0, 1]


def test_writes_can_be_awaited_and_outside_a_loop_they_block(shed: Shed) -> None:
    count = itertools.count()

    @shed.cached("film", tags=["films"])
    async def film(key: int) -> int:
        return next(count)

    async def main() -> None:
        await shed.aready()
        assert await film(1) == 0
        writes = [
            lambda: film.invalidate(1),
            lambda: film.ainvalidate(key=1),
            lambda: film.invalidate_many([1]),
            lambda: shed.ainvalidate("film", 1),
            lambda: shed.apurge("films"),
            film.cutover,
            lambda: shed.acutover("film"),
        ]
        for run, write in enumerate(writes, 1):
            # The read starts only when it is awaited.
            read = film(1)
            await write()
            assert [await read, await film(1)] == [run, run]
        await shed.async_()

    asyncio.run(main())
    film.invalidate(1)
    assert asyncio.run(film(1)) == 8
    asyncio.run(film.invalidate(1))
    assert asyncio.run(film(1)) == 9
    asyncio.run(shed.aclose())


def test_a_write_that_is_not_awaited_on_a_loop_blocks(shed: Shed) -> None:
    count = itertools.count()

    @shed.cached("film")
    async def film(key: int) -> int:
        return next(count)

    async def main() -> None:
        assert await film(1) == 0
        film.invalidate(1)
        assert await film(1) == 1
        await asyncio.create_task(film.invalidate(1))
        assert await film(1) == 2

    asyncio.run(main())


def test_a_cancelled_runner_hands_the_load_on_and_a_cancelled_waiter_leaves(shed: Shed) -> None:
    async def main() -> None:
        started = asyncio.Event()

        @shed.cached("film")
        async def film(key: int) -> str:
            if started.is_set():
                return "second"
            started.set()
            return await asyncio.Future()

        runner = asyncio.create_task(film(1))
        await started.wait()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(film(1), 0.05)
        waiter = asyncio.create_task(film(1))
        await asyncio.sleep(0.02)
        runner.cancel()
        assert await waiter == "second"
        assert runner.cancelled()

    asyncio.run(main())


def test_the_runner_gets_its_exception_and_waiters_an_origin_error(shed: Shed) -> None:
    error = LookupError("no film")

    @shed.cached("film")
    async def film(key: int) -> None:
        await asyncio.sleep(0.01)
        raise error

    async def main() -> list:
        await shed.aready()
        return await asyncio.gather(*(film(1) for _ in range(3)), return_exceptions=True)

    errors = asyncio.run(main())
    assert errors.count(error) == 1
    assert sum(isinstance(it, snowshed.OriginError) for it in errors) == 2


def test_a_value_ends_with_what_it_read_in_tasks_and_threads_but_not_with_others_reads(
    shed: Shed,
) -> None:
    count = itertools.count()
    plain = shed.cached("plain")(lambda key: key)

    async def find(keys: list[int]) -> dict:
        return {key: key for key in keys}

    @shed.cached("film", batch=find)
    async def film(key: int) -> int:
        return key

    @shed.cached("page", max_concurrency=1)
    async def page() -> int:
        await asyncio.sleep(0.02)
        await asyncio.gather(film(1), film.get_many([2, 3]), asyncio.to_thread(plain, 4))
        return next(count)

    async def main() -> None:
        await asyncio.gather(page(), film(9))
        await film.invalidate(9)
        assert await page() == 0
        for run, (function, key) in enumerate([(film, 1), (film, 3), (plain, 4)], 1):
            await function.ainvalidate(key)
            assert [await page(), await page()] == [run, run]

    asyncio.run(main())
