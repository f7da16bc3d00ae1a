"""Builds the native core; everything else is in pyproject.toml."""

from glob import glob

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "asyncaccel._native._core",
            sources=sorted(glob("asyncaccel/_native/**/*.c", recursive=True)),
            depends=sorted(glob("asyncaccel/_native/**/*.h", recursive=True)),
            include_dirs=[numpy.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_POSIX_C_SOURCE", "200809L")],
            extra_compile_args=["-std=c11", "-O3", "-pthread", "-fvisibility=hidden", "-Wextra"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
