"""Each tutorial is followed from its own text, in an empty folder.

A `python` block is saved under the name that the paragraph before it gives ("Save this as `x.py`").
An `sh` block is run, and a `text` block is what the commands before it must print. In that output
the numbers may differ, and "..." stands for anything. Other blocks are for the reader alone.
"""

import csv
import json
import os
import re
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.commands import BIN, ROOT, call, metrics, shardwright, summary
from tests.support.forks import script

TUTORIALS = ROOT / "docs/tutorials"
BLOCK = re.compile(r"(.*?)^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"(?<!\w)[-+]?\d+([.,:]\d+)*(e[-+]\d+)?( ([KMGT]i)?B\b)?")
# `python FILE` puts the folder of the file on the path, which a fork does not.
AS_PYTHON = """
import runpy, sys
from pathlib import Path
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def is_printed(shown: str, printed: str) -> bool:
    """Whether the shown lines are printed in that order, whatever the numbers and the wrapping."""

    def normalised(text: str) -> str:
        return " ".join(NUMBER.sub("#", text).split())

    pieces = [normalised(piece) for piece in re.split(r"\n|\.\.\.", shown)]
    return re.search(".*?".join(map(re.escape, pieces)), normalised(printed)) is not None


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Reader:
    """Follows a tutorial. To save the time of imports, most processes are forks."""

    def __init__(self, root: Path) -> None:
        self.folder = root / "empty"
        self.folder.mkdir()
        self.launcher = root / "as_python.py"
        self.launcher.write_text(AS_PYTHON)

    def follow(self, page: str) -> list[str]:
        """Returns what each `sh` block printed."""
        text = (TUTORIALS / page).read_text()
        text = text.replace("127.0.0.1:29400", f"127.0.0.1:{free_port()}")
        blocks = BLOCK.findall(text)
        outputs = []
        for index, (prose, language, body) in enumerate(blocks):
            if language == "python":
                [name] = re.findall(r"Save\s+this\s+as\s+`(.*?)`", prose)
                (self.folder / name).write_text(body)
            elif language == "sh":
                _, next_language, shown = blocks[index + 1]
                assert next_language == "text", f"{page} does not show the output of {body}"
                outputs.append(self.run_block(body, ok=not shown.startswith("error:")))
                assert is_printed(shown, outputs[-1]), f"{body}printed\n{outputs[-1]}not\n{shown}"
        return outputs

    def run_block(self, body: str, ok: bool) -> str:
        lines = body.replace("\\\n", " ").splitlines()
        commands = [shlex.split(line) for line in lines]
        if commands[-1] == ["wait"]:
            assert all(words[-1] == "&" for words in commands[:-1])
            with ThreadPoolExecutor() as threads:
                done = list(threads.map(self.run_for_real, [words[:-1] for words in commands[:-1]]))
        else:
            done = [self.run(words, ok) for words in commands]
        return "".join(process.stdout + process.stderr for process in done)

    def run(self, words: list[str], ok: bool):
        options = {"cwd": self.folder, "ok": ok}
        match words:
            case ["shardwright", "train", *arguments]:
                size = re.search(r"cluster\.world_size=(\d+)", " ".join(arguments))
                ranks = int(size[1]) if size else None
                return shardwright("train", *arguments, ranks=ranks, **options)
            case ["shardwright", *arguments]:
                return shardwright(*arguments, **options)
            case ["python", file, *arguments] if file.endswith(".py"):
                return script(self.launcher, file, *arguments, **options)
            case ["torchrun", "--standalone", processes, file, *arguments]:
                ranks = int(processes.removeprefix("--nproc-per-node="))
                return script(self.launcher, file, *arguments, ranks=ranks, **options)
        return self.run_for_real(words)

    def run_for_real(self, words: list[str]):
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        return call(*words, cwd=self.folder, env=os.environ | {"PATH": path})


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


def losses(output: str) -> dict[int, float]:
    found = re.findall(r"step (\d+) +loss (\S+)", output)
    return {int(step): float(loss) for step, loss in found}


def scores(text: str) -> list[float]:
    return [float(row["score"]) for row in csv.DictReader(text.splitlines()[:6])]


def test_shown_output_may_differ_in_numbers_but_not_in_words():
    printed = "step 10/106  loss 0.66\nIt needs 1.2\nGiB of memory (+0.5%).\n"
    assert is_printed("step 5/9 loss 1e-03\n...\nIt needs 330 MiB ... (-2%).\n", printed)
    assert not is_printed("step 10/106  AUC 0.66\n", printed)
    assert not is_printed("It needs\nstep 10/106\n", printed)


def test_csv_ranker(reader):
    *_, exported, served, _ = reader.follow("csv-ranker.md")
    assert summary(reader.folder / "runs/first")["eval"]["auc"] > 0.85
    predicted = scores((reader.folder / "scores.csv").read_text())
    assert len(set(predicted)) == 5
    assert scores(exported[exported.index("score\n") :]) == pytest.approx(predicted, abs=1e-5)
    best_first = sorted(range(5), key=lambda movie: -predicted[movie])
    assert re.findall(r"movie (\d) ", served) == list(map(str, best_first))
    assert "<svg" in (reader.folder / "runs/first/report.html").read_text()


def test_own_model(reader):
    plain, one_rank, two_ranks, compared = reader.follow("own-model.md")
    assert losses(plain)[30] < 0.4
    for sharded in (one_rank, two_ranks):
        assert losses(sharded) == pytest.approx(losses(plain), abs=2e-4)
    gaps = [float(gap) for gap in re.findall(r"at most (\S+)", compared)]
    assert len(gaps) == 2 and max(gaps) < 1e-4


def test_from_torchrec(reader):
    theirs, ours, resumed = map(losses, reader.follow("from-torchrec.md"))
    assert ours[20] < ours[5] - 0.1
    assert resumed == pytest.approx({step: theirs[step] for step in (15, 20)}, abs=1e-3)


def test_cluster(reader):
    outputs = reader.follow("cluster.md")
    assert re.findall(r"Resumed from step (\d+)", "".join(outputs)) == ["100", "200"]
    moved, unbroken = reader.folder / "runs/moved", reader.folder / "runs/unbroken"
    assert [line["step"] for line in metrics(moved)] == list(range(10, 301, 10))
    assert json.loads((moved / "plan.json").read_text())["world_size"] == 2
    auc = summary(moved)["eval"]["auc"]
    assert auc > 0.75 and auc == pytest.approx(summary(unbroken)["eval"]["auc"], abs=2e-3)
    template = (ROOT / "launch/templates/train.slurm").read_text()
    assert (reader.folder / "templates/train.slurm").read_text() == template
