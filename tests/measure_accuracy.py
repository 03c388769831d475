"""Print each function's largest error: python -m tests.measure_accuracy [FLOAT32 STEP]"""

import sys

import numpy as np
import torch

import torch_elemwise as te
from tests import oracle


@np.errstate(all="ignore")
def largest_error(name, *operands):
    """In ULP, where the absolute allowance does not already cover it."""
    arrays = [operand.numpy() for operand in operands]
    estimate, correction = oracle.true_values(name, arrays)
    error = np.abs(getattr(te, name)(*operands).numpy() - estimate - correction)
    counted = np.isfinite(estimate.astype(arrays[0].dtype)) & (
        error > oracle.absolute_allowance(name, arrays[0])
    )
    return np.max(error / oracle.ulp(estimate, arrays[0].dtype), initial=0, where=counted)


def main(step):
    random = np.random.default_rng(0)
    doubles = torch.from_numpy(
        random.uniform(-1, 1, (2000, 1)) * [1e-8, 0.3, 1, 3, 7, 40, 750, 1e9]
    )
    for name in oracle.IN_FLOAT64:
        if name == "pow":
            base = torch.from_numpy(np.exp(random.uniform(-2, 2, 20_000)))
            logs = torch.from_numpy(random.uniform(-1, 1, 20_000)) / base.log()
            single = largest_error(name, base.float(), (88 * logs).float())
            double = largest_error(name, base, 709 * logs)
        else:
            span = step << 22
            parts = (
                torch.arange(start, min(start + span, 2**31), step)
                for start in range(-(2**31), 2**31, span)
            )
            single = max(largest_error(name, bits.int().view(torch.float32)) for bits in parts)
            double = largest_error(name, doubles)
        print(f"| `{name}` | {single:.2f} | {double:.2f} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 251)
