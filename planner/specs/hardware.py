"""The speeds of a rank and its links: a preset, or a file from `shardwright calibrate`."""

import functools
import json
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, with_config

from shardwright.documents import read_text, validated
from shardwright.errors import ShardwrightError, suggest
from shardwright.planner.specs.libraries import gpu_build_bytes

Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class Hardware:
    """Bandwidths are in bytes a second."""

    format_version: Literal[1, 2]
    source: str  # how the figures were obtained
    device: str
    flops: Positive  # of an fp32 matrix product
    id_seconds: Positive  # an id looked up and sorted, whatever its width
    row_seconds: Positive  # a distinct row updated, whatever its width
    memory_bandwidth: Positive  # at which rows are read or written
    call_seconds: Positive  # one small torch op
    host_bandwidth: Positive  # from a rank to others of its host
    network_bandwidth: Positive  # from a host to others, shared by its ranks
    host_latency: Positive  # of a collective
    network_latency: Positive
    runtime_bytes: Count  # Python and the libraries, with a tiny model, in the host's memory
    memory_bytes: Count | None = None  # of a device
    ranks_per_host: Count | None = None
    # All that follows is new in version 2. A speed that is missing is that of fp32, or of rows.
    bf16_flops: Positive | None = None
    fp16_flops: Positive | None = None
    tf32_flops: Positive | None = None
    mlp_flops: Positive | None = None  # of our MLP kernels, with the zeros that they skip
    bf16_mlp_flops: Positive | None = None
    stream_bandwidth: Positive | None = None  # at which an elementwise op reads and writes
    fault_bandwidth: Positive = 1.2e9  # at which the system maps and clears new pages of the host
    # The rest is for accelerators. The defaults are those of an A100.
    host_memory_bytes: Count | None = None  # a device's share of its host's
    pcie_bandwidth: Positive = 32e9  # between a device and its host, in each direction
    context_bytes: Count = 400_000_000  # the driver's state and the kernels that are loaded
    workspace_bytes: Count = 8_519_680  # of a cuBLAS handle
    peer_channels: Count = 32  # that NCCL opens to each other rank, on a single host

    @property
    def sweep_bandwidth(self) -> float:
        return self.stream_bandwidth or self.memory_bandwidth

    def flops_in(self, precision: str) -> float:
        narrow = {"bf16": self.bf16_flops, "fp16": self.fp16_flops, "tf32": self.tf32_flops}
        return narrow.get(precision) or self.flops

    def mlp_flops_in(self, precision: str) -> float:
        ours = {"fp32": self.mlp_flops, "bf16": self.bf16_mlp_flops}
        return ours.get(precision) or self.flops_in(precision)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"


def presets() -> list[str]:
    files = resources.files("shardwright.planner.specs").joinpath("presets").iterdir()
    return sorted(file.name.removesuffix(".json") for file in files)


@functools.cache
def preset(name: str) -> Hardware:
    file = resources.files("shardwright.planner.specs").joinpath("presets", f"{name}.json")
    return validated(Hardware, json.loads(file.read_text()), f"the preset {name} is malformed")


def load_hardware(name: str | None, device: str = "cpu") -> Hardware:
    """A preset or a file. Without a name, the preset that stands in for `device`."""
    if name is None or name in presets():
        hardware = preset(name or ("cpu" if device == "cpu" else "a100_80gb"))
        if hardware.device == "cpu":
            return replace(hardware, runtime_bytes=hardware.runtime_bytes + gpu_build_bytes())
        return hardware
    if not Path(name).expanduser().exists():
        raise ShardwrightError(
            f"cluster.hardware: '{name}' is no file and no preset. {suggest(name, presets())}"
        )
    try:
        fields = json.loads(read_text(name, "cluster.hardware"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ShardwrightError(f"cluster.hardware: {name} is not valid JSON: {error}") from None
    return validated(Hardware, fields, f"cluster.hardware: {name} is malformed")
