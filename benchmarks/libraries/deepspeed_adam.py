"""DeepSpeed's Adam for the CPU, which is compiled when this module is first imported."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import deepspeed
from deepspeed.ops.op_builder import CPUAdamBuilder
from torch import Tensor

from benchmarks.case import NO_KERNEL, Call, Unavailable
from benchmarks.kernels import ADAM_EPS, BETA1, BETA2, DECAY, LR, STEP

VERSION = deepspeed.__version__

OPTIMIZER_ID, SETTINGS = 0, (LR, BETA1, BETA2, ADAM_EPS, DECAY)
# It uses torch's OpenMP, and so its number of threads.
extension = CPUAdamBuilder().load(verbose=False)
extension.create_adam(OPTIMIZER_ID, *SETTINGS, True, False)  # as AdamW, and with no log


def prepare(name: str, operands: Sequence[Tensor]) -> Call:
    """Calls the kernel behind DeepSpeedCPUAdam, without the optimizer's Python."""
    if name != "adamw":
        raise Unavailable(NO_KERNEL)
    p, _, mean, square = operands
    corrects_bias = True
    run = partial(extension.adam_update, OPTIMIZER_ID, STEP, *SETTINGS, corrects_bias, *operands)
    return Call(run, lambda _: [p, mean, square])
