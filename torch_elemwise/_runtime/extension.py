"""Loads the compiled extensions, after checking that they match the installed torch."""

from pathlib import Path

import torch

PACKAGE = Path(__file__).parents[1]
_REBUILD = "pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall ."


def _minor(version: str) -> list[str]:
    return version.split(".")[:2]


def _built_with() -> str:
    # Read from a file: loading a mismatched extension fails on an obscure symbol, or crashes.
    try:
        version = (PACKAGE / "_built_with.txt").read_text()
    except FileNotFoundError:
        raise ImportError(
            f"torch_elemwise in {PACKAGE} has not been built. Import the installed "
            "package from another folder, or run in the source folder: "
            "pip install --no-build-isolation -e ."
        ) from None
    if _minor(version) != _minor(torch.__version__):
        raise ImportError(
            f"torch_elemwise was built against torch {version}, but torch {torch.__version__} is "
            f"installed. Rebuild it from its source folder with: {_REBUILD}"
        )
    return version


BUILT_WITH = _built_with()

from torch_elemwise import _C  # noqa: E402

CUDA_LIBRARY = PACKAGE / "libelemwise_cuda.so"
HAS_CUDA = bool(torch.version.cuda) and CUDA_LIBRARY.exists()


def library_path() -> str:
    """Give the path of the shared library that registers our ops in a program with no Python."""
    return str(PACKAGE / "libelemwise.so")


__all__ = ["BUILT_WITH", "CUDA_LIBRARY", "HAS_CUDA", "PACKAGE", "_C", "library_path"]
