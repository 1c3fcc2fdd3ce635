"""Real gunicorn, uvicorn and Celery, with nothing in their configs about snowshed."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import redis
from celery import Celery
from support import PATIENCE, free_port, listens, until

import snowshed

GUNICORN = "gunicorn served:wsgi --preload --bind 127.0.0.1:{port} --no-control-socket"
THREADS = " --worker-class gthread --threads 4"
UVICORN = "uvicorn served:asgi --port {port} --lifespan off --no-access-log"
CELERY = (
    "celery --app served_tasks worker --pool prefork --without-mingle --without-gossip"
    " --without-heartbeat"
)
COUNT_NODES = """
    local count = 0
    for _ in pairs(cmsgpack.unpack(redis.call('HGET', KEYS[1], 'present'))) do count = count + 1 end
    return count"""


class Server:
    def __init__(self, command: str, settings: dict, stack: ExitStack) -> None:
        self.port, self.stack = free_port(), stack
        self.prefix = f"{settings['namespace']}-test:"
        self.redis = stack.enter_context(redis.Redis.from_url(settings["url"]))
        self.redis.set(self.prefix + "price", 10)
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command.format(port=self.port).split()],
            cwd=Path(__file__).parent,
            env=os.environ | {"FLEET": json.dumps(settings)},
            start_new_session=True,
        )
        stack.callback(self.kill)
        self.celery = None
        if command.startswith("celery"):
            self.celery = stack.enter_context(Celery(broker=settings["url"], set_as_current=False))
        else:
            until(lambda: listens(self.port) or self.process.poll() is not None)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def send(self, command: str) -> None:
        """Gives the command to any worker, and doesn't wait for it."""
        assert self.process.poll() is None, "the server has stopped"
        if self.celery:
            queue = self.prefix + "queue"
            if not self.redis.llen(queue):
                self.celery.send_task("obey", [command], queue=queue)
        else:
            with socket.create_connection(("127.0.0.1", self.port)) as client:
                client.sendall(f"GET /{command} HTTP/1.0\r\n\r\n".encode())
                client.settimeout(0.1)
                with suppress(TimeoutError, ConnectionError):
                    client.recv(1000)

    def begin(self, command: str, workers: int) -> None:
        def have_begun() -> bool:
            self.send(command)
            time.sleep(0.01)
            return self.redis.scard(f"{self.prefix}begun:{command}") >= workers

        until(have_begun)

    def answers(self, command: str) -> dict[int, int | None]:
        begun, done = (f"{self.prefix}{step}:{command}" for step in ("begun", "done"))
        until(lambda: self.redis.hlen(done) >= self.redis.scard(begun))
        return {int(pid): json.loads(value) for pid, value in self.redis.hgetall(done).items()}

    def ask(self, command: str, workers: int) -> set[int | None]:
        self.begin(command, workers)
        return set(self.answers(command).values())

    def loads(self) -> int:
        return int(self.redis.get(self.prefix + "loads") or 0)

    def nodes(self) -> int:
        """How many processes the lasting fleet has on its list."""
        return self.redis.eval(COUNT_NODES, 1, self.prefix + "control/fleet")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        self.process.send_signal(how)
        self.process.wait(PATIENCE)


Start = Callable[[str], Server]


@pytest.fixture(scope="module")
def fleet(redis_url: str) -> Iterator[tuple[dict, snowshed.Shed]]:
    """One fleet for all, since a new one's first invalidation waits for `liveness`."""
    settings = {"url": redis_url, "namespace": "workers", "liveness": 3}
    with snowshed.connect(**settings) as shed:
        yield settings, shed


@pytest.fixture
def start(fleet: tuple[dict, snowshed.Shed]) -> Iterator[Start]:
    settings, shed = fleet
    with ExitStack() as stack:
        yield lambda command: Server(command, settings, stack)
    shed.cutover("price")
    with redis.Redis.from_url(settings["url"]) as client:
        client.delete(*client.keys("workers-test:*"))


@pytest.mark.parametrize(
    ("command", "workers"),
    [
        pytest.param(GUNICORN + " --workers 2", 2, id="gunicorn"),
        pytest.param(GUNICORN + " --workers 2" + THREADS, 2, id="gunicorn-gthread"),
        pytest.param(UVICORN, 1, id="uvicorn"),
        pytest.param(UVICORN + " --workers 2", 2, id="uvicorn-workers"),
        pytest.param(CELERY + " --concurrency 2", 2, id="celery"),
    ],
)
def test_workers_load_once_serve_nothing_stale_and_leave(
    start: Start, fleet: tuple[dict, snowshed.Shed], command: str, workers: int
) -> None:
    server = start(command)
    price, gate = server.prefix + "price", server.prefix + "gate"

    server.redis.set(gate, "shut")
    server.begin("together", workers)
    server.redis.delete(gate)
    assert set(server.answers("together").values()) == server.ask("again", workers) == {10}
    assert server.loads() == 1

    # A worker invalidates. Then another process does, while a worker is loading.
    server.redis.mset({price: 11, gate: "shut"})
    server.ask("invalidate", 1)
    server.begin("slow", 1)
    until(lambda: server.loads() >= 2)
    server.redis.set(price, 12)
    fleet[1].cutover("price")
    server.redis.delete(gate)
    assert 11 in server.answers("slow").values()
    assert server.ask("after", workers) == {12}

    assert server.nodes() >= workers
    server.stop()
    assert server.nodes() == 0


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(GUNICORN + " --max-requests 1", id="gunicorn"),
        pytest.param(GUNICORN + " --max-requests 1" + THREADS, id="gunicorn-gthread"),
        pytest.param(CELERY + " --concurrency 1 --max-tasks-per-child 1", id="celery"),
    ],
)
def test_a_worker_that_is_replaced_leaves_and_the_next_needs_no_load(
    start: Start, command: str
) -> None:
    server = start(command)
    assert (server.ask("read", 2), server.loads()) == ({10}, 1)
    # The first worker's exit must not have taken its parent off the list.
    assert server.nodes() >= 1
    server.stop()
    assert server.nodes() == 0


@pytest.mark.parametrize(
    ("command", "stop"),
    [
        pytest.param(GUNICORN, signal.SIGQUIT, id="gunicorn"),
        pytest.param(GUNICORN + THREADS, signal.SIGINT, id="gunicorn-gthread"),
    ],
)
def test_workers_leave_at_a_reload_and_at_a_quick_stop(
    start: Start, command: str, stop: signal.Signals
) -> None:
    server = start(command)
    server.ask("read", 1)
    server.process.send_signal(signal.SIGHUP)
    assert (server.ask("read", 2), server.loads()) == ({10}, 1)
    server.stop(stop)
    assert server.nodes() == 0
