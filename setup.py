"""Builds the extensions against the torch that is installed. Metadata is in pyproject.toml.

ELEMWISE_CUDA=1 or 0 forces the CUDA library on or off, and ELEMWISE_WERROR=1 makes warnings errors.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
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
OLDEST_TORCH, OLDEST_CUDA, OLDEST_CLANG = "2.11", "12.5", "17"
# csrc/cpu/jit/llvm.cpp calls functions that llvmlite does not promise to keep.
LLVMLITE = "llvmlite>=0.44,<0.51"
BUILD_FOLDER = f"build/torch-{torch.__version__}-{sys.implementation.cache_tag}"
SHARED_WITH_CUDA = ("passes/*.cpp", "ir/loop.cpp", "ir/number.cpp")
WERROR = os.environ.get("ELEMWISE_WERROR") == "1"


def is_older(version: str, oldest: str) -> bool:
    return [*map(int, version.split("."))] < [*map(int, oldest.split("."))]


def sources(*patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in sorted((ROOT / "csrc").glob(pattern)))
    return [str(path.relative_to(ROOT)) for path in found]


def host_flags(visibility: str = "hidden") -> list[str]:
    flags = (ROOT / "csrc" / "compile_flags.txt").read_text().split()
    flags += ["-g0", f"-fvisibility={visibility}"]
    # As system headers, torch's do not draw the warnings that are meant for our sources.
    flags += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    return [*flags, "-Werror"] if WERROR else flags


def flags_of_compiler() -> list[str]:
    """Gives the flags that only g++ or only clang takes, whichever CXX names."""
    command = os.environ.get("CXX", "c++").split()
    if shutil.which(command[-1]) is None:
        raise SystemExit(
            f"torch_elemwise needs a C++ compiler, but {command[-1]} was not found. Install g++ "
            "(on Debian or Ubuntu: sudo apt-get install g++), or name g++ or clang++ in CXX"
        )
    macros = subprocess.check_output([*command, "-dM", "-E", "-x", "c++", os.devnull], text=True)
    clang = re.search(r"__clang_major__ (\d+)", macros)
    if clang is None:
        return (ROOT / "csrc" / "gcc_flags.txt").read_text().split()
    if is_older(clang[1], OLDEST_CLANG):
        raise SystemExit(
            f"torch_elemwise needs g++, or clang {OLDEST_CLANG} or later, but {command[-1]} is "
            f"clang {clang[1]}. Name another compiler in CXX"
        )
    return [
        "-fclang-abi-compat=17",  # later versions give torch's templates other names than g++ did
        "-Wno-deprecated-declarations",  # std::stable_sort draws it from g++ 12's own headers
    ]


def without_python(library: Extension) -> Extension:
    library.libraries.remove("torch_python")
    library.extra_link_args += [f"-Wl,-soname,{library.name.split('.')[-1]}.so", "-Wl,-z,defs"]
    return library


def main_library() -> Extension:
    """The Python module calls into it, but its own calls stay direct."""
    library = cpp_extension.CppExtension(
        "torch_elemwise.libelemwise",
        sources("cpu/**/*.cpp", "torch/*.cpp", "passes/*.cpp", "ir/*.cpp"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args=[
            *host_flags("default"),
            "-fvisibility-inlines-hidden",
            "-fno-semantic-interposition",
        ],
        extra_link_args=["-ldl", "-Wl,-Bsymbolic-functions"],
    )
    return without_python(library)


def python_module() -> Extension:
    return cpp_extension.CppExtension(
        "torch_elemwise._C",
        sources("python/all.cpp"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args=host_flags(),
        extra_link_args=["-Wl,-rpath,$ORIGIN"],
    )


def cuda_toolkit() -> str:
    """Asks nvcc, because torch guesses wrongly where nvcc is a wrapper script.

    Raises LookupError, with the cause, if the CUDA library cannot be built.
    """
    if not torch.version.cuda:
        raise LookupError("this torch has no CUDA")
    nvcc = shutil.which("nvcc", path=f"{cpp_extension.CUDA_HOME}/bin") or shutil.which("nvcc")
    if nvcc is None:
        raise LookupError(f"nvcc was not found; install the CUDA toolkit {torch.version.cuda}")
    command = [nvcc, "--dryrun", "-E", "-x", "cu", "-"]
    steps = subprocess.run(command, capture_output=True, text=True).stderr
    folder = re.search(r"^#\$ TOP=(.*)$", steps, re.MULTILINE)
    version = ".".join(re.findall(r"__CUDACC_VER_M(?:AJ|IN)OR__=(\d+)", steps)[:2])
    if not (folder and version):
        raise LookupError(f"{nvcc} does not work: {steps}")
    if is_older(version, OLDEST_CUDA) or version.split(".")[0] != torch.version.cuda.split(".")[0]:
        raise LookupError(
            f"nvcc is version {version} and torch has CUDA {torch.version.cuda}; install a toolkit "
            f"of the same major version, and at least {OLDEST_CUDA}"
        )
    return os.path.normpath(folder[1])


def write_nvrtc_headers() -> Path:
    """Quotes each header that generated kernels include, for compiler.cpp. Gives the folder."""
    headers, wanted = {}, [name.removeprefix("csrc/") for name in sources("cuda/kernels/*.h")]
    for name in wanted:
        if name not in headers:
            folder = ROOT / "csrc" if "/" in name else ROOT / "csrc" / "cuda" / "nvrtc"
            headers[name] = (folder / name).read_text()
            wanted += re.findall(r'^#include [<"](.+)[>"]', headers[name], re.MULTILINE)
    text = ""
    for array, items in (("kHeaderNames", headers), ("kHeaderTexts", headers.values())):
        quoted = "".join(f'R"header({item})header",\n' for item in items)
        text += f"constexpr const char* {array}[] = {{\n{quoted}}};\n"
    path = ROOT / BUILD_FOLDER / "generated" / "nvrtc_headers.inc"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:  # ninja goes by its time
        path.write_text(text)
    return path.parent


def cuda_extensions() -> list[Extension]:
    wanted = os.environ.get("ELEMWISE_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"ELEMWISE_CUDA must be 0 or 1, not {wanted!r}")
    if wanted == "0":
        return []
    try:
        toolkit = cuda_toolkit()
    except LookupError as cause:
        if wanted == "1":
            raise SystemExit(f"ELEMWISE_CUDA=1, but {cause}") from None
        print(f"torch_elemwise is built for the CPU only, because {cause}", file=sys.stderr)
        return []
    cpp_extension.CUDA_HOME = toolkit
    # It has no device code, since NVRTC compiles every kernel at run time.
    extension = cpp_extension.CUDAExtension(
        "torch_elemwise.libelemwise_cuda",
        sources("cuda/*.cpp", *SHARED_WITH_CUDA),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args=[
            *host_flags(),
            f"-isystem{toolkit}/include",
            f"-I{write_nvrtc_headers()}",
        ],
    )
    return [without_python(extension)]


class BuildExtension(cpp_extension.BuildExtension):
    """Also writes the torch version, which importing checks, and the stub."""

    def get_ext_filename(self, name: str) -> str:
        is_library = name.split(".")[-1].startswith("lib")
        return f"{name.replace('.', '/')}.so" if is_library else super().get_ext_filename(name)

    def build_extension(self, extension: Extension) -> None:
        if extension.name == "torch_elemwise._C":
            extension.extra_objects = [self.get_ext_fullpath("torch_elemwise.libelemwise")]
        # An editable install would use a temporary folder, and compile everything each time.
        self.build_temp = f"{BUILD_FOLDER}/{extension.name}"
        super().build_extension(extension)

    def run(self) -> None:
        flags = flags_of_compiler()
        for extension in self.extensions:
            extension.extra_compile_args += flags
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise SystemExit(
                "torch_elemwise needs Python's headers, but Python.h was not found. Install them "
                "(on Debian or Ubuntu: sudo apt-get install python3-dev)"
            )
        super().run()
        cuda_library = Path(self.get_ext_fullpath("torch_elemwise.libelemwise_cuda"))
        if len(self.extensions) == 2:
            cuda_library.unlink(missing_ok=True)  # left by an earlier build, and now out of step
        cuda_library.with_name("_built_with.txt").write_text(torch.__version__)
        if not self.inplace:
            self.run_command("build_py")
        built = cuda_library.parent.parent.resolve()
        stub = subprocess.check_output(
            [sys.executable, "-B", ROOT / "tools" / "write_stub.py"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(built), *sys.path])},
        )
        cuda_library.with_name("__init__.pyi").write_bytes(stub)


if is_older(TORCH_MINOR, OLDEST_TORCH):
    raise SystemExit(
        f"torch_elemwise needs torch {OLDEST_TORCH} or later, but {torch.__version__} is "
        "installed. Run: pip install --upgrade torch"
    )

setup(
    install_requires=[f"torch=={TORCH_MINOR}.*", LLVMLITE],
    ext_modules=[main_library(), python_module(), *cuda_extensions()],
    cmdclass={"build_ext": BuildExtension},
    # Objects built for one torch must not be linked for another. Forcing leaves it to ninja what
    # is stale; setuptools would overlook new flags.
    options={"build": {"build_base": BUILD_FOLDER}, "build_ext": {"force": True}},
)
