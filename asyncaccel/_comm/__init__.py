"""Communication between ranks: MPI processes, threads of one process, or both."""

from .collectives.min_max_sum import MinMaxSum
from .comm import Comm
from .engines.base import ANY_SOURCE, ANY_TAG, Status
from .requests import wrap_request
from .run import run

__all__ = ["ANY_SOURCE", "ANY_TAG", "Comm", "MinMaxSum", "Status", "run", "wrap_request"]
