"""Builds the stand-in for CUDA in tests/native/gpu, and runs programs over it."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

import pytest

from tests.support import native_build
from tests.support.as_a_user import ROOT
from torch_elemwise._runtime import extension

SOURCES = "tests/native/gpu/*.cpp"
FOLDER = ROOT / "build/native/gpu"
CACHE = FOLDER / "kernels"
needs_cuda_build = pytest.mark.skipif(
    not extension.HAS_CUDA or shutil.which("nvcc") is None, reason="needs nvcc and a CUDA build"
)


def cuobjdump(*arguments):
    # Triton comes with torch's CUDA build, and has the tool where a small toolkit lacks it.
    from triton import knobs

    return subprocess.check_output([knobs.nvidia.cuobjdump.path, *arguments], text=True)


class Usage(NamedTuple):
    registers: int
    local_bytes: int  # spills included


def usage_of(source, architecture=90):
    """Compiles a generated kernel to machine code, and tells what each of its threads holds."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(extension._C.compile_for_cuda(source, architecture))
        cubin.flush()
        usage = cuobjdump("--dump-resource-usage", cubin.name)
    found = re.search(r"Function elemwise_fused:\n.*REG:(\d+) STACK:(\d+) .*LOCAL:(\d+)", usage)
    registers, stack, local = map(int, found.groups())
    return Usage(registers, stack + local)


@functools.cache
def toolkit_headers():
    command = ["nvcc", "--dryrun", "-E", "-x", "cu", "-"]
    steps = subprocess.run(command, capture_output=True, text=True).stderr
    return "-isystem" + re.search(r'INCLUDES="-I([^"]+)"', steps)[1]


@functools.cache
def environment():
    """A process with these variables sees two GPUs, whose kernels are interpreted."""
    flags = ["-O3", "-march=native", "-fno-schedule-insns", "-fPIC", "-shared", toolkit_headers()]
    stand_in = native_build.build("gpu", [SOURCES], flags=flags)
    with native_build.locked(FOLDER):
        if not (FOLDER / "libcuda.so.1").exists():  # PyTorch opens the driver by name
            (FOLDER / "libcuda.so.1").symlink_to(stand_in.name)
    return os.environ | {
        "LD_PRELOAD": str(stand_in),
        "LD_LIBRARY_PATH": str(FOLDER),
        "PYTHONPATH": str(ROOT / "tests/native/gpu"),
        "ELEMWISE_CACHE": str(CACHE),
        # Each tensor then has bounds of its own, and starts unwritten.
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    }
