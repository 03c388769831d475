"""One of the processes of test_distributed.py: python -m ... RANK COUNT STORE_FILE"""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_elemwise as te
from benchmarks import flow_cases
from tests.support import live_models
from tests.support.checks import ELEMENTWISE, assert_same_bits, random_values
from tests.support.differentiable import smooth_inputs

# After the package, so that its rules are installed by this import.
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh  # isort: skip
from torch.distributed.fsdp import fully_shard  # isort: skip
from torch.distributed.tensor.debug import CommDebugMode  # isort: skip
from tests.integration import distributed_optimizer  # isort: skip


def spread(tensor, placement):
    if placement == Partial():
        # Parts whose sum is exact.
        part = tensor.detach() * (2 if dist.get_rank() else -1)
        result = DTensor.from_local(part, MESH, [placement])
    else:
        result = DTensor.from_local(tensor.detach(), MESH).redistribute(MESH, [placement])
    return result.requires_grad_(tensor.requires_grad)


def placements_of(tensor):
    return [
        Replicate(),
        *map(Shard, range(tensor.dim())),
        *[Partial()] * tensor.is_floating_point(),
    ]


def check(function, inputs, placements, backward=False):
    distributed = list(map(spread, inputs, placements))
    results, expected = function(*distributed), function(*inputs)
    if not isinstance(results, tuple):
        results, expected = (results,), (expected,)
    for result, plain in zip(results, expected, strict=True):
        torch.testing.assert_close(result.full_tensor(), plain, msg=lambda m: f"{placements}: {m}")
    if backward and expected[0].requires_grad:
        wanted = [i for i, x in enumerate(inputs) if x.requires_grad]
        found = torch.autograd.grad(
            sum(x.full_tensor().sum() for x in results), [distributed[i] for i in wanted]
        )
        plain = torch.autograd.grad(sum(x.sum() for x in expected), [inputs[i] for i in wanted])
        torch.testing.assert_close([x.full_tensor() for x in found], plain)
    return results[0].placements[0]


def check_all_placements(function, inputs, step=1, backward=False):
    for placements in list(itertools.product(*map(placements_of, inputs)))[::step]:
        check(function, inputs, placements, backward)


def every_op():
    for name in ELEMENTWISE:
        inputs = smooth_inputs(name)
        check_all_placements(
            getattr(te, name), inputs, step=[1, 5, 7][len(inputs) - 1], backward=True
        )
    for name in ("add", "mul", "div"):
        check_all_placements(getattr(te, name), smooth_inputs(name))


def fused_and_quantized():
    gate = te.fuse(lambda x, y, z: (F.silu(x) * y + 1, z.exp(), y * 2))
    check_all_placements(gate, smooth_inputs("mul_add"), step=2, backward=True)
    q, scale = random_values(torch.int8, 25).view(5, 5), torch.arange(1, 6) / 8
    for axis in (0, 1):
        check_all_placements(
            lambda q, s, a=axis: te.qadd(q, s, 3, q, 0.5, 0, s, 1, axis=a), [q, scale]
        )


def views_and_writes():
    x = torch.randn(4, 8, requires_grad=True)
    check_all_placements(te.fuse(flow_cases.chunked_swiglu), [x], backward=True)
    for placement in (Replicate(), Shard(0), Shard(1)):
        plain = [torch.rand(5, 3) for _ in range(4)]
        distributed = [spread(x.clone(), placement) for x in plain]
        te.fuse(flow_cases.adamw)(*distributed, 2, 0.1)
        flow_cases.adamw(*plain, 2, 0.1)
        torch.testing.assert_close([x.full_tensor() for x in distributed], plain)
        assert not te.fuse(torch.Tensor.zero_)(distributed[0]).full_tensor().any()
    with pytest.raises(NotImplementedError, match="subclass"):
        te.fuse(lambda x: torch.rand_like(x * 2))(distributed[0])


def reductions():
    x, weight = (
        torch.randn(3, 5).double().requires_grad_(),
        torch.randn(5).double().requires_grad_(),
    )
    fused = te.fuse(lambda x, w: ((x * w).softmax(-1) * x.var(0), x.square().sum(1)))
    check_all_placements(fused, [x, weight], backward=True)
    assert check(te.fuse(lambda x: x.softmax(-1)), [x], [Shard(0)]) == Shard(0)


def block_formats():
    x = torch.randn(4, 64).requires_grad_()
    check_all_placements(lambda x: te.fake_quantize_blocks(x, "mxfp8"), [x], backward=True)
    check_all_placements(lambda x: te.quantize_blocks(x, "int4", 32), [x.detach()])


def triangles():
    x = torch.randn(3, 5, 7, requires_grad=True)
    for diagonal in (0, 2, -3, 2**63 - 1, -(2**63)):
        check_all_placements(lambda x, d=diagonal: te.triu(x, d, fill=9), [x], backward=True)
    check_all_placements(te.tril, [x, torch.tensor([1, -2, 3])])
    check_all_placements(te.tril, [torch.randn(1, 4)])  # one rank has no row


def what_needs_no_communication():
    x, row = torch.randn(4, 6), torch.randn(6)
    sharded, whole, pending = spread(x, Shard(1)), spread(row, Replicate()), spread(x, Partial())
    with CommDebugMode() as communication:
        assert te.tril(te.gelu(te.mul_add(sharded, whole, 2)), 1).placements == (Shard(1),)
        assert te.sub(te.mul(pending, whole), pending).placements == (Partial(),)
    assert communication.get_total_counts() == 0
    assert check(lambda a: te.add(a, 1), [x], [Partial()]) == Replicate()
    te.neg(sharded, out=sharded)
    assert_same_bits(sharded.full_tensor(), -x)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        te.add(sharded, row)


