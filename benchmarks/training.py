"""The trainer beside stock TorchRec, and beside the bare matrix products, on the presets."""

import argparse
import statistics
import time

import torch

from benchmarks import harness
from benchmarks.harness import TRAINER, Contender
from shardwright.conf.compose import load_config
from shardwright.sharding import torch_private
from shardwright.trainer.models.mlp import Mlp
from shardwright.trainer.tasks.click.spec import click_spec

PEER = "benchmarks.torchrec_peer"

# Steps, and how many are timed together: small batches are built several steps at a time.
PRESETS = {
    "bench_kaggle": (100, 1),
    "bench_small_batch": (960, 16),
    "bench_terabyte": (35, 1),
    "bench_multihot": (45, 1),
}
DCNV2 = [
    "+experiment=mlperf_dlrm_dcnv2",
    "data.max_table_rows=500000",
    "train.batch_size=2048",
    "train.target=null",
    "checkpoint.keep=0",
    "train.max_steps=12",
]


def best_matmul_rate(precision: str) -> float:
    """FLOP/s of one core with the other idle, by the fastest of MKL, oneDNN and our own kernel."""
    torch.set_num_threads(1)
    layer, inputs = Mlp([1024, 1024]).requires_grad_(False), torch.randn(1024, 1024)
    packed = [each.to_mkldnn() for each in (inputs, layer[0].weight)]
    routes = {
        "MKL": lambda: inputs @ inputs,
        "oneDNN": lambda: torch.nn.functional.linear(*packed),
        "ours": lambda: layer(inputs),
    }
    if precision == "bf16":  # the routes in fp32 stay, for a CPU on which they are faster
        narrow = inputs.bfloat16()
        routes["ours in bf16"] = torch.autocast("cpu", torch.bfloat16)(routes["ours"])
        if torch_private.cpu_has_fast_matmul(torch.bfloat16):
            routes["oneDNN in bf16"] = lambda: torch.nn.functional.linear(narrow, narrow)
    times: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(20):
        for name, route in routes.items():
            started = time.perf_counter()
            route()
            times[name].append(time.perf_counter() - started)
    rates = {name: 2 * 1024**3 / min(own) for name, own in times.items()}
    print(
        "GFLOP/s: " + ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items()) + "\n"
    )
    return max(rates.values())


def floor(overrides: list[str], rate: float) -> float:
    """Seconds for one of two ranks: forward, and the two products of backward, of every layer."""
    config = load_config(overrides)
    dense = click_spec(config).dense
    matrices = [shape for unit in (dense.root, *dense.blocks) for shape in unit if shape[1] > 1]
    return 6 * sum(a * b for a, b in matrices) * config.train.batch_size / 2 / rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="*", default=list(PRESETS), choices=list(PRESETS))
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peer-steps", type=int, help="fewer, where TorchRec is very slow")
    arguments = parser.parse_args()
    harness.print_host()
    rate, results = best_matmul_rate(arguments.precision), {}
    precision = f"train.precision={arguments.precision}"
    titles = "our step, ms", "TorchRec's", "speed-up", "TorchRec's on 2 threads", "over its best"
    harness.print_row("preset", *titles, "step / matmuls", header=True)
    for preset in arguments.presets:
        steps, together = PRESETS[preset]
        keys = [
            f"+experiment={preset}",
            precision,
            f"train.max_steps={steps}",
            f"train.log_every={together}",
        ]
        theirs = keys
        if arguments.peer_steps:
            theirs = [*keys, f"train.max_steps={arguments.peer_steps}", "train.log_every=1"]
        contenders = {
            "ours": Contender(TRAINER, keys, 2),
            "peer": Contender(PEER, theirs, 2),
            "threaded": Contender(PEER, theirs, 1, threads=2),
        }
        runs = results[preset] = harness.alternate(contenders, arguments.rounds)
        ours, peer, threaded = map(harness.median_step, runs.values())
        harness.print_row(
            f"`{preset}`",
            harness.step_with_spread(runs["ours"]),
            harness.step_with_spread(runs["peer"]),
            f"{peer / ours:.2f}x",
            harness.step_with_spread(runs["threaded"]),
            f"{min(peer, threaded) / ours:.2f}x",
            f"{ours / floor(keys, rate):.2f}",
        )
    runs = [harness.run(Contender(TRAINER, [*DCNV2, precision], 2))]
    ratio = harness.median_step(runs) / floor(DCNV2, rate)
    harness.print_row(
        "MLPerf's DCNv2, capped", harness.step_with_spread(runs), *[""] * 4, f"{ratio:.2f}"
    )
    print()
    titles = "our first step, s", "TorchRec's", "our peak, MiB", "TorchRec's"
    harness.print_row("preset", *titles, header=True)
    for preset, runs in results.items():
        both = runs["ours"], runs["peer"]
        starts = (f"{statistics.median(run.start_seconds for run in own):.1f}" for own in both)
        harness.print_row(f"`{preset}`", *starts, *map(harness.peak_mib, both))


if __name__ == "__main__":
    main()
