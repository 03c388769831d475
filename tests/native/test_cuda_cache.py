"""Generated kernels on disk and in memory."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import torch_elemwise
from tests.support.as_a_user import ROOT, python
from torch_elemwise._runtime import nvrtc
from torch_elemwise._runtime.extension import HAS_CUDA

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(not HAS_CUDA, reason="needs a build with CUDA"),
]
SOURCE = """#include "cuda/kernels/fused.h"
extern "C" __global__ void twice(float* x) { *x = elemwise::scalar::add(*x, *x); }
"""


@pytest.fixture(scope="module")
def cubin():
    (cubin,) = nvrtc.compile_source(SOURCE, 90, "CUBIN")
    assert cubin.startswith(b"\x7fELF")
    return cubin


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ELEMWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    seen, original = [], nvrtc.compile_source

    def counted(*arguments):
        seen.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(nvrtc, "compile_source", counted)
    return seen


def test_the_second_call_reads_the_disk(cubin, compiles, folder):
    assert [nvrtc.cached_cubin(SOURCE, 90) for _ in range(2)] == [cubin, cubin]
    assert len(compiles) == len(list(folder.iterdir())) == 1


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("ELEMWISE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    nvrtc.cached_cubin(SOURCE, 90)
    assert len(list(tmp_path.glob("torch_elemwise/*.cubin"))) == 1


def test_the_key_covers_all_that_decides_the_cubin(compiles, monkeypatch):
    headers = {**nvrtc._headers(), "math.h": "// changed"}
    for source, architecture in [(SOURCE, 90), (SOURCE + "\n", 90), (SOURCE, 80)]:
        nvrtc.cached_cubin(source, architecture)
    for name, value in [
        ("_headers", lambda: headers),
        ("_OPTIONS", (*nvrtc._OPTIONS, "-DCHANGED")),
        ("_version", lambda: (99, 0)),
    ]:
        monkeypatch.setattr(nvrtc, name, value)
        nvrtc.cached_cubin(SOURCE, 90)
    assert len(compiles) == 6


@pytest.mark.parametrize("architecture", [91, 990])
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(compiles, architecture):
    nearest = 90 if architecture == 91 else max(nvrtc._known_architectures())
    ptx = nvrtc.cached_cubin(SOURCE, architecture)
    assert f".target sm_{nearest}\n".encode() in ptx
    assert b"add.rn.f32" in ptx  # which the driver's compiler may not contract
    assert ptx.endswith(b"\0")
    assert nvrtc.cached_cubin(SOURCE, architecture) == ptx
    assert len(compiles) == 1


def test_ptx_is_not_mistaken_for_the_cubin_of_its_architecture(cubin):
    assert nvrtc.cached_cubin(SOURCE, 91) != cubin
    assert nvrtc.cached_cubin(SOURCE, 90) == cubin


DAMAGE = {
    "empty": lambda entry: b"",
    "cut-in-the-checksum": lambda entry: entry[:9],
    "cut-after-the-checksum": lambda entry: entry[:32],
    "cut-short": lambda entry: entry[:-1],
    "longer": lambda entry: entry + b"\0",
    "one-bit": lambda entry: entry[:500] + bytes([entry[500] ^ 1]) + entry[501:],
    "zeros": lambda entry: bytes(len(entry)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(cubin, compiles, folder, damage):
    nvrtc.cached_cubin(SOURCE, 90)
    (path,) = folder.iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [nvrtc.cached_cubin(SOURCE, 90) for _ in range(2)] == [cubin, cubin]
    assert len(compiles) == 2


def test_an_entry_under_the_wrong_name_is_refused(cubin, folder):
    nvrtc.cached_cubin(SOURCE, 90)
    (path,) = folder.iterdir()
    assert nvrtc.cached_cubin(SOURCE, 80) != cubin
    (other,) = set(folder.iterdir()) - {path}
    other.replace(path)
    assert nvrtc.cached_cubin(SOURCE, 90) == cubin


def test_a_folder_in_an_entrys_place(cubin, folder):
    nvrtc.cached_cubin(SOURCE, 90)
    (path,) = folder.iterdir()
    path.unlink()
    path.mkdir()
    assert nvrtc.cached_cubin(SOURCE, 90) == cubin
    assert list(folder.iterdir()) == [path]


def test_a_cache_that_cannot_be_written(cubin, compiles, folder):
    folder.write_text("")  # unlike a permission, this stops root too
    assert [nvrtc.cached_cubin(SOURCE, 90) for _ in range(2)] == [cubin, cubin]
    assert len(compiles) == 2


def test_writers_readers_and_a_vandal_at_once(cubin, folder, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_source", lambda *_: [cubin])  # many more turns
    nvrtc.cached_cubin(SOURCE, 90)
    (path,) = folder.iterdir()

    def turn(number):
        if number % 3 == 0:
            path.write_bytes(cubin[:number])
        return nvrtc.cached_cubin(SOURCE, 90)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(turn, range(600))) == {cubin}
    assert list(folder.iterdir()) == [path]


@pytest.fixture
def room_for_three(monkeypatch):
    """Makes each source its own cubin, and gives the list of those that were compiled."""
    seen = []

    def compile_source(source, *_):
        seen.append(source)
        return [source.encode().ljust(1000)]

    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    monkeypatch.setattr(nvrtc, "_MOST_CACHED_BYTES", 3 * (1000 + nvrtc._CHECKSUM_BYTES))
    return seen


def test_the_least_recently_used_entries_are_deleted(room_for_three, folder):
    for source in "abcadacdb":
        nvrtc.cached_cubin(source, 90)
        for path in folder.iterdir():  # a file system's clock may tick slowly
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert "".join(room_for_three) == "abcdb"
    assert len(list(folder.iterdir())) == 3


def test_pruning_spares_other_files(room_for_three, folder):
    folder.mkdir()
    others = {folder / name for name in ("kernel.cubin", "0" * 64 + ".txt", "0" * 63 + ".cubin")}
    for path in others:
        path.write_bytes(bytes(5000))
    for source in "abcde":
        nvrtc.cached_cubin(source, 90)
    assert others < set(folder.iterdir())
    assert len(list(folder.iterdir())) == len(others) + 3


def test_pruning_beside_readers_and_writers(room_for_three, folder):
    sources = [str(number % 7) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        cubins = pool.map(nvrtc.cached_cubin, sources, [90] * len(sources))
        assert [cubin.decode().strip() for cubin in cubins] == sources
    assert len(list(folder.iterdir())) <= 3


def test_a_read_only_cache_is_read(room_for_three, monkeypatch):
    def refuse(*_):
        raise PermissionError

    first = nvrtc.cached_cubin("a", 90)
    monkeypatch.setattr(os, "utime", refuse)
    assert nvrtc.cached_cubin("a", 90) == first
    assert room_for_three == ["a"]


def test_processes_that_have_only_the_package_share_a_cache(cubin, folder, tmp_path):
    shutil.copytree(Path(torch_elemwise.__file__).parent, tmp_path / "torch_elemwise")
    code = f"""
