"""Queues: where users submit work."""

from .base import BaseQueue, Statistics
from .queue import Queue

__all__ = ["BaseQueue", "Queue", "Statistics"]
