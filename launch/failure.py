"""Reports a failure once on each host, however many ranks meet it."""

import contextlib
import os
import sys
import traceback
from datetime import timedelta
from typing import TYPE_CHECKING

from shardwright.errors import ShardwrightError

if TYPE_CHECKING:
    from torch.distributed import Store

_PATIENCE = timedelta(seconds=10)


def describe(error: BaseException) -> str:
    """One line for a user's mistake, and a traceback for ours."""
    if isinstance(error, ShardwrightError):
        return f"error: {error}"
    if isinstance(error, RuntimeError) and "gloo" in (text := str(error)):
        if "Timed out" in text:
            return (
                "error: a rank has stalled: no answer within cluster.timeout_seconds. Look for a "
                "stopped process or a slow disk, or raise that limit."
            )
        if "Connection" in text or "Broken pipe" in text:
            return "error: a rank has exited, or its host is lost, while the others still need it"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "".join(traceback.format_exception(error)).rstrip()


def report(error: BaseException, store: "Store | None" = None) -> None:
    """Print the job's first failure, which need not be this one.

    When a rank fails, the others fail next, for want of it. And torchrun ends all ranks as soon as
    one exits, so none leaves before the message is out.
    """
    message, host = describe(error), os.environ.get("GROUP_RANK", "0")
    speaks = True
    if store is not None:
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            message = store.compare_set("failure", "", message).decode()
            speaks = store.add(f"failed/{host}", 1) == 1
    if speaks:
        print(message, file=sys.stderr, flush=True)
    if store is not None:
        with contextlib.suppress(RuntimeError):
            if speaks:
                store.set(f"reported/{host}", "")
            store.wait([f"reported/{host}"], _PATIENCE)
            if store.add("informed", 1) == int(os.environ["WORLD_SIZE"]):
                store.set("all informed", "")
            if (
                os.environ["RANK"] == "0"
                and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            ):
                store.wait(["all informed"], _PATIENCE / 5)  # the store lives in this process
