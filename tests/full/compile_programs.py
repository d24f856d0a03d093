"""Compiles for a card, such as sm_90 or gfx942, the launches in a file from launches.py.

It needs no GPU. Prints what the assembly shows, as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardwright.sharding.kernels.triton.launching import options


def restore(value):
    if not isinstance(value, list):
        return value
    dtype, offset = value
    return torch.empty(offset + 1, dtype=getattr(torch, dtype))[offset:]


def compile_launch(module, name, arguments):
    """By the path that a launch takes, up to where it would load the code onto the card."""
    function = getattr(import_module(module), name)
    for parameter in function.params:
        if type(arguments[parameter.name]) is int and not parameter.is_constexpr:
            assert parameter.do_not_specialize, f"{name} would compile again for {parameter.name}"
    return function.warmup(grid=(1,), **{key: restore(value) for key, value in arguments.items()})


def describe_nvidia(assembly):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(assembly["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v4\.", assembly["ptx"])),
        "atomics": len(re.findall(r"\b(?:atom|red)\.global", assembly["ptx"])),
    }


def describe_amd(assembly):
    text = assembly["amdgcn"]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1]),
        "spilled": int(re.search(r"\.vgpr_spill_count:\s+(\d+)", text)[1]),
        "vector_loads": text.count("_load_dwordx4 v"),
        "atomics": text.count("_atomic_"),
    }


def main(card, path):
    if card.startswith("sm_"):
        target, describe = GPUTarget("cuda", int(card[3:]), 32), describe_nvidia
    else:
        target, describe = GPUTarget("hip", card, 64), describe_amd
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    programs = {}
    for module, name, arguments in json.loads(Path(path).read_text()):
        del arguments["maxnreg"]
        arguments |= options(32 * arguments["num_warps"], amd=target.backend == "hip")
        compiled = compile_launch(module, name, arguments)
        if compiled.hash not in programs:
            on_vectors = "COLUMNS" in arguments
            programs[compiled.hash] = {
                "name": name,
                "on_vectors": on_vectors,
                **describe(compiled.asm),
            }
    print(json.dumps(list(programs.values()), indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
