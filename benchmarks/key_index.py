"""Our index of keys beside TorchRec's, as a table fills to its capacity.

FBGEMM's CPU build has nothing to compare: `zero_collision_hash` only reads there, and its RocksDB
and DRAM stores are left out.
"""

import time

import numpy as np
import torch
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

from benchmarks import harness
from shardwright.planner.specs.job import Dynamic
from shardwright.sharding.storage.key_index import KeyIndex

CAPACITY, BATCH = 2**18, 4096


def ours():
    key_index = KeyIndex("keys", CAPACITY, Dynamic())
    return lambda keys: key_index.admit(keys, np.ones_like(keys), clock=0, pinned_from=0).rows


def torchrec():
    module = MCHManagedCollisionModule(CAPACITY + 1, torch.device("cpu"), LRU_EvictionPolicy(), 1)

    def rows(keys):
        bags = JaggedTensor(torch.from_numpy(keys), lengths=torch.tensor([len(keys)]))
        return module({"keys": bags})["keys"].values().numpy()

    return rows


def main() -> None:
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    keys = random.integers(1, 2**62, CAPACITY)
    batches = [
        np.concatenate(
            [keys[top : top + BATCH // 2], keys[random.integers(0, top + 1, BATCH // 2)]]
        )
        for top in range(0, CAPACITY, BATCH // 2)
    ]
    harness.print_row("index", "ns an id", "keys without a row of their own", header=True)
    for contender in (ours, torchrec):
        rows_of, started = contender(), time.perf_counter()
        for batch in batches:
            rows_of(batch)
        each = (time.perf_counter() - started) / len(batches) / BATCH
        rows = np.concatenate([rows_of(part) for part in np.split(keys, CAPACITY // BATCH)])
        harness.print_row(
            contender.__name__, f"{each * 1e9:,.0f}", f"{CAPACITY - len(np.unique(rows)):,}"
        )


if __name__ == "__main__":
    main()