from torch_elemwise._runtime import nvrtc
assert nvrtc.__file__.startswith({str(tmp_path)!r})
print(nvrtc.cached_cubin({SOURCE!r}, 90).hex())
"""

    def run(_):
        return python("-c", code, cwd=tmp_path).stdout

    with ThreadPoolExecutor(2) as pool:
        assert set(map(bytes.fromhex, pool.map(run, range(2)))) == {cubin}
    assert len(list(folder.iterdir())) == 1


def test_a_failed_compile_says_why_and_leaves_nothing(folder):
    with pytest.raises(RuntimeError, match=r"(?s)elemwise.fused.*COMPILATION.*nonsense"):
        nvrtc.cached_cubin("nonsense x;", 90)
    with pytest.raises(RuntimeError, match=r"(?s)INVALID_OPTION.*gpu-architecture"):
        nvrtc.cached_cubin(SOURCE, 12)
    assert not folder.exists()


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_loaded_kernels_over_a_mock_driver(tmp_path):
    sources = ["loader", "recipe", "source"]
    sources = [f"csrc/cuda/fused/{name}.cpp" for name in sources]
    sources += [*ROOT.glob("csrc/passes/*.cpp"), "csrc/ir/number.cpp"]
    sources += ["tests/native/mock_driver.cpp"]
    options = [
        "-std=c++17",
        "-Icsrc",
        "--cudart=none",
        "--no-device-link",
        "-Xcompiler=-fsanitize=thread",
    ]
    subprocess.run(["nvcc", *options, *sources, "-o", tmp_path / "program"], cwd=ROOT, check=True)
    result = subprocess.run([tmp_path / "program"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr[-4000:]
