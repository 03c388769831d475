"""On CUDA the optimizer gives the CPU's bits, and its state moves between the devices."""

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import NO_GPU, NO_HARDWARE
from tests.support.optimizers import WIDTHS, assert_same_run, parameters, train

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]


def made(device, bits):
    torch.manual_seed(0)
    given = parameters([(7, 45), (), (0, 3)], torch.bfloat16, device)
    given[0] = given[0].detach().t()
    return te.optim.AdamW(given, torch.tensor(0.01, device=device), state_bits=bits)


@pytest.mark.parametrize("bits", WIDTHS)
def test_a_run_that_moves_to_the_cpu(bits):
    on_gpu, on_cpu = train(made("cuda", bits), range(2)), train(made("cpu", bits), range(2))
    assert_same_run(on_gpu, on_cpu)
    saved = on_gpu.state_dict()
    on_gpu.load_state_dict(on_cpu.state_dict())
    on_cpu.load_state_dict(saved)
    assert_same_run(train(on_gpu, [2]), train(on_cpu, [2]))


@pytest.mark.skipif(bool(NO_HARDWARE), reason=NO_HARDWARE)
def test_a_capture_is_refused():
    optimizer = train(made("cuda", 32), [0])
    with (
        pytest.raises(RuntimeError, match="cannot capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()
