"""Builds the compiled modules; everything else is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(
        "asyncaccel cannot be built for free-threaded Python, as its core relies on the GIL; use "
        "the default build of Python. Kernels and messages run without the GIL there too."
    )

# Debugging information would double the time of the build.
FLAGS = ["-std=c11", "-O2", "-g0", "-pthread"]

extensions = [
    Extension(
        "asyncaccel._native._core",
        ["asyncaccel/_native/_core.pyx", *sorted(glob("asyncaccel/_native/runtime/*.c"))],
        depends=sorted(glob("asyncaccel/_native/runtime/*.h")),
        include_dirs=["asyncaccel/_native", numpy.get_include()],
        define_macros=[
            ("_DEFAULT_SOURCE", "1"),
            ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
        ],
        extra_compile_args=[*FLAGS, "-ftree-vectorize", "-fvisibility=hidden"],
        extra_link_args=["-pthread"],
    ),
    Extension(
        "asyncaccel._queue.ordering", ["asyncaccel/_queue/ordering.pyx"], extra_compile_args=FLAGS
    ),
]

setup(
    ext_modules=cythonize(
        extensions,
        # The C depends on NumPy's declarations, and one checkout is built for several Pythons.
        build_dir=f"build/numpy-{numpy.__version__}",
        compiler_directives={"language_level": 3, "auto_pickle": False, "binding": False},
    )
)
