"""What the package assumes of torch's private APIs."""

import torch

import torch_elemwise  # noqa: F401


def test_a_routed_packet_takes_numbers_and_keywords():
    assert torch.ops.elemwise.sub(1, y=torch.tensor([3])).tolist() == [-2]
