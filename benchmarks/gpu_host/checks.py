"""The jobs that check results: the stack, the Triton kernels, and equality with plain PyTorch."""

import platform
from collections.abc import Iterator
from itertools import cycle, product

import torch
import torch.distributed as dist

from benchmarks.gpu_host.jobs import Record
from benchmarks.gpu_host.worker import attempt
from shardwright.host import host_cores, host_memory
from shardwright.launch import gpu_check
from shardwright.sharding.api.kernel_comparison import CASES, Case, compare_kernels
from shardwright.sharding.kernels import auto
from tests.support import scenario


def stack(device: torch.device) -> Iterator[Record]:
    """What `doctor` checks of the stack, and whether TorchRec imports."""
    yield {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": auto.triton_version(),
        "cores": host_cores(),
        "host_memory_bytes": host_memory(),
    }
    cards = gpu_check.find_cards()
    yield {"cards": list(map(auto.card_name, cards))}
    if device.type != "cpu" and cards:
        yield attempt({"check": "collectives"}, _check_collectives, cards[0])
    try:
        import torchrec
    except Exception as error:  # FBGEMM raises errors of many types
        yield {"torchrec": None, "reason": repr(error)[:300]}
    else:
        yield {"torchrec": getattr(torchrec, "__version__", "unknown")}


def _check_collectives(card: torch.device) -> Record:
    gpu_check.check_collectives(card)
    return {}


def kernels(device: torch.device, dtype: str, tiny: bool) -> Iterator[Record]:
    """The comparison that `doctor` makes, but past a first failure, and with no pass recorded."""

    def compare(case: Case) -> Record:
        sizes = {"samples": 2, "repeats": 0} if tiny else {}
        difference = compare_kernels(case, device, getattr(torch, dtype), **sizes)
        return {"error": difference} if difference else {}

    cases = {"tiny bags": Case((4,), ("adam",))} if tiny else CASES
    for name, case in cases.items():
        yield attempt({"case": name}, compare, case)


def equivalence(device: torch.device, kernel: str, tiny: bool) -> Iterator[Record]:
    """The tests' scenarios: five steps on the device, within 1e-5 of plain PyTorch on the CPU.

    Every rule runs as it is, and then with accumulation and clipping. Shardings take turns.
    """
    from tests.sharding.test_optimizers import RULES, TABLES  # needs pytest and hypothesis

    rank, size = dist.get_rank(), dist.get_world_size()
    shardings = cycle([*scenario.KINDS[1:], "table_wise", "auto"] if size > 1 else ["table_wise"])
    variants = list(product([{}, {"micro_batches": 2, "clip": 0.1}], RULES))
    tables, sizes = TABLES, {}
    if tiny:
        variants, tables, sizes = variants[:1], TABLES[:2], {"samples": 4}

    def compare(case: scenario.Scenario) -> Record:
        _, moved = scenario.compare(rank, size, case)
        assert moved > 1e-3, "the tables have not learnt"
        return {}

    for (settings, rule), sharding in zip(variants, shardings, strict=False):
        case = scenario.Scenario(
            tables, *RULES[rule], sharding, kernel=kernel, device=str(device), **settings, **sizes
        )
        yield attempt({"rule": rule, "sharding": sharding, **settings}, compare, case)
