"""When machine code is made, and how it lives with the rest of a process."""

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.as_a_user import python
from tests.support.machine_code import needs_generator
from torch_elemwise._runtime import jit

pytestmark = needs_generator
START = """
import ctypes, os, sys, threading, torch, torch_elemwise as te
from concurrent.futures import ThreadPoolExecutor
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.plans import plan_of

x = torch.randn(64, 1000)
norm = te.fuse(lambda x: x * x.square().mean(-1, keepdim=True).rsqrt())
with jit.using(jit.Mode.NEVER):
    expected = norm(x)

def maps():
    return [line.split() for line in open("/proc/self/maps")]

def is_right(number):
    # A byte is part of the code, so each number takes a kernel of its own.
    codes, (op, byte) = torch.arange(64).byte(), divmod(number, 256)
    name = ("add", "mul", "bitwise_xor", "maximum", "minimum", "bitwise_and")[op]
    other = torch.tensor(byte, dtype=torch.uint8)
    return torch.equal(getattr(te, name)(codes, byte), getattr(torch, name)(codes, other))
"""


def run(code, mode="always"):
    return python("-c", START + code, ELEMWISE_JIT=mode)


def test_a_program_is_compiled_once_it_is_hot():
    run(
        """
assert "llvmlite" not in sys.modules and not any("llvmlite" in line[-1] for line in maps())
for _ in range(2000):
    te.add(x, x)
assert "generated" not in plan_of(norm, x) and jit.statistics().compiled == 0
for _ in range(200):
    assert torch.equal(norm(x), expected)
assert "generated" in plan_of(norm, x) and "llvmlite" not in sys.modules
assert not any("w" in line[1] and "x" in line[1] for line in maps())
""",
        mode="",
    )


def test_it_can_be_turned_off():
    run("for _ in range(200): norm(x)\nassert jit.statistics().compiled == 0", mode="0")


def test_new_sizes_and_numbers_share_kernels():
    fused = te.fuse(lambda x, rate: F.layer_norm(x, x.shape[-1:]) * rate)
    with jit.using(jit.Mode.ALWAYS):
        for length in (256, 259):
            fused(torch.randn(7, length), 0.5)
        before = jit.statistics().compiled
        for length in range(260, 1000, 7):
            x, rate = torch.randn(2 + length % 11, length), 1 / length
            torch.testing.assert_close(fused(x, rate), F.layer_norm(x, (length,)) * rate)
    assert jit.statistics().compiled == before


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("_C.use_llvm('/no/such/libllvmlite.so')", "/no/such"),
        ("_C.use_llvm('libm.so.6')", "LLVMPY_"),
        # With PR_SET_MDWE, Linux refuses to make any further memory executable.
        (
            "if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0): sys.exit()",
            "forbidden",
        ),
    ],
)
def test_without_machine_code_the_results_are_the_same(setup, cause):
    result = run(f"""
{setup}
assert torch.equal(norm(x), expected) and is_right(3)
assert torch.equal(te.add(x.t().contiguous(), x.t()), (x + x).t())
print(jit.statistics().failure or "none")
""")
    if not result.stdout:
        pytest.skip("this kernel cannot forbid executable memory")
    assert cause in result.stdout


def test_threads_with_small_stacks_compile_together():
    run("""
threading.stack_size(256 << 10)
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(lambda i: is_right(i // 2) and torch.equal(norm(x), expected), range(80)))
assert jit.statistics()[::2] == (42, "")
""")


@pytest.mark.parametrize(("op", "count"), [("sin", 60), ("sin", 2000), ("abs", 1000)])
def test_a_long_program_fits_a_small_stack(op, count):
    steps = " ".join(f"t{i + 1} = {op}(t{i})" for i in range(count))
    result = run(f"""
threading.stack_size(128 << 10)
text = "version 2 inputs x0 t0 = neg(x0) {steps} return t{count}"
call = lambda: print(torch.ops.elemwise.fused([torch.zeros(99)], text)[0].abs().sum().item())
threading.Thread(target=call).start()
""")
    assert result.stdout == "0.0\n"


def test_a_child_compiles_though_its_parent_was_compiling():
    run("""
import signal
torch.set_num_threads(1)
stop = threading.Event()
def compile_on():
    for number in range(1024):
        # The lock of Python is released only around a large call.
        te.add(torch.ones(1 << 16, dtype=torch.uint8), number % 256)
        if stop.is_set():
            break
thread = threading.Thread(target=compile_on)
thread.start()
for number in range(256, 266):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if is_right(number) and not jit.statistics().failure else 1)
    assert os.waitpid(child, 0)[1] == 0
stop.set()
thread.join()
""")


def test_the_cache_is_bounded():
    run("""
def executable():
    spans = [line[0].split("-") for line in maps() if line[1] == "r-xp" and len(line) == 5]
    return sum(int(end, 16) - int(begin, 16) for begin, end in spans) // os.sysconf("SC_PAGESIZE")
assert all(map(is_right, range(1400))) and jit.statistics().compiled >= 1400
assert 1000 < executable() <= 1024
assert is_right(0)
""")


def test_beside_numba():
    run("""
import numba
def with_numba(i):
    return numba.njit(lambda a: a * a + i)(3) == 9 + i
with ThreadPoolExecutor(2) as pool:
    ours = pool.submit(lambda: all(map(is_right, range(100))))
    assert all(map(with_numba, range(10))) and ours.result()
assert torch.equal(norm(x), expected) and not jit.statistics().failure
""")
