import contextlib
import gc
import os

import hypothesis
import pytest
import torch

from tests.support import on_device
from tests.support.checks import NO_GPU
from torch_elemwise._runtime import jit

# What ./run quick runs: something of each layer, and nothing that compiles.
QUICK = (
    "ops/test_api.py",
    "ops/test_errors.py",
    "ops/test_known_faults.py",
    "ops/test_plans.py",
    "ops/test_quantized_calls.py",
    "autograd/test_broadcast_gradients.py",
    "fusion/test_fuse.py",
    "fusion/test_meaning.py",
    "fusion/test_writes.py",
    "optimize/test_meaning.py",
    "accelerate/test_parts.py",
    "package/test_released.py",
)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("ELEMWISE_EXAMPLES", "400")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# In each process, Inductor would start several others to try out the processor's vectors.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
gc.set_threshold(50_000)  # at the default of 700, collecting takes much of the time


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def precompiled():
    with jit.using(jit.Mode.NEVER):
        yield


@pytest.fixture(autouse=True)
def _compiling_does_not_fail():
    """The precompiled kernels would otherwise hide a kernel that cannot be made."""
    yield
    if failure := jit.statistics().failure:
        jit.enable()
        pytest.fail(failure)


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, default=(0, 1), help="run part I of N")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(QUICK):
            item.add_marker("quick")
    yield  # in which -m and -k choose
    part, parts = config.getoption("share")
    items[:] = items[part::parts]


def pytest_collection_finish():
    is_ours = hypothesis.settings.default is hypothesis.settings.get_profile("seeded")
    assert is_ours, "an import has changed how many examples the property tests take"
    gc.freeze()  # so that a full collection does not walk all that has been imported


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "kernels" in marks and "cpu_only" not in marks:
        on_gpu = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]
        sizes = [x for mark in metafunc.definition.iter_markers("also_as_if") for x in mark.args]
        names = ["cuda", *(f"cuda-{size}" for size in sizes)]
        cuda = [pytest.param(name, marks=on_gpu) for name in names]
        metafunc.parametrize("device", ["cpu", *cuda], indirect=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    name, _, size = getattr(request, "param", "cpu").partition("-")
    if name != "cpu":
        on_device.mirror_calls(monkeypatch, name)
    with on_device.as_if_of(on_device.SIZES[size]) if size else contextlib.nullcontext():
        yield name
