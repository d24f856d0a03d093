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

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def distinct_sources(launches):
    """Each as a source to compile, with its warps and its limit on registers."""
    sources = {}
    for module, name, arguments in launches:
        function = getattr(import_module(module), name)
        signature, constants, attributes = {}, {}, {}
        for parameter in function.params:
            argument = arguments[parameter.name]
            signature[parameter.name] = argument["type"]
            if parameter.is_constexpr or argument["type"] is None:
                signature[parameter.name] = "constexpr"
                constants[parameter.name] = argument["value"]
            elif argument.get("aligned"):
                attributes[(parameter.num,)] = [["tt.divisibility", 16]]
            elif argument["type"] in ("i32", "i64"):
                assert parameter.do_not_specialize, (
                    f"{name} would compile again for {parameter.name}"
                )
        warps = arguments.get("num_warps", {"value": 4})["value"]
        registers = arguments.get("maxnreg", {"value": None})["value"]
        source = ASTSource(function, signature, constants, attributes)
        sources[name, str(constants)] = source, warps, registers
    return sources.values()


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
    programs = []
    for source, warps, registers in distinct_sources(json.loads(Path(path).read_text())):
        options = {"num_warps": warps} | (
            {"maxnreg": registers} if target.backend == "cuda" else {}
        )
        compiled = triton.compile(source, target, options)
        programs.append(
            {
                "name": source.name,
                "on_vectors": "COLUMNS" in source.signature,
                **describe(compiled.asm),
            }
        )
    print(json.dumps(programs, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
