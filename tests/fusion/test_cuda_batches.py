"""Calls that are handed over together share their CUDA launches, and keep the CPU's bits."""

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import NO_GPU
from tests.support.gpu_layouts import integers, laid_out
from tests.support.on_device import Mirror, planned_launches

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]


def assert_same_memory(on_gpu, on_cpu):
    pairs = zip(on_gpu.storages.values(), on_cpu.storages.values(), strict=True)
    for (_, found), (_, wanted) in pairs:
        assert torch.equal(found.cpu(), wanted)


def call_on_both(function, rows, on_gpu, on_cpu):
    """Calls the function with each row on the CPU, and with all at once on the GPU."""
    for row in rows:
        function(*map(on_cpu, row))
    function._call_each([tuple(map(on_gpu, row)) for row in rows])
    assert_same_memory(on_gpu, on_cpu)


def jobs_of_launches(function, rows):
    """Checks all memory against the CPU's, and gives the number of jobs in each launch."""
    mirrors = Mirror("cuda"), Mirror("cpu")
    # A row that has to be traced runs alone, and a call that shows its plan skips the cache.
    for _ in range(2):
        call_on_both(function, rows, *mirrors)
    with planned_launches() as launches:
        call_on_both(function, rows, *mirrors)
    return sorted(launch.jobs for launch in launches)


@te.fuse
def blend(x, y, weight):
    x.copy_(x * weight + y)


def blends(sizes):
    return [(torch.randn(n), torch.randn(n), 0.5 + i % 7) for i, n in enumerate(sizes)]


def test_jobs_of_any_sizes_and_numbers_share_a_launch():
    # They take one block, several, and exactly one.
    assert jobs_of_launches(blend, blends([4, 8, 3000, 512, 4, 516, 40_000, 12])) == [8]


@pytest.mark.parametrize(("count", "jobs"), [(2, [2]), (256, [256]), (515, [3, 256, 256])])
def test_a_full_launch_is_followed_by_another(count, jobs):
    assert jobs_of_launches(blend, blends([8 + i % 5 * 256 for i in range(count)])) == jobs


def test_each_kernel_has_a_launch():
    rows = blends([64, 7, 128, 1001, 256])
    rows += [(laid_out(x, offset=1), y, weight) for x, y, weight in blends([64, 32, 8, 16])]
    assert jobs_of_launches(blend, rows) == [2, 3, 4]


def test_small_jobs_that_are_not_dense_share_the_general_kernel():
    x, layouts = torch.randn(20, 24), [{"order": (1, 0)}, {"gap": 3}, {"step": 2}]
    rows = [(laid_out(x, **layout), torch.randn(20, 24), 0.5) for layout in layouts]
    assert jobs_of_launches(blend, [*rows, (x, torch.randn(24), 2.0)]) == [4]


def test_long_parameters_leave_room_for_fewer_jobs():
    @te.fuse
    def polynomial(x, factor):
        total = x
        for i in range(40):
            total = total * factor + i
        x.copy_(total)

    jobs = jobs_of_launches(polynomial, [(torch.randn(8), i / 256) for i in range(150)])
    assert sum(jobs) == 150
    assert 1 < len(jobs) < 5


@te.fuse
def less_largest(x, largest):
    found = x.amax(-1, keepdim=True)
    largest.copy_(found)
    x.sub_(found)


def maxima(shapes):
    return [(torch.randn(shape), torch.zeros(shape[0], 1)) for shape in shapes]


def test_rows_share_a_launch():
    assert jobs_of_launches(less_largest, maxima([(n, 128) for n in (2, 33, 5, 200, 16)])) == [5]


def test_rows_that_need_more_threads_have_a_launch_of_their_own():
    # Three warps and four have the same kernel.
    rows = maxima([(2, 3072), (3, 4096), (3, 3072), (2, 4096), (2, 3000)])
    assert jobs_of_launches(less_largest, rows) == [2, 3]


def test_a_job_of_several_launches_runs_alone():
    @te.fuse
    def add_sums(x, total):
        total.add_(x.sum(-1))

    rows = [(integers(*shape), integers(shape[0])) for shape in [(2, 64), (2, 600_000), (3, 64)]]
    assert jobs_of_launches(add_sums, rows) == [1, 1, 2]


@te.fuse
def add_positions(x, start):
    x.add_(torch.arange(start, start + len(x), device=x.device))


STARTS = [0, 5, 2, 1001, 2**30, 2**30 + 1, 2**31 - 10, 2**40, 7]


def positions():
    return [(integers(64, dtype=torch.int64), start) for start in STARTS]


def test_positions_that_start_anywhere_share_a_launch():
    # Those past 2^30 have 64-bit indices.
    assert jobs_of_launches(add_positions, positions()) == [3, 6]


def test_a_single_call_takes_the_start_of_its_own_positions():
    mirrors = Mirror("cuda"), Mirror("cpu")
    for row in positions():
        call_on_both(add_positions, [row], *mirrors)


def test_shifts_and_masks_that_are_in_the_code_follow_their_numbers():
    @te.fuse
    def scramble(x, count, mask):
        mixed = x
        for _ in range(7):
            mixed = (mixed ^ mixed >> count & mask) * 12345
        x.copy_(mixed)

    # The last two have neither a count nor a mask that could be in the code.
    numbers = [(3, 255), (4, 255), (3, -256), (3, 255), (-1, 5), (99, 11)]
    rows = [(torch.randint(-(2**31), 2**31, [64], dtype=torch.int32), *x) for x in numbers]
    assert jobs_of_launches(scramble, rows) == [1, 1, 2, 2]


def test_a_graph_replays_a_batch():
    rows, on_gpu, on_cpu = blends([8, 600, 64]), Mirror("cuda"), Mirror("cpu")
    call_on_both(blend, rows, on_gpu, on_cpu)
    given, graph = [tuple(map(on_gpu, row)) for row in rows], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        blend._call_each(given)
    # The graph must not refer to the parameters that these calls replace.
    call_on_both(blend, blends([16, 16]), Mirror("cuda"), Mirror("cpu"))
    graph.replay()
    for row in rows:
        blend(*map(on_cpu, row))
    assert_same_memory(on_gpu, on_cpu)


def stepped(device, dtype, bits):
    """Gives the parameters and the state after two steps, and the launches of the second."""
    torch.manual_seed(0)
    shapes = [(4, 96), (96, 4), (256,), (20, 128)] * 6
    params = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    optimizer = te.optim.AdamW(params, state_bits=bits)
    for _ in range(2):
        for p in params:
            p.grad = torch.randn(p.shape).to(device, dtype)
        with planned_launches() as launches:
            optimizer.step()
    state = [x for p in params for x in optimizer.state[p].values()]
    return [x.detach().cpu() for x in params + state], launches


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 16), (torch.bfloat16, 8)], ids=str
)
def test_a_step_of_adamw_is_one_launch(dtype, bits):
    (found, launches), (wanted, _) = stepped("cuda", dtype, bits), stepped("cpu", dtype, bits)
    assert [launch.jobs for launch in launches] == [24]
    assert all(map(torch.equal, found, wanted))
