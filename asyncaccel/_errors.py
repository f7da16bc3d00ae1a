"""The exceptions of asyncaccel."""


class Error(RuntimeError):
    """The base of asyncaccel's own exceptions."""


class DependencyError(Error):
    """A task was skipped because work before it failed; `__cause__` is that first failure."""


class TaskCancelled(Error):
    """A task was withdrawn before it started. Unlike asyncio's, this is an ordinary exception."""


class CompileError(Error):
    """A kernel does not compile for the arguments that it was given."""


class ClosedError(Error):
    """A queue, communicator or other resource was used after it was closed."""


class CommError(Error):
    """Communication failed, or its communicator was broken by an earlier failure."""


class DeviceError(Error):
    """A device is unavailable, refused a call, or has faulted."""


class Overloaded(Error):
    """A pool or a batcher has as many waiting as it allows. Nothing was done; try again later."""


class RaceError(Error):
    """Two tasks that are not ordered touch the same elements, and one of them writes."""
