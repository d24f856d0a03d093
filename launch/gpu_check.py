"""The part of `shardwright doctor` that checks the driver, the cards, NCCL and Triton."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright.errors import ShardwrightError
from shardwright.launch import failure
from shardwright.sharding.api.kernel_comparison import CASES, SAMPLES, Case, compare_kernels
from shardwright.sharding.kernels import auto
from shardwright.units import format_size

_OLDEST_TRITON = (3, 6)
_TIMEOUT_SECONDS = 60
_STAYS_PORTABLE = "Until the comparison passes, kernel=auto uses the portable kernels."


def main() -> int:
    problems = []
    try:
        cards = find_cards()
    except ShardwrightError as error:
        cards = []
        problems.append(error)
    # A pass holds for a model of card, so one of each model is compared.
    one_of_each = {auto.card_name(card): card for card in reversed(cards)}
    checks = [(check_collectives, card) for card in cards[:1]]
    checks += [(check_triton, card) for card in one_of_each.values()]
    for check, card in checks:
        try:
            check(card)
        except ShardwrightError as error:
            problems.append(error)
    for problem in problems:
        failure.report(problem)
    return 1 if problems else 0


def find_cards() -> list[torch.device]:
    """Describe the driver, torch's build and the cards, each of which must run an op."""
    driver = _nvidia_driver()
    if driver:
        _say(f"NVIDIA driver {driver}")
    _say(f"torch {torch.__version__} is built for {_torch_build()}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        if driver and torch.version.cuda and "CUDA_VISIBLE_DEVICES" not in os.environ:
            advice = "Update the driver, or install a torch that is built for an older CUDA."
            with _explaining(f"torch cannot use the driver {driver}", advice):
                torch.cuda.init()
        _say("torch finds no card, so only cluster.device=cpu will run")
        return []
    cards = [torch.device(accelerator.type, n) for n in range(torch.accelerator.device_count())]
    for card in cards:
        advice = "See that the card is free, and that this build of torch supports it."
        with _explaining(f"torch cannot run on {card}", advice):
            float(torch.ones(2, device=card).sum())
            free, total = torch.accelerator.get_memory_info(card)
        _say(f"{card}: {auto.card_name(card)}, {format_size(free)} free of {format_size(total)}")
    return cards


def check_collectives(card: torch.device) -> None:
    """Start the device's backend on one rank, and take a sum through it."""
    backend = dist.get_default_backend_for_device(card)
    torch.accelerator.set_device_index(card.index)
    advice = "NCCL_DEBUG=INFO gives the details. cluster.backend=gloo does without it."
    with _explaining(f"the backend {backend} does not work", advice):
        timeout = timedelta(seconds=_TIMEOUT_SECONDS)
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
        )
        try:
            values = torch.ones(2, device=card)
            dist.all_reduce(values)
            values.cpu()
        finally:
            dist.destroy_process_group()
    version = ".".join(map(str, torch.cuda.nccl.version())) if backend == "nccl" else ""
    _say(f"{backend} {version}".strip() + ": starts on one rank")


def check_triton(
    card: torch.device, cases: Mapping[str, Case] = CASES, samples: int = SAMPLES
) -> None:
    """Compare the Triton kernels with the portable ones, and record the outcome for `auto`."""
    version = auto.triton_version()
    if version is None or tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        raise ShardwrightError(
            f"Triton is {version or 'not installed'}, and the GPU kernels need 3.6 or later. "
            f"Run `pip install 'triton>=3.6,<4'`. {_STAYS_PORTABLE}"
        )
    name = auto.card_name(card)
    _say(f"Triton {version} beside the portable kernels on {name} (the first run compiles them):")
    torch.accelerator.set_device_index(card.index)
    auto.record_outcome(card, passed=False)  # a crash must not leave an earlier pass
    for dtype in auto.TRITON_DTYPES:
        for title, case in cases.items():
            what = f"{title} in {str(dtype).removeprefix('torch.')}"
            with _explaining(f"the comparison does not run on {name} for {what}", _STAYS_PORTABLE):
                difference = compare_kernels(case, card, dtype, samples=samples)
            if difference:
                raise ShardwrightError(
                    f"the Triton kernels are wrong on {name} for {what}: {difference}. "
                    + _STAYS_PORTABLE
                )
            _say(f"  {what}: equal, and repeats bit for bit")
    auto.record_outcome(card, passed=True)
    _say(f"kernel=auto now takes Triton on {name}.")


def _nvidia_driver() -> str | None:
    """The driver's version, if it has a card to show."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with _explaining("the NVIDIA driver does not answer", "Its cards may need a reset."):
        answer = subprocess.run(query, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    return None if answer.returncode else answer.stdout.partition("\n")[0]


def _torch_build() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    if torch.version.cuda:
        return f"CUDA {torch.version.cuda}"
    accelerator = torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else "the CPU alone"


@contextmanager
def _explaining(problem: str, advice: str) -> Iterator[None]:
    """Raise any error of the body as ours. Drivers and compilers raise errors of many types."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip()[:1000]}"
        raise ShardwrightError(f"{problem} ({reason}). {advice}") from None


def _say(line: str) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
