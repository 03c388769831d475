"""Program text comes from users' files, so it is checked like any input."""

import os
import subprocess

import pytest
import torch

import torch_elemwise as te
from tests.support import native_build
from tests.support.as_a_user import python
from tests.support.checks import assert_same_bits
from tests.support.fuse_graphs import random_expression
from tests.support.move_statements import STATEMENTS
from torch_elemwise._ir.program import Graph, parse

x = torch.tensor([1.0, -2.0])
fused = torch.ops.elemwise.fused


def program(*lines, inputs="x0"):
    return "\n".join(["version 1", f"inputs {inputs}", *lines])


def text_of(seed):
    expression = random_expression(seed, max_elements=4)
    # A result that is returned twice is outside the program, as are the arguments.
    function = te.fuse(lambda *inputs: [x.clone() for x in expression(*inputs)])
    function(*expression.inputs)
    return "version" + str(function).rpartition("version")[2]


def test_text_written_by_hand():
    text = "version 1 inputs x0,x1 t0=clamp(x0,None,.5) t1=mul_add(t0,x1,-1e1) return t1,t0"
    assert [result.tolist() for result in fused([x, 2], text)] == [[-9, -14], [0.5, -2]]
    boxed = torch.tensor(2.0, dtype=torch.float64)
    assert fused.default([x[0], boxed], text, weak=2)[0].dtype == torch.float32
    assert fused.default([x[0], boxed], text)[0].dtype == torch.float64


@pytest.mark.parametrize(
    "number", [0.1, -0.0, 5e-324, 1e300, float("-inf"), float("nan"), 2**64 - 1, -(2**63), True]
)
def test_numbers_survive_the_text(number):
    for tensor in (x.double(), x.long()):
        assert_same_bits(te.fuse(lambda a: a * number)(tensor), te.mul(tensor, number))


VERSION_2 = """version 2 inputs x0, x1
t0 = clamp_open(x0, -2, None) t1 = clamp_split(x1, t0, 1) t2 = add_mul(t1, x0, 3) t3 = rounded(t2)
t4 = update(t0, t3) t5 = detach(t4) t6 = contiguous(t5) t7 = channels_last(t4) return t6, t7"""
ROWS = "version 2 inputs x0, x1 " + " ".join(
    f"t{i} = {['sum', 'amax', 'amin'][i % 3]}(x{i % 2})" for i in range(20)
)
ROWS += " t20 = with_slopes(t3, x0, t4, None, None) t21 = copysign(t20, x1) return t21, t7"


@pytest.mark.parametrize("pair", ["x0, None", "None, x0"])
def test_half_a_pair_of_with_slopes_adds_no_gradient(pair):
    a = x.clone().requires_grad_()
    (result,) = fused([a], f"version 2 inputs x0 t0 = with_slopes(x0, x0, 3.0, {pair}) return t0")
    result.sum().backward()
    assert (result.tolist(), a.grad.tolist()) == (x.tolist(), [3, 3])


def test_the_statements_of_version_2():
    a = torch.linspace(-3, 3, 24).view(1, 4, 3, 2).transpose(1, 3).requires_grad_()
    b = torch.ones(4, dtype=torch.float64)
    detached, linked = fused([a, b], VERSION_2)
    expected = (b.clamp(a.clamp(min=-2), b) + a.double() * 3).float()
    assert_same_bits(linked.detach(), expected.detach())
    assert (detached.requires_grad, linked.requires_grad) == (False, True)
    assert detached.is_contiguous()
    assert linked.is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match=r"update would broadcast .*\[4\] to \[2, 4\]"):
        fused([b, torch.ones(2, 4)], VERSION_2)
    with pytest.raises(TypeError, match="x must not be a number"):
        fused([1.5], "version 2 inputs x0 t0 = detach(x0) return t0")


def test_version_1_keeps_its_strides():
    text = "inputs x0, x1, x2 t0 = add(x0, x1) t1 = mul(t0, x2) return t1"
    inputs = [torch.ones(3, 1), torch.ones(4), torch.ones(4, 3).t()]
    assert [fused(inputs, f"version {i} {text}")[0].stride() for i in (1, 2)] == [(1, 3), (4, 1)]


def test_a_long_program_runs_on_a_small_stack():
    text = "version 2 inputs x0 t0 = sin(x0) "
    text += " ".join(f"t{i + 1} = sin(t{i})" for i in range(2000)) + " return t2000"
    code = f"""
import sys, threading, torch, torch_elemwise
threading.stack_size(128 << 10)
call = lambda: print(*torch.ops.elemwise.fused([torch.zeros(2)], {text!r}))
threading.Thread(target=call).start()
"""
    assert python("-c", code).stdout == "tensor([0., 0.])\n"


