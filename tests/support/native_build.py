"""Builds the programs in tests/native, keeping objects between runs."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.as_a_user import ROOT

ENGINE = ["csrc/cpu/**/*.cpp", "csrc/passes/*.cpp", "csrc/ir/*.cpp"]
KERNEL_FLAGS = (ROOT / "csrc" / "compile_flags.txt").read_text().split()
GCC_FLAGS = (ROOT / "csrc" / "gcc_flags.txt").read_text().split()
CLANG = "clang++-19"
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def built_objects(patterns):
    """What setup.py made of these sources, which saves compiling them again."""
    build = (
        f"build/torch-{torch.__version__}-{sys.implementation.cache_tag}/torch_elemwise.libelemwise"
    )
    sources = [
        path.relative_to(ROOT) for pattern in patterns for path in sorted(ROOT.glob(pattern))
    ]
    objects = [ROOT / build / path.with_suffix(".o") for path in sources]
    assert all(map(Path.exists, objects)), "build the extension from this folder: ./run test-native"
    return objects


def need(*tools):
    """Skips the test if a tool is missing, except in CI, where that fails it."""
    missing = [tool for tool in tools if shutil.which(tool) is None]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


@contextlib.contextmanager
def locked(folder):
    """Tests in several processes may want the same build."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def command_of(compiler, flags):
    own = ["-fclang-abi-compat=17"] if "clang" in compiler else GCC_FLAGS
    options = ["-std=c++17", "-Werror", *KERNEL_FLAGS, *own, *flags, "-I../../../csrc"]
    return " ".join([compiler, *options])


def build(name, patterns, compiler="g++", flags=(), libraries=(), built=(), compilers=()):
    """`libraries` are passed to the linker, and `built` objects are linked after the new ones.

    `compilers` has pairs of a pattern and another compiler, for the sources that match it.
    """
    folder = ROOT / "build" / "native" / name
    sources = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    objects = {path: "_".join(path.relative_to(ROOT).parts) + ".o" for path in sources}
    others = {path: other for pattern, other in compilers for path in ROOT.glob(pattern)}
    relative = [f"../../../{path.relative_to(ROOT)}" for path in built]
    lines = [
        "rule compile",
        "  command = $compiler -MMD -MF $out.d -x c++ -c $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = {command_of(compiler, flags)} $in {' '.join(map(str, libraries))} -o $out",
        *(
            f"build {obj}: compile ../../../{path.relative_to(ROOT)}\n"
            f"  compiler = {command_of(others.get(path, compiler), flags)}"
            for path, obj in objects.items()
        ),
        f"build program: link {' '.join([*objects.values(), *relative])}",
    ]
    with locked(folder):
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        command = ["ninja", "-C", folder, f"-j{len(os.sched_getaffinity(0))}"]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    return folder / "program"
