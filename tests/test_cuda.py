"""What only a GPU can show. The value tests run there through the `device` fixture."""

import pytest
import torch

import torch_elemwise as te
from tests import on_device
from tests.support import NO_GPU
from torch_elemwise._extension import _C, HAS_CUDA

pytestmark = pytest.mark.cuda
needs_gpu = pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)


def one_of_each_kind(x):
    q = te.quantize(x, 0.05, 3)
    scale = x[0].abs() + 0.1
    return [
        te.mul_add(x, 2, x[0]),
        te.add(x, x.t()),
        te.tril(x, q[:1, :1], fill=1),
        te.qadd(q, scale, 1, q, 0.1, 2, 0.2, 0),
        te.qgelu(q, 0.05, 3, 0.05, 0),
    ]


def assert_as_on_cpu(results, x):
    for result, expected in zip(results, one_of_each_kind(x.cpu()), strict=True):
        assert torch.equal(result.cpu(), expected)


@needs_gpu
def test_side_stream():
    x, stream = torch.zeros(512, 512, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would see the zeros
        results = one_of_each_kind(x.normal_())
    stream.synchronize()
    assert_as_on_cpu(results, x)


@needs_gpu
def test_graph_capture():
    x, graph = torch.zeros(512, 512, device="cuda"), torch.cuda.CUDAGraph()
    one_of_each_kind(x)
    with torch.cuda.graph(graph):  # any sync or host copy would break the capture
        results = one_of_each_kind(x)
    x.normal_()
    graph.replay()
    assert_as_on_cpu(results, x)


@needs_gpu
def test_devices():
    x = torch.ones(3, device="cuda")
    assert te.mul_add(x, torch.tensor(2.0), torch.tensor(3.0)).tolist() == [5] * 3
    with pytest.raises(RuntimeError, match="x is on cuda:0 and y is on cpu"):
        te.add(x, torch.ones(1))


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = torch.randn(64, 64, device="cuda:1")
    assert_as_on_cpu(one_of_each_kind(x), x)
    assert torch.cuda.current_device() == 0


@needs_gpu
def test_0_dim_device_tensors_promote_as_0_dim_and_compare_exactly():
    small = torch.full((67,), 5, dtype=torch.uint8, device="cuda")
    big = torch.tensor(261, device="cuda")
    assert not te.eq(small, big).any()
    assert te.add(small, big).tolist() == [10] * 67
    assert te.mul(small.half() / 20, torch.tensor(131072.0, device="cuda"))[0] == 32768


@needs_gpu
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_integer_zero_divisor_gives_zero(name):
    x = torch.arange(67, device="cuda")
    assert not getattr(te, name)(x, torch.zeros_like(x)).any()


@needs_gpu
def test_past_2_to_the_32():
    side = 65537
    upper = te.triu(torch.ones(side, dtype=torch.bool, device="cuda").expand(side, side))
    lower = te.logical_not(upper)
    for row in (0, 32768, 65535, 65536):
        assert torch.equal(lower[row].cpu(), torch.arange(side) < row)


@pytest.mark.skipif(
    HAS_CUDA or not torch.cuda.is_available(), reason="needs a GPU and a CPU-only build"
)
def test_cpu_only_build_says_how_to_rebuild():
    with pytest.raises(RuntimeError, match=r"built without CUDA.*ELEMWISE_CUDA=1"):
        te.neg(torch.ones(1, device="cuda"))


def test_mirroring_keeps_layouts_and_aliasing():
    seen = []

    def spy(name, out, arguments):
        seen.append(arguments[0])
        return _C.call(name, out, arguments)

    x = torch.arange(12.0)[1::2]
    assert on_device.mirrored(spy, "cpu")("add", x[1:], (x[:-1], 1)).tolist() == [2, 4, 6, 8, 10]
    assert seen[1].data_ptr() != x.data_ptr()
    assert (seen[1].stride(), seen[1].storage_offset()) == ((2,), 1)
