"""The parts of distributed_worker.py that step te.optim.AdamW in several processes."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import torch_elemwise as te
from tests.support.optimizers import WIDTHS, parameters, train


def assert_ranks_agree(x):
    dist.broadcast(first := x.detach().float(), 0)
    assert first.equal(x.float())


def replicas_round_alike():
    for bits in WIDTHS:
        torch.manual_seed(dist.get_rank())
        given = parameters([(7, 45)], torch.bfloat16)
        train(te.optim.AdamW(given, state_bits=bits), range(3))
        assert_ranks_agree(given[0])
    torch.manual_seed(0)


def stepped(mesh, shape, placements, bits):
    """Takes steps whose gradients are partial sums."""
    (whole,) = parameters([shape])
    p = nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, placements))
    ours, theirs = te.optim.AdamW([p], 1, state_bits=bits), torch.optim.AdamW([whole], 1)
    for step in range(3):
        train(theirs, [step])
        p.grad = DTensor.from_local(whole.grad / mesh.size(), mesh, [Partial()] * mesh.ndim)
        ours.step()
    error = {32: 1e-6, 16: 0.01, 8: 0.1}[bits]
    assert (p.full_tensor() - whole).norm() < error * whole.norm(), (placements, bits)
    return ours, theirs


def sharded_steps(mesh):
    """The shards are uneven, and with one row some are empty."""
    choices = itertools.product([Replicate(), Shard(0), Shard(1)], repeat=mesh.ndim)
    for placements, shape, bits in itertools.product(choices, [(7, 45), (1, 300)], WIDTHS):
        ours, theirs = stepped(mesh, shape, placements, bits)
        wide = te.optim.AdamW(ours.param_groups[0]["params"])
        wide.load_state_dict(ours.state_dict())
        ((found,), (expected,)) = wide.state.values(), theirs.state.values()
        for name in ("exp_avg", "exp_avg_sq"):
            assert found[name].placements == placements
            assert (found[name].full_tensor() - expected[name]).norm() < 0.1 * expected[name].norm()


def another_sharding_is_refused(mesh):
    (by_rows, _), (by_columns, _) = (stepped(mesh, (8, 64), [Shard(x)], 8) for x in (0, 1))
    with pytest.raises(ValueError, match="the sharding that it had"):
        by_columns.load_state_dict(by_rows.state_dict())


def a_checkpoint_under_fsdp(mesh, folder):
    def made(bits):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(45, 7), nn.Linear(7, 1)).bfloat16()
        fully_shard(model, mesh=mesh)
        return model, te.optim.AdamW(model.parameters(), 0.01, state_bits=bits)

    def step(model, optimizer, number):
        model(torch.arange(45.0).add(number + dist.get_rank()).sin().bfloat16()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def state_of(run):
        return dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True))

    for bits in WIDTHS:
        whole, resumed, path = made(bits), made(bits), f"{folder}/checkpoint {bits}"
        step(*whole, 0)
        step(*whole, 1)
        checkpoint.save(state_of(whole), checkpoint_id=path)
        checkpoint.load(state := state_of(resumed), checkpoint_id=path)
        set_state_dict(
            *resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        for run in (whole, resumed):
            step(*run, 2)
        for ours, theirs in zip(resumed[0].parameters(), whole[0].parameters(), strict=True):
            assert ours.to_local().equal(theirs.to_local())
