"""What the package assumes of torch's private APIs."""

import torch

from torch_elemwise._runtime import torch_private


def test_a_routed_packet_takes_numbers_and_keywords():
    assert torch.ops.elemwise.sub(1, y=torch.tensor([3])).tolist() == [-2]


def test_real_tensors_suspends_fake_mode():
    with torch._subclasses.FakeTensorMode(), torch_private.real_tensors():
        assert torch.ones(2).tolist() == [1, 1]


def test_map_leaves_keeps_structure_and_order():
    numbers = iter(range(3))
    mapped = torch_private.map_leaves(lambda _: next(numbers), (("a",), {"z": "b", "y": ["c"]}))
    assert mapped == ((0,), {"z": 1, "y": [2]})
