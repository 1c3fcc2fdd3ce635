"""Caches functions in each process's own memory, and keeps all those copies right through Redis."""

from . import transactions
from ._cached import AsyncCached, Cached
from ._errors import (
    Closed,
    Cycle,
    Error,
    NotReady,
    OriginError,
    Overloaded,
    StoreError,
    Timeout,
)
from ._frames import as_of, tag
from ._native import __version__
from ._settings import Changes, Cutover, Filter
from ._shed import Shed, connect, embedded

__all__ = [
    "AsyncCached",
    "Cached",
    "Changes",
    "Closed",
    "Cutover",
    "Cycle",
    "Error",
    "Filter",
    "NotReady",
    "OriginError",
    "Overloaded",
    "Shed",
    "StoreError",
    "Timeout",
    "__version__",
    "as_of",
    "connect",
    "embedded",
    "tag",
    "transactions",
]
