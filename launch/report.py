"""Write one HTML page on the run in run_dir: curves, memory and the shard map."""

from collections.abc import Sequence

from shardwright.conf.schema import Config
from shardwright.launch.multirun import run_or_sweep
from shardwright.trainer.checkpoint.trusted_code import check_run_folder
from shardwright.trainer.inference.source import destination, run_folder
from shardwright.trainer.monitoring.report import report_page


def main(argv: Sequence[str]) -> int:
    return run_or_sweep("report", __doc__, argv, _write_report)


def _write_report(config: Config) -> int:
    check_run_folder(run_folder(config), config)
    text = report_page(run_folder(config))
    output = destination(config, "report.html")
    with output.file() as file:
        file.write(text)
    output.say(f"The report is in {output.path}")
    return 0
