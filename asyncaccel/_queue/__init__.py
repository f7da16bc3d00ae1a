"""Queues: where users submit work."""

from .base import BaseQueue, Statistics
from .declare import read, write
from .queue import Queue
from .replay import Graph
from .scheduler import Scheduler

__all__ = ["BaseQueue", "Graph", "Queue", "Scheduler", "Statistics", "read", "write"]
