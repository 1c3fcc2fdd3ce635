"""Real databases for the session, each with a table of products and a function that writes.

`SNOWSHED_TEST_POSTGRES` and `SNOWSHED_TEST_MYSQL` name folders of other versions' programs.
"""

import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
import pymysql
import pytest
from support import free_port, until

NOBODY = 65534
TABLE = "CREATE TABLE product (id integer PRIMARY KEY, price integer NOT NULL)"


@dataclass
class Database:
    """`connection` commits each statement, and belongs to no framework."""

    vendor: str
    url: str
    port: int
    connection: Any

    def run(self, sql: str) -> list[tuple]:
        cursor = self.connection.cursor()
        cursor.execute(sql)
        return list(cursor.fetchall()) if cursor.description else []

    def price(self) -> int:
        return self.run("SELECT price FROM product WHERE id = 1")[0][0]

    def reset(self) -> "Database":
        self.run("DELETE FROM product")
        self.run("INSERT INTO product VALUES (1, 10), (2, 20), (3, 30)")
        return self


def program(name: str, variable: str = "SNOWSHED_TEST_POSTGRES") -> str:
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    folders = [os.environ.get(variable), *debian, os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(filter(None, folders))) or name


@contextmanager
def running(command: list[str], connect: Callable[[], object], **options: Any) -> Iterator[Any]:  # noqa: ANN401
    def connected() -> object:
        assert server.poll() is None, f"{command[0]} has stopped"
        try:
            return connect()
        except (psycopg.OperationalError, pymysql.OperationalError):
            return None

    stop = options.pop("stop")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as server:
        try:
            with until(connected) as connection:
                yield connection
        finally:
            server.send_signal(stop)


@pytest.fixture(scope="session")
def postgres_server() -> Iterator[Database]:
    port = free_port()
    url = f"postgresql://app@127.0.0.1:{port}/postgres"
    with tempfile.TemporaryDirectory() as folder:
        # PostgreSQL won't run as root.
        user = {"user": NOBODY, "group": NOBODY} if os.geteuid() == 0 else {}
        if user:
            os.chown(folder, NOBODY, NOBODY)
        options = "--username=app --auth=trust --encoding=UTF8 --locale=C --no-sync --wal-segsize=1"
        initdb = [program("initdb"), "data", *options.split()]
        subprocess.run(initdb, cwd=folder, check=True, stdout=subprocess.DEVNULL, **user)
        settings = "--listen_addresses=127.0.0.1 --fsync=off --wal_level=logical --max_wal_size=256"
        command = [program("postgres"), "-D", "data", "-k", "", "-p", str(port), *settings.split()]
        with running(
            command,
            lambda: psycopg.connect(url, autocommit=True),
            stop=signal.SIGQUIT,
            cwd=folder,
            **user,
        ) as connection:
            database = Database("postgres", url, port, connection)
            database.run(TABLE)
            database.run(
                "CREATE FUNCTION reprice() RETURNS integer LANGUAGE sql"
                " AS 'UPDATE product SET price = 11 WHERE id = 1 RETURNING 1'"
            )
            yield database


@pytest.fixture(scope="session")
def mysql_server() -> Iterator[Database]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        storage = [
            "--no-defaults",
            f"--datadir={folder}/data",
            f"--tmpdir={folder}",
            "--innodb-flush-log-at-trx-commit=0",
            "--innodb-flush-method=nosync",
            "--innodb-buffer-pool-size=32M",
        ]
        if "SNOWSHED_TEST_MYSQL" in os.environ:
            server = [program("mysqld", "SNOWSHED_TEST_MYSQL"), *storage, "--mysqlx=OFF"]
            install = [*server, "--user=root", "--initialize-insecure"]
        else:
            storage += ["--innodb-log-file-size=8M", "--debug-no-sync"]
            server = [program("mariadbd"), *storage]
            install = [program("mariadb-install-db"), *storage, "--skip-test-db"]
            install.append("--auth-root-authentication-method=normal")
        subprocess.run(install, check=True, capture_output=True)
        server += ["--user=root", "--bind-address=127.0.0.1", f"--port={port}", "--skip-log-bin"]
        with running(
            [*server, f"--socket={folder}/socket"],
            lambda: pymysql.connect(host="127.0.0.1", port=port, user="root", autocommit=True),
            stop=signal.SIGKILL,
        ) as connection:
            database = Database("mysql", f"mysql://root@127.0.0.1:{port}/shop", port, connection)
            database.run("CREATE DATABASE shop")
            database.run("USE shop")
            database.run(TABLE)
            database.run(
                "CREATE FUNCTION reprice() RETURNS integer"
                " BEGIN UPDATE product SET price = 11 WHERE id = 1; RETURN 1; END"
            )
            yield database


@pytest.fixture(scope="session")
def sqlite_file(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Database]:
    path = tmp_path_factory.mktemp("sqlite") / "shop.db"
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    database = Database("sqlite", f"sqlite:///{path}", 0, connection)
    # Only in this mode can a writer commit beside a reader.
    database.run("PRAGMA journal_mode = WAL")
    database.run("PRAGMA synchronous = OFF")
    database.run(TABLE)
    yield database
    connection.close()


@pytest.fixture
def postgres(postgres_server: Database) -> Database:
    return postgres_server.reset()


@pytest.fixture
def mysql(mysql_server: Database) -> Database:
    return mysql_server.reset()


@pytest.fixture
def sqlite(sqlite_file: Database) -> Database:
    return sqlite_file.reset()
