"""Queues: where users submit work."""

from .base import BaseQueue, Statistics
from .declare import read, write
from .queue import Queue
from .scheduler import Scheduler

__all__ = ["BaseQueue", "Queue", "Scheduler", "Statistics", "read", "write"]
