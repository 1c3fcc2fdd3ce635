"""A value that the application computes, cached on a client:// origin, with redis-py."""

from collections.abc import Callable, Iterable

import redis

# Returns the value, or None if there is none, and the tags that end it.
Loader = Callable[[], tuple[bytes | None, Iterable[str]]]


def get_or_load(cache: redis.Redis, key: str, load: Loader) -> bytes | None:
    """However many callers ask at once, one runs `load`. If it raises, they all do."""
    # The right to load ends when its connection closes, so this keeps one out of the pool.
    with cache.client() as connection:  # type: ignore[no-untyped-call]
        outcome, *rest = connection.execute_command("SHED.CLAIM", key)
        if outcome != b"load":
            return rest[0] if rest else None
        token = rest[0]
        try:
            value, tags = load()
            ending = ("SHED.ABSENT", token) if value is None else ("SHED.FILL", token, value)
            # It replies 0 if the key was invalidated meanwhile. The value is then only ours.
            connection.execute_command(*ending, "TAGS", *tags)
        except BaseException as error:
            connection.execute_command("SHED.FAIL", token, type(error).__name__)
            raise
        return value
