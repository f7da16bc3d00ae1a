"""Recording a queue's work as a graph, and running that graph again and again."""

from .methods import ReplayMethods
from .recording import Graph

__all__ = ["Graph", "ReplayMethods"]
