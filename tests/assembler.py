"""NVIDIA's own assembler, and what its machine code says. It needs neither a GPU nor a driver."""

import re
import subprocess
from collections import deque
from dataclasses import dataclass, field

from cuda.pathfinder import find_nvidia_binary_utility
from cupy.cuda import nvrtc

import asyncaccel as aa
from asyncaccel import _native
from asyncaccel._backend.cuda.modules import libdevice
from asyncaccel._kernel.cuda import CudaCode
from asyncaccel._kernel.source import survey
from asyncaccel._kernel.spec import KernelSpec


def our_code(function, axes, args, op=None, capability=(9, 0), along=None, out=None):
    """For a box with so many `axes`, or for the blank of an `Indices` or a `Faces`."""
    extent = axes if not isinstance(axes, int) else (0, 1) if axes == 1 else ((0, 1),) * axes
    captures, captured = survey(aa.kernel(function), op)
    destination = 0 if along is None else ((0, 0, 0), (out,))
    groups = ((extent,) if op is None else (destination, extent), args, tuple(captured))
    spec = KernelSpec(captures.source, *(_native.pack(group)[0] for group in groups), along)
    return CudaCode(spec, capability, libdevice)


def ptx_of_c(source):
    program = nvrtc.createProgram(source, "peer.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["-arch=compute_90"])
        return nvrtc.getPTX(program).rstrip(b"\0")
    finally:
        nvrtc.destroyProgram(program)


def _run(tool, *args):
    command = [find_nvidia_binary_utility(tool), *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0 and "ptxas warning" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@dataclass
class Entry:
    registers: int
    stack: int
    spills: int
    instructions: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)

    def count(self, pattern):
        return sum(bool(re.match(rf"(@\S+ )?({pattern})", each)) for each in self.instructions)

    def path(self):
        """How many instructions a thread executes at least, if it gets to the last store."""
        exits = {k for k, each in enumerate(self.instructions) if each.endswith("EXIT")}
        own = self.instructions[: max(exits)]  # The function that reports a failure comes after.
        store = max(k for k, each in enumerate(own) if re.search(r"\b(STG|RED|ATOMG)", each))
        return self._distance(0, {store}) + self._distance(store, exits) + 1

    def _distance(self, start, goals):
        distances, pending = {start: 0}, deque([start])
        while (at := pending.popleft()) not in goals:
            text, following = self.instructions[at], []
            if jump := re.search(r"\bBRA\b.*`\((.+)\)", text):
                following.append(self.labels[jump[1]])
            if text.startswith("@") or not re.match(r"EXIT|BRA `", text):
                following.append(at + 1)
            for each in set(following) - distances.keys():
                distances[each] = distances[at] + 1
                pending.append(each)
        return distances[at]


def assemble(ptx, folder, architecture=90, *, disassemble=True):
    """The entries, by name."""
    source, cubin = folder / "code.ptx", folder / "code.cubin"
    source.write_bytes(ptx)
    report = _run("ptxas", "--verbose", f"-arch=sm_{architecture}", source, "-o", cubin)
    entries = {}
    for part in report.split("Compiling entry function '")[1:]:
        patterns = r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes spill stores"
        entries[part.partition("'")[0]] = Entry(*(int(re.search(p, part)[1]) for p in patterns))
    listing = _run("nvdisasm", "--print-code", cubin) if disassemble else ""
    for section in listing.split("\n.text.")[1:]:
        entry = entries[section.partition(":")[0]]
        for label, instruction in re.findall(r"(?m)^(\S+):|/\*[0-9a-f]{4}\*/\s+(.*?)\s*;", section):
            if label:
                entry.labels[label] = len(entry.instructions)
            else:
                entry.instructions.append(instruction)
    return entries
