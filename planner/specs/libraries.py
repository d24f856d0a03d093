"""What a process holds of torch's larger parts, as measured. Their files tell which are there."""

import functools
from importlib.util import find_spec
from pathlib import Path

CHECKPOINTING_BYTES = 45_000_000  # DTensor and SymPy, which the first state_dict() brings
COMPILER_BYTES = 72_000_000  # torch._dynamo, which torch.optim and DDP load; with the above
TRITON_BYTES = 53_000_000  # which torch._dynamo loads wherever it is installed
INDUCTOR_BYTES = 130_000_000  # what torch.compile adds: 110 MB for DLRM, 145 for BERT
GPU_BUILD_BYTES = 275_000_000  # of CUDA 13's libraries, which `import torch` loads on any host


@functools.cache
def compiler_bytes() -> int:
    return COMPILER_BYTES + (TRITON_BYTES if find_spec("triton") else 0)


@functools.cache
def gpu_build_bytes() -> int:
    """What the installed torch holds beyond the CPU build. ROCm's is taken to be as CUDA's."""
    torch = find_spec("torch")
    folders = (torch and torch.submodule_search_locations) or ()
    names = ("libtorch_cuda.so", "libtorch_hip.so")
    is_for_gpus = any(Path(folder, "lib", name).exists() for folder in folders for name in names)
    return GPU_BUILD_BYTES if is_for_gpus else 0
