"""Finding out whether CUDA works, and if not, why."""

from __future__ import annotations

from ..._errors import DeviceError
from ..device import Backend

_INSTALL = "install asyncaccel with the extra `cuda13`, or `cuda12` for drivers before 580"


def find_backends() -> list[Backend]:
    # The driver comes first: without one, the time to import CuPy is wasted.
    try:
        from . import driver

        driver.call(driver.api.cuInit, 0)
    except ImportError as error:
        raise DeviceError(f"CUDA's packages are missing ({error}); {_INSTALL}") from None
    except DeviceError:
        raise
    except MemoryError:
        raise DeviceError(
            "the driver found no memory to start in; a limit on the address space, such as "
            "`ulimit -v`, may be too low"
        ) from None
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"no NVIDIA driver was found ({reason})") from None
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
        # CuPy loads its compiler on first use, and that fails if two threads do it at once.
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"CuPy does not work ({str(error).strip()}); {_INSTALL}") from None
    if not count:
        raise DeviceError("the driver sees no GPU; check CUDA_VISIBLE_DEVICES")

    from .backend import open_backends

    return list(open_backends(count))
