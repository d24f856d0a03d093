"""Days of clicks whose users change, and commands on them in the test's own process."""

import random

from shardwright.conf.compose import load_config
from shardwright.sharding.checkpoint.loading import read_tensor
from shardwright.sharding.checkpoint.manifest import read_manifest
from shardwright.trainer.checkpoint.saved_runs import find_checkpoint
from shardwright.trainer.inference.export import export
from tests.support.faults import outcome

DAY_ROWS = 60


def day_rows(day):
    """Each day has ten new users and loses ten. Half the labels are 1."""
    rng = random.Random(day)
    return [
        {
            "y": row % 2,
            "user": 10 * day + rng.randrange(20),
            "tags": "|".join(str(rng.randrange(5 + day)) for _ in range(row % 3)),
            "x": round(rng.gauss(day, 1), 2),
        }
        for row in range(DAY_ROWS)
    ]


def write_days(path, *days):
    lines = [",".join(map(str, row.values())) + "\n" for day in days for row in day_rows(day)]
    path.write_text("y,user,tags,x\n" + "".join(lines))
    return path


def settings(path, *more):
    return [
        *("data=table", f"data.path={path}", "data.label=y", "data.categorical=user"),
        *("data.multi_valued=tags", "train.batch_size=12", "train.shuffle=false"),
        *("model.dim=8", "model.bottom=[]", "model.top=[4]", "model.init_std=0.3"),
        *("watch.tensorboard=false", "train.log_every=1", *more),
    ]


def succeed(command, overrides):
    assert outcome(0, 1, command, list(map(str, overrides))) is None


def exported(run, to, *more):
    return export(load_config([f"run_dir={run}", f"to={to}", *more]))


def stored_tensors(run):
    """The weights and optimizer state of a run's last checkpoint."""
    checkpoint = find_checkpoint(str(run), "run_dir")
    manifest = read_manifest(checkpoint)
    keys = [key for key in manifest["tensors"] if "random" not in key]
    return {key: read_tensor(checkpoint, manifest, key) for key in keys}
