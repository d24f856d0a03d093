"""Write one HTML page on the run in run_dir: curves, memory and the shard map."""

from collections.abc import Sequence

from shardwright.launch.arguments import read_config
from shardwright.trainer.inference.destination import destination, run_folder
from shardwright.trainer.monitoring.report import report_page


def main(argv: Sequence[str]) -> int:
    if config := read_config("report", __doc__, argv):
        text = report_page(run_folder(config))
        with destination(config, "report.html") as (partial, final):
            partial.write_text(text, encoding="utf-8")
        print(f"The report is in {final}")
    return 0
