"""examples/django-shop, started by the commands in its README."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import pytest
from databases import Database, program
from support import PATIENCE, free_port, listens, until

SHOP = Path(__file__).parents[4] / "examples/django-shop"


@dataclass
class Shop:
    port: int
    env: dict[str, str]

    def request(self, path: str, method: str = "GET") -> tuple[int, str]:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def page(self, path: str) -> str:
        return self.request(path)[1]

    def is_cached(self, path: str) -> bool:
        return len({self.page(path) for _ in range(10)}) == 1

    def psql(self, sql: str) -> None:
        command = ["psql", "-q", self.env["DATABASE_URL"], "-c", sql]
        subprocess.run(command, env=self.env, check=True)


@pytest.fixture(scope="module")
def shop(
    postgres_server: Database, redis_url: str, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Shop]:
    postgres_server.run("CREATE DATABASE shop")
    programs = [sys.executable, os.environ["SNOWSHED_BIN"], program("psql")]
    env = os.environ | {
        "DATABASE_URL": postgres_server.url.removesuffix("postgres") + "shop",
        "REDIS_URL": redis_url,
        "PATH": os.pathsep.join([*map(os.path.dirname, programs), os.environ["PATH"]]),
    }
    port, log = free_port(), tmp_path_factory.mktemp("shop") / "log"
    script = re.findall(r"```sh\n(.*?)```", (SHOP / "README.md").read_text(), re.DOTALL)[1]
    script = script.replace(" serve ", " serve --resp-port 0 --http-port 0 ")
    script = script.replace("gunicorn ", f"gunicorn --no-control-socket --bind 127.0.0.1:{port} ")
    with log.open("w") as errors:
        command = ["bash", "-eo", "pipefail", "-c", script + "wait"]
        shell = subprocess.Popen(command, cwd=SHOP, env=env, stderr=errors, start_new_session=True)
    try:
        until(lambda: shell.poll() is not None or (" ready" in log.read_text() and listens(port)))
        assert shell.poll() is None, log.read_text()
        yield Shop(port, env)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
        print(log.read_text())


def test_an_update_in_psql_shows_and_leaves_other_pages_cached(shop: Shop) -> None:
    until(lambda: all(map(shop.is_cached, ["/", "/products/1", "/products/2"])))
    assert "$25.00" in shop.page("/products/1") and "$25.00" in shop.page("/")
    teapot = shop.page("/products/2")
    shop.psql("UPDATE product SET price = 19 WHERE id = 1")
    until(lambda: "$19.00" in shop.page("/products/1") and "$19.00" in shop.page("/"))
    assert shop.page("/products/2") == teapot


def test_a_new_product_shows_and_a_deleted_one_goes(shop: Shop) -> None:
    assert shop.request("/products/3")[0] == 404
    shop.psql("INSERT INTO product VALUES (3, 'Cup & saucer', 4, 1)")
    until(lambda: all("Cup &amp; saucer" in shop.page(path) for path in ["/", "/products/3"]))
    shop.psql("DELETE FROM product WHERE id = 3")
    until(lambda: shop.request("/products/3")[0] == 404 and "saucer" not in shop.page("/"))


def test_a_buyer_s_next_page_shows_the_sale(shop: Shop) -> None:
    for stock in range(5, 0, -1):
        assert f"{stock} in stock" in shop.page("/products/2")
        assert shop.request("/products/2/buy", "POST")[0] == 302
    assert shop.request("/products/2/buy", "POST")[0] == 409
