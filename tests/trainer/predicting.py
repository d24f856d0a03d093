"""A file of rows to score, and its scores from `predict` and from an export."""

import random
import sys
import sysconfig

from shardwright.conf.compose import load_config
from shardwright.sharding.comm.communicator import Communicator
from shardwright.trainer.inference import scoring
from tests.support.commands import call
from tests.trainer.training import CPU

COLUMNS = [
    "data=table",
    "data.label=y",
    "data.categorical=user",
    "data.multi_valued=tags",
    "data.numeric=age",
]


def write_rows(path, count, labelled=True):
    rng, labels = random.Random(1), []
    with path.open("w") as file:
        file.write("user,tags,age" + ",y" * labelled + "\n")
        for index in range(count):
            user, tags = rng.randrange(20 + index // 50), rng.sample("abcdef", rng.randrange(4))
            labels.append(int(user % 2 == (rng.random() < 0.9)))
            file.write(
                f"{user:03},{'|'.join(tags)},{rng.choice(['', 7, 31.5])}"
                + f",{labels[-1]}" * labelled
                + "\n"
            )
    return labels


def scores(text):
    return [float(line) for line in text.splitlines()[1:]]


def predict(rank, size, overrides):
    scoring.predict(load_config(overrides), Communicator(CPU))


def predicted(pool, size, folder, file):
    pool.run(size, predict, [f"run_dir={folder}/run", f"input={folder}/{file}"])
    return scores((folder / "run/predictions.csv").read_text())


def without_shardwright(script, *arguments):
    """-S leaves out the editable install, and the path then brings back only its dependencies."""
    setup = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); "
    check = "import importlib.util as u; assert not u.find_spec('shardwright'); "
    start = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    return call(sys.executable, "-S", "-I", "-c", setup + check + start, script, *arguments).stdout
