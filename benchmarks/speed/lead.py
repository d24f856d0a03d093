"""Each work beside TorchRec, beside an earlier version, and beside its floor."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from benchmarks.speed import floors, works

_LINES_A_TURN = 4


def compare(names: Sequence[str], precision: str, baseline: Path | None, rounds: int) -> None:
    rates = floors.matmul_rates(precision).items()
    print("GFLOP/s: " + ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates))
    rows = (f"{floors.row_bandwidth(dim) / 1e9:.1f} at dim {dim}" for dim in (16, 64, 128))
    print(f"GB/s of random rows: {', '.join(rows)}\n")
    titles = ["our step, ms", "TorchRec's", "lead"]
    if baseline:
        titles += [f"{baseline.name}'s", "gain"]
    harness.print_row(precision, *titles, "floor: matmuls + rows", "step / floor", header=True)
    results = {}
    for name in names:
        contenders = {
            "ours": works.ours(name, precision),
            "TorchRec's": works.torchrec(name, precision),
        }
        if baseline:
            contenders[f"{baseline.name}'s"] = works.ours(name, precision, baseline)
        runs = results[name] = harness.alternate(contenders, rounds, _LINES_A_TURN)
        ours, *others = map(harness.steps_of, runs.values())
        cells = [harness.milliseconds(ours)]
        for other in others:
            cells += [harness.milliseconds(other), harness.ratio(other, ours)]
        matmuls, rows_alone = floors.floor_seconds(name, precision)
        floor = f"{matmuls * 1e3:.1f} + {rows_alone * 1e3:.1f}"
        harness.print_row(f"`{name}`", *cells, floor, harness.ratio(ours, [matmuls + rows_alone]))
    _print_peaks_and_starts(results)


def _print_peaks_and_starts(results: dict[str, dict[str, list[harness.Run]]]) -> None:
    _, *others = next(iter(results.values()))
    print()
    titles = "our peak a rank, MiB", *others, "our first step, s", *others
    harness.print_row("work", *titles, header=True)
    for name, runs in results.items():
        starts = (statistics.median(run.start_seconds for run in own) for own in runs.values())
        peaks = map(harness.peak_mib, runs.values())
        harness.print_row(f"`{name}`", *peaks, *(f"{start:.1f}" for start in starts))
