"""The library in a program that has no Python."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch_elemwise as te
from tests.support.as_a_user import ROOT, python
from tests.support.machine_code import GENERATES


def test_the_manuals_recipe(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (recipe,) = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/guides/serving.md").read_text(), re.DOTALL
    )
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        ["bash", "-ec", recipe], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    assert float(result.stdout.split()[-1]) < 1e-4
    assert b"= slice(" in (tmp_path / "served/model.pt2").read_bytes()
    program = tmp_path / "served/serve"
    compiling = subprocess.run(
        [program, program.with_name("libelemwise.so"), program.parent],
        env=os.environ | {"ELEMWISE_JIT": "always", "LD_DEBUG": "bindings"},
        capture_output=True,
        text=True,
    )
    assert compiling.stdout.split()[-1] == result.stdout.split()[-1]
    assert ("LLVMPY_GetBufferSize" in compiling.stderr) == GENERATES
    without = subprocess.run([program, "libm.so.6", program.parent], capture_output=True, text=True)
    assert without.returncode != 0
    assert "elemwise::" in without.stderr
    for binary in (program, *Path(te.library_path()).parent.glob("libelemwise*.so")):
        needed = re.findall(
            r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "-d", binary], text=True)
        )
        assert "libc10.so" in needed
        assert not any("python" in name for name in needed)


def test_loading_it_before_the_package():
    code = f"""
import pytest, torch
torch.ops.load_library({te.library_path()!r})
x = torch.ones(2, requires_grad=True)
assert torch.ops.elemwise.neg(x.detach()).tolist() == [-1, -1]
with pytest.raises(RuntimeError, match="gradients need the Python package"):
    torch.ops.elemwise.neg(x)
import torch_elemwise
assert torch.autograd.grad(torch.ops.elemwise.neg.default(x).sum(), x)[0].tolist() == [-1, -1]
"""
    python("-c", code)
