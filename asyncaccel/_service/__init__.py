"""Sharing devices among the requests of a service, or the items of a pipeline.

It is written on anyio and on asyncaccel's public names alone, as a user could have written it.
"""

from .pool import Pool, PoolStatistics

__all__ = ["Pool", "PoolStatistics"]
