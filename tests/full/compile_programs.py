"""Compiles for a card, such as sm_90 or gfx942, each launch that a step at dim 128 makes.

It needs no GPU: the launches are recorded instead of run. Prints what the assembly shows, as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

import shardwright as sw
from shardwright.sharding.kernels import choice
from shardwright.sharding.kernels.triton.kernel import TritonKernel

RULES = ("adam", "rowwise_adagrad")  # between them they have every kind of state


def take_steps(dtype, weighted):
    """A fused step, and one that is summed by row first. There are ids for pieces of both sizes."""
    bags = sw.EmbeddingBagCollection([sw.TableConfig(rule, 9, 128) for rule in RULES], dtype=dtype)
    rules = {rule: sw.TableOptimizer(rule, lr=1) for rule in RULES}
    sw.shard(bags, optimizer=rules, kernel="triton")
    ids = torch.zeros(2048, dtype=torch.int64)
    weights = torch.ones(len(ids)) if weighted else None
    bags(sw.JaggedBatch(RULES, ids, torch.tensor([1024, 1024]), weights)).sum().backward()
    sw.get_fused_optimizers(bags).step()
    (shard,) = bags.bag(RULES[0]).weight.table.local_shards
    shard.gradient.only_deferred.sum_by_row(shard.gradient)


def record_launches():
    """Each distinct launch as a source to compile, with its options."""
    launches = {}

    def record(function, *arguments, grid, warmup, num_warps=4, maxnreg=None, **named):
        values = dict(zip(function.arg_names, arguments, strict=False)) | named
        signature, constants, attributes = {}, {}, {}
        for parameter in function.params:
            value = values[parameter.name]
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            signature[parameter.name] = mangle_type(value)
            if isinstance(value, torch.Tensor) and value.data_ptr() % 16 == 0:
                attributes[(parameter.num,)] = [["tt.divisibility", 16]]
        source = ASTSource(function, signature, constants, attributes)
        launches[function.__name__, str(signature), str(constants)] = source, num_warps, maxnreg

    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(choice, "_triton_class", return_value=TritonKernel),
    ):
        take_steps(torch.float32, weighted=True)
        take_steps(torch.bfloat16, weighted=False)
    return launches.values()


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


def main(card):
    if card.startswith("sm_"):
        target, describe = GPUTarget("cuda", int(card[3:]), 32), describe_nvidia
    else:
        target, describe = GPUTarget("hip", card, 64), describe_amd
    programs = []
    for source, warps, registers in record_launches():
        options = {"num_warps": warps} | (
            {"maxnreg": registers} if target.backend == "cuda" else {}
        )
        compiled = triton.compile(source, target, options)
        programs.append({"name": source.name, **describe(compiled.asm)})
    print(json.dumps(programs, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
