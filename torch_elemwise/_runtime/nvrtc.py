"""Compiles the CUDA source of fused programs, and keeps the cubins on disk."""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

# The headers have no __device__ on their constexpr functions.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MOST_CACHED_BYTES = 256 << 20
# The folder may hold a user's files too.
_ENTRY_PATTERN = "[0-9a-f]" * 2 * _CHECKSUM_BYTES + ".cubin"


def cached_cubin(source: str, architecture: int) -> bytes:
    """The cubin for an architecture such as 90, from the disk if it is there and intact.

    For an architecture that is newer than NVRTC it is PTX, which the driver loads in the same way.
    """
    inputs = [source, _headers(), _options(architecture), _version()]
    key = hashlib.sha256(json.dumps(inputs).encode()).digest()
    path = _cache_folder() / f"{key.hex()}.cubin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, cubin = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, cubin):
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(path)  # for _prune: many file systems keep no access times
            return cubin
    output = "CUBIN" if architecture in _known_architectures() else "PTX"
    (cubin,) = compile_source(source, architecture, output)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        _replace(path, _checksum(key, cubin) + cubin)
        _prune(path.parent)
    return cubin


def compile_source(source: str, architecture: int, *outputs: str) -> list[bytes]:
    """Run NVRTC. Each of `outputs` is "CUBIN" or "PTX"."""
    headers, options, program = _headers(), _options(architecture), ctypes.c_void_p()
    texts, names = _strings(headers.values()), _strings(headers)
    _call(
        "CreateProgram",
        ctypes.byref(program),
        source.encode(),
        b"fused.cu",
        len(headers),
        texts,
        names,
    )
    try:
        try:
            _call("CompileProgram", program, len(options), _strings(options))
        except RuntimeError as error:
            log = _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"{error}\n{log}") from None
        return [_fetch(output, program) for output in outputs]
    finally:
        _call("DestroyProgram", ctypes.byref(program))


def _options(architecture: int) -> list[str]:
    # For one that is too old there is no way out, and NVRTC's error says so.
    nearest = max((a for a in _known_architectures() if a <= architecture), default=architecture)
    kind = "sm" if nearest == architecture else "compute"
    return [*_OPTIONS, f"--gpu-architecture={kind}_{nearest}"]


def _cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("ELEMWISE_CACHE") or Path(caches, "torch_elemwise"))


def _checksum(key: bytes, cubin: bytes) -> bytes:
    # With the key in it, a whole entry under another's name is refused too.
    return hashlib.sha256(key + cubin).digest()


def _replace(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _prune(folder: Path) -> None:
    """Deletes the least recently used entries that are past the bound. Others may be doing so."""
    entries = []
    for path in folder.glob(_ENTRY_PATTERN):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MOST_CACHED_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()


@functools.cache
def _headers() -> dict[str, str]:
    """The text of each header that generated source may include, as setup.py recorded it."""
    return json.loads((Path(__file__).parents[1] / "_cuda_headers.json").read_text())


@functools.cache
def _library() -> ctypes.CDLL:
    # Torch has loaded it already, so the name alone finds it.
    library = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).split('.')[0]}")
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _known_architectures() -> list[int]:
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    _call("GetSupportedArchs", architectures)
    return list(architectures)


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_library(), f"nvrtc{name}")(*arguments)
    if status != 0:
        cause = _library().nvrtcGetErrorString(status).decode()
        raise RuntimeError(f"elemwise.fused: nvrtc{name} failed with {cause}")


def _fetch(what: str, program: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"Get{what}", program, buffer)
    return buffer.raw


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