def test_reading_and_writing_agree():
    for text in map(text_of, range(100)):
        read = parse(text)
        graph = Graph(read.follows_strides)
        outputs = graph.inline(read, [graph.input() for _ in read.inputs])
        assert graph.write(outputs)[0].text == text


MALFORMED = [
    ("", "line 1 .*expected 'version', but found the end"),
    ("version 4\ninputs x0\nreturn x0", "version 4 is unknown; this release reads versions 1 to 3"),
    ("version 2 inputs x0 t0 = check_index(x0) return t0", "an op that can be fused"),
    (program("t0 = detach(x0)", "return t0"), "an op that can be fused"),
    ("version 2 inputs x0, x1 t0 = update(x0, x1) return t0", "must be computed from the old"),
    ("version 2 inputs x0 t0 = update(x0, 1) return t0", "must be computed from the old"),
    ("version 2 inputs x0 " + " ".join(f"t{i} = neg(x0)" for i in range(16385)), "16384 ops"),
    ("version one", "expected a version number"),
    (program("t0 = system(x0)", "return t0"), "line 3 .*an op that can be fused.*'system'"),
    (program("t0 = triu(x0, 0, 0)", "return t0"), "an op that can be fused"),
    (program("t0 = sum(x0)", "return t0"), "an op that can be fused"),
    ("version 2 inputs x0 t0 = sum(x0) t1 = update(x0, t0) return t1", "cannot have an update"),
    (
        "version 2 inputs x0 " + " ".join(f"t{i} = sum(x0)" for i in range(23)) + " return t0",
        "than 24",
    ),
    (program("t0 = log1p(x0)", "return t0"), "an op that can be fused"),
    (program("t0 = square(x0)", "return t0"), "an op that can be fused"),
    (program("t0 = exp(t0)", "return t0"), "an earlier result.*'t0'"),
    (program("t0 = exp(x1)", "return t0"), "an input.*'x1'"),
    (program("t1 = exp(x0)", "return t1"), "expected 't0' or 'return'"),
    (program("t0 = add(x0)", "return t0"), "expected ','"),
    (program("t0 = add(x0, None)", "return t0"), "'None'"),
    (program("t0 = exp(x0, x0)", "return t0"), "an option of exp"),
    (program(f"t0 = add(x0, {2**64})", "return t0"), "or a number"),
    (program("t0 = cast(x0)", "return t0"), "the option dtype"),
    (program("t0 = cast(x0, dtype=complex64)", "return t0"), "a supported dtype.*complex64"),
    (program("t0 = quantize(x0, 1, 0, axis=0)", "return t0"), "an option of quantize"),
    (program("t0 = exp(x0)"), "found the end"),
    (program("return x0; import os"), "expected the end"),
    (program("return é"), r"found '\?'"),
    (program("return x0", inputs=", ".join(f"x{i}" for i in range(17))), "more than 16 inputs"),
    (program("return " + ", ".join(["x0"] * 9)), "more than 8 outputs"),
    (program(*[f"t{i} = neg(x0)" for i in range(513)], "return t0"), "more than 512 ops"),
    (" " * 2**20 + program("return x0"), "bytes, and the limit is 1048576"),
]


@pytest.mark.parametrize(("text", "message"), MALFORMED, ids=range(len(MALFORMED)))
def test_malformed_text_is_refused(text, message):
    for call, tensor in [(fused, x), (fused.default, x), (fused.default, x.to("meta"))]:
        with pytest.raises(ValueError, match=f"elemwise.fused: .*{message}"):
            call([tensor], text)


def test_inputs_that_do_not_fit_the_program():
    text = program("t0 = add(x0, x1)", "return t0", inputs="x0, x1")
    for call in (fused, fused.default):
        with pytest.raises(RuntimeError, match="takes 2 inputs, but got 20"):
            call([x] * 20, text)
        with pytest.raises(NotImplementedError, match="x1 has the complex dtype"):
            call([x, x * 1j], text)
        with pytest.raises(RuntimeError, match="same device"):
            call([x, x.to("meta")], text)


@pytest.mark.native
def test_fuzzing_under_sanitizers():
    sources = ["tests/native/fuzz_script.cpp", "csrc/ir/s*.cpp", "csrc/ir/number.cpp"]
    flags = ["-Og", *native_build.SANITIZERS]
    fuzzer = native_build.build("fuzz-script", sources, flags=flags)
    count = os.environ.get("ELEMWISE_FUZZ_COUNT", "100000")
    corpus = "\0".join([*map(text_of, range(200)), *[VERSION_2, ROWS, STATEMENTS] * 40]).encode()
    result = subprocess.run([fuzzer, "1", count], input=corpus, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    accepted, refused = map(int, result.stdout.split())
    assert min(accepted, refused) > int(count) // 100
