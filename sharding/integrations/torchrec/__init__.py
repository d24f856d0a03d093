"""All that touches TorchRec, which is optional. Import these modules only where they are needed."""

from typing import Any

from shardwright.errors import ShardwrightError


def load_torchrec() -> Any:
    """The package, or an error that says how to install it."""
    try:
        import torchrec.distributed.sharding_plan
    except (ImportError, OSError) as error:
        raise ShardwrightError(
            f"this needs TorchRec, which does not load ({error}). On a CPU host, run\n"
            "  pip install tensordict torchmetrics==1.0.3 tqdm pyre-extensions iopath\n"
            "  pip install --no-deps torchrec==1.8.0"
        ) from None
    return torchrec
