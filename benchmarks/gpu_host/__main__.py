"""Check and time Shardwright on this host's GPU, within 8 minutes, and write one file of results.

It exits with status 1 if a job failed or ran out of time, or a finding is beyond its limit.
"""

import argparse
import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_host.findings import findings
from benchmarks.gpu_host.jobs import Record, run_jobs
from benchmarks.gpu_host.stages import Host, Stage, first_stage, later_stages
from shardwright.errors import ShardwrightError
from shardwright.file_io import file_errors, replacing
from shardwright.host import host_cores


class Results:
    """Runs stages against one clock, and writes the file anew after each."""

    def __init__(self, host: Host, path: Path, patience: float) -> None:
        self.outcomes: dict[str, Record] = {}
        self._settings = {"device": host.device, "tiny": host.tiny}
        self._path = path
        self._patience = patience
        self._started = self._deadline = time.monotonic()
        self.write(complete=False)  # a path that cannot be written shows before any work

    def run(self, stage: Stage) -> None:
        self._deadline += stage.seconds * self._patience
        outcomes = run_jobs(stage.jobs, self._deadline, at_once=max(2, host_cores() * 3 // 4))
        for name, outcome in outcomes.items():
            earlier = self.outcomes.get(name)
            if not earlier or len(outcome["records"]) >= len(earlier["records"]):
                self.outcomes[name] = outcome
        self.write(complete=False)
        for name, outcome in outcomes.items():
            print(f"{outcome['status']:<10}{outcome['seconds']:>6.1f} s  {name}", flush=True)
            if outcome["status"] == "failed":
                errors = [record["error"] for record in outcome["records"] if "error" in record]
                reason = errors[0] if errors else outcome["output"]
                reason, _, _ = reason.partition("Fatal Python error: Aborted")  # the other ranks
                for line in reason.strip().splitlines()[-3:]:
                    print(f"    {line[:200]}")

    def write(self, *, complete: bool) -> None:
        document = self._settings | {
            "complete": complete,
            "seconds": round(time.monotonic() - self._started, 1),
            "findings": findings(self.outcomes),
            "jobs": self.outcomes,
        }
        with file_errors(f"cannot write {self._path}"), replacing(self._path) as partial:
            partial.write_text(json.dumps(document, indent=1) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_host", description=__doc__)
    parser.add_argument("--to", type=Path, default=Path("gpu_results.json"))
    parser.add_argument("--device", default="cuda", help="cpu implies --tiny")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose times mean nothing")
    parser.add_argument("--only", default="", help="run the jobs whose names hold this text")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    arguments = parser.parse_args()
    host = Host(arguments.device, tiny=arguments.tiny or arguments.device == "cpu")
    if host.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    results = Results(host, arguments.to, arguments.patience)
    results.run(first_stage(host))
    stages = [
        Stage(seconds, [job for job in jobs if arguments.only in job.name])
        for seconds, jobs in later_stages(_as_found(host, results.outcomes["stack"]))
    ]
    for stage in stages:
        results.run(stage)
    # Triton keeps what it has compiled, so a second try gets further in what time is left.
    for stage in stages:
        late = [job for job in stage.jobs if results.outcomes[job.name]["status"] == "timed out"]
        results.run(Stage(0, late))
    results.write(complete=True)

    all_findings = findings(results.outcomes)
    print()
    for finding in all_findings:
        verdict = {True: "passed", False: "failed", None: ""}[finding.get("passed")]
        print(f"{verdict:<8}{finding['value']:>10.4g}  {finding['what']}")
    print(f"\nThe results are in {arguments.to}.")
    jobs_passed = all(outcome["status"] == "passed" for outcome in results.outcomes.values())
    return 0 if jobs_passed and all(each.get("passed", True) for each in all_findings) else 1


def _as_found(host: Host, stack: Record) -> Host:
    """If the first job did not get so far, the rest still try one card, with no TorchRec."""
    for record in stack["records"]:
        if "cards" in record and host.device != "cpu":
            if not record["cards"]:
                raise ShardwrightError(
                    "torch finds no card on this host. `--device cpu` rehearses without one."
                )
            host = replace(host, cards=len(record["cards"]))
        if record.get("torchrec"):
            host = replace(host, torchrec=True)
    return host


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ShardwrightError as error:
        sys.exit(f"error: {error}")
