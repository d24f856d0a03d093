"""Where the lead comes from: the step with one part turned off, over the step with all."""

from dataclasses import replace

from benchmarks import harness
from benchmarks.harness import Contender
from benchmarks.speed import works

PRESETS = ("bench_kaggle", "bench_multihot")
_OVER_GLOO = {"SHARDWRIGHT_SHARED_MEMORY": "0"}


def _contenders(preset: str) -> dict[str, Contender]:
    whole = works.ours(preset)
    # With smaller tables, all six fit in memory at once.
    keys = [*whole.overrides, "data.max_table_rows=500000", "train.max_steps=48"]
    whole = replace(whole, overrides=keys)
    ablated = replace(whole, module="benchmarks.speed.ablated")
    return {
        "nothing": whole,
        "dense kernels": replace(whole, environment={"SHARDWRIGHT_DENSE_KERNELS": "torch"}),
        "table kernels": replace(ablated, environment={"ABLATED": "table kernels"}),
        "de-duplication": replace(ablated, environment={"ABLATED": "de-duplication"}),
        "shared memory": replace(whole, environment=_OVER_GLOO),
        # Through shared memory nothing travels in the background, so there is no overlap to lose.
        "shared memory and overlap": replace(
            ablated, environment=_OVER_GLOO | {"ABLATED": "overlap"}
        ),
    }


def compare(rounds: int) -> None:
    results = [harness.alternate(_contenders(preset), rounds, lines=4) for preset in PRESETS]
    titles = (title for preset in PRESETS for title in (f"`{preset}`, ms", "slower"))
    harness.print_row("turned off", *titles, header=True)
    for part in results[0]:
        cells = []
        for runs in results:
            without, whole = harness.steps_of(runs[part]), harness.steps_of(runs["nothing"])
            cells += [harness.milliseconds(without), harness.ratio(without, whole)]
        harness.print_row(part, *cells)
