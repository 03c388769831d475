"""A pytest plugin that sends every call on CPU tensors through tests/native/emulator.cpp.

As a script, it runs tests/support/fused_cases.py instead and prints a report in JSON.
"""

import ctypes
import json
import os

import pytest

from tests.native.emulator_build import symbol_of
from tests.support import fused_cases
from torch_elemwise._ops import dispatch
from torch_elemwise._runtime.extension import _C

library = ctypes.CDLL(os.environ["ELEMWISE_EMULATOR"])
# Building a generated kernel takes a second, so a fused call is emulated only if it is among these.
generated = ctypes.CDLL(os.environ.get("ELEMWISE_GENERATED"))
sources = []


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def find_generated(source):
    sources.append(source.decode())
    return ctypes.cast(getattr(generated, symbol_of(sources[-1]), None), ctypes.c_void_p).value


def call_that_compiles_nothing(name, out, arguments):
    before = library.emulated_generated_launches()
    result = _C.call(name, out, arguments)
    assert library.emulated_generated_launches() == before, f"{name} would need NVRTC"
    return result


library.emulator_over.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
library.emulator_over.restype = ctypes.c_void_p
_C.set_runner("cpu", library.emulator_over(_C.cpu_runner, find_generated))
dispatch._call_directly = call_that_compiles_nothing


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, default=(0, 1), help="run part I of N")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    part, parts = config.getoption("share")
    # Those for a GPU are skipped, and often come at every second place.
    items[:] = [item for item in items if not item.get_closest_marker("cuda")][part::parts]


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{library.emulated_calls()} emulated calls")


def report_on(case):
    def counts():
        return library.emulated_generated_launches(), library.emulated_skipped_launches()

    sources.clear()
    before, error = counts(), ""
    try:
        case.run()
    except RuntimeError as raised:
        error = str(raised)
    launches, skipped = (now - then for now, then in zip(counts(), before, strict=True))
    return {"sources": sources[:], "launches": launches, "skipped": skipped, "error": error}


if __name__ == "__main__":
    print(json.dumps({name: report_on(case) for name, case in fused_cases.CASES.items()}))
