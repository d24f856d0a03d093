"""Reports a failure once on each host, however many ranks meet it."""

import contextlib
import errno
import os
import sys
import traceback
from datetime import timedelta
from typing import TYPE_CHECKING

from shardwright.errors import CommunicationError, ShardwrightError
from shardwright.file_io import explain

if TYPE_CHECKING:
    from torch.distributed import Store

_TIMEOUT = timedelta(seconds=10)
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE)  # they come with no path


def describe(error: BaseException) -> str:
    """One line for a user's mistake or a file that fails, and a traceback for ours."""
    if isinstance(error, ShardwrightError | CommunicationError):
        return f"error: {error}"
    if isinstance(error, OSError) and error.filename is not None:
        return f"error: {explain(error, f'cannot use {error.filename}')}"
    if isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
        return f"error: {explain(error, 'cannot write the output')}"
    if isinstance(error, RuntimeError) and "gloo" in str(error):
        text = str(error)  # gloo's errors differ only in their text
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


def drop_output() -> None:
    """For a standard output that takes no more. Python would flush it, and fail, again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def report(error: BaseException, store: "Store | None" = None) -> None:
    """Print the job's first failure, which need not be this one.

    When a rank fails, the others fail next, for want of it. And torchrun ends all ranks as soon as
    one exits, so none leaves before the message is out.
    """
    try:
        sys.stdout.flush()
    except OSError:
        drop_output()
    message = describe(error)
    host = os.environ.get("GROUP_RANK", "0")
    first_on_host = True
    if store is not None:
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            message = store.compare_set("failure", "", message).decode()
            first_on_host = store.add(f"failed/{host}", 1) == 1
    if first_on_host:
        print(message, file=sys.stderr, flush=True)
    if store is not None:
        with contextlib.suppress(RuntimeError):
            if first_on_host:
                store.set(f"reported/{host}", "")
            store.wait([f"reported/{host}"], _TIMEOUT)
            if store.add("informed", 1) == int(os.environ["WORLD_SIZE"]):
                store.set("all informed", "")
            agent_has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            if os.environ["RANK"] == "0" and not agent_has_store:
                store.wait(["all informed"], _TIMEOUT / 5)  # the store lives in this process
