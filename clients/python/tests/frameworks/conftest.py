from apps import make_app
from databases import mysql, mysql_server, postgres, postgres_server, sqlite, sqlite_file

__all__ = [
    "make_app",
    "mysql",
    "mysql_server",
    "postgres",
    "postgres_server",
    "sqlite",
    "sqlite_file",
]
