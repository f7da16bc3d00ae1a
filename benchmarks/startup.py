"""From a new interpreter to the first result, with the compiled code in the disk cache."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from .harness import race

PROGRAMS = {
    "ours": """
import numpy as np, asyncaccel as aa

@aa.kernel
def double(i, x):
    x[i] *= 2

x = np.ones(4)
aa.Queue("cpu").launch(double, 4, x).wait()
assert x.sum() == 8
""",
    "cached numba.njit": """
import numpy as np, numba

@numba.njit(cache=True)
def double(x):
    for i in range(len(x)):
        x[i] *= 2

x = np.ones(4)
double(x)
assert x.sum() == 8
""",
}


async def rows(settings):
    with tempfile.TemporaryDirectory() as folder:
        contenders = {}
        for number, (name, source) in enumerate(PROGRAMS.items()):
            path = Path(folder, f"program{number}.py")
            path.write_text(source)
            contenders[name] = partial(subprocess.run, [sys.executable, path], check=True)
        timings = await race(settings, contenders)
    yield timings.row("Import and first cached launch", "cached numba.njit", within=1.3)