def compiled():
    function = torch.compile(
        lambda x: te.tril(te.gelu(te.mul(x, 2))), backend="aot_eager", fullgraph=True
    )
    x = torch.randn(4, 6, requires_grad=True)
    check(function, [x], [Shard(0)], backward=True)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.randn(4))

    @te.fuse
    def gate(self, x):
        return x.sigmoid() * self.gain

    def forward(self, x):
        return te.mul(self.gate(te.gelu(self.linear(x))), x).mean()


def data_parallel():
    layer, batch = Layer(), torch.randn(2, 3, 4)
    expected = torch.autograd.grad(layer(batch), list(layer.parameters()))
    wrapped = torch.nn.parallel.DistributedDataParallel(layer)
    wrapped(batch[dist.get_rank()]).backward()
    torch.testing.assert_close([p.grad for p in layer.parameters()], expected)


class TiedHead(torch.nn.Embedding):
    def forward(self, tokens, targets):
        hidden = super().forward(tokens).tanh()
        return te.linear_cross_entropy(hidden, self.weight, targets, reduction="sum")


def a_loss_without_logits():
    """All the targets of the second process are ignored."""
    head, (tokens, targets) = TiedHead(50, 8), torch.randint(50, (2, 2, 9))
    targets[1] = -100
    logits = F.linear(F.embedding(tokens[0], head.weight).tanh(), head.weight)
    loss = F.cross_entropy(logits, targets[0], reduction="sum")
    (expected,) = torch.autograd.grad(loss / 2, head.weight)
    wrapped = torch.nn.parallel.DistributedDataParallel(head)
    wrapped(tokens[dist.get_rank()], targets[dist.get_rank()]).backward()
    torch.testing.assert_close(head.weight.grad, expected)


def optimizer():
    distributed_optimizer.replicas_round_alike()
    distributed_optimizer.sharded_steps(MESH)
    distributed_optimizer.another_sharding_is_refused(MESH)
    distributed_optimizer.a_checkpoint_under_fsdp(MESH, Path(sys.argv[3]).parent)


def accelerated():
    """DDP and FSDP2, before and after te.accelerate. Each process has half of the batch."""
    stock, batch = live_models.Model(), live_models.tokens_of(200)
    expected = torch.autograd.grad(stock(batch), list(stock.parameters()))

    def sharded(model):
        for part in (*model.layers, model):
            fully_shard(part, mesh=MESH)
        return model

    for wrap in (
        lambda model: torch.nn.parallel.DistributedDataParallel(te.accelerate(model)),
        lambda model: te.accelerate(torch.nn.parallel.DistributedDataParallel(model)),
        lambda model: sharded(te.accelerate(model)),
        lambda model: te.accelerate(sharded(model)),
    ):
        model = wrap(copy.deepcopy(stock))

        def step(model=model):
            model.zero_grad()
            model(batch[dist.get_rank(), None]).backward()

        assert not live_models.python_of(step).keys() & {"Scale", "Gate", "turn"}
        found = [x.grad for x in model.parameters()]
        found = [x.full_tensor() if isinstance(x, DTensor) else x for x in found]
        torch.testing.assert_close(found, expected)


def on_a_square_mesh():
    mesh = init_device_mesh("cpu", (2, 2))
    x, y = torch.randn(5, 6).double().requires_grad_(), torch.randn(6).double().requires_grad_()
    functions = [
        te.mul,
        te.fuse(lambda x, y: (F.silu(x) * y + 1).softmax(-1)),
        lambda x, y: te.tril(te.add(x, y), 1, fill=2.0),
    ]
    of_x = itertools.product([Replicate(), Shard(0), Shard(1), Partial()], repeat=2)
    of_y = itertools.cycle(itertools.product([Replicate(), Shard(0)], repeat=2))
    for function, placements in itertools.product(functions, zip(of_x, of_y, strict=False)):
        given = []
        for whole, own in zip((x, y), placements, strict=True):
            summed = [place if place.is_partial() else Replicate() for place in own]
            part = DTensor.from_local(whole.detach() / 2 ** own.count(Partial()), mesh, summed)
            given.append(part.redistribute(mesh, own).requires_grad_())
        found, expected = function(*given).full_tensor(), function(x, y)
        torch.testing.assert_close(found, expected, msg=str(placements))
        gradients = [g.full_tensor() for g in torch.autograd.grad(found.sin().sum(), given)]
        torch.testing.assert_close(gradients, torch.autograd.grad(expected.sin().sum(), (x, y)))


if __name__ == "__main__":
    torch.manual_seed(0)
    rank, count = map(int, sys.argv[1:3])
    dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=count)
    MESH = init_device_mesh("cpu", (count,))
    on_a_line = (
        every_op,
        fused_and_quantized,
        views_and_writes,
        reductions,
        block_formats,
        triangles,
        what_needs_no_communication,
        compiled,
        accelerated,
        a_loss_without_logits,
        optimizer,
        data_parallel,
    )
    for part in on_a_line if count == 2 else [on_a_square_mesh]:
        part()
        print(part.__name__, flush=True)
    dist.barrier()
    dist.destroy_process_group()
