"""What `kernel="auto"` means on an accelerator: Triton, on a card that has passed its comparison.

Triton's interpreter cannot show a race, so only a run on the card can vouch for the kernels.
`shardwright doctor` makes that run, and leaves a file in the cache folder for each pass.
"""

import functools
import hashlib
import json
import os
import socket
import warnings
from collections.abc import Collection
from pathlib import Path

import torch

from shardwright.errors import listing
from shardwright.file_io import file_errors
from shardwright.host import cache_home
from shardwright.sharding import extension
from shardwright.sharding.comm.communicator import Communicator

TRITON_DTYPES = (torch.float32, torch.bfloat16)

_SOURCES = Path(__file__).parents[1]


def resolve_kernel(kernel: str, dtypes: Collection[torch.dtype], comm: Communicator) -> str:
    """On an accelerator, `auto` becomes `triton` or `portable`, alike on all ranks. Collective.

    On the CPU it becomes `portable` if only some ranks have our C kernels, since the copies of a
    table must round alike. `dtypes` are those of the tables.
    """
    if comm.device.type == "cpu":
        is_built = extension.load(extension.TABLES) is not None
        differs = all(comm.on_any_rank([is_built, not is_built]))
        if kernel != "auto" or not differs:
            return kernel
        if not is_built:
            warnings.warn(
                f"kernel=auto uses the portable kernels on all ranks, since rank {comm.rank} "
                "lacks the C kernels, which are faster. `shardwright doctor` there says why.",
                stacklevel=3,
            )
        return "portable"
    open_choice = kernel == "auto" and all(dtype in TRITON_DTYPES for dtype in dtypes)
    unchecked = open_choice and not has_passed(comm.device)
    reports = comm.all_gather_json(socket.gethostname() if unchecked else None)
    unchecked_hosts = sorted({host for host in reports if host is not None})
    if kernel != "auto":
        return kernel
    if unchecked_hosts and comm.rank == 0:
        _warn_once(listing(unchecked_hosts))
    return "triton" if open_choice and not unchecked_hosts else "portable"


@functools.cache
def _warn_once(hosts: str) -> None:
    warnings.warn(
        "kernel=auto uses the portable kernels, which are slower, until the Triton kernels have "
        f"passed their check on this card. Run `shardwright doctor` once on {hosts}, or set "
        "kernel=portable.",
        stacklevel=4,
    )


def has_passed(device: torch.device) -> bool:
    """Whether the comparison has passed on this model of card, with this very software."""
    return triton_version() is not None and _record_path(device).is_file()


def record_outcome(device: torch.device, *, passed: bool) -> None:
    """Remember a pass, or forget an earlier one."""
    path = _record_path(device)
    with file_errors(f"cannot write {path}", "XDG_CACHE_HOME sets the folder."):
        if passed:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(_conditions(device))
        else:
            path.unlink(missing_ok=True)


def card_name(device: torch.device) -> str:
    return str(torch.get_device_module(device).get_device_name(device))


@functools.cache
def triton_version() -> str | None:
    """The version of Triton, or None if it is not installed."""
    try:
        import triton
    except ImportError:
        return None
    return str(triton.__version__)


def _record_path(device: torch.device) -> Path:
    digest = hashlib.sha256(_conditions(device).encode()).hexdigest()
    return cache_home() / "triton_passes" / f"{digest[:32]}.json"


def _conditions(device: torch.device) -> str:
    """All that a pass holds for, as JSON."""
    conditions = {
        "card": card_name(device),
        "torch": torch.__version__,
        "triton": triton_version(),
        "interpreted": os.environ.get("TRITON_INTERPRET") == "1",  # it vouches for no card
        "sources": _sources_digest(_SOURCES),
    }
    return json.dumps(conditions)


def _sources_digest(root: Path) -> str:
    """A digest of the files under every folder named `triton`, but for Python's bytecode."""
    digest = hashlib.sha256()
    for path in sorted(root.glob("**/triton/**/*")):
        if path.is_file() and path.parent.name != "__pycache__":
            digest.update(path.relative_to(root).as_posix().encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
