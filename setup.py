"""Builds the extensions against the torch that is installed. Metadata is in pyproject.toml.

ELEMWISE_CUDA=1 or 0 forces the CUDA library on or off, and ELEMWISE_WERROR=1 makes warnings errors.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup

try:
    import torch
    from torch.utils import cpp_extension
except ModuleNotFoundError as error:
    raise SystemExit(
        f"torch_elemwise builds against the installed PyTorch, but {error.name} is missing. "
        "Run: pip install torch ninja setuptools"
    ) from error

ROOT = Path(__file__).resolve().parent
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])
BUILD_FOLDER = f"build/torch-{torch.__version__}-{sys.implementation.cache_tag}"
WERROR = os.environ.get("ELEMWISE_WERROR") == "1"


def sources(*patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in sorted((ROOT / "csrc").glob(pattern)))
    return [str(path.relative_to(ROOT)) for path in found]


def host_flags() -> list[str]:
    flags = (ROOT / "csrc" / "compile_flags.txt").read_text().split()
    flags += ["-g0", "-fopenmp", "-fvisibility=hidden"]
    # As system headers, torch's do not draw the warnings that are meant for our sources.
    flags += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    return [*flags, "-Werror"] if WERROR else flags


def cpu_extension() -> Extension:
    return cpp_extension.CppExtension(
        "torch_elemwise._C",
        sources("ops/**/*.cpp", "cpu/**/*.cpp", "plan/*.cpp"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args=host_flags(),
        extra_link_args=["-fopenmp"],
    )


def cuda_toolkit() -> str | None:
    """Asks nvcc, because torch guesses wrongly where nvcc is a wrapper script."""
    nvcc = shutil.which("nvcc", path=f"{cpp_extension.CUDA_HOME}/bin") or shutil.which("nvcc")
    if nvcc is None:
        return None
    steps = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", "-"], capture_output=True, text=True
    )
    found = re.search(r"^#\$ TOP=(.*)$", steps.stderr, re.MULTILINE)
    return os.path.normpath(found[1]) if found else None


def cuda_extensions() -> list[Extension]:
    wanted = os.environ.get("ELEMWISE_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"ELEMWISE_CUDA must be 0 or 1, not {wanted!r}")
    toolkit = cuda_toolkit() if torch.version.cuda and wanted != "0" else None
    if toolkit is None:
        if wanted == "1":
            cause = "nvcc was not found" if torch.version.cuda else "this torch has no CUDA"
            raise SystemExit(f"ELEMWISE_CUDA=1, but {cause}")
        return []
    cpp_extension.CUDA_HOME = toolkit
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    if architectures := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        # The last one's PTX serves newer GPUs, and the tests read it.
        os.environ["TORCH_CUDA_ARCH_LIST"] = re.sub(r"(\d[a-z]?)$", r"\1+PTX", architectures)
    device_flags = (ROOT / "csrc" / "cuda" / "compile_flags.txt").read_text().split()
    extension = cpp_extension.CUDAExtension(
        "torch_elemwise._cuda",
        sources("cuda/*.cu", "cuda/**/*.cpp", "plan/loop.cpp", "plan/number.cpp"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={
            "cxx": [*host_flags(), f"-isystem{toolkit}/include"],
            "nvcc": [*device_flags, *(["-Werror=all-warnings"] if WERROR else [])],
        },
    )
    return [extension]


def nvrtc_headers() -> dict[str, str]:
    """The text of each header that generated kernels include, by the name that they use."""
    headers, wanted = {}, ["cuda/kernels/fused.h"]
    for name in wanted:
        if name not in headers:
            folder = ROOT / "csrc" if "/" in name else ROOT / "csrc" / "cuda" / "nvrtc"
            headers[name] = (folder / name).read_text()
            wanted += re.findall(r'^#include [<"](.+)[>"]', headers[name], re.MULTILINE)
    return headers


class BuildExtension(cpp_extension.BuildExtension):
    """Also records the torch version, which importing checks first, and the headers for NVRTC."""

    def build_extension(self, extension: Extension) -> None:
        # An editable install would use a temporary folder, and compile everything each time.
        self.build_temp = f"{BUILD_FOLDER}/{extension.name}"
        super().build_extension(extension)

    def run(self) -> None:
        super().run()
        cuda_library = Path(self.get_ext_fullpath("torch_elemwise._cuda"))
        if len(self.extensions) == 1:
            cuda_library.unlink(missing_ok=True)  # left by an earlier build, and now out of step
        else:
            cuda_library.with_name("_cuda_headers.json").write_text(json.dumps(nvrtc_headers()))
        cuda_library.with_name("_built_with.txt").write_text(torch.__version__)


setup(
    install_requires=[f"torch=={TORCH_MINOR}.*"],
    ext_modules=[cpu_extension(), *cuda_extensions()],
    cmdclass={"build_ext": BuildExtension},
    # Objects built for one torch must not be linked for another. Forcing leaves it to ninja what
    # is stale; setuptools would overlook new flags and architectures.
    options={"build": {"build_base": BUILD_FOLDER}, "build_ext": {"force": True}},
)
