"""The package does not depend on which compiler built it."""

import re

from tests.support.as_a_user import ROOT, python


def test_kernels_run_on_the_threads_of_torch():
    code = """
import os, torch, torch_elemwise as te
torch.set_num_threads(3)
x = torch.empty(1 << 22)
before = len(os.listdir("/proc/self/task"))
for function in te.neg, torch.neg:
    function(x)
    print(len(os.listdir("/proc/self/task")) - before)
"""
    assert python("-c", code, ELEMWISE_JIT="0").stdout.split() == ["2", "2"]


def test_no_source_needs_openmp():
    """The build has none, so these would run on one thread. Use csrc/torch/threads.h."""
    sources = [*ROOT.glob("csrc/**/*.h"), *ROOT.glob("csrc/**/*.cpp")]
    assert len(sources) > 100
    pattern = re.compile(r"\bparallel_(for|reduce)\(|#pragma omp")
    assert not [path for path in sources if pattern.search(path.read_text())]
