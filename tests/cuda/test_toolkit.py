"""Compiling for GPUs other than the one at hand. It takes no driver, so install.sh runs it too."""

import math
from importlib.resources import files

import numpy as np
import pytest
from assembler import our_code
from cupy.cuda import nvrtc

import asyncaccel as aa
from asyncaccel._backend.cuda.modules import link_cubin

OLDEST_AND_NEWEST = pytest.mark.parametrize("capability", [(7, 5), (12, 0)], ids=str)


def tally(i, x, y):
    aa.atomic_add(x, 0, math.sin(x[i]))
    aa.atomic_add(y, 0, y[i])
    return aa.atomic_max(x, 1, x[i])


@OLDEST_AND_NEWEST
def test_a_kernel_compiles_to_machine_code(capability):
    code = our_code(tally, 1, (np.empty(2), np.empty(2, np.float32)), aa.SUM, capability)
    assert code.entries.checked.encode() in link_cubin(code.ptx, capability)


@OLDEST_AND_NEWEST
def test_the_cuda_sources_compile_and_need_no_local_memory(capability):
    folder = files("asyncaccel._backend.cuda")
    source = "".join(folder.joinpath(name).read_text() for name in ("strided.cu", "parameters.cu"))
    options = ["-DMAX_AXES=24", "-DPATTERN_BYTES=256", "-DASYNCACCEL_KERNEL=asyncaccel_strided"]
    program = nvrtc.createProgram(source, "sources.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, "-arch=compute_{}{}".format(*capability)])
        assert b".local" not in nvrtc.getPTX(program)
    finally:
        nvrtc.destroyProgram(program)
