"""A real Redis for the session, and a fleet of its own for each test."""

import os
import re
import subprocess
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from support import free_port, listens, until

import snowshed


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    port, binary = free_port(), os.environ.get("SNOWSHED_TEST_REDIS", "redis-server")
    command = [binary, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            until(lambda: listens(port))
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="session")
def fleets(redis_url: str) -> Iterator[dict]:
    """A new fleet's invalidations wait for `liveness`, so each is started some tests ahead."""

    def start() -> dict:
        settings = {"url": redis_url, "namespace": uuid.uuid4().hex, "liveness": 2}
        with snowshed.connect(**settings) as shed:
            shed.cached("start")(lambda: None)()
        return settings

    def in_turn() -> Iterator[dict]:
        started = [start() for _ in range(20)]
        while True:
            started.append(start())
            yield started.pop(0)

    return in_turn()


@pytest.fixture
def settings(fleets: Iterator[dict]) -> dict:
    return next(fleets)


@pytest.fixture
def connect(settings: dict) -> Iterator[Callable[..., snowshed.Shed]]:
    nodes = []

    def connect(**changed: object) -> snowshed.Shed:
        nodes.append(snowshed.connect(**settings | changed))
        return nodes[-1]

    yield connect
    for node in nodes:
        node.close()


@pytest.fixture
def shed(connect: Callable[..., snowshed.Shed]) -> snowshed.Shed:
    return connect()


@pytest.fixture
def serve(settings: dict, tmp_path: Path) -> Iterator[Callable[[str], int]]:
    """Starts a server in the test's fleet, and gives its RESP port."""
    servers = []

    def serve(toml: str) -> int:
        config, log = (tmp_path / f"server{len(servers)}.{ending}" for ending in ("toml", "log"))
        config.write_text(
            f"""{toml}
            [store]
            url = "{settings["url"]}"
            namespace = "{settings["namespace"]}"
            liveness = "{round(settings["liveness"] * 1000)}ms"
            """
        )
        command = [os.environ["SNOWSHED_BIN"], "serve", "--config", config]
        with log.open("w") as errors:
            ports = ["--resp-port", "0", "--http-port", "0"]
            servers.append(subprocess.Popen(command + ports, stderr=errors))
        until(lambda: " ready" in log.read_text() or servers[-1].poll() is not None)
        port = re.search(r"resp=\S+:(\d+)", log.read_text())
        assert port, log.read_text()
        return int(port[1])

    yield serve
    for server in servers:
        server.terminate()
        server.wait()
