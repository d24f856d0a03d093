"""Kills a daily job at random moments, and now and then its object store.

The job continues a mirrored run on two hosts that share no folder, and exports a delta. Each day
must end with the unbroken job's weights, and an export that has its model.json must be whole.
"""

import argparse
import multiprocessing
import os
import random
import runpy
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks.object_store import BUCKET, ObjectStore
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint
from shardwright.trainer.remote.downloads import local_copy
from shardwright.trainer.remote.store import Store
from shardwright.trainer.tasks.click.standalone.model import Model

ROOT = f"s3://{BUCKET}"
SETTINGS = [
    *("data=table", "data.label=y", "data.categorical=[user,item]", "data.min_count=2"),
    *("+data.per_column.user={ids:dynamic,expire_after:32}", "optim.tables.name=adam"),
    *("train.batch_size=100", "checkpoint.every_steps=12", "watch.tensorboard=false"),
    *("planner.sharding=row_wise", "cluster.timeout_seconds=120", "run_dir=run"),
]
ROWS = [{"user": 7 * number, "item": number} for number in range(400)]

# A fork starts in milliseconds, so that kills fall on the work and not on imports.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "shardwright.trainer.run",
        "shardwright.trainer.inference.export",
        "torch._dynamo",
        "torch.export._trace",
        "torch._export.serde.serialize",
        "pyarrow.fs",
    ]
)


def _command(words: list[str], host: Path, environment: dict[str, str]) -> None:
    host.mkdir(parents=True, exist_ok=True)
    os.chdir(host)
    os.environ.update(environment, XDG_CACHE_HOME=str(host / "cache"))
    for descriptor in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = ["shardwright", *words]
    runpy.run_module("shardwright.launch.cli", run_name="__main__")


def run(words: list[str], hosts: list[Path], seconds: float | None = None) -> bool:
    """Whether it ended by itself. After `seconds` all its ranks are killed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    ranks = []
    for rank, host in enumerate(hosts):
        place = job | {"RANK": str(rank), "WORLD_SIZE": str(len(hosts)), "LOCAL_RANK": "0"}
        place = place | {"LOCAL_WORLD_SIZE": "1"} if len(hosts) > 1 else {}
        ranks.append(_FORKS.Process(target=_command, args=(words, host, dict(os.environ) | place)))
        ranks[-1].start()
    ended = bool(wait([rank.sentinel for rank in ranks], seconds or 300))
    assert ended or seconds, f"{words[0]} hangs"
    for rank in ranks:
        rank.join(60 if ended else 0)
        rank.kill()
        rank.join()
    logs = "".join((host / "log").read_text()[-2000:] for host in hosts if ended)
    assert not ended or all(rank.exitcode == 0 for rank in ranks), logs
    return ended


def day_commands(name: str, export_to: str) -> dict[str, list[str]]:
    mirror = f"{ROOT}/{name}"
    train = ["train", *SETTINGS, f"data.path={ROOT}/days/1.csv", f"checkpoint.mirror={mirror}"]
    return {
        "train": [*train, f"checkpoint.continue_from={ROOT}/first"],
        "export": ["export", f"run_dir={mirror}", f"export.since={ROOT}/base", f"to={export_to}"],
    }


def weights_of(mirror: str) -> dict[str, bytes]:
    """The last weights and optimizer state. A dynamic table's rows are in the order of its keys."""
    checkpoint = find_checkpoint(mirror, "mirror")
    manifest = read_manifest(checkpoint)
    stored = manifest["tensors"]
    tensors = {key: read_tensor(checkpoint, manifest, key) for key in stored}
    weights = {}
    for key, tensor in tensors.items():
        keys = key if key.startswith("/keys/") else stored[key].get("keys")
        in_order = tensor[tensors[keys][:, 0].argsort()] if keys else tensor
        weights[key] = in_order.numpy().tobytes()
    return weights


