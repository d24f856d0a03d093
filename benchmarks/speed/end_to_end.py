"""From raw Criteo text to a trained and saved model: whole commands, with their start."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.criteo_text import write_criteo
from benchmarks.speed.works import RANKS

ROWS = 500_000
EVAL_FRACTION = 0.1
_TORCHRUN = "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}", "-m"


def _seconds(*words: object) -> float:
    started = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-m", *map(str, words)], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - started


def _print_row(name: str, preparing: float, training: float, run: Path) -> None:
    auc = json.loads((run / "summary.json").read_text())["eval"]["auc"]
    times = (f"{seconds:.1f}" for seconds in (preparing, training, preparing + training))
    harness.print_row(name, *times, f"{auc:.3f}")


def compare() -> None:
    titles = "prepare, s", "train, evaluate and save", "in all", "held-out AUC"
    harness.print_row(f"{ROWS:,} rows", *titles, header=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text = folder / "day_0"
        write_criteo(text, ROWS)
        keys = ["+experiment=criteo_kaggle", "data=criteo", f"data.path={text}"]
        keys += [f"data.cache_dir={folder}/cache", f"data.eval_fraction={EVAL_FRACTION}"]
        keys += ["data.min_count=3", "train.target=null", "cluster.threads_per_rank=1"]
        preparing = _seconds("shardwright.launch.prepare", *keys)
        training = _seconds(*_TORCHRUN, harness.TRAINER, *keys, f"run_dir={folder}/ours")
        _print_row("Shardwright", preparing, training, folder / "ours")
        peer = "benchmarks.speed.torchrec_criteo"
        preparing = _seconds(peer, "prepare", *keys)
        training = _seconds(*_TORCHRUN, peer, "train", *keys, f"run_dir={folder}/theirs")
        _print_row("TorchRec", preparing, training, folder / "theirs")
