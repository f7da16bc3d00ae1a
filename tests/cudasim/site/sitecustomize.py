"""Hand CuPy's statically linked CUDA runtime, and NVIDIA's compilers, over to the simulator."""

import ctypes
from importlib.machinery import ExtensionFileLoader

_WITH_RUNTIME = {
    "cupy_backends.cuda.api.runtime",
    "cupy.cuda.cub",
    "cupy.cuda.thrust",
    "cupy.random._generator_api",
}
_create_module, _exec_module = ExtensionFileLoader.create_module, ExtensionFileLoader.exec_module
_open_library = ctypes.CDLL.__init__


def _create_and_redirect(self, spec):
    module = _create_module(self, spec)
    if spec.name in _WITH_RUNTIME and not ctypes.CDLL("libcuda.so.1").cudasim_redirect(
        spec.origin.encode()
    ):
        raise ImportError(f"cudasim found no CUDA runtime symbols in {spec.origin}")
    return module


def _open_and_watch(self, name, *args, **options):
    _open_library(self, name, *args, **options)
    is_compiler = "libnvrtc.so" in str(name) or "libnvJitLink.so" in str(name)
    if is_compiler and not ctypes.CDLL("libcuda.so.1").cudasim_watch_compiler(
        ctypes.c_void_p(self._handle)
    ):
        raise OSError(f"cudasim cannot watch what {name} compiles")


def _refuse_random(*_):
    raise NotImplementedError("cudasim: cupy.random is not simulated; draw with NumPy and upload")


def _exec_and_guard(self, module):
    _exec_module(self, module)
    if (
        module.__name__ == "cupy.random._generator_api"
    ):  # it ignores its failed launches, and would return junk
        module.init_curand = _refuse_random


ctypes.CDLL.__init__ = _open_and_watch
ExtensionFileLoader.create_module, ExtensionFileLoader.exec_module = (
    _create_and_redirect,
    _exec_and_guard,
)
