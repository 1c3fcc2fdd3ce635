"""What a call can raise, beside the cached function's own exceptions."""


class Error(Exception):
    """The base of snowshed's errors."""

    __module__ = "snowshed"


class OriginError(Error):
    """Another caller's run of the function failed, or the value is past a limit."""

    __module__ = "snowshed"


class Timeout(Error, TimeoutError):
    """Another caller's run passed `timeout`, or this caller has waited for `max_wait`."""

    __module__ = "snowshed"


class Overloaded(Error):
    """The function could not start within `queue_wait`."""

    __module__ = "snowshed"


class NotReady(Error):
    """A cutover has passed, and its `ready` has not said yes."""

    __module__ = "snowshed"


class StoreError(Error):
    """Redis did not confirm the call. An invalidation is retried while the process lives."""

    __module__ = "snowshed"


class Cycle(Error):
    """A cached function asked for a key that it is itself loading."""

    __module__ = "snowshed"


class Closed(Error):
    """The node has been closed."""

    __module__ = "snowshed"


class NotCached(Error):
    """The answer for a key that neither tier has. It is never raised to a caller."""
