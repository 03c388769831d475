"""A program with every size and move, and the same in PyTorch. tests/saved/version_3.pt2 has it."""

import torch

# Every statement, on x0 with the shape (rows, columns, 4) and a weight x1 with (2, 4).
STATEMENTS = """version 3
inputs x0, x1
s0 = size(x0, 0)
s1 = size(x0, -2)
s2 = floor_divide(s1, 2)
s3 = sub(s1, s2)
s4 = remainder(s0, 3)
s5 = maximum(s4, 1)
s6 = mul(s0, s1)
s7 = add(s5, 1)
t0 = slice(x0, 1, s2, s3, 1)
t1 = slice(x0, 1, 0, s2, 2)
t2 = cat(t0, t1, 1)
t3 = permute(t2, 2, 0, 1)
t4 = reshape(t3, 4, s6)
t5 = iota(s6, dtype=float32)
t6 = add(t4, t5)
t7 = permute(x1, 1, 0)
t8 = slice(t7, 1, 1, 1, 1)
t9 = expand(t8, s7, 4, s1)
t10 = mul(t9, s0)
t11 = sum_to(x0, s1, 1)
t12 = cast(x0, dtype=int8)
t13 = bitcast(t12, dtype=uint8)
t14 = cast(t13, dtype=int32)
t15 = gt(t2, 0)
t16 = cat(t15, t15, 2)
t17 = cast(t4, dtype=float16)
t18 = mul(t17, 0.3)
t19 = slice(t18, 0, 3, 1, 1)
t20 = slice(t19, 1, s5, 1, 1)
t21 = reshape(t20)
t22 = mul(t21, t17)
t23 = slice(x0, 2, 4, 0, 1)
t24 = cat(t23, x0, t23, 2)
return t6, t10, t11, t14, t16, t21, t22, t24"""


def in_pytorch(x, weight):
    rows, columns, _ = x.shape
    half, start = columns // 2, max(rows % 3, 1)
    joined = torch.cat([x[:, half:], x[:, : 2 * half : 2]], 1)
    flat = joined.permute(2, 0, 1).reshape(4, -1)
    # A product of halves stays in float32 within a program, but not where a move reads it.
    single = (flat.half().float() * 0.3).half()[3, start]
    return [
        flat + torch.arange(rows * columns),
        weight[1, :, None].expand(start + 1, 4, columns) * rows,
        x.sum((0, 2))[:, None],
        x.to(torch.int8).view(torch.uint8).int(),
        torch.cat([joined > 0] * 2, 2),
        single,
        single * flat.half(),
        x.clone(),
    ]
