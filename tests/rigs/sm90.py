"""Compile the kernels that `generated` gives for an H100, without a GPU, and say what they take of one."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache

from tests.rigs import without_driver  # noqa: F401
from tests.rigs.kernel_code import kernel_codes

config.use_static_cuda_launcher = False  # it would load each binary onto the device


class Usage(NamedTuple):
    registers: int
    """Each thread has so many."""
    spilled: int
    """Each thread stores so many bytes in local memory, for want of registers."""


def kernels_of(graphs):
    """Map the code and the signature of each distinct kernel to the source of its module."""
    pattern = r"async_compile\.triton\('\w+', '''(.*?)'''"
    sources = (source for graph in graphs for source in re.findall(pattern, graph.source, re.DOTALL))
    return {(kernel_codes(source)[0], re.search(r"'signature': {.*?}", source)[0]): source for source in sources}


@functools.cache
def usages_of(source):
    """Give one for each of the block sizes among which Inductor would choose by timing."""
    tuner = getattr(PyCodeCache.load(source), re.search(r"^def (triton_\w+)", source, re.MULTILINE)[1])
    return [assembled(tuner._precompile_config(each).kernel.asm["ptx"]) for each in tuner.configs]


def assembled(ptx):
    """Ask the assembler that comes with Triton."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    spills = re.findall(r"(\d+) bytes spill stores", log)
    return Usage(int(re.search(r"Used (\d+) registers", log)[1]), max(map(int, spills)))
