"""A pytest plugin that sends every call on CPU tensors through tests/native/emulator.cpp."""

import ctypes
import os

from torch_elemwise._extension import _C

library = ctypes.CDLL(os.environ["ELEMWISE_EMULATOR"])
library.emulator_over.argtypes = [ctypes.c_void_p]
library.emulator_over.restype = ctypes.c_void_p
_C.set_runner("cpu", library.emulator_over(_C.cpu_runner))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{library.emulated_calls()} emulated calls")
