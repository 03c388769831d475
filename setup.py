"""Builds the extension against the torch that is installed. Metadata is in pyproject.toml."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from setuptools import setup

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


def sources(*patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in sorted((ROOT / "csrc").glob(pattern)))
    return [str(path.relative_to(ROOT)) for path in found]


def compile_flags() -> list[str]:
    flags = (ROOT / "csrc" / "compile_flags.txt").read_text().split()
    flags += ["-g0", "-fopenmp", "-fvisibility=hidden"]
    # As system headers, torch's do not draw the warnings that are meant for our sources.
    flags += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    if os.environ.get("ELEMWISE_WERROR") == "1":
        flags.append("-Werror")
    return flags


class BuildExtension(cpp_extension.BuildExtension):
    """Also records the torch version, so that importing can check it before loading anything."""

    def run(self) -> None:
        # An editable install would use a temporary folder, and compile everything each time.
        self.build_temp = f"{BUILD_FOLDER}/objects"
        super().run()
        package = Path(self.get_ext_fullpath("torch_elemwise._C")).parent
        (package / "_built_with.txt").write_text(torch.__version__)


setup(
    install_requires=[f"torch=={TORCH_MINOR}.*"],
    ext_modules=[
        cpp_extension.CppExtension(
            "torch_elemwise._C",
            sources("ops/*.cpp", "cpu/**/*.cpp", "plan/*.cpp"),
            include_dirs=[str(ROOT / "csrc")],
            depends=sources("**/*.h", "*.txt"),
            extra_compile_args=compile_flags(),
            extra_link_args=["-fopenmp"],
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    # Objects built for one torch must not be linked for another.
    options={"build": {"build_base": BUILD_FOLDER}},
)
