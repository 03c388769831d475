"""What is particular to CUDA. The value tests run there through the `device` fixture."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from benchmarks import flow_cases
from tests.support import fused_cases, generated_flows, on_device, oracle
from tests.support.checks import NO_GPU, NO_HARDWARE, assert_same_bits, random_values, short_name
from tests.support.on_device import HUGE, LARGE
from torch_elemwise._ops import dispatch
from torch_elemwise._runtime.extension import _C, HAS_CUDA
from torch_elemwise._runtime.plans import plan_of

pytestmark = pytest.mark.cuda
needs_gpu = pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)
needs_hardware = pytest.mark.skipif(bool(NO_HARDWARE), reason=NO_HARDWARE)
of_each_size = pytest.mark.parametrize("elements", [0, LARGE, HUGE], ids=["small", "large", "huge"])
two_outputs = te.fuse(lambda x, y: (torch.tanh(x * y + 1), (x - y).half()))


def one_of_each_kind(x):
    q = te.quantize(x, 0.05, 3)
    scale = te.add(te.abs(x[0]), 0.1)
    return [
        te.mul_add(x, 2, x[0]),
        te.add(x, x.t()),
        te.tril(x, q[:1, :1], fill=1),
        te.qadd(q, scale, 1, q, 0.1, 2, 0.2, 0),
        te.qgelu(q, 0.05, 3, 0.05, 0),
        *two_outputs(x, scale),
    ]


def assert_as_on_cpu(results, x):
    for result, expected in zip(results, one_of_each_kind(x.cpu()), strict=True):
        assert torch.equal(result.cpu(), expected)


@needs_gpu
@of_each_size
def test_one_call_of_each_kind(elements):
    x = torch.randn(100, 100, device="cuda")
    with on_device.as_if_of(elements):
        assert_as_on_cpu(one_of_each_kind(x), x)


@needs_gpu
@pytest.mark.parametrize(
    ("call", "part"),
    [
        (lambda x, q: te.add(x, x.t()), "load_columns<"),
        (lambda x, q: te.qgelu(q, 0.1, 0, 0.2, 0), "look_up("),
        (te.fuse(lambda x, q: (q / 9).sigmoid() > 0.3), "look_up("),
    ],
)
def test_only_a_large_call_takes_a_special_kernel(call, part):
    x = torch.ones(64, 64, device="cuda")
    assert part not in plan_of(call, x, x.to(torch.int8))
    with on_device.as_if_of(LARGE):
        assert part in plan_of(call, x, x.to(torch.int8))


@needs_gpu
@of_each_size
@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: te.mul_add(x, x[0], 1 / n),
        lambda x, n: te.tril(x, n, fill=n),
        lambda x, n: te.quantize(x, 1 / n, n),
        lambda x, n: two_outputs(x, 1 / n),
    ],
    ids=["mul_add", "tril", "quantize", "fused"],
)
def test_shapes_and_numbers_share_a_kernel(call, elements):
    with on_device.as_if_of(elements), on_device.generated_sources() as sources:
        for number, shape in enumerate([(40, 64), (56, 16), (33, 80)], 3):
            call(torch.randn(shape, device="cuda"), number)
    assert len(sources) == 1


@needs_gpu
def test_gradients():
    def gradients(device):
        x, weight = (value.to(device).requires_grad_() for value in (matrix.clone(), row.clone()))
        result = te.fuse(lambda x, w: te.silu(x) * w)(te.mul(x, 3), weight)
        return torch.autograd.grad(result, (x, weight), matrix.to(device))

    matrix, row = torch.randn(30, 70), torch.randn(70)
    (of_x, of_weight), expected = gradients("cuda"), gradients("cpu")
    assert_same_bits(of_x, expected[0])
    torch.testing.assert_close(of_weight.cpu(), expected[1])  # PyTorch does the sum


@needs_gpu
@pytest.mark.parametrize("name", flow_cases.FUNCTIONS)
@pytest.mark.parametrize(
    ("elements", "lengths"), [(0, (1, 7, 20)), (LARGE, (7, 40))], ids=["small", "large"]
)
def test_views_take_one_kernel_each_way_and_for_any_shape(name, elements, lengths):
    def step(inputs):
        leaves = [x.requires_grad_() for x in inputs[:count]]
        results = tree_leaves(fused(*inputs))
        return *results, *torch.autograd.grad(results, leaves, [x.detach() for x in results])

    function, make, count = flow_cases.FUNCTIONS[name]
    fused, kernels = te.fuse(function), set()
    for tokens in lengths:
        inputs = make(tokens, torch.bfloat16)
        with on_device.as_if_of(elements), on_device.generated_sources() as sources:
            found = step([x.cuda() for x in inputs])
        kernels |= sources
        for result, expected in zip(found, step(inputs), strict=True):
            assert_same_bits(result, expected)
    assert len(kernels) == 2


@needs_gpu
def test_an_optimizer_step_in_place():
    step, tensors = te.fuse(flow_cases.adamw), [torch.rand(37, 131) for _ in range(4)]
    on_gpu = [x.cuda() for x in tensors]
    with on_device.generated_sources() as sources:
        for count in (1, 2, 3):
            step(*on_gpu, count, 0.1 / count)
            step(*tensors, count, 0.1 / count)
    assert len(sources) == 1
    for result, expected in zip(on_gpu, tensors, strict=True):
        assert_same_bits(result, expected)


@needs_gpu
@pytest.mark.parametrize("seed", range(settings().max_examples // 4))
def test_generated_flows(seed):
    fused = te.fuse(generated_flows.function_of(generated_flows.source(seed, has_writes=True)))
    given = generated_flows.arguments(seed)
    on_gpu = list(map(on_device.Mirror("cuda"), given))
    try:
        expected = [*fused(*given), *given[:3]]
    except RuntimeError as error:
        with pytest.raises(type(error)):
            fused(*on_gpu)
        return
    for result, wanted in zip([*fused(*on_gpu), *on_gpu[:3]], expected, strict=True):
        assert_same_bits(result, wanted)


@needs_hardware
def test_side_stream():
    x, stream = torch.zeros(512, 512, device="cuda"), torch.cuda.Stream()
    one_of_each_kind(x)  # compiling would outlast the sleep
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
@pytest.mark.parametrize("elements", [0, HUGE], ids=["small", "huge"])
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=short_name)
def test_a_wider_0_dim_device_tensor_beside_each_dtype(dtype, elements):
    x, three = random_values(dtype, 300), torch.tensor(3 if dtype != torch.bool else True)
    with on_device.as_if_of(elements):
        for op in (te.add, te.maximum, te.pow):
            assert_same_bits(op(x.cuda(), three.cuda()), op(x, three))


@needs_gpu
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_integer_zero_divisor_gives_zero(name):
    x = torch.arange(67, device="cuda")
    assert not getattr(te, name)(x, torch.zeros_like(x)).any()


@needs_gpu
@pytest.mark.parametrize("elements", [0, LARGE], ids=["small", "large"])
def test_rows_that_are_4_gib_apart(elements):
    near = torch.randn(2, 300)
    far = torch.empty_strided((2, 300), (2**30 + 5, 1), device="cuda")
    for row in range(2):
        far[row].copy_(near[row])
    with on_device.as_if_of(elements):
        for call in (
            te.exp,
            te.triu,
            lambda x: te.quantize(x, 0.1),
            lambda x: two_outputs(x, 2)[0],
        ):
            assert_same_bits(call(far), call(near))
        te.neg(far, out=far)
    assert_same_bits(far[1], -near[1])


@needs_hardware
def test_past_2_to_the_32():
    side = 65537
    upper = te.triu(torch.ones(side, dtype=torch.bool, device="cuda").expand(side, side))
    lower = te.logical_not(upper)
    for row in (0, 32768, 65535, 65536):
        assert torch.equal(lower[row].cpu(), torch.arange(side) < row)
    del lower
    fused = te.fuse(lambda x: te.where(x, 3, 4).byte() * 2)(upper)
    assert torch.equal(fused[-2].cpu(), torch.where(torch.arange(side) >= side - 2, 6, 8).byte())


def kernels_of_a_checked_run(name, monkeypatch):
    unchecked = on_device.USE_THE_LIBRARY if name in fused_cases.RANDOM else set()
    mirrored = on_device.mirrored_fused(_C.call_fused, "cuda", unchecked)
    monkeypatch.setattr(dispatch, "_call_fused_directly", mirrored)
    with on_device.generated_sources() as sources:
        fused_cases.CASES[name].run()
    return sources


@needs_gpu
@pytest.mark.parametrize("name", fused_cases.CASES)
def test_fused_programs_give_the_cpus_bits(name, monkeypatch):
    # Small calls share a kernel, whatever their shapes, layouts and numbers.
    assert len(kernels_of_a_checked_run(name, monkeypatch)) == 1


@needs_gpu
@pytest.mark.parametrize(
    ("name", "size"),
    [(name, "large") for name in fused_cases.OF_LAYOUTS]
    + [(name, "huge") for name in fused_cases.OF_INDICES],
)
def test_fused_programs_in_the_kernels_of_their_layouts(name, size, monkeypatch):
    with on_device.as_if_of(on_device.SIZES[size]):
        assert kernels_of_a_checked_run(name, monkeypatch)


@needs_gpu
def test_small_calls_of_a_fused_chain_compile_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ELEMWISE_CACHE", str(tmp_path))
    x = torch.randn(30, 50, device="cuda")
    chain = te.fuse(lambda x, s: torch.erf(x * s - 1) * x + s)
    chain(x, 0.5)
    for operand, number in [(x.t(), 2.0), (x[1:, 3:], -0.25), (x[0, :7], 1e9)]:
        assert_same_bits(chain(operand, number), chain(operand.cpu(), number))
    assert len(list(tmp_path.iterdir())) == 1


@needs_gpu
def test_a_first_fused_call_from_several_new_threads():
    x = torch.randn(1000, device="cuda")
    chain = te.fuse(lambda x: torch.sigmoid(x - 2) / (x * x + 3))
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(chain, [x] * 16):
            assert_same_bits(result, chain(x.cpu()))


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


def test_mirroring_compares_fused_results():
    def run(error):
        def call_fused(inputs, program, weak):
            moved = inputs[0].data_ptr() != x.data_ptr()
            return _C.call_fused((inputs[0] + error * moved, *inputs[1:]), program, weak)

        return on_device.mirrored_fused(call_fused, "cpu")((x, 2), program, 0)

    x = torch.arange(3.0)
    program = "version 1\ninputs x0, x1\nt0 = mul(x0, x1)\nt1 = neg(t0)\nreturn t0, t1"
    assert [result.tolist() for result in run(error=0)] == [[0, 2, 4], [0, -2, -4]]
    with pytest.raises(AssertionError, match="3 of 3 wrong"):
        run(error=1)


@needs_gpu
def test_numbers_that_change_between_calls_of_one_shape():
    x, fused = torch.rand(5, 300) + 0.5, te.fuse(lambda x, a, b: (x * a).pow(b).sum(-1) + b)
    for a, b in [(1.5, 1.7), (0.25, 1.7), (0.25, 2.0), (3.0, 0.3), (1.5, 1.7)]:
        assert_same_bits(te.pow(x.cuda(), b), te.pow(x, b))
        assert_same_bits(te.quantize(x.cuda(), a / 50, int(b)), te.quantize(x, a / 50, int(b)))
        assert_same_bits(te.tril(x.cuda(), int(a), fill=b), te.tril(x, int(a), fill=b))
        torch.testing.assert_close(fused(x.cuda(), a, b).cpu(), fused(x, a, b))


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=short_name)
def test_elements_that_alternate_move_in_pairs(dtype):
    swapped = te.fuse(lambda x, y: torch.stack((x[:, 1::2] + y, x[:, ::2] * y), -1))
    whole, y = random_values(dtype, 5 * 68).view(5, 68), random_values(dtype, 32)
    # The same strides with other starts must not take the kernel of pairs.
    with on_device.as_if_of(on_device.LARGE):
        for start, is_paired in [(0, True), (1, False), (2, True)]:
            given = whole[:, start : start + 64], y
            on_gpu = list(map(on_device.Mirror("cuda"), given))
            assert_same_bits(swapped(*on_gpu), swapped(*given))
            assert ("of_pairs" in plan_of(swapped, *on_gpu)) == is_paired
        apart = te.fuse(lambda x, y: x - y)
        for start in (1, 3, 1):
            given = whole[:, 0:64:2], whole[:, start : start + 64 : 2]
            assert_same_bits(apart(*map(on_device.Mirror("cuda"), given)), apart(*given))


@needs_gpu
def test_a_half_gradient_is_rounded_once_and_by_the_launch_that_sums_it():
    x, bias = torch.randn(700, 64).bfloat16(), torch.zeros(64).bfloat16().cuda().requires_grad_()
    result, seed = te.fuse(lambda x, bias: x * bias + 1)(x.cuda(), bias), (x * 3 + 1).cuda()

    def backward():
        return torch.autograd.grad(result, bias, seed, retain_graph=True)[0]

    assert plan_of(backward).count("kernel from NVRTC") == 2
    assert_same_bits(backward(), (x.double() * seed.cpu().double()).sum(0).bfloat16())