def scores_of(delta: str) -> list[float] | None:
    """None if the delta is not there, and an error if it is there in part."""
    if not Store(delta, "to").file("model.json"):
        assert delta.startswith(ROOT) or not Path(delta).exists(), "a folder is half written"
        return None
    folder = local_copy(delta, "to", None) if delta.startswith(ROOT) else delta
    scores: list[float] = Model(local_copy(f"{ROOT}/base", "base", None), folder)(ROWS)
    return scores


def first_day(folder: Path, rng: random.Random) -> None:
    for day in range(2):
        pairs = [(rng.randrange(2000) + 1000 * day, rng.randrange(400)) for _ in range(5000)]
        lines = (f"{int(user % 3 == item % 3)},{user},{item}\n" for user, item in pairs)
        (folder / "rows.csv").write_text("y,user,item\n" + "".join(lines))
        Store(f"{ROOT}/days", "data").upload(folder / "rows.csv", f"{day}.csv")
    keys = [f"data.path={ROOT}/days/0.csv", f"checkpoint.mirror={ROOT}/first"]
    run(["train", *SETTINGS, *keys], [folder / "first"])
    run(["export", f"run_dir={ROOT}/first", f"to={ROOT}/base"], [folder / "first"])


def soak(folder: Path, store: ObjectStore, kills: int, seed: int) -> Counter[str]:
    rng = random.Random(seed)
    first_day(folder, rng)
    hosts = {"train": [folder / "hosts/a", folder / "hosts/b"], "export": [folder / "hosts/c"]}
    seconds = {}
    for command, words in day_commands("unbroken", f"{ROOT}/delta").items():
        started = time.monotonic()
        run(words, hosts[command])
        seconds[command] = time.monotonic() - started
        print(f"Unbroken, {command} takes {seconds[command]:.1f} s", file=sys.stderr)
    expected_weights = weights_of(f"{ROOT}/unbroken")
    expected_scores = scores_of(f"{ROOT}/delta")
    counts: Counter[str] = Counter()
    while counts["train"] + counts["export"] < kills:
        name = f"day_{counts['days']}"
        delta = rng.choice([f"{ROOT}/{name}_delta", str(folder / f"{name}_delta")])
        shutil.rmtree(folder / "hosts")
        for command, words in day_commands(name, delta).items():
            patience = 0.6 * seconds[command]
            while scores_of(delta) is None:
                outage = None
                if rng.random() < 0.1:
                    outage = threading.Timer(rng.uniform(0, seconds[command]), _restart, [store])
                    outage.start()
                try:
                    limit = rng.uniform(0.01, patience) + (2 if outage else 0)
                    ended = run(words, hosts[command], limit)
                finally:
                    if outage:
                        outage.join()
                        counts["outages"] += 1
                patience *= 1.1  # so that the command ends in time, also on a busy machine
                if ended:
                    break
                counts[command] += 1
                if rng.random() < 0.2:
                    shutil.rmtree(rng.choice(hosts[command]), ignore_errors=True)
                    counts["lost disks"] += 1
        weights = weights_of(f"{ROOT}/{name}")
        differing = [key for key, values in expected_weights.items() if weights[key] != values]
        assert not differing and scores_of(delta) == expected_scores, f"{name}: {differing}"
        counts["days"] += 1
        print(dict(counts), file=sys.stderr)
    return counts


def _restart(store: ObjectStore) -> None:
    store.stop()
    time.sleep(1)
    store.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="at least")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        store = ObjectStore(Path(name, "store"))
        os.environ.update(store.environment, XDG_CACHE_HOME=f"{name}/cache", OMP_NUM_THREADS="1")
        try:
            store.start()
            counts = soak(Path(name), store, arguments.kills, arguments.seed)
        finally:
            store.stop()
    print(
        f"{counts['train']} kills in training and {counts['export']} in exporting, with "
        f"{counts['outages']} outages and {counts['lost disks']} lost disks: all {counts['days']} "
        "days ended bit-equal."
    )


if __name__ == "__main__":
    main()
