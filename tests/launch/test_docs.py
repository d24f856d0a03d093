"""The manual's commands run, and the paths that it names exist. See also test_tutorials.py."""

import random
import re
import shlex

import pytest

from benchmarks.criteo_text import write_criteo
from tests.support.commands import BIN, ROOT, call, shardwright
from tests.trainer.bert import write_corpus

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "docs/tutorials").glob("*.md"))
TESTED_ELSEWHERE = ("make ", "pip ")  # by CI itself, and in test_packaging.py


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    lines = blocks.replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True) for line in lines if not line.startswith(TESTED_ELSEWHERE)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The files and runs that the manual speaks of."""
    folder, rng = tmp_path_factory.mktemp("docs"), random.Random(0)
    rows = [
        (rng.randrange(40), rng.randrange(30), rng.randrange(11), 1980 + n % 40) for n in range(600)
    ]
    text = "".join(f"{int(r > 7)},{u},{m},a|g{m % 4},{year}\n" for u, m, r, year in rows)
    (folder / "days").mkdir()
    for name in ("ratings.csv", "new.csv", "days/monday.csv"):
        (folder / name).write_text("label,user_id,movie_id,genres,year\n" + text)
    (folder / "days/tuesday.csv").write_text(
        "label,user_id,movie_id,genres,year\n" + text.replace(",a|", "0,a|")
    )
    (folder / "ratings.dat").write_text(
        "".join(f"{u}::{m}::{r}::{10**9 + y}\n" for u, m, r, y in rows)
    )
    log = "".join(f"{r % 2},{r // 2},{u * r / 4},u{u},{m},{y}-01-01\n" for u, m, r, y in rows)
    (folder / "logs").mkdir()
    for name in ("log.csv", "logs/day_0.csv"):
        (folder / name).write_text("click,rating,spend,user,item,timestamp\n" + log)
    write_corpus(folder / "corpus.txt")
    (folder / "settings").mkdir()
    own_yaml = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.DOTALL)
    (folder / "settings/ratings.yaml").write_text(own_yaml[1])
    (folder / "criteo").mkdir()
    write_criteo(folder / "criteo/day_0", 200)
    # The pages speak of the run and the export that a reader has from the first tutorial.
    data = ["data=table", "data.path=ratings.csv", "data.label=label", "cluster.world_size=2"]
    shardwright("train", *data, "train.max_steps=3", "run_dir=runs/first", ranks=2, cwd=folder)
    shardwright("train", "train.max_steps=3", "run_dir=runs/demo", cwd=folder)
    shardwright("predict", "run_dir=runs/first", "input=new.csv", "to=scores.csv", cwd=folder)
    shardwright("export", "run_dir=runs/first", "to=model", cwd=folder)
    return folder


@pytest.mark.slow
def test_every_command_runs(folder):
    """To save time, runs take three steps, and their ranks are forks as well."""
    for number, words in enumerate(words for page in PAGES for words in commands(page)):
        if "train" in words or "shardwright.launch.train" in words:
            words += ["train.max_steps=3"]
            words += [f"run_dir=runs/{number}"] * (not any("run_dir" in word for word in words))
        if words[0] == "shardwright":
            ranks = 2 if words[1] != "plan" and "cluster.world_size=2" in words else None
            shardwright(*words[1:], ranks=ranks, cwd=folder)
        else:
            call(BIN / words[0], *words[1:], cwd=folder)
    assert number > 15 and len((folder / "scores.csv").read_text().splitlines()) == 601
    service = re.search(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    call(BIN / "python", "-c", f"{service[1]}assert 0 < score < 1", cwd=folder)


@pytest.mark.parametrize("page", PAGES + TUTORIALS, ids=lambda page: page.name)
def test_source_paths_exist(page):
    folders = "benchmarks|conf|launch|planner|sharding|tests|trainer"
    paths = re.findall(rf"`((?:{folders})/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
