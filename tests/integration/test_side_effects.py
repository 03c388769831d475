"""A model that does not use our ops does not notice that we were imported."""

import json
import shutil
from pathlib import Path

import pytest

import torch_elemwise
from tests.support.as_a_user import python


@pytest.mark.parametrize(
    "order",
    ["torch_elemwise, torch._inductor.compile_fx", "torch._inductor.compile_fx, torch_elemwise"],
)
def test_inductor_learns_of_the_ops_and_nothing_else_changes(order):
    code = f"""
import sys, torch, {order}, torch.distributed.tensor
from torch._dynamo.variables.torch import get_overridable_functions
assert torch.ops.elemwise.add.default in torch._inductor.decomposition.select_decomp_table()
assert torch.compiler.config.cache_key_tag == ""
assert get_overridable_functions() == get_overridable_functions.__wrapped__()
assert not [finder for finder in sys.meta_path if "elemwise" in type(finder).__module__]
"""
    python("-c", code)


def test_an_upgrade_invalidates_only_the_compiled_graphs_that_hold_our_ops(tmp_path):
    code = """
import json, sys, torch
from torch._dynamo.utils import counters
functions = [lambda x: x @ x]
if sys.argv[1] == "with":
    import torch_elemwise as te
    functions.append(lambda x: te.exp(x @ x))  # neither needs generated C++
hits = []
for function in functions:
    counters.clear()
    torch.compile(function)(torch.ones(80, 80))
    hits.append(counters["aot_autograd"]["autograd_cache_hit"])
print(json.dumps(hits))
"""
    package = shutil.copytree(Path(torch_elemwise.__file__).parent, tmp_path / "torch_elemwise")

    def hits(mode):
        cache = str(tmp_path / "cache")
        return json.loads(
            python("-c", code, mode, cwd=tmp_path, TORCHINDUCTOR_CACHE_DIR=cache).stdout
        )

    assert hits("without") == [0]
    assert hits("with") == [1, 0]
    assert hits("with") == [1, 1]
    with (package / "_ir/derivatives.py").open("a") as source:
        source.write("# changed\n")
    assert hits("with") == [1, 0]
