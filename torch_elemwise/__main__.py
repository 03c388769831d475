"""``python -m torch_elemwise`` prints what a bug report needs."""

import torch

from torch_elemwise import __version__
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.extension import _C, BUILT_WITH, HAS_CUDA


def _machine_code() -> str:
    """Compiles a kernel, and says how that went."""
    if jit.llvm_library() is None:
        return "cannot be generated: llvmlite is not installed"
    with jit.using(jit.Mode.ALWAYS):
        torch.ops.elemwise.neg(torch.ones(64))
    compiled, _, failure = jit.statistics()
    if compiled:
        return f"can be generated, by {jit.llvm_library()}"
    return f"cannot be generated: {failure or 'this instruction set has no generator'}"


def _main() -> None:
    kernels = "kernels are built" if HAS_CUDA else "this build has no CUDA kernels"
    device = "a GPU is visible" if torch.cuda.is_available() else "no GPU is visible"
    print(f"torch_elemwise:  {__version__}")
    print(f"built for torch: {BUILT_WITH}")
    print(f"running torch:   {torch.__version__}")
    print(f"instruction set: {_C.instruction_set()}")
    print(f"machine code:    {_machine_code()}")
    print(f"threads:         {torch.get_num_threads()}")
    print(f"CUDA:            {kernels}; {device}")


if __name__ == "__main__":
    _main()
