"""Write one HTML page on the run in run_dir: curves, memory and the shard map."""

from collections.abc import Sequence

from shardwright.launch.arguments import read_config
from shardwright.trainer.inference.source import destination, run_folder
from shardwright.trainer.monitoring.report import report_page


def main(argv: Sequence[str]) -> int:
    if config := read_config("report", __doc__, argv):
        text = report_page(run_folder(config))
        output = destination(config, "report.html")
        with output.file() as file:
            file.write(text)
        output.say(f"The report is in {output.path}")
    return 0
