"""Several processes: forks, exits, signals and the GIL."""

import json
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import redis
from support import PATIENCE, Gate, in_thread

from snowshed import Shed

Start = Callable[..., subprocess.Popen]

PRELUDE = """
import json, multiprocessing, os, signal, sys, threading, time
import snowshed

shed = snowshed.connect(**json.loads(sys.argv[1]))

@shed.cached("film")
def film(key):
    return os.getpid()
"""


@pytest.fixture
def start(settings: dict, tmp_path: Path) -> Iterator[Start]:
    """Runs a program that has `shed` and `film`."""
    programs = []

    def start(code: str, **changed: object) -> subprocess.Popen:
        path = tmp_path / f"program{len(programs)}.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        command = [sys.executable, "-u", path, json.dumps(settings | changed)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        programs.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return programs[-1]

    yield start
    for program in programs:
        program.kill()
        program.communicate()


def output(program: subprocess.Popen) -> str:
    printed, _ = program.communicate(timeout=PATIENCE)
    assert program.returncode == 0
    return printed.strip()


def present_nodes(settings: dict) -> int:
    """How many nodes an invalidation would wait for."""
    client = redis.Redis.from_url(settings["url"])
    count = """
        local count = 0
        for _ in pairs(cmsgpack.unpack(redis.call('HGET', KEYS[1], 'present'))) do
            count = count + 1
        end
        return count
    """
    hashes = client.scan_iter(f"*{settings['namespace']}*", count=10000, _type="hash")
    (control,) = {key for key in hashes if client.hexists(key, "present")}
    return client.eval(count, 1, control)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_200_callers_in_4_processes_run_the_function_once(start: Start, method: str) -> None:
    code = f"""
        from concurrent.futures import ThreadPoolExecutor

        @shed.cached("slow")
        def slow(key):
            print("ran")
            time.sleep(0.3)
            return os.getpid()

        def worker(barrier, answers):
            barrier.wait()
            with ThreadPoolExecutor(50) as pool:
                answers.put(list(pool.map(slow, [1] * 50)))

        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            barrier, queue = context.Barrier(4), context.Queue()
            for _ in range(4):
                context.Process(target=worker, args=(barrier, queue)).start()
            answers = [answer for _ in range(4) for answer in queue.get()]
            print(len(answers), len(set(answers)))
    """
    assert output(start(code)) == "ran\n200 1"


def test_a_worker_that_holds_the_gil_keeps_its_presence_and_delays_no_invalidation(
    start: Start, shed: Shed, settings: dict
) -> None:
    worker = start("""
        import ctypes
        print(film(1))
        # A PyDLL's calls keep the GIL.
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
        print(film(1))
    """)
    assert int(worker.stdout.readline()) == worker.pid
    film = shed.cached("film")(lambda key: "new")
    assert film(1) == worker.pid
    # A worker that had lost its presence would not be waited for, which would prove nothing.
    time.sleep(settings["liveness"] + 0.5)
    assert present_nodes(settings) == 2
    film.invalidate(1)
    assert present_nodes(settings) == 2
    assert film(1) == "new"
    assert output(worker) == "new"


EXITS = {
    "end": "film(1)",
    "exception": "film(1); raise LookupError",
    "os._exit": "film(1); os._exit(0)",
    "inside a load": "shed.cached('exits')(lambda: os._exit(0))()",
    "sigterm": "film(1); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)",
    "raise_signal": """
        film(1)
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        signal.raise_signal(signal.SIGTERM)
    """,
    "process": """
        worker = multiprocessing.get_context("fork").Process(target=film, args=[1])
        worker.start()
        worker.join()
    """,
    "pool": """
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(film, range(20), 1)
    """,
}


@pytest.mark.parametrize("way", EXITS)
def test_a_process_leaves_the_fleet_however_it_exits(
    start: Start, settings: dict, way: str
) -> None:
    status = start(EXITS[way], liveness=300).wait(PATIENCE)
    statuses = {"exception": 1, "sigterm": -signal.SIGTERM, "raise_signal": -signal.SIGTERM}
    assert status == statuses.get(way, 0)
    assert present_nodes(settings) == 0


def test_a_killed_process_does_not_leave(start: Start, settings: dict) -> None:
    start("film(1); os.kill(os.getpid(), signal.SIGKILL)", liveness=60).wait(PATIENCE)
    assert present_nodes(settings) == 1


def test_a_child_is_a_new_node_and_its_exit_leaves_its_parent_present(
    start: Start, settings: dict
) -> None:
    parent = start("""
        film(1)
        ours, theirs = multiprocessing.Pipe()
        if os.fork() == 0:
            theirs.recv()
            print(film(1) == os.getpid())
            shed.close()
            sys.exit()
        film.invalidate(1)
        ours.send("invalidated")
        print(os.wait()[1])
        input()
    """)
    assert [parent.stdout.readline(), parent.stdout.readline()] == ["True\n", "0\n"]
    assert present_nodes(settings) == 1


def test_children_work_that_were_forked_inside_a_load_while_other_threads_call(
    start: Start,
) -> None:
    code = """
        import itertools

        def churn():
            for key in itertools.count():
                film(key)
                film.invalidate(key)

        @shed.cached("forks")
        def forks(key):
            return os.fork()

        for _ in range(3):
            threading.Thread(target=churn, daemon=True).start()
        for key in range(15):
            if forks(key) == 0:
                os._exit(film(f"child {key}") != os.getpid())
            print(os.wait()[1], end="")
    """
    assert output(start(code)) == "0" * 15


def test_a_process_exits_cleanly_while_a_daemon_thread_is_in_a_cached_function(
    start: Start,
) -> None:
    code = """
        started = threading.Event()

        @shed.cached("endless")
        def endless():
            started.set()
            while True:
                time.sleep(0.001)

        class SlowToExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        sys.modules["slow"] = SlowToExit()
        threading.Thread(target=endless, daemon=True).start()
        started.wait()
    """
    assert output(start(code)) == ""


def test_under_gevent_a_waiter_lets_the_runner_run(start: Start) -> None:
    code = """
        import gevent.monkey
        gevent.monkey.patch_all()

        @shed.cached("slow")
        def slow():
            print("ran")
            time.sleep(0.05)
            return 1

        print(sum(call.get() for call in [gevent.spawn(slow) for _ in range(20)]))
    """
    assert output(start(code)) == "ran\n20"


def test_ctrl_c_ends_a_wait(start: Start, shed: Shed) -> None:
    gate = Gate()
    runner = in_thread(shed.cached("film")(lambda key: gate.pass_through() or "slow"), 1)
    gate.wait_until_reached()
    waiter = start("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        shed.ready()
        try:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            film(1)
        except KeyboardInterrupt:
            print("interrupted")
        print(film(1))
    """)
    assert waiter.stdout.readline() == "interrupted\n"
    gate.opened.set()
    assert (runner.result(), output(waiter)) == ("slow", "slow")
